package limiter_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/subjects"
)

func TestMain(m *testing.M) {
	testenv.RunAndFindLeaks(m)
}

// deployment is NATS, perhaps Redis, and replicas that share a clock.
type deployment struct {
	t      *testing.T
	server *testenv.NATS
	nc     *nats.Conn
	clock  *testenv.Clock
	config limiter.Config
	// metrics and stops have an entry for each replica.
	metrics []*prometheus.Registry
	stops   []func()
}

type option func(*deployment)

// onRedis has a time-out that a loaded machine does not reach.
func onRedis(url string) option {
	return func(d *deployment) { d.config.Redis = limiter.Redis{URL: url, Timeout: testenv.Patience} }
}

// onCluster spreads the keys over three masters, so that nearly every check spans partitions.
func onCluster(d *deployment) {
	d.config.Redis = limiter.Redis{URL: testenv.StartRedisCluster(d.t)[0].URL, Mode: "cluster", Partitions: 16, Timeout: testenv.Patience}
}

// onEveryStore runs a test on a cluster too.
func onEveryStore(t *testing.T, policy string, test func(*testing.T, *deployment)) {
	onBothStores(t, policy, test)
	t.Run("cluster", func(t *testing.T) { test(t, deploy(t, policy, onCluster)) })
}

// deploy starts one replica. An empty policy is the platform preset.
func deploy(t *testing.T, policy string, options ...option) *deployment {
	t.Helper()
	d := &deployment{t: t, clock: new(testenv.Clock)}
	d.config.Tick = 100 * time.Millisecond
	if d.config.Now = d.clock.Now; policy != "" {
		d.config.Policy = []byte(policy)
	}
	for _, apply := range options {
		apply(d)
	}
	if d.server == nil {
		d.server = testenv.StartNATS(t)
	}
	d.nc = d.server.Connect()
	d.addReplica()
	return d
}

// onBothStores runs a test on memory and on Redis.
func onBothStores(t *testing.T, policy string, test func(*testing.T, *deployment)) {
	t.Parallel()
	t.Run("memory", func(t *testing.T) { test(t, deploy(t, policy)) })
	t.Run("redis", func(t *testing.T) { test(t, deploy(t, policy, onRedis(testenv.StartRedis(t).URL))) })
}

func (d *deployment) addReplica() {
	d.t.Helper()
	cfg, registry := d.config, prometheus.NewRegistry()
	cfg.NATS, cfg.Metrics = d.server.Connect(), registry
	d.metrics = append(d.metrics, registry)
	d.stops = append(d.stops, testenv.Run(d.t, func(ctx context.Context, ready func()) error {
		cfg.Ready = ready
		return limiter.Run(ctx, cfg)
	}))
}

func (d *deployment) at(elapsed time.Duration) { d.clock.Set(testenv.Epoch.Add(elapsed)) }

// send returns the reply to a request on a subject after the common prefix.
func (d *deployment) send(subject, request string) string {
	d.t.Helper()
	reply, err := d.nc.Request(subjects.Prefix+subject, []byte(request), testenv.Patience)
	testenv.Must(d.t, err)
	return string(reply.Data)
}

// publish sends requests without waiting, and returns where their replies arrive.
func (d *deployment) publish(subject string, count int, request func(i int) string) *nats.Subscription {
	d.t.Helper()
	inbox, err := d.nc.SubscribeSync(d.nc.NewInbox())
	testenv.Must(d.t, err)
	for i := range count {
		testenv.Must(d.t, d.nc.PublishRequest(subject, inbox.Subject, []byte(request(i))))
	}
	testenv.Must(d.t, d.nc.Flush())
	return inbox
}

func (d *deployment) next(inbox *nats.Subscription) string {
	d.t.Helper()
	reply, err := inbox.NextMsg(testenv.Patience)
	testenv.Must(d.t, err)
	return string(reply.Data)
}

// expect fails unless the reply holds every piece.
func (d *deployment) expect(subject, request string, pieces ...string) {
	d.t.Helper()
	reply := d.send(subject, request)
	for _, piece := range pieces {
		if !strings.Contains(reply, piece) {
			d.t.Fatalf("%s %.200s\n got %.600s\nwant %s", subject, request, reply, piece)
		}
	}
}

const (
	allowed  = `{"allowed":true`
	refused  = `{"allowed":false`
	degraded = `"degraded":true`
)

func (d *deployment) admit(times int, check string) {
	d.t.Helper()
	for range times {
		d.expect("check", check, allowed)
	}
}

func (d *deployment) decide(subject, check string) (decision subjects.Decision) {
	d.t.Helper()
	reply := d.send(subject, check)
	if err := json.Unmarshal([]byte(reply), &decision); err != nil || decision.Resource == "" {
		d.t.Fatalf("%s got %s", check, reply)
	}
	return decision
}

// race sends checks at once, and returns how many were admitted. One that is shed is sent again.
func (d *deployment) race(count int, check func(i int) string) int {
	d.t.Helper()
	var admitted atomic.Int64
	var callers sync.WaitGroup
	for i := range count {
		callers.Go(func() {
			reply := `"overloaded"`
			for strings.Contains(reply, `"overloaded"`) {
				msg, err := d.nc.Request(subjects.CheckSubject, []byte(check(i)), testenv.Patience)
				if err != nil {
					d.t.Error(err)
					return
				}
				reply = string(msg.Data)
			}
			if strings.HasPrefix(reply, allowed) {
				admitted.Add(1)
			}
		})
	}
	callers.Wait()
	return int(admitted.Load())
}

// eventually waits until 25 replies in a row for each replica hold the piece. NATS picks a replica at
// random, so by then each of them has very likely given such a reply.
func (d *deployment) eventually(subject, request, piece string) {
	d.t.Helper()
	running := 0
	testenv.Eventually(d.t, piece, func() bool {
		for ; running < 25*len(d.stops); running++ {
			reply, err := d.nc.Request(subjects.Prefix+subject, []byte(request), time.Second)
			if err != nil || !strings.Contains(string(reply.Data), piece) {
				running = 0
				return false
			}
		}
		return true
	})
}

// events reads what the stream holds of one type, without ids and times.
func (d *deployment) events(kind events.Type) []events.Event {
	d.t.Helper()
	all := d.timedEvents(kind)
	for i := range all {
		all[i].ID, all[i].Time = "", time.Time{}
	}
	return all
}

// timedEvents reads what the stream holds of one type.
func (d *deployment) timedEvents(kind events.Type) (all []events.Event) {
	d.t.Helper()
	js, _ := jetstream.New(d.nc)
	stream, err := js.Stream(d.t.Context(), events.StreamName)
	for next := uint64(1); err == nil; {
		var msg *jetstream.RawStreamMsg
		if msg, err = stream.GetMsg(d.t.Context(), next, jetstream.WithGetMsgSubject(kind.Subject())); err == nil {
			var event events.Event
			testenv.Must(d.t, json.Unmarshal(msg.Data, &event))
			all, next = append(all, event), msg.Sequence+1
		}
	}
	return all
}

// totals stops the replicas, and adds up the counts of equal events.
func (d *deployment) totals(kind events.Type) map[events.Event]int64 {
	d.t.Helper()
	d.stop()
	totals := map[events.Event]int64{}
	for _, event := range d.events(kind) {
		count := event.Count
		event.Count, event.Type = 0, ""
		totals[event] += count
	}
	return totals
}

func (d *deployment) stop() {
	for _, stop := range d.stops {
		stop()
	}
}

// scrape is the first replica's metrics as text.
func (d *deployment) scrape() string {
	families, err := d.metrics[0].Gather()
	testenv.Must(d.t, err)
	var text strings.Builder
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&text, family)
		testenv.Must(d.t, err)
	}
	return text.String()
}

func (d *deployment) expectMetrics(lines ...string) {
	d.t.Helper()
	for _, line := range lines {
		if !strings.Contains(d.scrape(), line+"\n") {
			d.t.Errorf("no metric %s in:\n%s", line, d.scrape())
		}
	}
}

func batchOf(count int, check string) string {
	return "[" + strings.TrimSuffix(strings.Repeat(check+",", count), ",") + "]"
}

func settle(check, amounts string) string { return fmt.Sprintf(`{"check":%s,%s}`, check, amounts) }
