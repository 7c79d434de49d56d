package outbound_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

// failingFirst answers the first requests with a status and perhaps a Retry-After, and then 200.
func failingFirst(count, status int, retryAfter string) func(http.ResponseWriter, *http.Request, int) {
	return func(w http.ResponseWriter, _ *http.Request, earlier int) {
		if earlier < count {
			w.Header().Set("Retry-After", retryAfter)
			w.WriteHeader(status)
		}
	}
}

func TestNextAttemptComesAfterARestart(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, failingFirst(1, 500, "")), new(testenv.Clock)
	cfg := outbound.Config{Env: role.Env{Policy: policyWith("retry: [1h]"), Now: clock.Now}}
	w := s.run(outbound.Run, cfg)
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m"})
	s.awaitCounts(admin.Counts{Retrying: 1})
	w.stop()

	s.run(outbound.Run, cfg)
	clock.Advance(47 * time.Minute)
	// Retries and first attempts alternate, so a retry that was due would go between these two.
	rec.awaitEach(s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "new", 2))
	expectOrder(t, rec.all(), []string{"m", "new0", "new1"})
	clock.Advance(26 * time.Minute)
	expectEqual(t, "the request once it is due", rec.await(4)[3].id, "m")

	var outcomes []string
	for _, e := range s.events(events.Webhook, 4) {
		if e.Webhook == "m" {
			outcomes = append(outcomes, fmt.Sprintln(e.Status, e.Tenant, e.Queue, e.Webhook, e.Attempts, e.HTTPStatus))
		}
	}
	expectEqual(t, "events", outcomes, []string{"retrying a webhooks m 1 500\n", "delivered a webhooks m 2 200\n"})
}

func TestRetriesTakeSlots(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, failingFirst(3, 500, ""))
	s.startWorker("retry: [1ms, 1ms, 1ms]")
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 3)
	expectPaced(t, rec.await(6), 600*time.Millisecond)
}

func TestRetryAfterDelaysTheWebhookAndParksItsURL(t *testing.T) {
	s, clock := newTestbed(t), new(testenv.Clock)
	busy, other := newReceiver(t, failingFirst(1, 429, "600")), newReceiver(t, nil)
	w := s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fastQueue, "retry: [1ms]"), Now: clock.Now}})
	s.send(subjects.Webhook{Tenant: "a", URL: busy.URL, ID: "first"})
	testenv.Eventually(t, "the attempt to end", func() bool {
		return w.metric("weir_webhook_results_total", "retrying") == 1 && w.metric("weir_webhook_in_flight") == 0
	})
	clock.Advance(599 * time.Second)
	s.send(subjects.Webhook{Tenant: "a", URL: busy.URL, ID: "second"})
	s.send(subjects.Webhook{Tenant: "a", URL: other.URL})
	other.await(1)
	expectEqual(t, "requests during the wait", busy.count(), 1)
	clock.Advance(2 * time.Second)
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "requests", busy.count(), 3)
}

func TestWhatEndsAWebhook(t *testing.T) {
	s, redirected := newTestbed(t), newReceiver(t, nil)
	w := s.startWorker("retry: [1ms, 1ms]", "timeout: 1h", "queues: {webhooks: {rate: 200/second, final: [402]}}")
	respond := map[string]func(http.ResponseWriter, *http.Request, int){
		"gone": answering(410), "final": answering(402), "client": answering(400), "server": answering(503),
		"redirect": func(w http.ResponseWriter, r *http.Request, _ int) {
			http.Redirect(w, r, redirected.URL, http.StatusTemporaryRedirect)
		},
		"dropped": func(http.ResponseWriter, *http.Request, int) { panic(http.ErrAbortHandler) },
	}
	receivers := map[string]*receiver{}
	for id := range respond {
		receivers[id] = newReceiver(t, respond[id])
		s.send(subjects.Webhook{Tenant: "a", URL: receivers[id].URL, ID: id})
	}
	got := map[string]string{}
	for _, letter := range s.awaitDead(int64(len(respond))) {
		got[letter.ID] = fmt.Sprint(letter.Reason, " after ", letter.Attempts, ": ", letter.Error)
		expectEqual(t, letter.ID+" requests", receivers[letter.ID].count(), letter.Attempts)
	}
	expectEqual(t, "dead letters", got, map[string]string{
		"gone":     "final_status after 1: HTTP 410 Gone",
		"final":    "final_status after 1: HTTP 402 Payment Required",
		"client":   "exhausted after 3: HTTP 400 Bad Request",
		"server":   "exhausted after 3: HTTP 503 Service Unavailable",
		"redirect": "exhausted after 3: HTTP 307 Temporary Redirect",
		"dropped":  "exhausted after 3: EOF",
	})
	expectEqual(t, "redirects followed", redirected.count(), 0)
	expectEqual(t, "attempts counted", w.metric("weir_webhook_attempts_total"), 14)
	testenv.Eventually(t, "the gauge of dead letters", func() bool { return w.metric("weir_webhook_dead_letters", "webhooks") == 6 })
}

func TestAnAttemptThatGetsNoAnswerIsRetried(t *testing.T) {
	s := newTestbed(t)
	s.startWorker(fastQueue, "retry: [1ms]", "timeout: 1s")
	s.send(subjects.Webhook{Tenant: "a", URL: newReceiver(t, answeringAfter(t, nil)).URL})
	letter := s.awaitDead(1)[0]
	expectEqual(t, "the dead letter", fmt.Sprint(letter.Reason, " after ", letter.Attempts, ": ", letter.Error), "exhausted after 2: no answer within 1s")
}

func TestFailingURLIsParkedAndResumesInOrder(t *testing.T) {
	s, clock := newTestbed(t), new(testenv.Clock)
	var mended atomic.Bool
	healthy, failing := newReceiver(t, nil), newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		if !mended.Load() {
			w.WriteHeader(http.StatusBadGateway)
		}
	})
	// The clock runs as well as being moved, so that the signatures show the order of the attempts.
	began := time.Now()
	now := func() time.Time { return clock.Now().Add(time.Since(began)) }
	w := s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith("retry: [1h]", "queues: {webhooks: {rate: 4/second}}"), Now: now}})
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: failing.URL}, "m", 30)
	s.send(subjects.Webhook{Tenant: "a", URL: healthy.URL})
	healthy.await(1)
	// Attempts go on starting until the fifth failure is stored, which takes longer on a slow machine.
	var tried int
	testenv.Eventually(t, "the rest to be parked", func() bool {
		tried = int(w.metric("weir_webhook_results_total", "retrying"))
		return int(w.metric("weir_webhook_parked")) == 30-tried
	})
	if tried < 5 || tried == 30 {
		t.Fatalf("the failing URL was parked after %d attempts", tried)
	}

	mended.Store(true)
	clock.Advance(time.Minute)
	expectOrder(t, failing.await(30), sent)
	s.awaitCounts(admin.Counts{Retrying: int64(tried)})
}

func TestOneTenantsBadWebhooksDoNotBlockASharedURL(t *testing.T) {
	// Only a status that may be the URL's fault parks it. For that one, the clock is moved on to the first probe.
	for status, untilProbe := range map[int]time.Duration{409: 0, 413: 0, 422: 0, 500: 10 * time.Second} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			s, clock := newTestbed(t), new(testenv.Clock)
			rec := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
				if strings.HasPrefix(r.Header.Get("Webhook-Id"), "bad") {
					w.WriteHeader(status)
				}
			})
			w := s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith("retry: [5s, 1h]"), Now: clock.Now}})
			s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, Queue: "payments"}, "bad", 5)
			testenv.Eventually(t, "the attempts to end", func() bool {
				return w.metric("weir_webhook_results_total", "retrying") == 5 && w.metric("weir_webhook_in_flight") == 0
			})
			good := s.sendMany(subjects.Webhook{Tenant: "b", URL: rec.URL, Queue: "payments"}, "good", 10)
			if untilProbe > 0 {
				testenv.Eventually(t, "the others to be parked", func() bool { return w.metric("weir_webhook_parked") == 10 })
				clock.Advance(untilProbe)
			}
			rec.awaitEach(good)
		})
	}
}

func TestWebhookThatOutlivesItsTTLIsDeadWithoutASlot(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, answering(500)), new(testenv.Clock)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith("retry: [1h]", "queues: {webhooks: {rate: 1/hour}}"), Now: clock.Now}})
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, TTLMS: 60_000}, "m", 40)
	s.awaitCounts(admin.Counts{Pending: 39, Dead: 1}) // The first one's retry would come too late.
	clock.Advance(time.Minute)
	for i, letter := range s.awaitDead(40) {
		if letter.Reason != "expired" || (letter.Attempts == 1) != (i == 0) {
			t.Errorf("%+v", letter)
		}
	}
	expectEqual(t, "requests", rec.count(), 1)
}

func TestDeadLettersAreListedReplayedAndPurged(t *testing.T) {
	// The receiver does not go by a count of requests, since on a slow machine an attempt may be repeated.
	var mended atomic.Bool
	s, rec := newTestbed(t), newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		if !mended.Load() {
			w.WriteHeader(http.StatusGone)
		}
	})
	s.startWorker(fastQueue)
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, Body: "text", Headers: map[string]string{"x-kind": "goal"}}, "a", 5)
	s.sendMany(subjects.Webhook{Tenant: "b*", URL: rec.URL}, "b", 2)
	s.awaitDead(7)

	ofA := admin.Selection{Filter: admin.Filter{Tenant: "a"}}
	var listed []string
	for page := (admin.DeadLetters{}); len(listed) == 0 || page.Next != ""; {
		request := admin.DeadRequest{Selection: ofA, Limit: 2}
		request.After = page.Next
		page = must[admin.DeadLetters](s, admin.ListDead.Subject, request)
		for _, letter := range page.Letters {
			listed = append(listed, letter.ID)
		}
	}
	expectEqual(t, "listed", slices.Sorted(slices.Values(listed)), sent)

	// A request that runs out of time hands back a cursor, and is audited for the part that it has done.
	var wantActs []string
	replay := func(selection admin.Selection) (replayed int64) {
		for {
			part := must[admin.Replayed](s, admin.ReplayDead.Subject, admin.ReplayRequest{Selection: selection, By: "ops"})
			if part.Replayed > 0 {
				wantActs = append(wantActs, fmt.Sprintf("ops|webhook.replay|%s|%d replayed", selection.Tenant, part.Replayed))
			}
			replayed += part.Replayed
			if selection.After = part.Next; part.Next == "" {
				return replayed
			}
		}
	}
	mended.Store(true)
	earlier := rec.count()
	expectEqual(t, "by id", replay(admin.Selection{ID: "a3"}), 1)
	if again := rec.await(earlier + 1)[earlier]; again.id != "a3" || string(again.body) != "text" || again.request.Header.Get("X-Kind") != "goal" {
		t.Errorf("replayed as %+v", again)
	}
	expectEqual(t, "by tenant", replay(ofA), 4)
	s.awaitCounts(admin.Counts{Dead: 2})
	purge := admin.PurgeRequest{Filter: admin.Filter{Tenant: "b*"}, Dead: true, By: "ops"}
	expectEqual(t, "purged", must[admin.Purged](s, admin.PurgeWebhooks.Subject, purge).Purged, admin.Counts{Dead: 2})
	s.awaitCounts(admin.Counts{})

	wantActs = append(wantActs, "ops|webhook.purge|b*|0 pending, 0 retrying, 2 dead")
	var acts []string
	for _, e := range s.events(events.Admin, len(wantActs)) {
		acts = append(acts, strings.Join([]string{e.By, e.Act, e.Tenant, e.Detail}, "|"))
	}
	expectEqual(t, "acts", acts, wantActs)
}
