package outbound_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

func TestQueuesListsTheLargestBacklogsAndOldOnesAreReported(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, nil), new(testenv.Clock)
	w := s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fmt.Sprintf(pausedQueues, 10)), Now: clock.Now}})
	s.sendMany(subjects.Webhook{Tenant: "ŠK Slovan.*", URL: rec.URL}, "m", 3)
	clock.Advance(2 * time.Minute)
	s.sendMany(subjects.Webhook{Tenant: "small", URL: rec.URL}, "m", 1)
	for _, tenant := range []string{"a", "b"} {
		s.sendMany(subjects.Webhook{Tenant: tenant, URL: rec.URL, Queue: "payments"}, "m", 2)
	}
	listed := must[admin.Queues](s, admin.ListQueues.Subject, admin.QueuesRequest{Limit: 2})
	expectEqual(t, "paused buckets", listed.Problems.Paused.Count, 3)
	expectEqual(t, "queues", listed, admin.Queues{
		Buckets: []admin.Bucket{
			{Queue: "payments", Counts: admin.Counts{Pending: 4}, Rate: "0/second", Paused: true, Oldest: clock.Now()},
			{Queue: "webhooks", Tenant: "ŠK Slovan.*", Counts: admin.Counts{Pending: 3}, Rate: "0/minute", Paused: true, Oldest: testenv.Epoch},
		},
		Total: admin.Counts{Pending: 8}, Omitted: 1, Problems: listed.Problems,
	})

	clock.Advance(29 * time.Minute)
	for _, e := range s.events(events.Backlog, 2) { // Two intervals, so no other bucket was reported in the first.
		if e.Tenant != "ŠK Slovan.*" || e.Queue != "webhooks" || e.Pending != 3 || !e.Since.Equal(testenv.Epoch) {
			t.Errorf("backlog event %+v", e)
		}
	}
	expectEqual(t, "age", w.metric("weir_webhook_oldest_seconds", "webhooks"), 31*60)
	expectEqual(t, "backlog", w.metric("weir_webhook_backlog", "webhooks", "pending"), 4)
}

func TestPurgedBacklogIsNeverSent(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fmt.Sprintf(pausedQueues, 10))
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "purged", 3)
	s.sendMany(subjects.Webhook{Tenant: "b", URL: rec.URL}, "kept", 2)
	purged := must[admin.Purged](s, admin.PurgeWebhooks.Subject, admin.PurgeRequest{Filter: admin.Filter{Tenant: "a"}, Backlog: true})
	expectEqual(t, "purged", purged.Purged, admin.Counts{Pending: 3})
	s.setRate("a", "100/second")
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "new"})
	s.awaitCounts(admin.Counts{Pending: 2})
	expectEqual(t, "sent", ids(rec.all()), []string{"new"})
}

func TestReplayIntoAFullQueueLosesNothing(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, nil), new(testenv.Clock)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fmt.Sprintf(pausedQueues, 3)), Now: clock.Now}})
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, TTLMS: 1000}, "old", 3)
	clock.Advance(time.Second)
	s.awaitDead(3)
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "new", 2)
	expectEqual(t, "replay", must[admin.Replayed](s, admin.ReplayDead.Subject, admin.ReplayRequest{All: true}),
		admin.Replayed{Replayed: 1, Skipped: 2})
	s.awaitCounts(admin.Counts{Pending: 3, Dead: 2})
}

func TestATenantsDeadLettersAreListedFromAllItsQueues(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, nil), new(testenv.Clock)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fmt.Sprintf(pausedQueues, 10)), Now: clock.Now}})
	for i, hook := range []subjects.Webhook{{Tenant: "a"}, {Tenant: "b.c"}, {Tenant: "a", Queue: "payments"}} {
		hook.ID, hook.URL, hook.TTLMS = fmt.Sprint(i), rec.URL, 1
		s.send(hook)
		clock.Advance(time.Second)
		s.awaitDead(int64(i + 1))
	}
	for tenant, want := range map[string][]string{"a": {"0", "2"}, "b.c": {"1"}, "d": nil} {
		var got []string
		for _, letter := range s.deadLetters(tenant) {
			got = append(got, letter.ID)
		}
		expectEqual(t, "the dead letters of "+tenant, got, want)
	}
}

func TestBadAdminRequestsNameTheirField(t *testing.T) {
	s := newTestbed(t)
	s.startWorker()
	type request = map[string]any
	for _, c := range []struct {
		subject string
		request request
		want    string
	}{
		{admin.ListQueues.Subject, request{"queue": "payment"}, `did you mean "payments"`},
		{admin.ListQueues.Subject, request{"limit": 501}, "limit:"},
		{admin.ListDead.Subject, request{"after": "x"}, "after:"},
		{admin.ReplayDead.Subject, request{}, "tenant, queue, id or all"},
		{admin.PurgeWebhooks.Subject, request{"backlog": true}, "tenant, queue or all"},
		{admin.PurgeWebhooks.Subject, request{"tenant": "a"}, "backlog or dead"},
		{admin.PurgeWebhooks.Subject, request{"tennant": "a", "all": true, "dead": true}, "tennant: unknown field"},
		{admin.ShowSecret.Subject, request{}, "tenant: is required"},
		{admin.ShowSecret.Subject, request{"tenant": "a", "grace": "1h"}, "grace:"},
		{admin.ShowSecret.Subject, request{"tenant": "a", "rotate": true, "grace": "soon"}, "grace:"},
		{admin.ShowSecret.Subject, request{"tenant": "a", "set": "whsec_c2hvcnQ="}, "set:"},
	} {
		if _, err := ask[struct{}](s, c.subject, c.request); code(err) != subjects.BadRequest || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s %v: got %v, want a bad_request with %q", c.subject, c.request, err, c.want)
		}
	}
}

func TestRunRefusesABadConfig(t *testing.T) {
	s := newTestbed(t)
	for want, cfg := range map[string]outbound.Config{
		"Config.NATS":     {},
		"Config.Replicas": {Env: role.Env{NATS: s.nc, Replicas: 6}},
		"policy":          {Env: role.Env{NATS: s.nc, Policy: []byte("outbound: {timeout: soon}")}},
		"non-clustered":   {Env: role.Env{NATS: s.nc, Replicas: 3}},
	} {
		if err := outbound.Run(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

// A purge makes a shared bucket read its webhooks again, among them those whose attempts are just ending.
func TestPurgingOneTenantSendsNoneOfAnothersTwice(t *testing.T) {
	const count = 150
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {payments: {rate: 2000/second, per: []}}")
	var sending sync.WaitGroup
	defer sending.Wait()
	sending.Go(func() {
		s.sendConcurrently(count, func(int) subjects.Webhook { return subjects.Webhook{Tenant: "a", URL: rec.URL, Queue: "payments"} })
	})
	for deadline := time.Now().Add(2 * time.Second); rec.count() < count && time.Now().Before(deadline); {
		must[admin.Purged](s, admin.PurgeWebhooks.Subject, admin.PurgeRequest{Filter: admin.Filter{Tenant: "b"}, Backlog: true})
	}
	sending.Wait()
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "requests", rec.count(), count)
}

func TestAWebhookThatIsPurgedDuringItsAttemptIsNotRetried(t *testing.T) {
	s, release := newTestbed(t), make(chan struct{})
	rec := newReceiver(t, func(w http.ResponseWriter, r *http.Request, earlier int) {
		answeringAfter(t, release)(w, r, earlier)
		w.WriteHeader(http.StatusBadGateway)
	})
	w := s.startWorker(fastQueue, "retry: [1h]")
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
	rec.await(1)
	must[admin.Purged](s, admin.PurgeWebhooks.Subject, admin.PurgeRequest{Filter: admin.Filter{Tenant: "a"}, Backlog: true})
	close(release)
	testenv.Eventually(t, "the attempt to end", func() bool { return w.metric("weir_webhook_in_flight") == 0 })
	expectEqual(t, "left", s.queues().Total, admin.Counts{})
}
