package outbound_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

const historyStream = "WEIR_WEBHOOK_HISTORY"

// refOf names a webhook of the tenant "a".
func refOf(id string) subjects.WebhookRef { return subjects.WebhookRef{Tenant: "a", ID: id} }

func (s *testbed) publisher() webhook.Publisher {
	return webhook.Publisher{NATS: s.nc, Patience: testenv.Patience}
}

func (s *testbed) awaitState(id string, want subjects.WebhookState) (status subjects.WebhookStatus) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(id, " to be ", want), func() bool {
		var err error
		status, err = s.publisher().Status(s.t.Context(), refOf(id))
		if code(err) != subjects.UnknownID { // On a slow machine, the history can lag behind a delivery.
			testenv.Must(s.t, err)
		}
		return status.State == want
	})
	return status
}

func (s *testbed) cancel(id string) subjects.Cancelled {
	s.t.Helper()
	reply, err := s.publisher().Cancel(s.t.Context(), refOf(id))
	testenv.Must(s.t, err)
	return reply
}

func (s *testbed) redeliver(id, url string) error {
	s.t.Helper()
	_, err := ask[admin.Redelivered](s, admin.RedeliverWebhook.Subject,
		admin.RedeliverRequest{ChangeRequest: admin.ChangeRequest{WebhookRef: refOf(id), By: "ada"}, URL: url})
	return err
}

// results describes each attempt by its status and response.
func results(status subjects.WebhookStatus) (all []string) {
	for _, a := range status.Attempts {
		all = append(all, strings.TrimSpace(fmt.Sprint(a.HTTPStatus, " ", a.Response)))
	}
	return all
}

func TestStatusFollowsAWebhookThroughItsAttempts(t *testing.T) {
	s, clock := newTestbed(t), new(testenv.Clock)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fastQueue, "retry: [1h]"), Now: clock.Now}})
	rec := newReceiver(t, func(w http.ResponseWriter, r *http.Request, earlier int) {
		answeringText([]int{500, 200, 410}[earlier], "the database is down")(w, r, earlier)
	})
	const id = "goal 1.*>"
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL + "/secret", ID: id})
	status := s.awaitState(id, subjects.WebhookRetrying)
	if wait := status.NextAttempt.Sub(clock.Now()); wait < 48*time.Minute || wait > 72*time.Minute {
		t.Errorf("the next attempt is in %v", wait)
	}
	clock.Advance(2 * time.Hour)
	status = s.awaitState(id, subjects.WebhookDelivered)
	expectEqual(t, "status", status, subjects.WebhookStatus{
		State: subjects.WebhookDelivered, Queue: "webhooks", Host: strings.TrimPrefix(rec.URL, "http://"), Accepted: testenv.Epoch,
		Attempts: []subjects.WebhookAttempt{
			{Time: testenv.Epoch, MS: status.Attempts[0].MS, HTTPStatus: 500, Error: "HTTP 500 Internal Server Error", Response: "the database is down"},
			{Time: clock.Now(), MS: status.Attempts[1].MS, HTTPStatus: 200},
		},
	})

	for _, other := range []subjects.WebhookRef{{Tenant: "b", ID: id}, {Tenant: "*", ID: id}, refOf("*"), {Tenant: "a", ID: id, Queue: "payments"}} {
		_, statusErr := s.publisher().Status(t.Context(), other)
		_, cancelErr := s.publisher().Cancel(t.Context(), other)
		expectEqual(t, fmt.Sprint(other), []subjects.Code{code(statusErr), code(cancelErr)}, []subjects.Code{subjects.UnknownID, subjects.UnknownID})
	}
	found := must[admin.Tenants](s, admin.FindWebhook.Subject, admin.FindRequest{ID: id})
	expectEqual(t, "the id's tenants", found.Tenants, []string{"a"})

	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: id, Queue: "payments"})
	expectEqual(t, "the id's newest webhook", results(s.awaitState(id, subjects.WebhookDead)), []string{"410 the database is down"})
}

func TestCancelledWebhooksAreNotSentAndAreAudited(t *testing.T) {
	s, rec, failing := newTestbed(t), newReceiver(t, nil), newReceiver(t, answering(http.StatusBadGateway))
	clock := new(testenv.Clock)
	for range 2 {
		s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith("queues: {webhooks: {rate: 0/minute}}", "retry: [1h]"), Now: clock.Now}})
	}
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 4)
	s.send(subjects.Webhook{Tenant: "a", URL: failing.URL, ID: "retry", Queue: "payments"})
	s.awaitState("retry", subjects.WebhookRetrying)
	for _, id := range []string{"m0", "m2", "retry", "m2"} {
		expectEqual(t, id, s.cancel(id), subjects.Cancelled{Cancelled: true, State: subjects.WebhookCancelled})
	}
	expectEqual(t, "attempts", results(s.awaitState("retry", subjects.WebhookCancelled)), []string{"502"})
	clock.Advance(2 * time.Hour)
	s.setRate("a", "100/second")
	s.awaitCounts(admin.Counts{})
	expectOrder(t, rec.all(), []string{"m1", "m3"})
	expectEqual(t, "attempts at the retry", failing.count(), 1)
	expectEqual(t, "a delivered one", s.cancel("m1"), subjects.Cancelled{State: subjects.WebhookDelivered})

	var audited []string
	for _, e := range s.events(events.Admin, 3) {
		audited = append(audited, e.Act+" "+e.Tenant+" "+e.Detail)
	}
	expectEqual(t, "audited", slices.Sorted(slices.Values(audited)), []string{
		"webhook.cancel a m0, which was pending", "webhook.cancel a m2, which was pending", "webhook.cancel a retry, which was retrying",
	})
}

func TestCancelDuringAnAttemptTellsHowTheAttemptEnded(t *testing.T) {
	for status, want := range map[int]subjects.Cancelled{
		http.StatusOK:         {State: subjects.WebhookDelivered},
		http.StatusBadGateway: {State: subjects.WebhookCancelled, Cancelled: true},
	} {
		t.Run(http.StatusText(status), func(t *testing.T) {
			s, release := newTestbed(t), make(chan struct{})
			s.startWorker(fastQueue, "retry: [1h]", "timeout: 5m")
			rec := newReceiver(t, func(w http.ResponseWriter, r *http.Request, earlier int) {
				answeringAfter(t, release)(w, r, earlier)
				w.WriteHeader(status)
			})
			s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m"})
			rec.await(1)
			expectEqual(t, "during the attempt", must[subjects.Cancelled](s, subjects.WebhookCancelSubject, refOf("m")),
				subjects.Cancelled{State: subjects.WebhookPending, InFlight: true})
			close(release)
			expectEqual(t, "as it ends", s.cancel("m"), want)
			s.awaitCounts(admin.Counts{})
		})
	}
}

func TestEachWebhookIsEitherCancelledOrDelivered(t *testing.T) {
	const count = 60
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 2000/second}}")
	cancelled := make([]bool, count)
	var all sync.WaitGroup
	for i := range count {
		all.Go(func() {
			id := fmt.Sprint(i)
			_, sendErr := s.try(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: id})
			reply, err := s.publisher().Cancel(t.Context(), refOf(id))
			if cancelled[i] = reply.Cancelled; sendErr != nil || err != nil {
				t.Error(sendErr, err)
			}
		})
	}
	all.Wait()
	s.awaitCounts(admin.Counts{})
	for i, wasCancelled := range cancelled {
		if arrived := slices.Contains(ids(rec.all()), fmt.Sprint(i)); arrived == wasCancelled {
			t.Errorf("%d: cancelled is %v, and so is delivered", i, wasCancelled)
		}
	}
}

const keepingQueue = "queues: {webhooks: {rate: 200/second, keep_delivered: 72h}}"

func TestRedeliveriesAtOnceSendAWebhookOnce(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, nil), new(testenv.Clock)
	for range 2 {
		s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(keepingQueue), Now: clock.Now}})
	}
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m"})
	for round, url := range []string{"", rec.URL + "/new"} {
		s.awaitState("m", subjects.WebhookDelivered)
		s.awaitCounts(admin.Counts{})
		clock.Advance(2 * time.Second)
		var all sync.WaitGroup
		for range 3 {
			all.Go(func() { expectEqual(t, "the error", s.redeliver("m", url), nil) })
		}
		all.Wait()
		s.awaitCounts(admin.Counts{})
		testenv.Must(t, s.redeliver("m", url)) // The fourth was held up until the others' delivery was over.
		s.awaitCounts(admin.Counts{})
		expectEqual(t, "requests", rec.count(), 2+round)
	}
}

func TestCancellingRemovesBothCopiesThatAKilledWorkerLeft(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fmt.Sprintf(pausedQueues, 10)).stop()
	pending, err := store.NewClient(s.js, 1, zap.NewNop()).Open(t.Context(), jetstream.StreamConfig{Name: "WEIR_WEBHOOKS_webhooks"})
	testenv.Must(t, err)
	w := s.startWorker(fmt.Sprintf(pausedQueues, 10))
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m"})
	w.stop()

	// The worker stored the retry, but neither recorded that nor deleted the pending webhook.
	msg, err := pending.Next(t.Context(), ">", 0)
	testenv.Must(t, err)
	retry, body, err := store.Decode[queue.Webhook](msg.Data)
	testenv.Must(t, err)
	retry.Attempts, retry.Due, retry.From.State, retry.From.Seq = 1, time.Now(), subjects.WebhookPending, msg.Sequence
	_, err = s.js.Publish(t.Context(), strings.Replace(msg.Subject, "pending", "retrying", 1), store.Encode(retry, body))
	testenv.Must(t, err)

	s.startWorker(fmt.Sprintf(pausedQueues, 10))
	expectEqual(t, "cancelled", s.cancel("m").Cancelled, true)
	expectEqual(t, "left", s.queues().Total, admin.Counts{})
	expectEqual(t, "incomplete", s.awaitState("m", subjects.WebhookCancelled).HistoryIncomplete, false)
}

func TestRedeliver(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	gone, failing := newReceiver(t, answering(http.StatusGone)), newReceiver(t, answering(http.StatusBadGateway))
	clock := new(testenv.Clock)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(keepingQueue, "retry: [1h]"), Now: clock.Now}})
	s.send(subjects.Webhook{Tenant: "a", URL: gone.URL, ID: "m", Body: "goal"})
	s.awaitState("m", subjects.WebhookDead)

	expectEqual(t, "a bad URL", code(s.redeliver("m", "ftp://127.0.0.1/")), subjects.BadRequest)
	testenv.Must(t, s.redeliver("m", strings.Replace(rec.URL, "127.0.0.1", "127.0.0.2", 1)))
	expectEqual(t, "an address that is not allowed", s.awaitState("m", subjects.WebhookDead).Reason, "forbidden_address")
	testenv.Must(t, s.redeliver("m", failing.URL))
	s.awaitState("m", subjects.WebhookRetrying)
	testenv.Must(t, s.redeliver("m", rec.URL+"/secret"))
	s.awaitState("m", subjects.WebhookDelivered)
	clock.Advance(2 * time.Second)
	testenv.Must(t, s.redeliver("m", ""))
	status := s.awaitState("m", subjects.WebhookDelivered)
	expectEqual(t, "attempts", results(status), []string{"410", "0", "502", "200", "200"})
	expectEqual(t, "incomplete", status.HistoryIncomplete, false)
	s.awaitCounts(admin.Counts{})
	for _, a := range rec.await(2) {
		expectEqual(t, "request", a.id+a.path+string(a.body), "m/secretgoal")
	}
	for _, e := range s.events(events.Admin, 4) {
		if e.Act != "webhook.redeliver" || e.By != "ada" || strings.Contains(e.Detail, "secret") {
			t.Errorf("audited as %+v", e)
		}
	}

	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "unkept", Queue: "payments"})
	s.awaitState("unkept", subjects.WebhookDelivered)
	if err := s.redeliver("unkept", ""); code(err) != subjects.BadRequest || !strings.Contains(err.Error(), "keep_delivered") {
		t.Errorf("a body that was not kept: %v", err)
	}
}

func TestKeptWebhooksFollowKeepDelivered(t *testing.T) {
	s, rec, updates := newTestbed(t), newReceiver(t, nil), make(chan []byte, 1)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith("queues: {webhooks: {keep_delivered: 72h}}"), PolicyUpdates: updates}})
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "m"})
	s.awaitState("m", subjects.WebhookDelivered)
	kept, err := s.js.Stream(t.Context(), "WEIR_WEBHOOK_KEPT_webhooks")
	testenv.Must(t, err)
	expectEqual(t, "kept", kept.CachedInfo().State.Msgs, 1)
	updates <- policyWith("queues: {webhooks: {keep_delivered: 1s}}")
	testenv.Eventually(t, "the body to expire", func() bool {
		info, err := kept.Info(t.Context())
		return err == nil && info.State.Msgs == 0
	})
	expectEqual(t, "redelivery", code(s.redeliver("m", "")), subjects.BadRequest)
}

func TestWhileTheHistoryCannotBeWrittenWebhooksAreStillSentFoundAndCancelled(t *testing.T) {
	s := newTestbed(t)
	core, logs := observer.New(zap.WarnLevel)
	s.run(outbound.Run, outbound.Config{
		Env: role.Env{Policy: policyWith("queues: {webhooks: {rate: 0/minute}}"), Logger: zap.New(core), Health: func(problem error) {
			if problem != nil && strings.Contains(problem.Error(), historyStream) {
				t.Errorf("the role is not ready: %v", problem)
			}
		}},
	})
	s.reconfigure(historyStream, func(c *jetstream.StreamConfig) { c.MaxMsgSize = 1 })
	rec, gone := newReceiver(t, nil), newReceiver(t, answering(http.StatusGone))
	s.sendConcurrently(110, func(i int) subjects.Webhook {
		return subjects.Webhook{Tenant: "a", URL: rec.URL, ID: fmt.Sprint("m", i)}
	})
	expectEqual(t, "incomplete", s.awaitState("m109", subjects.WebhookPending).HistoryIncomplete, true)
	expectEqual(t, "cancelled", s.cancel("m109").Cancelled, true)
	s.send(subjects.Webhook{Tenant: "a", URL: gone.URL, ID: "late", Queue: "payments"})
	s.awaitCounts(admin.Counts{Pending: 109, Dead: 1})
	expectEqual(t, "last error", s.awaitState("late", subjects.WebhookDead).LastError, "HTTP 410 Gone")
	testenv.Must(t, s.redeliver("late", rec.URL))
	expectEqual(t, "sent", ids(rec.await(1)), []string{"late"})
	expectEqual(t, "warnings", logs.FilterMessageSnippet("history").Len(), 1)
}

func TestAWebhookIsFoundAfterItsHistoryHasGone(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 0/minute}}")
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 2)
	history, err := s.js.Stream(t.Context(), historyStream)
	testenv.Must(t, err)
	testenv.Must(t, history.Purge(t.Context()))
	expectEqual(t, "cancelled", s.cancel("m0").Cancelled, true)
	s.setRate("a", "100/second")
	s.awaitCounts(admin.Counts{})
	status := s.awaitState("m1", subjects.WebhookDelivered)
	expectEqual(t, "attempts", results(status), []string{"200"})
	expectEqual(t, "incomplete", status.HistoryIncomplete, true)
}

func TestHighPriorityGoesAheadOfABacklogThroughARestart(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	first := s.startWorker("queues: {webhooks: {rate: 0/minute}}")
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "o", 4)
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, Priority: "High"}, "h", 6)
	expectEqual(t, "duplicate", s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "h0", Priority: "high"}).Duplicate, true)
	expectEqual(t, "duplicate", s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "o3", Priority: "high"}).Duplicate, true)
	expectEqual(t, "cancelled", s.cancel("h1").Cancelled, true)
	first.stop()

	s.startWorker("queues: {webhooks: {rate: 20/second}}")
	s.awaitCounts(admin.Counts{})
	expectPaced(t, rec.all(), 50*time.Millisecond)
	// One request can overtake another on its way, so the order is that in which the attempts started.
	sent, started := ids(rec.all()), map[string]time.Time{}
	for _, id := range sent {
		started[id] = s.awaitState(id, subjects.WebhookDelivered).Attempts[0].Time
	}
	slices.SortFunc(sent, func(a, b string) int { return started[a].Compare(started[b]) })
	expectEqual(t, "order", strings.Join(sent, " "), "h0 h2 h3 h4 o0 h5 o1 o2 o3")
	testenv.Eventually(t, "the marks to be deleted", func() bool {
		marks, err := s.js.Stream(t.Context(), "WEIR_WEBHOOK_PRIORITY")
		return err == nil && marks.CachedInfo().State.Msgs == 0
	})
}

func TestMixedPrioritiesAreEachSentOnce(t *testing.T) {
	const count = 120
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 2000/second}}")
	s.sendConcurrently(count, func(i int) subjects.Webhook {
		return subjects.Webhook{Tenant: "a", URL: rec.URL, Priority: []string{"high", "high", ""}[i%3]}
	})
	s.awaitCounts(admin.Counts{})
	expectEqual(t, "requests", rec.count(), count)
	_, err := s.try(subjects.Webhook{Tenant: "a", URL: rec.URL, Priority: "urgent"})
	expectEqual(t, "another priority", code(err), subjects.BadRequest)
}

func TestTheTenantWithTheMostHistoryLosesItFirst(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 0/minute}}")
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL, ID: "oldest"})
	s.sendConcurrently(300, func(int) subjects.Webhook { return subjects.Webhook{Tenant: "greedy", URL: rec.URL} })
	history, err := s.js.Stream(t.Context(), historyStream)
	testenv.Must(t, err)
	config := history.CachedInfo().Config
	config.MaxBytes = int64(history.CachedInfo().State.Bytes) + 1000
	_, err = s.js.UpdateStream(t.Context(), config)
	testenv.Must(t, err)
	testenv.Eventually(t, "room to be made", func() bool {
		info, err := history.Info(t.Context())
		return err == nil && info.State.Msgs > 150 && info.State.Msgs < 250
	})
	expectEqual(t, "the oldest is incomplete", s.awaitState("oldest", subjects.WebhookPending).HistoryIncomplete, false)
}

func TestASenderCannotCancelInAnOperatorsName(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker("queues: {webhooks: {rate: 0/minute}}")
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL}, "m", 2)
	asAda := admin.ChangeRequest{WebhookRef: refOf("m0"), By: "ada"}
	_, err := ask[subjects.Cancelled](s, subjects.WebhookCancelSubject, asAda)
	expectEqual(t, "a sender that gives a name", code(err), subjects.BadRequest)

	must[subjects.Cancelled](s, admin.CancelWebhook.Subject, asAda)
	s.cancel("m1")
	by := map[string]string{}
	for _, e := range s.events(events.Admin, 2) {
		by[e.Detail[:2]] = e.By
	}
	expectEqual(t, "audited", by, map[string]string{"m0": "ada", "m1": "(sender)"})
}
