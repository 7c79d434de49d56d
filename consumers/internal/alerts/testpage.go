package alerts

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nuid"

	"github.com/weir/weir/consumers/internal/oncall"
	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/subjects"
)

const (
	// testLength outlasts Alertmanager's default group_wait, within which a resolved alert notifies nobody.
	testLength = time.Minute
	// testWait is how long the request waits to hear from the targets.
	testWait = 8 * time.Second
)

// testPages is the detector of test pages, so that they take the same way as real ones.
type testPages map[string]alertadmin.Alert

func (t testPages) over(now time.Time) []string {
	maps.DeleteFunc(t, func(_ string, page alertadmin.Alert) bool { return now.Sub(page.Since) >= testLength })
	return slices.Collect(maps.Keys(t))
}

func (t testPages) describe(alert *alertadmin.Alert, _ time.Time) {
	if page, known := t[alert.Subject]; known {
		*alert = page
	}
}

func (testPages) cleared(_, _ time.Duration) bool { return true }

func (l *leader) test(ctx context.Context, request alertadmin.TestRequest) (result alertadmin.TestResult, err error) {
	severity, err := policy.ParseSeverity(cmp.Or(request.Severity, string(policy.Critical)))
	if err != nil {
		return result, badRequest("severity: %.200v", err)
	}
	if len(request.By) > check.MaxIDBytes {
		return result, rpc.Errorf(subjects.TooLarge, "by: is up to %d bytes", check.MaxIDBytes)
	}
	page := alertadmin.Alert{
		Name: alertadmin.Test, Status: alertadmin.Firing, Severity: severity, Subject: nuid.Next(), Since: l.now(),
		Summary: "This is a test page from Weir. Nothing is wrong, and it resolves in a minute.",
	}
	outcomes, err := l.JS.Conn().SubscribeSync(oncall.OutcomePrefix + page.Subject)
	if err != nil {
		return result, err
	}
	defer outcomes.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.

	ctx, cancel := context.WithTimeout(ctx, testWait)
	defer cancel()
	if err := l.raise(ctx, page); err != nil {
		return result, err
	}
	l.acts.Emit(events.Event{Type: events.Admin, Act: "alerts.test", Detail: string(severity), By: request.By})

	result = alertadmin.TestResult{Alert: page, Targets: make([]alertadmin.Delivery, len(l.Targets))}
	for i, target := range l.Targets {
		result.Targets[i] = alertadmin.Delivery{Target: target.Name, Outcome: alertadmin.Skipped}
		if target.Wants(severity) {
			result.Targets[i].Outcome = alertadmin.Queued
		}
	}
	for slices.ContainsFunc(result.Targets, func(d alertadmin.Delivery) bool { return d.Outcome == alertadmin.Queued }) && ctx.Err() == nil {
		var heard alertadmin.Delivery
		if msg, err := outcomes.NextMsgWithContext(ctx); err != nil || json.Unmarshal(msg.Data, &heard) != nil {
			break
		}
		if at := slices.IndexFunc(result.Targets, func(d alertadmin.Delivery) bool { return d.Target == heard.Target }); at >= 0 {
			result.Targets[at] = heard
		}
	}
	return result, nil
}

// raise waits until a round has published the page, and withdraws it if none does in time.
func (l *leader) raise(ctx context.Context, page alertadmin.Alert) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.tests) >= maxPaged {
		return rpc.Errorf(subjects.TooLarge, "%d test pages are firing already; wait a minute", maxPaged)
	}
	l.tests[page.Subject] = page
	for l.books[alertadmin.Test].firing[page.Subject] == nil {
		l.mu.Unlock()
		waited := feed.Sleep(ctx, roundInterval/5)
		if l.mu.Lock(); !waited {
			delete(l.tests, page.Subject)
			return rpc.Errorf(subjects.Unavailable, "the test page could not be stored in JetStream")
		}
	}
	return nil
}
