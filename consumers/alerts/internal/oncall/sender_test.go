package oncall

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

func TestAlertmanagerHearsAgainOfWhatHasPaged(t *testing.T) {
	var reminders atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var posted []alertmanagerAlert
		err := json.NewDecoder(r.Body).Decode(&posted)
		if err != nil || r.URL.Path != "/under/api/v2/alerts" || posted[0].Labels["subject"] != "paged" || !posted[0].EndsAt.After(time.Now()) {
			t.Errorf("%s got %+v, %v", r.URL, posted, err)
		}
		reminders.Add(1)
	}))
	t.Cleanup(server.Close)
	target, err := Alertmanager(server.URL + "/under/api/v2/alerts")
	testenv.Must(t, err)
	target.remindEvery, target.MinSeverity = 10*time.Millisecond, policy.Medium

	nc := testenv.StartNATS(t).Connect()
	_, err = rpc.Handle(nc, admin.ShowAlerts.Subject, func(context.Context, struct{}) (admin.AlertStatus, error) {
		return admin.AlertStatus{Firing: []admin.Alert{
			{Status: admin.Firing, Severity: policy.High, Subject: "held", Held: admin.Grouped},
			{Status: admin.Firing, Severity: policy.Low, Subject: "mild"},
			{Status: admin.Firing, Severity: policy.High, Subject: "paged"},
		}}, nil
	})
	testenv.Must(t, err)
	js, _ := jetstream.New(nc)
	deliverPages(t, js, target)
	testenv.Eventually(t, "three reminders", func() bool { return reminders.Load() >= 3 })
}

// deliverPages runs a sender for the target on a stream named PAGES.
func deliverPages(t *testing.T, js jetstream.JetStream, target *Target) {
	pages := feed.Feed{JS: js, Stream: jetstream.StreamConfig{Name: "PAGES"}, Logger: zap.NewNop()}
	_, err := js.CreateStream(t.Context(), pages.Stream)
	testenv.Must(t, err)
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return Deliver(ctx, target, pages, prometheus.NewRegistry(), nil)
	})
}

func serve(t *testing.T, handler http.HandlerFunc) (url string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

var adaFiring = admin.Alert{Name: admin.TokenHits, Status: admin.Firing, Severity: policy.High, Subject: "user:ada"}

func TestAReminderThatCrossesAResolutionIsUndone(t *testing.T) {
	t.Parallel()
	var reminded, resolved atomic.Bool
	target, err := Alertmanager(serve(t, func(_ http.ResponseWriter, r *http.Request) {
		var posted []alertmanagerAlert
		_ = json.NewDecoder(r.Body).Decode(&posted)
		reminded.Store(true)
		resolved.Store(posted[0].EndsAt.Before(time.Now()))
	}))
	testenv.Must(t, err)
	target.remindEvery = 10 * time.Millisecond

	nc := testenv.StartNATS(t).Connect()
	_, err = rpc.Handle(nc, admin.ShowAlerts.Subject, func(context.Context, struct{}) (admin.AlertStatus, error) {
		if reminded.Load() { // The alert resolved while the reminder was on its way.
			return admin.AlertStatus{}, nil
		}
		return admin.AlertStatus{Firing: []admin.Alert{adaFiring}}, nil
	})
	testenv.Must(t, err)
	js, _ := jetstream.New(nc)
	deliverPages(t, js, target)
	testenv.Eventually(t, "the resolution", resolved.Load)
}

func TestAPageThatAnotherProcessHasDeliveredIsNotTriedAgain(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	js, _ := jetstream.New(nc)
	var target *Target
	var attempts atomic.Int64
	delivered := make(chan string, 2)
	target, err := Webhook(serve(t, func(w http.ResponseWriter, r *http.Request) {
		if attempts.Add(1) > 1 {
			var alert admin.Alert
			_ = json.NewDecoder(r.Body).Decode(&alert)
			delivered <- alert.Status
			return
		}
		// Acknowledge the first page, as another process does after it has taken the page over.
		if _, err := nc.Request("$JS.ACK.PAGES."+target.queueName()+".1.1.1.0.0", nil, testenv.Patience); err != nil {
			t.Error(err)
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	testenv.Must(t, err)
	deliverPages(t, js, target)

	alert := adaFiring
	for _, alert.Status = range []string{admin.Firing, admin.Resolved} {
		data, _ := json.Marshal(alert)
		_, err := js.Publish(t.Context(), "PAGES", data)
		testenv.Must(t, err)
	}
	testenv.Eventually(t, "a delivery", func() bool { return len(delivered) > 0 })
	if status := <-delivered; status != admin.Resolved {
		t.Errorf("the page was delivered a second time, as %s", status)
	}
}

// An incident opened by one release is resolved by the next, so its key is a stored format.
func TestPagerDutysKeyAndSummary(t *testing.T) {
	alert := admin.Alert{Name: admin.TokenHits, Status: admin.Firing, Subject: "user:ada", Summary: strings.Repeat("é", 2000)}
	data, err := encodePagerDuty("key", alert)
	testenv.Must(t, err)
	var event pagerDutyEvent
	testenv.Must(t, json.Unmarshal(data, &event))
	if event.DedupKey != "weir/token_hits/24d97c77507b39d36385d0960b14ce53" {
		t.Errorf("dedup_key is %s", event.DedupKey)
	}
	if summary := event.Payload.Summary; len(summary) > 1024 || strings.ContainsRune(summary, utf8.RuneError) {
		t.Errorf("the summary is %d bytes: %s", len(summary), summary)
	}
}
