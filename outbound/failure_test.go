package outbound_test

import (
	"context"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

var workerOf = flag.String("worker-of", "", "run as a worker on this NATS, so that a test can kill it")

const killedWorkersQueue = "queues: {webhooks: {rate: 10/second}}"

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "12") // These tests mostly wait. The command line can still overrule it.
	flag.Parse()
	if *workerOf == "" {
		testenv.RunAndFindLeaks(m)
	}
	nc, err := broker.Connect(*workerOf, broker.Access{}, zap.NewNop())
	if err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), 2*testenv.Patience)
		// On a slow machine, one webhook may meet all four of the receiver's failures.
		policy := policyWith(killedWorkersQueue, "retry: [1s, 1s, 1s, 1s]", "timeout: 1h")
		err = outbound.Run(ctx, outbound.Config{Env: role.Env{NATS: nc, Policy: policy, Ready: func() { fmt.Println("ready") }}})
		cancel()
	}
	fmt.Println(err)
	os.Exit(1)
}

func TestKilledWorkerLosesNothing(t *testing.T) {
	s, release := newTestbed(t), make(chan struct{})
	program, err := os.Executable()
	testenv.Must(t, err)
	victim := testenv.Start(t, program, "-worker-of", s.url)
	testenv.Eventually(t, "the worker", func() bool { return strings.Contains(victim.Output(), "ready") })

	// It dies with webhooks in flight, waiting for a retry, and not yet tried.
	hanging, flaky, steady := newReceiver(t, answeringAfter(t, release)), newReceiver(t, failingFirst(4, 500, "")), newReceiver(t, nil)
	s.sendMany(subjects.Webhook{Tenant: "a", URL: hanging.URL}, "m", 3)
	s.sendMany(subjects.Webhook{Tenant: "b", URL: flaky.URL}, "m", 4)
	sent := s.sendMany(subjects.Webhook{Tenant: "c", URL: steady.URL}, "m", 40)
	hanging.await(3)
	flaky.await(4)
	victim.Kill()
	close(release)

	s.startWorker(killedWorkersQueue)
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "those in flight, twice", slices.Sorted(slices.Values(ids(hanging.all()))), []string{"m0", "m0", "m1", "m1", "m2", "m2"})
	expectEqual(t, "those that failed, again", slices.Compact(slices.Sorted(slices.Values(ids(flaky.all()[4:])))), sent[:4])
	steady.awaitEach(sent)
	expectPaced(t, steady.all(), 100*time.Millisecond)
}

func TestStalledWorkerStopsAndAnotherTakesOver(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	link := testenv.StartLink(t, s.server.Address)
	const rate = "queues: {webhooks: {rate: 150/minute}}"
	stalled := s.run(outbound.Run, outbound.Config{Env: role.Env{NATS: testenv.Connect(t, "nats://"+link.Address), Policy: policyWith(rate)}})
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 14)
	rec.await(2)
	link.Stall()
	other := s.startWorker(rate)
	testenv.Eventually(t, "the leases to lapse", func() bool { return other.metric("weir_webhook_shards") == 32 })
	rec.await(min(rec.count()+2, len(sent)))
	link.Resume()

	rec.awaitEach(sent)
	expectPaced(t, rec.all(), 400*time.Millisecond)
	testenv.Eventually(t, "the shards to be shared again", func() bool {
		a, b := stalled.metric("weir_webhook_shards"), other.metric("weir_webhook_shards")
		return a > 0 && b > 0 && a+b == 32
	})
}

func TestNoBurstAfterANATSOutage(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 150/minute}}")
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 10)
	rec.await(2)
	s.server.Stop()
	time.Sleep(3 * time.Second) // The outage lasts for several gaps, which must not be made up afterwards.
	s.server.Start()
	s.awaitCounts(admin.Counts{})
	expectOrder(t, rec.all(), sent)
	expectPaced(t, rec.all(), 400*time.Millisecond)
}

func TestBothRolesWorkWhileRedisHangs(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	link := testenv.StartLink(t, testenv.StartRedis(t).Address)
	link.Stall()
	s.startLimiter(limiter.Config{Redis: limiter.Redis{URL: "redis://" + link.Address}})
	s.startWorker()
	s.run(outbound.RunBroadcast, outbound.Config{})

	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 4)
	first, again := s.broadcast(toFans("b1", 5)), s.broadcast(toFans("b1", 5))
	if !first.Allowed || !first.Degraded || first.Duplicate || !again.Duplicate {
		t.Errorf("first %+v, again %+v", first, again)
	}
	s.expectNotifications(5)
	expectPaced(t, rec.await(4), 600*time.Millisecond)
}

func TestWebhookWhoseNoticeWasLostIsFound(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fastQueue)
	stored := fmt.Sprintf(`1 {"id":"m","url":%q,"accepted":"2027-01-04T00:00:00Z"}`+"\nbody", rec.URL)
	_, err := s.js.Publish(t.Context(), "ratelimit.v1.internal.webhook.pending.webhooks.a", []byte(stored))
	testenv.Must(t, err)
	expectEqual(t, "body", string(rec.await(1)[0].body), "body")
}

func TestWebhooksWorkAfterNATSComesBackEmpty(t *testing.T) {
	s, release := newTestbed(t), make(chan struct{})
	s.startWorker("queues: {webhooks: {rate: 200/second}, paused: {rate: 0/second}}", "retry: [1ms]", "timeout: 1h")
	slow, rec := newReceiver(t, answeringAfter(t, release)), newReceiver(t, failingFirst(2, 500, ""))
	s.send(subjects.Webhook{Tenant: "a", URL: slow.URL})
	slow.await(1)
	s.server.RestartEmpty()

	// The attempt from before now ends, and must not delete a new webhook in place of its own.
	s.send(subjects.Webhook{Tenant: "b", URL: rec.URL, ID: "kept", Queue: "paused"})
	close(release)
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "fails"})
	s.awaitCounts(admin.Counts{Pending: 1, Dead: 1})
	s.change(overrides.Limit, overrides.Setting{Tenant: "b", Rule: "paused", Limit: "1/second"})
	got := rec.await(3)
	expectEqual(t, "sent", ids(got), []string{"fails", "fails", "kept"})
	testenv.Must(t, s.secret(admin.SecretRequest{Tenant: "a"}).Verify(got[0].body, got[0].request.Header))
}

func TestBothRolesOutliveANodeOfACluster(t *testing.T) {
	t.Parallel()
	nodes, rec := testenv.StartNATSCluster(t), newReceiver(t, nil)
	s := testbedAt(t, testenv.URLs(nodes))
	s.startLimiter(limiter.Config{Env: role.Env{Replicas: 3}})
	for range 2 {
		s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith("queues: {webhooks: {rate: 5/second}}"), Replicas: 3}})
	}
	s.run(outbound.RunBroadcast, outbound.Config{Env: role.Env{Replicas: 3}})
	hook := subjects.Webhook{Tenant: "a", URL: rec.URL}
	sent := s.sendMany(hook, "before", 20)
	s.broadcast(toFans("before", 100))
	rec.await(3)

	testenv.Eventually(t, "the queue's leader, to stop it", func() bool {
		leader := slices.IndexFunc(nodes, func(node *testenv.NATS) bool { return node.Leads("WEIR_WEBHOOKS_webhooks") })
		if leader >= 0 {
			nodes[leader].Stop()
		}
		return leader >= 0
	})
	sent = append(sent, s.sendMany(hook, "after", 5)...)
	s.broadcast(toFans("after", 100))
	rec.awaitEach(sent)
	expectPaced(t, rec.all(), 200*time.Millisecond)
	s.awaitCounts(admin.Counts{})
	s.expectNotifications(200)
}

// Older clusters keep the id of a message that they refused, and answer its resend in these two ways.
func TestWebhookThatNATSDidNotStoreIsNoDuplicate(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fastQueue)
	s.reconfigure("WEIR_WEBHOOKS_webhooks", func(c *jetstream.StreamConfig) { c.Subjects = []string{"elsewhere"} })
	for tenant, answer := range map[string]string{
		"a": `{"stream":"WEIR_WEBHOOKS_webhooks","seq":0,"duplicate":true}`,
		"b": `{"error":{"code":409,"err_code":10158,"description":"duplicate message id is in process"},"stream":"WEIR_WEBHOOKS_webhooks","seq":0}`,
	} {
		_, err := s.nc.Subscribe("ratelimit.v1.internal.webhook.pending.webhooks."+tenant, func(msg *nats.Msg) { _ = msg.Respond([]byte(answer)) })
		testenv.Must(t, err)
		queued, err := webhook.Publisher{NATS: s.nc, Patience: -1}.Send(t.Context(), subjects.Webhook{Tenant: tenant, ID: "m", URL: rec.URL, Body: "x"})
		if code(err) != subjects.Unavailable || !strings.Contains(err.Error(), "2.12.15") {
			t.Errorf("after %s: %+v, %v", answer, queued, err)
		}
	}
}

func TestRoleThatCannotStoreSaysSoAndRecovers(t *testing.T) {
	for stream, run := range map[string]func(context.Context, outbound.Config) error{
		"WEIR_WEBHOOK_LEASES": outbound.Run, "WEIR_BROADCAST_RECEIPTS": outbound.RunBroadcast,
	} {
		t.Run(stream, func(t *testing.T) {
			s := newTestbed(t)
			var problem atomic.Value
			awaitProblem := func(want string) {
				testenv.Eventually(t, "the problem "+want, func() bool { return strings.Contains(fmt.Sprint(problem.Load()), want) })
			}
			s.run(run, outbound.Config{Env: role.Env{Health: func(err error) { problem.Store(fmt.Sprint("is ", err)) }}})
			var original []string
			s.reconfigure(stream, func(c *jetstream.StreamConfig) { original, c.Subjects = c.Subjects, []string{"elsewhere"} })
			awaitProblem("writing to JetStream: stream " + stream)
			s.reconfigure(stream, func(c *jetstream.StreamConfig) { c.Subjects = original })
			awaitProblem("is <nil>")
		})
	}
}
