package outbound_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func answeringText(status int, text string) func(http.ResponseWriter, *http.Request, int) {
	return func(w http.ResponseWriter, _ *http.Request, _ int) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, text)
	}
}

func TestQueuesSayWhyWebhooksAreParkedAndUntilWhen(t *testing.T) {
	s := newTestbed(t)
	s.startWorker()
	rec := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		w.Header().Set("Retry-After", "3000")
		w.WriteHeader(http.StatusTooManyRequests)
	})
	began := time.Now().Truncate(time.Millisecond)
	s.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL + "/secret"}, "m", 10)
	var reply admin.Queues
	testenv.Eventually(t, "every pending webhook to be parked", func() bool {
		reply = s.queues()
		return reply.Buckets[0].Parked.Webhooks == reply.Total.Pending
	})
	row := reply.Buckets[0]
	if until := row.Parked.Until; until.Before(began.Add(3000*time.Second)) || until.After(time.Now().Add(3000*time.Second)) {
		t.Errorf("parked until %v, after a wait of 3000 s was asked for at %v", until, began)
	}
	expectEqual(t, "parking", row.Parked, admin.Parking{
		Webhooks: row.Pending, URLs: 1, Host: strings.TrimPrefix(rec.URL, "http://"), Error: "HTTP 429 Too Many Requests", RetryAfter: true, Until: row.Parked.Until,
	})
	if !row.DrainAtLeast || row.DrainMS < time.Until(row.Parked.Until).Milliseconds() {
		t.Errorf("it promises to drain in %d ms", row.DrainMS)
	}
	expectEqual(t, "the problem", reply.Problems.Parked, admin.WebhookProblem{Count: 1, Buckets: reply.Buckets})
}

func TestProblemsAreJudgedOverAllTenants(t *testing.T) {
	s := newTestbed(t)
	s.setRate("paused", "0/minute")
	s.startWorker("queues: {webhooks: {rate: 200/second}, hourly: {rate: 1/hour}}")
	healthy, gone := newReceiver(t, nil), newReceiver(t, answeringText(http.StatusGone, "no such <hook>\xff"+strings.Repeat("x", 2000)))
	for i := range 3 {
		s.sendMany(subjects.Webhook{Tenant: fmt.Sprint("large", i), Queue: "hourly", URL: healthy.URL}, "m", 4)
	}
	s.send(subjects.Webhook{Tenant: "paused", URL: healthy.URL})
	s.sendMany(subjects.Webhook{Tenant: "many", URL: gone.URL}, "m", 3)
	s.send(subjects.Webhook{Tenant: "few", URL: gone.URL})
	s.awaitCounts(admin.Counts{Pending: 10, Dead: 4})

	problems := must[admin.Queues](s, admin.ListQueues.Subject, admin.QueuesRequest{Limit: 1}).Problems
	tenants := func(problem admin.WebhookProblem) (names []string) {
		for _, bucket := range problem.Buckets {
			names = append(names, bucket.Tenant)
		}
		return append(names, fmt.Sprint("of ", problem.Count))
	}
	expectEqual(t, "paused", tenants(problems.Paused), []string{"paused", "of 1"})
	expectEqual(t, "dead", tenants(problems.Dead), []string{"many", "few", "of 2"})

	few := admin.Selection{Filter: admin.Filter{Tenant: "few"}}
	letters := must[admin.DeadLetters](s, admin.ListDead.Subject, admin.DeadRequest{Selection: few}).Letters
	expectEqual(t, "the receiver's text", letters[0].Response, ("no such <hook>?" + strings.Repeat("x", 2000))[:1024])
}
