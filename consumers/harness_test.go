package consumers_test

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/subjects"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, for events to be published and pages to be sent. A -parallel flag overrides this.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	logging.Disable() // The Redis client would log every failed dial.
	testenv.RunAndFindLeaks(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

// deployment is a NATS server, and roles that share a policy and a clock.
type deployment struct {
	t        *testing.T
	server   *testenv.NATS
	urls     string
	replicas int
	nc       *nats.Conn
	js       jetstream.JetStream
	policy   []byte
	clock    testenv.Clock
	now      func() time.Time

	markers     int
	alertsRoles []*replica
}

// deploy starts NATS alone. The policy is what it adds to the platform preset.
func deploy(t *testing.T, policy string) *deployment {
	t.Helper()
	server := testenv.StartNATS(t)
	d := deployOn(t, server.URL, policy)
	d.server = server
	return d
}

func deployOn(t *testing.T, urls, policy string) *deployment {
	t.Helper()
	d := &deployment{t: t, urls: urls, policy: []byte("extends: platform\n" + policy)}
	d.nc, d.now = d.connect(), d.clock.Now
	d.js, _ = jetstream.New(d.nc)
	return d
}

func (d *deployment) connect() *nats.Conn { return testenv.Connect(d.t, d.urls) }

// useRealTime makes the clock run. It can still be advanced.
func (d *deployment) useRealTime() {
	d.now = func() time.Time { return time.Now().Add(d.clock.Now().Sub(testenv.Epoch)) }
}

// role is one running consumer.
type replica struct {
	t       *testing.T
	stop    func()
	metrics *prometheus.Registry
	logger  *zap.Logger
	logs    *observer.ObservedLogs
}

func newRole(t *testing.T) *replica {
	core, logs := observer.New(zap.InfoLevel)
	return &replica{t: t, metrics: prometheus.NewRegistry(), logger: zap.New(core), logs: logs}
}

func (r *replica) scrape() string {
	families, err := r.metrics.Gather()
	testenv.Must(r.t, err)
	var text strings.Builder
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&text, family)
		testenv.Must(r.t, err)
	}
	return text.String()
}

func (r *replica) awaitMetric(line string) {
	r.t.Helper()
	poll(r.t, line, func() bool { return strings.Contains(r.scrape(), "\n"+line+"\n") })
}

func (d *deployment) startLimiter(redis limiter.Redis) (stop func()) {
	d.t.Helper()
	nc := d.connect()
	return testenv.Run(d.t, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: nc, Policy: d.policy, Replicas: d.replicas, Now: d.now, Ready: ready}, Redis: redis})
	})
}

var inMemory limiter.Redis

// awaitLimiter waits until both the limiter and the test have reconnected to NATS.
func (d *deployment) awaitLimiter() {
	d.t.Helper()
	testenv.Eventually(d.t, "the limiter", func() bool {
		_, err := d.nc.Request(subjects.PeekSubject, []byte(`{"resource":"r"}`), time.Second)
		return err == nil
	})
}

func ask[Reply any](d *deployment, subject string, request any) Reply {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(d.t.Context(), testenv.Patience)
	defer cancel()
	reply, err := rpc.Call[Reply](ctx, d.nc, subject, request)
	testenv.Must(d.t, err)
	return reply
}

// decide sends checks in batches, and counts the refusals. A batch that is shed is sent again.
func (d *deployment) decide(checks []subjects.Check) (refused int) {
	d.t.Helper()
	for batch := range slices.Chunk(checks, 500) {
		var shed []subjects.Check
		for i, decision := range ask[[]subjects.Decision](d, subjects.BatchSubject, batch) {
			switch {
			case decision.Resource == "":
				d.t.Fatalf("%+v got no decision", batch[i])
			case decision.Reason == subjects.Overloaded:
				shed = append(shed, batch[i])
			case !decision.Allowed:
				refused++
			}
		}
		refused += d.decide(shed)
	}
	return refused
}

// send repeats a check, and fails unless so many of them are refused.
func (d *deployment) send(times int, check subjects.Check, wantRefused int) {
	d.t.Helper()
	if refused := d.decide(slices.Repeat([]subjects.Check{check}, times)); refused != wantRefused {
		d.t.Fatalf("%d of %d were refused, want %d: %+v", refused, times, wantRefused, check)
	}
}

// comment is a check of which the platform preset admits 10 a minute.
func comment(user string) subjects.Check {
	return subjects.Check{Resource: "mcp.tool.create_comment", User: user, Tenant: "slovan"}
}

// hit has a user refused so many times, by asking for more than ever fits.
func (d *deployment) hit(times int, user string) {
	d.t.Helper()
	check := comment(user)
	check.Cost = 11
	d.send(times, check, times)
}

// publish stores a message as another publisher might, with no id for NATS to know it by.
func (d *deployment) publish(kind events.Type, data string) {
	d.t.Helper()
	testenv.Eventually(d.t, "the event stream", func() bool {
		_, err := d.js.Stream(d.t.Context(), events.StreamName)
		return err == nil
	})
	_, err := d.js.Publish(d.t.Context(), kind.Subject(), []byte(data))
	testenv.Must(d.t, err)
}

func hitEvent(id string, at time.Time, user string) string {
	data, _ := json.Marshal(events.Event{ID: id, Type: events.Hit, Time: at, Count: 1, Resource: "r", User: user, Principal: "user:" + user})
	return string(data)
}

// stored is every message of a stream.
func (d *deployment) stored(name string) (all []*jetstream.RawStreamMsg) {
	d.t.Helper()
	stream, err := d.js.Stream(d.t.Context(), name)
	testenv.Must(d.t, err)
	for sequence := range stream.CachedInfo().State.LastSeq {
		msg, err := stream.GetMsg(d.t.Context(), sequence+1)
		testenv.Must(d.t, err)
		all = append(all, msg)
	}
	return all
}

// poll is testenv.Eventually for a condition that is costly to test.
func poll(t *testing.T, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, what, func() bool {
		held := holds()
		if !held {
			time.Sleep(150 * time.Millisecond)
		}
		return held
	})
}

func expectEqual[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got:\n%v\nwant:\n%v", got, want)
	}
}

func expectIn(t *testing.T, text string, pieces ...string) {
	t.Helper()
	for _, piece := range pieces {
		if !strings.Contains(text, piece) {
			t.Errorf("no %s in:\n%s", piece, text)
		}
	}
}

func numbered(prefix string, i int) string { return fmt.Sprintf("%s%04d", prefix, i) }

// expectGolden compares with a stored format. Such a file is never edited: a new format gets a new one.
func expectGolden(t *testing.T, name, got string) {
	t.Helper()
	want, err := os.ReadFile(filepath.Join("testdata", name))
	testenv.Must(t, err)
	expectEqual(t, got, string(want))
}
