package alerts

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nuid"

	"github.com/weir/weir/consumers/alerts/internal/oncall"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

const (
	// testLength is how long a test page fires. Alertmanager notifies nobody of an alert that resolves
	// within its group_wait, so this is longer than that setting's default.
	testLength = time.Minute
	// testWait is how long the request waits to hear from the targets.
	testWait = 8 * time.Second
)

// testPageDetector holds the test pages that operators have asked for, by subject. It is a detector
// so that a test page is published and delivered by the same code as a real one.
type testPageDetector map[string]admin.Alert

func (t testPageDetector) breaching(now time.Time) tenantBySubject {
	maps.DeleteFunc(t, func(_ string, page admin.Alert) bool { return now.Sub(page.Since) >= testLength })
	return withoutTenants(t)
}

func (t testPageDetector) describe(alert *admin.Alert, _ time.Time) {
	if page, known := t[alert.Subject]; known {
		*alert = page
	}
}

func (testPageDetector) mayResolve(_ string, _, _ time.Duration) bool { return true }

// sendTestPage fires a test page, and waits to hear what became of the first attempt at each target.
func (l *leader) sendTestPage(ctx context.Context, request admin.TestPageRequest) (result admin.TestPageResult, err error) {
	severity, err := policy.ParseSeverity(cmp.Or(request.Severity, string(policy.Critical)))
	if err != nil {
		return result, rpc.BadRequest("severity: %.200v", err)
	}
	page := admin.Alert{
		Name: admin.TestAlert, Status: admin.Firing, Severity: severity, Subject: nuid.Next(), Since: l.now(),
		Summary: "This is a test page from Weir. Nothing is wrong, and it resolves in a minute.",
	}
	// Any process may be the one that delivers the page, so the outcomes come over NATS.
	outcomes, err := l.NATS.SubscribeSync(oncall.OutcomePrefix + page.Subject)
	if err != nil {
		return result, err
	}
	defer outcomes.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.

	ctx, cancel := context.WithTimeout(ctx, testWait)
	defer cancel()
	if err := l.fireTestPage(ctx, page); err != nil {
		return result, err
	}
	audit := events.OperatorAct("alerts.test", request.By, request.Reason)
	audit.Detail = string(severity)
	l.auditEvents.Emit(audit)

	result = admin.TestPageResult{Alert: page, Targets: make([]admin.PageDelivery, len(l.oncall))}
	for i, target := range l.oncall {
		result.Targets[i] = admin.PageDelivery{Target: target.Name, Outcome: admin.PageSkipped}
		if target.Wants(severity) {
			result.Targets[i].Outcome = admin.PageQueued
		}
	}
	isQueued := func(d admin.PageDelivery) bool { return d.Outcome == admin.PageQueued }
	for slices.ContainsFunc(result.Targets, isQueued) && ctx.Err() == nil {
		var heard admin.PageDelivery
		if msg, err := outcomes.NextMsgWithContext(ctx); err != nil || json.Unmarshal(msg.Data, &heard) != nil {
			break
		}
		if at := slices.IndexFunc(result.Targets, func(d admin.PageDelivery) bool { return d.Target == heard.Target }); at >= 0 {
			result.Targets[at] = heard
		}
	}
	return result, nil
}

// fireTestPage adds a page to the detector, and waits until a round has published it. If ctx ends
// first, it takes the page back.
func (l *leader) fireTestPage(ctx context.Context, page admin.Alert) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.testPages) >= maxPages {
		return rpc.Errorf(subjects.TooLarge, "%d test pages are firing already; wait a minute", maxPages)
	}
	l.testPages[page.Subject] = page
	for l.firing[admin.TestAlert].bySubject[page.Subject] == nil {
		l.mu.Unlock()
		err := retry.Sleep(ctx, roundInterval/5)
		l.mu.Lock()
		if err != nil {
			delete(l.testPages, page.Subject)
			return rpc.Errorf(subjects.Unavailable, "the test page could not be stored in JetStream")
		}
	}
	return nil
}
