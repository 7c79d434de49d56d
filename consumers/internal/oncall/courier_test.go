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

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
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
	target.reminder, target.MinSeverity = 10*time.Millisecond, policy.Medium

	nc := testenv.StartNATS(t).Connect()
	_, err = rpc.Handle(nc, alertadmin.StatusSubject, func(context.Context, struct{}) (alertadmin.Status, error) {
		return alertadmin.Status{Firing: []alertadmin.Alert{
			{Status: alertadmin.Firing, Severity: policy.High, Subject: "held", Held: alertadmin.Grouped},
			{Status: alertadmin.Firing, Severity: policy.Low, Subject: "mild"},
			{Status: alertadmin.Firing, Severity: policy.High, Subject: "paged"},
		}}, nil
	})
	testenv.Must(t, err)
	js, _ := jetstream.New(nc)
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return Deliver(ctx, target, feed.Feed{JS: js, Stream: jetstream.StreamConfig{Name: "PAGES"}, Logger: zap.NewNop()}, prometheus.NewRegistry())
	})
	testenv.Eventually(t, "three reminders", func() bool { return reminders.Load() >= 3 })
}

// An incident opened by one release is resolved by the next, so its key is a stored format.
func TestPagerDutysKeyAndSummary(t *testing.T) {
	alert := alertadmin.Alert{Name: alertadmin.TokenHits, Status: alertadmin.Firing, Subject: "user:ada", Summary: strings.Repeat("é", 2000)}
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
