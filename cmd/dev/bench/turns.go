package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

const turnsPolicy = `
rules:
  - {name: payments, match: {resource: pay}, per: [], limit: 80/second, wait: 30s}
  - {name: jobs, match: {resource: job}, per: [], limit: 10/second, wait: 30s}
  - {name: long, match: {resource: long}, per: [tenant], limit: 80/second, wait: 1h}
gateway: {routes: [{path: /, resource: pay}]}
alerts: {token_hits: {above: 1, within: 1h, severity: medium}}
`

const (
	payments, leastPerSecond, mostPerSecond = 500, 76, 80
	workerProcesses, workersInEach          = 3, 10
	workersRunFor                           = 20 * time.Second
)

// receiver notes when each request arrives, and counts them by path.
type receiver struct {
	*httptest.Server
	mu       sync.Mutex
	arrivals []time.Time
	byPath   map[string]int
}

func newReceiver() *receiver {
	r := &receiver{byPath: map[string]int{}}
	r.Server = httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.arrivals = append(r.arrivals, time.Now())
		r.byPath[request.URL.Path]++
	}))
	return r
}

// perSecond returns the fewest and the most arrivals in any second between the first and the last.
func (r *receiver) perSecond() (fewest, most int) {
	fewest = len(r.arrivals)
	for i, at := range r.arrivals {
		end, _ := slices.BinarySearchFunc(r.arrivals, at.Add(time.Second), time.Time.Compare)
		if most = max(most, end-i); end < len(r.arrivals) {
			fewest = min(fewest, end-i-1) // That second begins just after the arrival.
		}
	}
	return fewest, most
}

// measureTurns measures rules with a wait, and fails if one misses its target.
func (c *comparison) measureTurns() error {
	provider, proxies := newReceiver(), []string{c.freeAddress(), c.freeAddress()}
	defer provider.Close()
	s := c.startStack(c.weir, turnsPolicy, "--proxy", proxies[0], "--upstream", provider.URL)
	c.write("second.yaml", turnsPolicy)
	c.start(c.weir, "serve", "--policy", "second.yaml", "--data", "second", "--http", "127.0.0.1:0", "--roles", "limiter,gateway",
		"--nats", s.url, "--redis", s.redis.Options().Addr, "--log-level", "warn", "--proxy", proxies[1], "--upstream", provider.URL)
	for _, proxy := range proxies {
		c.awaitListening("a proxy", proxy)
	}
	if c.err != nil {
		return c.err
	}
	return errors.Join(c.payAtOnce(provider, proxies), c.shareAmongWorkers(s), c.timeLongQueues(s))
}

func post(ctx context.Context, url string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("amount=100"))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(io.Discard, response.Body); response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	return err
}

// sendPayments is a helper process, so that its burst does not hold up the receiver's clock.
func sendPayments(ctx context.Context, proxies []string) error {
	var calls errgroup.Group
	for i := range payments {
		calls.Go(func() error { return post(ctx, "http://"+proxies[i%len(proxies)]) })
	}
	return calls.Wait()
}

func (c *comparison) payAtOnce(provider *receiver, proxies []string) error {
	c.startHelper(append([]string{"payments"}, proxies...)...)
	c.await("the last payment", func() bool {
		provider.mu.Lock()
		defer provider.mu.Unlock()
		return len(provider.arrivals) == payments
	})
	if c.err != nil {
		return c.err
	}
	provider.Close()
	fewest, most := provider.perSecond()
	fmt.Printf("%d calls at once through two proxies: %d to %d in any second (target: %d to %d)\n", payments, fewest, most, leastPerSecond, mostPerSecond)
	if fewest < leastPerSecond || most > mostPerSecond {
		return errors.New("the proxies missed their rate")
	}
	return nil
}

func (c *comparison) shareAmongWorkers(s stack) error {
	jobs := newReceiver()
	until := time.Now().Add(workersRunFor)
	for process := range workerProcesses {
		c.startHelper("workers", s.url, fmt.Sprint(jobs.URL, "/", process), until.Format(time.RFC3339Nano))
	}
	time.Sleep(workersRunFor + time.Second)
	jobs.Close()
	alerts, err := admin.ShowAlerts.Call(c.ctx, admin.Over(s.nc), struct{}{})
	counts := slices.Sorted(maps.Values(jobs.byPath))
	if err != nil || len(counts) < workerProcesses*workersInEach {
		return errors.Join(err, fmt.Errorf("%d workers made a call", len(counts)))
	}
	_, most := jobs.perSecond()
	fmt.Printf("%d workers in %d processes under 10 a second: each made %d to %d calls (target: within 2), at most %d in a second, %d alerts\n",
		len(counts), workerProcesses, counts[0], slices.Max(counts), most, len(alerts.Firing))
	if slices.Max(counts)-counts[0] > 2 || most > 10 || len(alerts.Firing) > 0 {
		return errors.New("the workers missed their target")
	}
	return nil
}

// runWorkers is a helper process, whose workers each wait for a turn and post to a URL, until a time.
func runWorkers(ctx context.Context, natsURL, url, until string) error {
	end, err := time.Parse(time.RFC3339Nano, until)
	if err != nil {
		return err
	}
	nc, err := broker.Dial(natsURL, broker.Access{})
	if err != nil {
		return err
	}
	defer nc.Close()
	weir, err := client.New(nc, client.Config{})
	if err != nil {
		return err
	}
	waiting, stop := context.WithDeadline(ctx, end)
	defer stop()
	var all errgroup.Group
	for worker := range workersInEach {
		all.Go(func() error {
			for {
				if decision, _ := weir.Wait(waiting, subjects.Check{Resource: "job", User: "worker"}); !decision.Allowed {
					return nil // The time is up.
				}
				if err := post(ctx, fmt.Sprint(url, "/", worker)); err != nil {
					return err
				}
			}
		})
	}
	return all.Wait()
}

// timeLongQueues sends lone checks to queues of several lengths in turn, and compares the time that Redis spends
// on each, which it measures itself, and the round trips.
func (c *comparison) timeLongQueues(s stack) error {
	const checks, rounds, mostGrowth = 100, 5, 1.5
	lengths := []int{100, 1000, 10_000}
	inRedis, roundTrips := make([]time.Duration, len(lengths)), make([][]time.Duration, len(lengths))
	for round := range rounds {
		for i, length := range lengths {
			check := subjects.Check{Resource: "long", Tenant: fmt.Sprint(round, "-", length)}
			var backlog errgroup.Group
			backlog.SetLimit(100)
			for range length {
				backlog.Go(func() error { return takeTurn(c.ctx, s.client, check) })
			}
			c.fail(errors.Join(backlog.Wait(), s.redis.ConfigResetStat(c.ctx).Err()))
			for range checks {
				start := time.Now()
				c.fail(takeTurn(c.ctx, s.client, check))
				roundTrips[i] = append(roundTrips[i], time.Since(start))
			}
			var calls, micros time.Duration
			_, stats, _ := strings.Cut(s.redis.Info(c.ctx, "commandstats").Val(), "cmdstat_evalsha:")
			_, err := fmt.Sscanf(stats, "calls=%d,usec=%d", &calls, &micros)
			c.fail(err)
			inRedis[i] += micros * time.Microsecond / (checks * rounds)
		}
	}
	medians := make([]time.Duration, len(lengths))
	for i, length := range lengths {
		slices.Sort(roundTrips[i])
		medians[i] = roundTrips[i][len(roundTrips[i])/2]
		fmt.Printf("A check with %d waiting: %d µs in Redis, and a median round trip of %d µs\n", length, inRedis[i].Microseconds(), medians[i].Microseconds())
	}
	if float64(medians[2]) > mostGrowth*float64(medians[1]) {
		c.fail(errors.New("a check's time grows with the queue"))
	}
	return c.err
}

func takeTurn(ctx context.Context, weir *client.Client, check subjects.Check) error {
	decision, err := weir.Check(ctx, check)
	if err == nil && (decision.Turn == "" || decision.Degraded) {
		return fmt.Errorf("a check was given no turn by Redis: %+v", decision)
	}
	return err
}
