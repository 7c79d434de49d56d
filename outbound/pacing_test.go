package outbound_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

func TestThreeWorkersSend600msApart(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	workers := []*worker{s.startWorker(), s.startWorker(), s.startWorker()}
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 20)
	arrivals := rec.await(20)
	expectOrder(t, arrivals, sent)
	expectPaced(t, arrivals, 600*time.Millisecond)
	testenv.Eventually(t, "every worker to hold a share, and all of them every shard", func() bool {
		var shares []float64
		for _, w := range workers {
			shares = append(shares, w.metric("weir_webhook_shards"))
		}
		return slices.Min(shares) > 0 && shares[0]+shares[1]+shares[2] == 32
	})
}

func TestWorkersComingAndGoingKeepThePaceAndSendNothingTwice(t *testing.T) {
	s := newTestbed(t)
	slow := func(http.ResponseWriter, *http.Request, int) { time.Sleep(time.Second) }
	const rate = "queues: {webhooks: {rate: 150/minute}}"
	w := s.startWorker(rate)
	var (
		receivers []*receiver
		sent      []string
	)
	for tenant := range 4 {
		receivers = append(receivers, newReceiver(t, slow))
		sent = s.sendMany(subjects.Webhook{Tenant: fmt.Sprint(tenant), URL: receivers[tenant].URL}, "m", 12)
	}
	for _, after := range []int{2, 6} {
		receivers[0].await(after)
		next := s.startWorker(rate)
		w.stop()
		w = next
	}
	s.awaitCounts(admin.Counts{})
	for _, rec := range receivers {
		expectOrder(t, rec.all(), sent)
		expectPaced(t, rec.all(), 400*time.Millisecond)
	}
}

func TestHangingReceiverDelaysNoOtherTenant(t *testing.T) {
	s := newTestbed(t)
	s.startWorker("timeout: 1h")
	hanging, healthy := newReceiver(t, answeringAfter(t, nil)), newReceiver(t, nil)
	s.sendConcurrently(500, func(int) subjects.Webhook { return subjects.Webhook{Tenant: "stuck", URL: hanging.URL} })
	hanging.await(1)
	s.send(subjects.Webhook{Tenant: "other", URL: healthy.URL})
	healthy.await(1) // The stuck tenant's backlog takes five minutes to start, and an hour to end.
	s.awaitCounts(admin.Counts{Pending: 500})
}

func TestSlowReceiverGetsSeveralRequestsAtOnce(t *testing.T) {
	s, release := newTestbed(t), make(chan struct{})
	s.startWorker(fastQueue, "timeout: 1h")
	rec := newReceiver(t, answeringAfter(t, release))
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 50)
	rec.await(50)
	close(release)
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "requests", rec.count(), 50)
}

func TestSharedQueueHasOnePaceForAllTenants(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker()
	s.startWorker()
	s.sendConcurrently(200, func(i int) subjects.Webhook {
		return subjects.Webhook{Tenant: fmt.Sprint(i % 20), URL: rec.URL, Queue: " Payments"}
	})
	expectPaced(t, rec.await(200), time.Second/80)
}

func TestLiveChangesSetThePace(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: append(policyWith("queues: {webhooks: {rate: 1/hour}}"), "tiers: {premium: {multiplier: 18000}}"...)}})
	hook := subjects.Webhook{Tenant: "a", URL: rec.URL}
	s.sendMany(hook, "m", 6)
	rec.await(1) // An idle tenant does not wait out the hour.
	s.awaitCounts(admin.Counts{Pending: 5})
	expectEqual(t, "time to drain", s.queues().Buckets[0].DrainMS, 5*time.Hour.Milliseconds())

	s.change(overrides.Tier, overrides.Setting{Tenant: "a", Tier: "premium"})
	expectPaced(t, rec.await(6), 200*time.Millisecond)

	// Changes take effect in order, so once b sends at its new rate, a is paused. Then b's sends pass the
	// time of two of a's former gaps.
	s.setRate("a", "0/minute")
	s.setRate("b", "5/second")
	other := subjects.Webhook{Tenant: "b", URL: rec.URL}
	s.sendMany(other, "before", 2)
	rec.await(8)
	s.sendMany(hook, "held", 2)
	rec.awaitEach(s.sendMany(other, "after", 3))
	if bucket := s.queues().Buckets[0]; !bucket.Paused || bucket.Pending != 2 {
		t.Fatalf("while paused: %+v", bucket)
	}
	s.setRate("a", "10/second")
	rec.awaitEach([]string{"held0", "held1"})
}

func TestSlowBucketKeepsItsGapAcrossARestart(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	const hourly = "queues: {webhooks: {rate: 1/hour}}"
	w := s.startWorker(hourly)
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "a", 2)
	rec.await(1)
	w.stop()
	s.startWorker(hourly)
	// Another tenant's sends pass more time than a new owner would wait if it knew nothing of the last start.
	s.setRate("b", "1/second")
	rec.awaitEach(s.sendMany(subjects.Webhook{Tenant: "b", URL: rec.URL}, "b", 4))
	expectOrder(t, rec.all(), []string{"a0", "b0", "b1", "b2", "b3"})
}

func TestSlowBucketStoresItsStartBeforeItsSlot(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 29/minute}}")
	stored, err := s.js.Stream(t.Context(), "WEIR_WEBHOOK_STAMPS")
	testenv.Must(t, err)
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 30)
	var start struct{ At time.Time }
	testenv.Eventually(t, "a start that was stored ahead of its time", func() bool {
		msg, err := stored.GetLastMsgForSubject(t.Context(), "ratelimit.v1.internal.webhook.stamp.webhooks.a")
		return err == nil && json.Unmarshal(msg.Data[len("1 "):], &start) == nil && start.At.After(msg.Time)
	})
	expectPaced(t, rec.await(2), time.Minute/29-300*time.Millisecond) // A gap may be that much shorter after a late start.
}

func TestASlowBucketReadsEachWebhookOnce(t *testing.T) {
	const count = 5
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 29/minute}}")
	reads, err := s.nc.SubscribeSync("$JS.API.STREAM.MSG.GET.WEIR_WEBHOOKS_webhooks")
	testenv.Must(t, err)
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", count)
	expectOrder(t, rec.await(count), sent)
	// The first may be read before the others are stored, and a busy machine can make one stale.
	if made, _, _ := reads.Pending(); made > count+3 {
		t.Errorf("%d reads for %d webhooks", made, count)
	}
}

func TestAWebhookWithoutANoticeIsFoundBehindOneThatHadOne(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 0/minute}}")
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "announced"})
	_, err := s.js.Publish(t.Context(), "ratelimit.v1.internal.webhook.pending.webhooks.a", fmt.Appendf(nil, "1 {\"id\":\"silent\",\"url\":%q}\n{}", rec.URL))
	testenv.Must(t, err)
	s.setRate("a", "10/second")
	expectOrder(t, rec.await(2), []string{"announced", "silent"})
}

func TestQueuesFollowThePolicy(t *testing.T) {
	s, rec, updates := newTestbed(t), newReceiver(t, nil), make(chan []byte, 1)
	w := s.startWorker("queues: {sms: {rate: 0/second}}")
	for _, tenant := range []string{"a", "b"} {
		s.sendMany(subjects.Webhook{Tenant: tenant, URL: rec.URL, Queue: "sms"}, tenant, 5)
	}
	w.stop()

	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(), PolicyUpdates: updates}})
	if buckets := s.queues().Buckets; len(buckets) != 2 || !buckets[0].Paused || buckets[0].Rate != "" {
		t.Fatalf("a queue that left the policy: %+v", buckets)
	}
	updates <- policyWith("queues: {sms: {rate: 5/second, per: []}}")
	expectPaced(t, rec.await(10), 200*time.Millisecond)
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "requests", rec.count(), 10)
}
