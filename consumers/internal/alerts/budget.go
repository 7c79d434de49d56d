package alerts

import (
	"cmp"
	"math"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// shortestAverage is the least time that holds enough reports to take an average of.
const shortestAverage = 6 * events.LevelInterval

// budgets detects a tenant that keeps using most of a limit.
//
// It sums what was admitted as the microseconds of budget that it used up: 5,000 checks under
// 10,000 a minute are 30 s. So replicas add up, a limit may change midway, and idle time adds nothing.
type budgets struct {
	*table[level]
	rule  string
	share float64
	// byLevel is set when the alert's time is too short for that, as 30 minutes of a daily limit
	// are. The counter's level must then stay above the share for the whole time.
	byLevel bool
}

// level is a tenant's latest report.
type level struct {
	used, limit int64
	window      time.Duration
	reported    time.Time
	// activeSince and aboveSince are when the present run of reports, and of high ones, began.
	activeSince, aboveSince time.Time
}

func (l *level) share() float64 { return float64(l.used) / float64(l.limit) }

// stale says that the window has passed without a check, so that the counter is empty.
func (l *level) stale(now time.Time) bool {
	return now.Sub(l.reported) > max(l.window, 2*events.LevelInterval)
}

func newBudgets(a *policy.BudgetAlert, ruleWindow time.Duration) *budgets {
	b := &budgets{
		table: newTable[level](a.For, int64(math.Round(a.Above*float64(a.For.Microseconds())))),
		rule:  a.Rule, share: a.Above, byLevel: a.For < max(ruleWindow, shortestAverage),
	}
	b.keep = max(a.For, ruleWindow, 2*events.LevelInterval)
	return b
}

func (b *budgets) observe(event *events.Event, now time.Time) {
	if event.Rule != b.rule || event.Limit <= 0 || event.WindowMS <= 0 {
		return
	}
	at, window := happened(event, now), time.Duration(event.WindowMS)*time.Millisecond
	spent := min(float64(event.Count)*float64(window.Microseconds())/float64(event.Limit), 1e15)
	l := &b.add(event.Tenant, int64(spent), at, now).detail
	if at.Before(l.reported) {
		return
	}
	if at.Sub(l.reported) > b.keep {
		l.activeSince = at
	}
	if l.stale(at) || l.share() <= b.share {
		l.aboveSince = at
	}
	l.used, l.limit, l.window, l.reported = event.Used, event.Limit, window, at
}

func (b *budgets) over(now time.Time) (tenants []string) {
	if !b.byLevel {
		for tenant, r := range b.table.over(now) {
			if now.Sub(r.detail.activeSince) >= b.window {
				tenants = append(tenants, tenant)
			}
		}
		return tenants
	}
	for tenant, r := range b.rows {
		l := &r.detail
		held := l.reported.Sub(l.aboveSince) + min(now.Sub(l.reported), l.window)
		if l.share() > b.share && held >= b.window && !l.stale(now) {
			tenants = append(tenants, tenant)
		}
	}
	return tenants
}

func (b *budgets) average(r *row[level], now time.Time) float64 {
	if b.byLevel {
		return r.detail.share()
	}
	return float64(b.total(r, now)) / float64(b.window.Microseconds())
}

func (b *budgets) describe(alert *alertadmin.Alert, now time.Time) {
	if r := b.rows[alert.Subject]; r != nil {
		alert.Count, alert.Rule, alert.Tenant = int64(math.Round(100*b.average(r, now))), b.rule, alert.Subject
		alert.Summary = budgetSummary(alert, b.window, &r.detail)
	}
}

func (b *budgets) top(now time.Time) []alertadmin.Budget {
	best := []alertadmin.Budget{}
	for tenant, r := range b.rows {
		if l := &r.detail; !l.stale(now) {
			budget := alertadmin.Budget{Tenant: tenant, Rule: b.rule, Used: l.used, Limit: l.limit, Share: l.share(), Average: b.average(r, now)}
			best = keepBest(best, budget, alertadmin.MaxBudgets, func(a, b alertadmin.Budget) int {
				return cmp.Or(cmp.Compare(b.Share, a.Share), cmp.Compare(a.Tenant, b.Tenant))
			})
		}
	}
	return best
}
