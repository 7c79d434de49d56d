package outbound_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

// policyWith is the platform preset with loopback allowed, and further lines of the outbound section.
func policyWith(lines ...string) []byte {
	text := "extends: platform\noutbound:\n  allow_networks: [127.0.0.1]\n"
	for _, line := range lines {
		text += "  " + line + "\n"
	}
	return []byte(text)
}

// fastQueue is a default queue that tests need not wait for.
const fastQueue = "queues: {webhooks: {rate: 200/second}}"

// testbed is a NATS server on which a test starts roles, and a client that talks to them.
type testbed struct {
	t      testing.TB
	server *testenv.NATS
	url    string
	nc     *nats.Conn
	js     jetstream.JetStream
}

// newTestbed starts a server. It also makes the test parallel, since these tests mostly wait.
func newTestbed(t *testing.T) *testbed {
	t.Parallel()
	server := testenv.StartNATS(t)
	s := testbedAt(t, server.URL)
	s.server = server
	return s
}

func testbedAt(t testing.TB, url string) *testbed {
	nc := testenv.Connect(t, url)
	js, err := jetstream.New(nc)
	testenv.Must(t, err)
	return &testbed{t: t, url: url, nc: nc, js: js}
}

// worker is a running role.
type worker struct {
	nc      *nats.Conn
	metrics *prometheus.Registry
	stop    func()
}

func (s *testbed) run(role func(context.Context, outbound.Config) error, cfg outbound.Config) *worker {
	s.t.Helper()
	if cfg.NATS == nil {
		cfg.NATS = testenv.Connect(s.t, s.url)
	}
	w := &worker{nc: cfg.NATS, metrics: prometheus.NewRegistry()}
	w.stop = testenv.Run(s.t, func(ctx context.Context, ready func()) error {
		cfg.Metrics, cfg.Ready = w.metrics, ready
		return role(ctx, cfg)
	})
	return w
}

func (s *testbed) startWorker(lines ...string) *worker {
	s.t.Helper()
	return s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(lines...)}})
}

func (w *worker) metric(name string, values ...string) float64 {
	sum, _ := testenv.Metric(w.metrics, name, values...)
	return sum
}

func (s *testbed) try(hook subjects.Webhook) (subjects.Queued, error) {
	if hook.Payload == nil && hook.Body == "" {
		hook.Payload = []byte(`{}`)
	}
	return webhook.Publisher{NATS: s.nc, Patience: testenv.Patience}.Send(s.t.Context(), hook)
}

func (s *testbed) send(hook subjects.Webhook) subjects.Queued {
	s.t.Helper()
	queued, err := s.try(hook)
	testenv.Must(s.t, err)
	return queued
}

// sendMany queues copies with the ids prefix0, prefix1… in order, and returns those.
func (s *testbed) sendMany(hook subjects.Webhook, prefix string, count int) (ids []string) {
	s.t.Helper()
	for i := range count {
		hook.ID = fmt.Sprint(prefix, i)
		ids = append(ids, s.send(hook).ID)
	}
	return ids
}

// sendConcurrently queues webhooks as fast as Weir takes them.
func (s *testbed) sendConcurrently(count int, hook func(i int) subjects.Webhook) {
	const senders = 64
	var all sync.WaitGroup
	for sender := range senders {
		all.Go(func() {
			for i := sender; i < count; i += senders {
				if _, err := s.try(hook(i)); err != nil {
					s.t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
}

// ask sends a request until Weir is available.
func ask[Reply any](s *testbed, subject string, request any) (reply Reply, err error) {
	s.t.Helper()
	testenv.Eventually(s.t, "an answer on "+subject, func() bool {
		ctx, cancel := context.WithTimeout(s.t.Context(), 12*time.Second)
		defer cancel()
		reply, err = rpc.Call[Reply](ctx, s.nc, subject, request)
		return err == nil || (code(err) != "" && code(err) != subjects.Unavailable)
	})
	return reply, err
}

func must[Reply any](s *testbed, subject string, request any) Reply {
	s.t.Helper()
	reply, err := ask[Reply](s, subject, request)
	testenv.Must(s.t, err)
	return reply
}

func code(err error) subjects.Code {
	if answer, ok := errors.AsType[*subjects.Error](err); ok {
		return answer.Code
	}
	return ""
}

func (s *testbed) queues() admin.Queues {
	s.t.Helper()
	return must[admin.Queues](s, admin.ListQueues.Subject, admin.QueuesRequest{})
}

func (s *testbed) awaitCounts(want admin.Counts) {
	s.t.Helper()
	testenv.Eventually(s.t, want.String(), func() bool {
		time.Sleep(40 * time.Millisecond)
		return s.queues().Total == want
	})
}

func (s *testbed) awaitDead(count int64) []admin.DeadLetter {
	s.t.Helper()
	s.awaitCounts(admin.Counts{Dead: count})
	return s.deadLetters("")
}

// deadLetters lists a tenant's, or everyone's. It follows the cursor, since a slow machine ends a page early.
func (s *testbed) deadLetters(tenant string) (all []admin.DeadLetter) {
	s.t.Helper()
	var request admin.DeadRequest
	request.Tenant = tenant
	for {
		page := must[admin.DeadLetters](s, admin.ListDead.Subject, request)
		all, request.After = append(all, page.Letters...), page.Next
		if page.Next == "" {
			return all
		}
	}
}

// change stores a live change, as the limiter does for an operator.
func (s *testbed) change(kind overrides.Kind, setting overrides.Setting) {
	s.t.Helper()
	ctx, cancel := context.WithCancel(s.t.Context())
	defer cancel()
	env, err := role.Env{NATS: s.nc}.WithDefaults()
	testenv.Must(s.t, err)
	live, err := overrides.Follow(ctx, env)
	testenv.Must(s.t, err)
	testenv.Must(s.t, live.Put(ctx, overrides.Change{Kind: kind, Setting: setting}))
}

func (s *testbed) setRate(tenant, rate string) {
	s.t.Helper()
	s.change(overrides.Limit, overrides.Setting{Tenant: tenant, Rule: "webhooks", Limit: rate})
}

// read waits until a stream has count messages that fit the filter, and returns those.
func (s *testbed) read(stream, filter string, count int) (all []jetstream.Msg) {
	s.t.Helper()
	consumer, err := s.js.OrderedConsumer(s.t.Context(), stream, jetstream.OrderedConsumerConfig{FilterSubjects: []string{filter}})
	testenv.Must(s.t, err)
	messages, err := consumer.Messages()
	testenv.Must(s.t, err)
	defer messages.Stop()
	for range count {
		msg, err := messages.Next(jetstream.NextMaxWait(testenv.Patience))
		testenv.Must(s.t, err)
		all = append(all, msg)
	}
	return all
}

func (s *testbed) events(kind events.Type, count int) []events.Event {
	s.t.Helper()
	all := make([]events.Event, count)
	for i, msg := range s.read(events.StreamName, kind.Subject(), count) {
		testenv.Must(s.t, json.Unmarshal(msg.Data(), &all[i]))
	}
	return all
}

// arrival is a request that a receiver got.
type arrival struct {
	// signed is the webhook-timestamp, in whole seconds.
	at, signed time.Time
	id, path   string
	// request and body are kept only in tests, since a benchmark has too many.
	request *http.Request
	body    []byte
}

// receiver is a webhook endpoint on loopback.
type receiver struct {
	URL string

	t        testing.TB
	mu       sync.Mutex
	arrivals []arrival
}

// newReceiver answers 200 unless respond, which is told how many requests came before, does otherwise.
func newReceiver(t testing.TB, respond func(w http.ResponseWriter, r *http.Request, earlier int)) *receiver {
	rec := &receiver{t: t}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		at := time.Now()
		body, _ := io.ReadAll(r.Body)
		seconds, err := strconv.ParseInt(r.Header.Get("Webhook-Timestamp"), 10, 64)
		if err != nil {
			t.Error(err)
		}
		a := arrival{at: at, signed: time.Unix(seconds, 0), id: r.Header.Get("Webhook-Id"), path: r.URL.Path}
		if _, isTest := t.(*testing.T); isTest {
			a.request, a.body = r, body
		}
		rec.mu.Lock()
		earlier := len(rec.arrivals)
		rec.arrivals = append(rec.arrivals, a)
		rec.mu.Unlock()
		if respond != nil {
			respond(w, r, earlier)
		}
	}))
	t.Cleanup(server.Close)
	rec.URL = server.URL
	return rec
}

func answering(status int) func(http.ResponseWriter, *http.Request, int) {
	return func(w http.ResponseWriter, _ *http.Request, _ int) { w.WriteHeader(status) }
}

// answeringAfter answers once the channel is closed, or the test or the request has ended.
func answeringAfter(t testing.TB, release <-chan struct{}) func(http.ResponseWriter, *http.Request, int) {
	return func(_ http.ResponseWriter, r *http.Request, _ int) {
		select {
		case <-release:
		case <-r.Context().Done():
		case <-t.Context().Done():
		}
	}
}

func (r *receiver) all() []arrival {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.arrivals)
}

func (r *receiver) count() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.arrivals)
}

func (r *receiver) await(count int) []arrival {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(count, " requests"), func() bool { return r.count() >= count })
	return r.all()
}

// awaitEach waits until every id has arrived at least once.
func (r *receiver) awaitEach(want []string) {
	r.t.Helper()
	testenv.Eventually(r.t, "every webhook", func() bool {
		got := ids(r.all())
		return !slices.ContainsFunc(want, func(id string) bool { return !slices.Contains(got, id) })
	})
}

func ids(arrivals []arrival) (all []string) {
	for _, a := range arrivals {
		all = append(all, a.id)
	}
	return all
}

// expectPaced fails if any run of requests was quicker than the gap allows. Each one started between its
// signature and its arrival, so however late a loaded machine makes arrivals, none makes this fail.
func expectPaced(t testing.TB, arrivals []arrival, gap time.Duration) {
	t.Helper()
	const catchUp = 5 * time.Millisecond
	arrivals = slices.SortedFunc(slices.Values(arrivals), func(a, b arrival) int { return a.at.Compare(b.at) })
	for _, first := range arrivals {
		since := slices.DeleteFunc(slices.Clone(arrivals), func(a arrival) bool { return a.signed.Before(first.signed) })
		for gaps, last := range since {
			if took := last.at.Sub(first.signed); took < time.Duration(gaps)*gap-catchUp {
				t.Fatalf("%d requests up to %s took at most %v, but should be %v apart", gaps+1, last.id, took, gap)
			}
		}
	}
}

// expectOrder demands exactly these requests, signed in this order. It goes by the signature and not by
// arrival, because one request may overtake another on the way.
func expectOrder(t testing.TB, arrivals []arrival, want []string) {
	t.Helper()
	arrivals = slices.SortedFunc(slices.Values(arrivals), func(a, b arrival) int {
		if a.signed.Equal(b.signed) {
			return slices.Index(want, a.id) - slices.Index(want, b.id)
		}
		return a.signed.Compare(b.signed)
	})
	expectEqual(t, "requests in order", ids(arrivals), want)
}

func expectEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func decoded[T any](t testing.TB, data []byte) (value T) {
	t.Helper()
	testenv.Must(t, json.Unmarshal(data, &value))
	return value
}
