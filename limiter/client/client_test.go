package client_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

func TestMain(m *testing.M) { testenv.RunAndFindLeaks(m) }

const rules = `
rules:
  - {name: calls, match: {resource: call}, per: [user], limit: 100/minute, algorithm: sliding_log}
  - {name: paced, match: {resource: paced}, per: [], limit: 2/second, algorithm: leaky_bucket, queue: 10}
  - {name: admins, match: {resource: admin}, require: {scopes: admin}, per: [], limit: 1/minute}
  - {name: paid, match: {resource: paid}, limit: none}
  - {name: tokens, per: [user], limit: 1000/day, algorithm: fixed_window, unit: tokens}
  - {name: streams, match: {resource: sse}, per: [user], limit: 1, algorithm: concurrency, ttl: 60s}
`

var call = subjects.Check{Resource: "call", User: "ada"}

func remaining(t *testing.T, weir *client.Client, check subjects.Check) int64 {
	t.Helper()
	d, err := weir.Peek(t.Context(), check)
	testenv.Must(t, err)
	return d.Remaining
}

func TestConcurrentChecksAreExactAndBadOnesAffectNoOther(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules).Client
	var callers sync.WaitGroup
	var allowed atomic.Int64
	for range 300 {
		callers.Go(func() {
			d, err := weir.Check(t.Context(), call)
			if err != nil || d.Degraded {
				t.Errorf("got %+v, %v", d, err)
			}
			if d.Allowed {
				allowed.Add(1)
			}
		})
		callers.Go(func() {
			d, err := weir.Check(t.Context(), subjects.Check{Resource: "call", User: "ada", Tier: "no such tier"})
			wantCode(t, err, subjects.BadRequest)
			if d.Allowed {
				t.Error("a bad request was allowed")
			}
		})
		callers.Go(func() { expectAllowed(t, weir, subjects.Check{Resource: "error"}) })
	}
	callers.Wait()
	if allowed.Load() != 100 {
		t.Errorf("%d passed, want 100", allowed.Load())
	}
}

func TestABatchWhoseReplyWouldNotFitChargesEachCheckOnce(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t, func(o *server.Options) { o.MaxPayload = 16 << 10 })
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: broker.Connect(), Policy: []byte(rules), Ready: ready}})
	})
	weir := newClient(t, broker.Connect(), longTimeout)
	var callers sync.WaitGroup
	for i := range 300 {
		callers.Go(func() {
			if d := expectAllowed(t, weir, subjects.Check{Resource: "call", User: fmt.Sprint(i), Headers: true}); d.Remaining != 99 {
				t.Errorf("%d remain after one check", d.Remaining)
			}
		})
	}
	callers.Wait()
}

func TestSettlingReplacesTheEstimateOnce(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules).Client
	check := subjects.Check{Resource: "ai", User: "ada", Units: map[string]int64{"tokens": 400}}
	ctx, cancel := context.WithCancel(t.Context())
	reservation, err := weir.Reserve(ctx, check)
	testenv.Must(t, err)

	cancel()
	check.Units["tokens"] = 1
	testenv.Must(t, reservation.Settle(ctx, client.Usage{Units: map[string]int64{"tokens": 150}}))
	testenv.Must(t, reservation.Settle(ctx, client.Usage{Units: map[string]int64{"tokens": 0}}))
	if left := remaining(t, weir, check); left != 850 {
		t.Errorf("%d tokens are left, want 850", left)
	}
	wantCode(t, reservation.Settle(ctx, client.Usage{Units: map[string]int64{"rows": 1}}), subjects.BadRequest)
}

func TestSettlingACostOfZeroRefundsAndWhatWasNeverChargedIsNoError(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules).Client
	for _, check := range []subjects.Check{call, {Resource: "no rule"}, {Resource: "call", User: "ada", Cost: 101}} {
		reservation, err := weir.Reserve(t.Context(), check)
		testenv.Must(t, err)
		testenv.Must(t, reservation.Settle(t.Context(), client.Usage{Cost: new(int64(0))}))
	}
	if left := remaining(t, weir, call); left != 100 {
		t.Errorf("%d are left, want 100", left)
	}
}

func TestABroadcastIsChargedOnceHoweverOftenItIsSent(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	notifications, err := weir.NATS.SubscribeSync(subjects.Notify("slovan", "bo"))
	testenv.Must(t, err)
	broadcast := subjects.Broadcast{
		Check:      subjects.Check{User: "ada", Tenant: "slovan", ID: "match-1"},
		Recipients: []string{"bo", "cy"},
		Payload:    json.RawMessage(`"` + strings.Repeat("<", 60<<10) + `"`),
	}
	for _, repeat := range []bool{false, true} {
		d, err := weir.Client.Broadcast(t.Context(), broadcast)
		if err != nil || !d.Allowed || d.Recipients != 2 || d.Duplicate != repeat {
			t.Fatalf("got %+v, %v", d, err)
		}
	}
	_, err = notifications.NextMsg(testenv.Patience)
	testenv.Must(t, err)
	if left := remaining(t, weir.Client, subjects.Check{Resource: "broadcast.send", User: "ada"}); left != 59 {
		t.Errorf("%d are left, want 59", left)
	}
	broadcast.Payload = json.RawMessage("{")
	_, err = weir.Client.Broadcast(t.Context(), broadcast)
	wantCode(t, err, subjects.BadRequest)
}

// recordSleeps makes a client's sleeping pass no real time.
func recordSleeps(weir *client.Client, advance func(time.Duration)) *[]time.Duration {
	var sleeps []time.Duration
	weir.SleepWith(func(_ context.Context, wait time.Duration) error {
		if wait > 0 {
			sleeps = append(sleeps, wait)
			advance(wait)
		}
		return nil
	})
	return &sleeps
}

func TestWait(t *testing.T) {
	t.Parallel()
	spend := func(cost int64) subjects.Check { return subjects.Check{Resource: "call", User: "ada", Cost: cost} }
	paced := subjects.Check{Resource: "paced"}
	for name, c := range map[string]struct {
		earlier, check subjects.Check
		deadline       time.Duration
		reason         subjects.Reason
		sleeps         []time.Duration
	}{
		"goes at once with 10% left":          {earlier: spend(89), check: call},
		"slows down under 10%":                {earlier: spend(90), check: call, sleeps: []time.Duration{5 * time.Second}},
		"does not slow down past its time":    {earlier: spend(90), check: call, deadline: 9 * time.Second},
		"sleeps for the retry time":           {earlier: spend(100), check: call, sleeps: []time.Duration{time.Minute}},
		"sleeps for a leaky bucket's delay":   {earlier: paced, check: paced, sleeps: []time.Duration{500 * time.Millisecond}},
		"gives up on a wait past its time":    {earlier: spend(100), check: call, deadline: 50 * time.Second, reason: subjects.Limited},
		"gives up on what can never fit":      {earlier: call, check: spend(101), reason: subjects.OverCapacity},
		"gives up on what is not in the plan": {earlier: call, check: subjects.Check{Resource: "paid"}, reason: subjects.NotInPlan},
		"gives up on what is forbidden":       {earlier: call, check: subjects.Check{Resource: "admin"}, reason: subjects.Forbidden},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			service := limitertest.Start(t, rules)
			service.Advance(max(0, time.Since(service.Now())) + time.Hour) // Resets are then in the future.
			weir := newClient(t, service.NATS, client.Config{Timeout: time.Hour, Attempts: 1})
			sleeps := recordSleeps(weir, service.Advance)
			expectAllowed(t, weir, c.earlier)
			ctx, cancel := context.WithTimeout(t.Context(), cmp.Or(c.deadline, time.Hour))
			defer cancel()
			d, err := weir.Wait(ctx, c.check)
			if err != nil || d.Reason != c.reason || !slices.Equal(*sleeps, c.sleeps) {
				t.Errorf("got %+v, %v after sleeping %v; want %q after %v", d, err, *sleeps, c.reason, c.sleeps)
			}
		})
	}
}

func TestWaitBacksOffWithoutAnExactRetryTime(t *testing.T) {
	t.Parallel()
	weir := newClient(t, answerWith(t, `{"allowed":false,"reason":"overloaded","retry_after_ms":100}`), client.Config{Timeout: time.Hour, Attempts: 4})
	sleeps := recordSleeps(weir, func(time.Duration) {})
	if d, err := weir.Wait(t.Context(), call); err != nil || d.Reason != subjects.Overloaded || len(*sleeps) != 3 {
		t.Fatalf("got %+v, %v after sleeping %v", d, err, *sleeps)
	}
	for i, wait := range *sleeps {
		if least := time.Second << i; wait < least || wait > least*3/2 {
			t.Errorf("wait %d is %v", i+1, wait)
		}
	}
}

// BenchmarkCheck compares the client with one request per check, with 256 callers on one connection.
func BenchmarkCheck(b *testing.B) {
	weir := limitertest.Start(b, "rules: [{name: wide, per: [user], limit: 1000000000/minute}]")
	for _, way := range []string{"client", "plain"} {
		ask := weir.Client.Check
		if way == "plain" {
			ask = func(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
				return rpc.Call[subjects.Decision](ctx, weir.NATS, subjects.CheckSubject, check)
			}
		}
		b.Run(way, func(b *testing.B) {
			b.ReportAllocs()
			sent := weir.NATS.Stats().OutMsgs
			b.SetParallelism(max(1, 256/runtime.GOMAXPROCS(0)))
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					if d, err := ask(context.Background(), call); err != nil || !d.Allowed || d.Degraded {
						b.Errorf("got %+v, %v", d, err)
					}
				}
			})
			b.ReportMetric(float64(b.N)/float64(weir.NATS.Stats().OutMsgs-sent), "checks/message")
		})
	}
}

func TestUsageNeedsNoResource(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules).Client
	expectAllowed(t, weir, call)
	usage, err := weir.Usage(t.Context(), subjects.Check{User: call.User})
	if err != nil || len(usage) != 3 || usage[0].Rule != "calls" || usage[0].Used != 1 || *usage[0].Remaining != 99 {
		t.Errorf("got %+v, %v", usage, err)
	}
	_, err = weir.Usage(t.Context(), subjects.Check{})
	wantCode(t, err, subjects.BadRequest)
}
