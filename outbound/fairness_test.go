package outbound_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

// largeBody is a hundredth of a small stream.
var largeBody = strings.Repeat("x", 10<<10)

// makeSmall has a role create its streams, and then limits one of them to 1 MiB.
func (s *testbed) makeSmall(creator *worker, stream string) {
	s.t.Helper()
	creator.stop()
	s.reconfigure(stream, func(c *jetstream.StreamConfig) { c.MaxBytes = 1 << 20 })
}

// awaitFull waits until a role tells on-call that a stream is full, and that the greedy tenant is the cause.
func (s *testbed) awaitFull(stream string) {
	s.t.Helper()
	sub, err := s.nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(s.t, err)
	testenv.Eventually(s.t, "a report that "+stream+" is full", func() bool {
		msg, err := sub.NextMsg(testenv.Patience)
		testenv.Must(s.t, err)
		beat, err := role.DecodeHeartbeat(msg.Data)
		testenv.Must(s.t, err)
		return len(beat.Full) == 1 && beat.Full[0].What == stream && beat.Full[0].Holder == "tenant greedy"
	})
}

func TestOnlyTheTenantThatFillsAQueueIsRefused(t *testing.T) {
	s, rec, settings := newTestbed(t), newReceiver(t, nil), fmt.Sprintf(pausedQueues, 100_000)
	s.makeSmall(s.startWorker(settings), "WEIR_WEBHOOKS_webhooks")
	w := s.startWorker(settings)
	greedy, modest := subjects.Webhook{Tenant: "greedy", URL: rec.URL, Body: largeBody}, subjects.Webhook{Tenant: "modest", URL: rec.URL}
	s.sendMany(modest, "before", 150)
	s.sendMany(greedy, "m", 1)
	taken := 1 + s.sendUntilFull(greedy)
	if taken < 65 || taken > 80 {
		t.Errorf("the tenant could queue %d hundredths of the stream", taken)
	}
	s.sendMany(modest, "after", 150)
	s.awaitFull("WEIR_WEBHOOKS_webhooks")

	// A new worker has seen none of this, and must tell the two apart all the same.
	w.stop()
	w = s.startWorker(settings)
	testenv.Eventually(t, "a count", func() bool { return w.metric("weir_webhook_backlog", "pending") == float64(300+taken) })
	s.sendMany(modest, "restarted", 5)
	greedy.ID = "m0"
	expectEqual(t, "a repeat is a duplicate", s.send(greedy).Duplicate, true)
	greedy.ID = "refused"
	expectEqual(t, "room for the greedy tenant", s.sendUntilFull(greedy), 0)
	must[admin.Purged](s, admin.PurgeWebhooks.Subject, admin.PurgeRequest{All: true, Backlog: true})
	testenv.Eventually(t, "room after the purge", func() bool {
		queued, err := s.try(greedy)
		expectEqual(t, "the refused webhook is a duplicate", queued.Duplicate, false)
		return err == nil
	})
}

func TestOnlyTheBucketThatFillsTheRetriesWaits(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, answering(http.StatusUnprocessableEntity))
	s.makeSmall(s.startWorker(), "WEIR_WEBHOOK_RETRIES")
	w := s.startWorker(fastQueue, "retry: [1h]")
	for i := range 110 {
		s.send(subjects.Webhook{Tenant: "greedy", URL: rec.URL, Body: largeBody})
		// The worker counts a retry once it is stored, so these must not all be in flight at once.
		rec.await(min(i+1, 70))
		testenv.Eventually(t, "the attempt to end", func() bool { return w.metric("weir_webhook_in_flight") == 0 })
	}
	s.awaitFull("WEIR_WEBHOOK_RETRIES")
	rec.awaitEach(s.sendMany(subjects.Webhook{Tenant: "modest", URL: rec.URL}, "m", 120))
	if total := s.queues().Total; total.Pending < 10 || total.Dead > 0 {
		t.Errorf("the queues hold %s", total)
	}
	testenv.Eventually(t, "the age of the waiting backlog", func() bool { return w.metric("weir_webhook_oldest_seconds", "webhooks") > 1 })
	s.reconfigure("WEIR_WEBHOOK_RETRIES", func(c *jetstream.StreamConfig) { c.MaxBytes = 1 << 30 })
	s.awaitCounts(admin.Counts{Retrying: 230})
}

func TestTheTenantWithTheMostDeadLettersLosesItsOldest(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, nil), new(testenv.Clock)
	s.makeSmall(s.startWorker(), "WEIR_WEBHOOK_DEAD")
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fmt.Sprintf(pausedQueues, 1000)), Now: clock.Now}})
	expire := func(hook subjects.Webhook, count int) {
		hook.URL, hook.TTLMS = rec.URL, 1
		s.sendMany(hook, "m", count)
		clock.Advance(time.Second)
		testenv.Eventually(t, "the webhooks to expire", func() bool { return s.queues().Total.Pending == 0 })
	}
	expire(subjects.Webhook{Tenant: "modest"}, 120)
	expire(subjects.Webhook{Tenant: "greedy", Body: largeBody}, 150)

	expectEqual(t, "the modest tenant's dead letters", len(s.deadLetters("modest")), 120)
	if kept := s.deadLetters("greedy"); len(kept) < 60 || kept[len(kept)-1].ID != "m149" {
		t.Errorf("the greedy tenant keeps %d", len(kept))
	}
	s.awaitFull("WEIR_WEBHOOK_DEAD")
}

func largeBroadcastBy(tenant string, number, fans int) subjects.Broadcast {
	b := toFans(fmt.Sprint("b", number), fans)
	b.Check.Tenant, b.Payload = tenant, []byte(`"`+largeBody+`"`)
	return b
}

func TestTheTenantWithTheMostNotificationsLosesItsOldest(t *testing.T) {
	s := newTestbed(t)
	s.startLimiter(limiter.Config{})
	s.makeSmall(s.run(outbound.RunBroadcast, outbound.Config{}), notifications)
	s.run(outbound.RunBroadcast, outbound.Config{})
	s.broadcast(toFans("modest", 200))
	for i := range 15 {
		s.broadcast(largeBroadcastBy("greedy", i, 10))
	}
	s.awaitFull(notifications)
	testenv.Eventually(t, "the fan-outs to end", func() bool { return s.stored("WEIR_BROADCASTS") == 0 })
	stream, err := s.js.Stream(t.Context(), notifications)
	testenv.Must(t, err)
	info, err := stream.Info(t.Context(), jetstream.WithSubjectFilter(subjects.NotifyPrefix+"slovan.*"))
	testenv.Must(t, err)
	expectEqual(t, "the modest tenant's notifications", len(info.State.Subjects), 200)
}

func TestOnlyTheTenantThatFillsTheWaitingBroadcastsIsRefused(t *testing.T) {
	s := newTestbed(t)
	s.startLimiter(limiter.Config{Env: role.Env{Policy: []byte("rules: [{name: spaced, per: [tenant], limit: 1/minute, algorithm: leaky_bucket, queue: 200}]")}})
	s.makeSmall(s.run(outbound.RunBroadcast, outbound.Config{}), "WEIR_BROADCASTS")
	s.run(outbound.RunBroadcast, outbound.Config{})
	var err error
	for i := 0; i < 150 && err == nil; i++ {
		_, err = s.broadcastOnce(largeBroadcastBy("greedy", i, 1))
	}
	if code(err) != subjects.Unavailable || !strings.Contains(err.Error(), "too many broadcasts waiting") {
		t.Fatal(err)
	}
	_, err = s.broadcastOnce(largeBroadcastBy("modest", 0, 1))
	testenv.Must(t, err)
	s.awaitFull("WEIR_BROADCASTS")
}

func TestOneTenantCannotUseAllOfASharedMaxPending(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fmt.Sprintf(pausedQueues, 40))
	first := s.sendUntilFull(subjects.Webhook{Tenant: "greedy", URL: rec.URL, Queue: "payments"})
	s.awaitFull("WEIR_WEBHOOKS_payments")
	next := s.sendUntilFull(subjects.Webhook{Tenant: "modest", URL: rec.URL, Queue: "payments"})
	// Each gets three quarters of the free room. A periodic count that overlaps a write can miss it, and let a little more in.
	if first < 31 || first > 34 || next < (40-first)*3/4 {
		t.Errorf("of 40 places the first tenant got %d, and the next %d", first, next)
	}
}

func TestTheTenantWithTheMostReceiptsLosesItsOldest(t *testing.T) {
	const receipts = "WEIR_BROADCAST_RECEIPTS"
	s := newTestbed(t)
	s.startLimiter(limiter.Config{Env: role.Env{Policy: []byte("rules: [{name: wide, per: [tenant], limit: 1000/minute}]")}})
	s.run(outbound.RunBroadcast, outbound.Config{})
	s.broadcast(toFans("modest", 1))
	flood := func(from, to int) {
		for i := from; i < to; i++ {
			s.broadcast(largeBroadcastBy("greedy", i, 1))
		}
		testenv.Eventually(t, "the fan-outs to end", func() bool { return s.stored("WEIR_BROADCASTS") == 0 })
	}
	flood(0, 100)
	stream, err := s.js.Stream(t.Context(), receipts)
	testenv.Must(t, err)
	s.reconfigure(receipts, func(c *jetstream.StreamConfig) { c.MaxBytes = int64(stream.CachedInfo().State.Bytes) * 21 / 20 })
	testenv.Eventually(t, "room to be made", func() bool { return s.stored(receipts) < 90 })
	flood(100, 110)
	expectEqual(t, "the modest tenant's resend is a duplicate", s.broadcast(toFans("modest", 1)).Duplicate, true)
}
