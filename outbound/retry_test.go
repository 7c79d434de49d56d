package outbound_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/internal/webhookadmin"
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
	s, rec, clock := newSite(t), newReceiver(t, failingFirst(1, 500, "")), new(testenv.Clock)
	cfg := outbound.Config{Policy: policyWith("retry: [1h]"), Now: clock.Now}
	w := s.run(outbound.Run, cfg)
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m"})
	s.awaitCounts(webhookadmin.Counts{Retrying: 1})
	w.stop()

	s.run(outbound.Run, cfg)
	clock.Advance(47 * time.Minute)
	time.Sleep(1500 * time.Millisecond)
	expectEqual(t, "requests before it is due", rec.count(), 1)
	clock.Advance(26 * time.Minute)
	expectEqual(t, "requests", ids(rec.await(2)), []string{"m", "m"})

	var outcomes []string
	for _, e := range s.events(events.Webhook, 2) {
		outcomes = append(outcomes, fmt.Sprintln(e.Status, e.Tenant, e.Queue, e.Webhook, e.Attempts, e.HTTPStatus))
	}
	expectEqual(t, "events", outcomes, []string{"retrying a webhooks m 1 500\n", "delivered a webhooks m 2 200\n"})
}

func TestRetriesTakeSlots(t *testing.T) {
	s, rec := newSite(t), newReceiver(t, failingFirst(3, 500, ""))
	s.startWorker("retry: [1ms, 1ms, 1ms]")
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 3)
	expectPaced(t, rec.await(6), 600*time.Millisecond)
}

func TestRetryAfterHoldsTheWebhookAndItsURL(t *testing.T) {
	s, clock := newSite(t), new(testenv.Clock)
	busy, other := newReceiver(t, failingFirst(1, 429, "600")), newReceiver(t, nil)
	w := s.run(outbound.Run, outbound.Config{Policy: policyWith(fast, "retry: [1ms]"), Now: clock.Now})
	s.send(subjects.Webhook{Tenant: "a", URL: busy.URL, ID: "first"})
	testenv.Eventually(t, "the attempt to end", func() bool {
		return w.metric("weir_webhook_results_total", "retrying") == 1 && w.metric("weir_webhook_in_flight") == 0
	})
	clock.Advance(599 * time.Second)
	s.send(subjects.Webhook{Tenant: "a", URL: busy.URL, ID: "second"})
	s.send(subjects.Webhook{Tenant: "a", URL: other.URL})
	other.await(1)
	expectEqual(t, "requests during the hold", busy.count(), 1)
	clock.Advance(2 * time.Second)
	s.awaitCounts(webhookadmin.Counts{})
	expectEqual(t, "requests", busy.count(), 3)
}

func TestWhatEndsAWebhook(t *testing.T) {
	s, redirected := newSite(t), newReceiver(t, nil)
	w := s.startWorker("retry: [1ms, 1ms]", "timeout: 2s", "queues: {webhooks: {rate: 200/second, final: [402]}}")
	respond := map[string]func(http.ResponseWriter, *http.Request, int){
		"gone": answering(410), "final": answering(402), "client": answering(400), "server": answering(503), "timeout": holding(t, nil),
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
		"timeout":  "exhausted after 3: no answer within 2s",
		"dropped":  "exhausted after 3: EOF",
	})
	expectEqual(t, "redirects followed", redirected.count(), 0)
	expectEqual(t, "attempts counted", w.metric("weir_webhook_attempts_total"), 17)
	testenv.Eventually(t, "the gauge of dead letters", func() bool { return w.metric("weir_webhook_dead_letters", "webhooks") == 7 })
}

func TestFailingURLIsParkedAndResumesInOrder(t *testing.T) {
	s, clock := newSite(t), new(testenv.Clock)
	var mended atomic.Bool
	healthy, failing := newReceiver(t, nil), newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		if !mended.Load() {
			w.WriteHeader(http.StatusBadGateway)
		}
	})
	w := s.run(outbound.Run, outbound.Config{Policy: policyWith("retry: [1h]", "queues: {webhooks: {rate: 4/second}}"), Now: clock.Now})
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: failing.URL}, "m", 30)
	s.send(subjects.Webhook{Tenant: "a", URL: healthy.URL})
	healthy.await(1)
	tried := failing.count()
	if tried < 5 || tried > 10 {
		t.Fatalf("the failing URL took %d slots before the healthy one had its first", tried)
	}
	testenv.Eventually(t, "the rest to be parked", func() bool { return int(w.metric("weir_webhook_parked")) == 30-tried })

	mended.Store(true)
	clock.Advance(time.Minute)
	expectEqual(t, "first attempts", ids(failing.await(30)), sent)
	s.awaitCounts(webhookadmin.Counts{Retrying: int64(tried)})
}

func TestOneTenantsBadWebhooksDoNotShutASharedURL(t *testing.T) {
	// The clock passes the first rest only for a status that may be the URL's fault.
	for status, rest := range map[int]time.Duration{409: 0, 413: 0, 422: 0, 500: 10 * time.Second} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			s, clock := newSite(t), new(testenv.Clock)
			rec := newReceiver(t, func(w http.ResponseWriter, r *http.Request, _ int) {
				if strings.HasPrefix(r.Header.Get("Webhook-Id"), "bad") {
					w.WriteHeader(status)
				}
			})
			w := s.run(outbound.Run, outbound.Config{Policy: policyWith("retry: [5s, 1h]"), Now: clock.Now})
			s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, Queue: "payments"}, "bad", 5)
			testenv.Eventually(t, "the attempts to end", func() bool {
				return w.metric("weir_webhook_results_total", "retrying") == 5 && w.metric("weir_webhook_in_flight") == 0
			})
			good := s.sendMany(subjects.Webhook{Tenant: "b", URL: rec.URL, Queue: "payments"}, "good", 10)
			if rest > 0 {
				testenv.Eventually(t, "the others to be parked", func() bool { return w.metric("weir_webhook_parked") == 10 })
				clock.Advance(rest)
			}
			rec.awaitEach(good)
		})
	}
}

func TestOneTenantCannotFillTheStreamOfRetries(t *testing.T) {
	s, rec := newSite(t), newReceiver(t, answering(http.StatusUnprocessableEntity))
	w := s.startWorker(fast, "retry: [1h]")
	greedy := func(int) subjects.Webhook {
		return subjects.Webhook{Tenant: "greedy", URL: rec.URL, Body: strings.Repeat("x", 1600)}
	}
	s.flood(100, greedy)
	s.awaitCounts(webhookadmin.Counts{Retrying: 100})
	s.shrink(w, "WEIR_WEBHOOK_RETRIES", rec.URL, "retrying", 100)
	s.flood(10, greedy)
	s.sendMany(subjects.Webhook{Tenant: "modest", URL: rec.URL}, "m", 3)
	s.awaitCounts(webhookadmin.Counts{Pending: 10, Retrying: 104})

	s.reconfigure("WEIR_WEBHOOK_RETRIES", func(c *jetstream.StreamConfig) { c.MaxBytes = 1 << 20 })
	s.awaitCounts(webhookadmin.Counts{Retrying: 114})
}

func TestWebhookThatOutlivesItsTTLIsDeadWithoutASlot(t *testing.T) {
	s, rec, clock := newSite(t), newReceiver(t, answering(500)), new(testenv.Clock)
	s.run(outbound.Run, outbound.Config{Policy: policyWith("retry: [1h]", "queues: {webhooks: {rate: 1/hour}}"), Now: clock.Now})
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, TTLMS: 60_000}, "m", 40)
	s.awaitCounts(webhookadmin.Counts{Pending: 39, Dead: 1}) // The first one's retry would come too late.
	clock.Advance(time.Minute)
	for i, letter := range s.awaitDead(40) {
		if letter.Reason != "expired" || (letter.Attempts == 1) != (i == 0) {
			t.Errorf("%+v", letter)
		}
	}
	expectEqual(t, "requests", rec.count(), 1)
}

func TestDeadLettersAreListedReplayedAndPurged(t *testing.T) {
	s, rec := newSite(t), newReceiver(t, failingFirst(7, 410, ""))
	s.startWorker(fast)
	sent := s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, Body: "text", Headers: map[string]string{"x-kind": "goal"}}, "a", 5)
	s.sendMany(subjects.Webhook{Tenant: "b*", URL: rec.URL}, "b", 2)
	s.awaitDead(7)

	ofA := webhookadmin.Selection{Filter: webhookadmin.Filter{Tenant: "a"}}
	var listed []string
	for page := (webhookadmin.DeadLetters{}); len(listed) == 0 || page.Next != ""; {
		request := webhookadmin.DeadRequest{Selection: ofA, Limit: 2}
		request.After = page.Next
		page = must[webhookadmin.DeadLetters](s, webhookadmin.DeadSubject, request)
		for _, letter := range page.Letters {
			listed = append(listed, letter.ID)
		}
	}
	expectEqual(t, "listed", slices.Sorted(slices.Values(listed)), sent)

	replay := func(selection webhookadmin.Selection) webhookadmin.Replayed {
		return must[webhookadmin.Replayed](s, webhookadmin.ReplaySubject, webhookadmin.ReplayRequest{Selection: selection, By: "ops"})
	}
	expectEqual(t, "by id", replay(webhookadmin.Selection{ID: "a3"}), webhookadmin.Replayed{Replayed: 1})
	if again := rec.await(8)[7]; again.id != "a3" || string(again.body) != "text" || again.request.Header.Get("X-Kind") != "goal" {
		t.Errorf("replayed as %+v", again)
	}
	expectEqual(t, "by tenant", replay(ofA), webhookadmin.Replayed{Replayed: 4})
	s.awaitCounts(webhookadmin.Counts{Dead: 2})
	purge := webhookadmin.PurgeRequest{Filter: webhookadmin.Filter{Tenant: "b*"}, Dead: true, By: "ops"}
	expectEqual(t, "purged", must[webhookadmin.Purged](s, webhookadmin.PurgeSubject, purge).Purged, webhookadmin.Counts{Dead: 2})
	s.awaitCounts(webhookadmin.Counts{})

	var acts []string
	for _, e := range s.events(events.Admin, 3) {
		acts = append(acts, strings.Join([]string{e.By, e.Act, e.Tenant, e.Detail}, "|"))
	}
	expectEqual(t, "acts", acts, []string{
		"ops|webhook.replay||1 replayed", "ops|webhook.replay|a|4 replayed", "ops|webhook.purge|b*|0 pending, 0 retrying, 2 dead",
	})
}
