package alerts

import (
	"cmp"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// countDetector detects a subject that has too many events within a window. It serves token_hits,
// anonymous_ip_hits and dead_letters.
type countDetector struct {
	*windowSums[latestEvent]
	summary func(alert *admin.Alert, within time.Duration) string
}

// latestEvent is what is kept of a subject's latest event. For a dead letter, the rule is its queue.
type latestEvent struct{ rule, keyName string }

func newCountDetector(a *policy.CountAlert, summary func(*admin.Alert, time.Duration) string) *countDetector {
	return &countDetector{newWindowSums[latestEvent](a.Within, a.Above), summary}
}

func (d *countDetector) observe(subject, rule string, event *events.Event, now time.Time) {
	if at := eventTime(event, now); now.Sub(at) < d.window {
		sum := d.add(subject, event.Tenant, event.Count, at, now)
		sum.detail = latestEvent{rule, event.KeyName}
	}
}

func (d *countDetector) breaching(now time.Time) tenantBySubject {
	subjects := tenantBySubject{}
	for subject, sum := range d.aboveThreshold(now) {
		subjects[subject] = sum.tenant
	}
	return subjects
}

func (d *countDetector) describe(alert *admin.Alert, now time.Time) {
	if sum := d.bySubject[alert.Subject]; sum != nil {
		alert.Count, alert.Rule, alert.KeyName, alert.Tenant = d.total(sum, now), sum.detail.rule, sum.detail.keyName, sum.tenant
		alert.Summary = d.summary(alert, d.window)
	}
}

// mostLimited returns the subjects with the highest totals, whether or not they are past the threshold.
func (d *countDetector) mostLimited(now time.Time) []admin.Principal {
	top := []admin.Principal{}
	for subject, sum := range d.bySubject {
		if hits := d.total(sum, now); hits > 0 {
			principal := admin.Principal{Principal: subject, KeyName: sum.detail.keyName, Hits: hits, Rule: sum.detail.rule, Tenant: sum.tenant}
			top = insertBounded(top, principal, admin.MaxPrincipals, func(a, b admin.Principal) int {
				return cmp.Or(cmp.Compare(b.Hits, a.Hits), cmp.Compare(a.Principal, b.Principal))
			})
		}
	}
	return top
}
