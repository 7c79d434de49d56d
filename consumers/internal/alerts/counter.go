package alerts

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// counter detects a subject that has too many of something within a time.
type counter struct {
	*table[origin]
	summary func(alert *alertadmin.Alert, within time.Duration) string
}

// origin is where a subject's latest event came from.
type origin struct{ rule, tenant string }

func newCounter(a *policy.CountAlert, summary func(*alertadmin.Alert, time.Duration) string) *counter {
	return &counter{newTable[origin](a.Within, a.Above), summary}
}

func (c *counter) observe(subject, rule string, event *events.Event, now time.Time) {
	if at := happened(event, now); now.Sub(at) < c.window {
		c.add(subject, event.Count, at, now).detail = origin{rule, event.Tenant}
	}
}

func (c *counter) over(now time.Time) []string { return slices.Collect(maps.Keys(c.table.over(now))) }

func (c *counter) describe(alert *alertadmin.Alert, now time.Time) {
	if r := c.rows[alert.Subject]; r != nil {
		alert.Count, alert.Rule, alert.Tenant = c.total(r, now), r.detail.rule, r.detail.tenant
		alert.Summary = c.summary(alert, c.window)
	}
}

func (c *counter) top(now time.Time) []alertadmin.Principal {
	best := []alertadmin.Principal{}
	for subject, r := range c.rows {
		if hits := c.total(r, now); hits > 0 {
			principal := alertadmin.Principal{Principal: subject, Hits: hits, Rule: r.detail.rule, Tenant: r.detail.tenant}
			best = keepBest(best, principal, alertadmin.MaxPrincipals, func(a, b alertadmin.Principal) int {
				return cmp.Or(cmp.Compare(b.Hits, a.Hits), cmp.Compare(a.Principal, b.Principal))
			})
		}
	}
	return best
}
