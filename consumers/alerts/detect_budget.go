package alerts

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

const (
	// shortestAverage is the least time that holds enough budget events to take an average of.
	shortestAverage = 6 * events.LevelInterval
	// maxSpentMicros bounds what one event adds to a sum, which keeps the sum far from overflow.
	maxSpentMicros = 1e15
)

// budgetDetector detects tenant_budget: a tenant keeps using most of its limit under one rule. Each
// limiter replica sends an event every 10 s for each tenant that it has admitted anything for.
//
// Usually it judges the average use over the alert's time. For that it turns each event's amount
// into the time that the limit takes to allow it: 5,000 checks under 10,000 a minute are 30 s. The
// sum of those times, divided by the alert's time, is the average share. Counted like this, the
// events of several replicas add up, the limit may change midway, and idle time adds nothing.
type budgetDetector struct {
	// The sums are in microseconds, and their window is the alert's time.
	*windowSums[budgetLevel]
	rule string
	// maxShare is the share of the limit above which the alert fires, such as 0.8.
	maxShare float64
	// byLevel is set when the alert's time is too short for an average, as 30 minutes are for a daily
	// limit. The level of the tenant's counter must then stay above maxShare for the whole time instead.
	byLevel bool
}

// budgetLevel is how full a tenant's counter was at its latest event.
type budgetLevel struct {
	used, limit int64
	unit        string
	ruleWindow  time.Duration
	reportedAt  time.Time
	// activeSince is when the tenant's present run of events began, and aboveSince is when its
	// present run of levels above maxShare began.
	activeSince, aboveSince time.Time
}

func (l *budgetLevel) share() float64 { return float64(l.used) / float64(l.limit) }

// expired says that the rule's window has passed without an event, so that the counter is empty again.
func (l *budgetLevel) expired(now time.Time) bool {
	return now.Sub(l.reportedAt) > max(l.ruleWindow, 2*events.LevelInterval)
}

func newBudgetDetector(a *policy.BudgetAlert, ruleWindow time.Duration) *budgetDetector {
	thresholdMicros := int64(math.Round(a.Above * float64(a.For.Microseconds())))
	sums := newWindowSums[budgetLevel](a.For, thresholdMicros)
	sums.forgetAfter = max(a.For, ruleWindow, 2*events.LevelInterval)
	return &budgetDetector{windowSums: sums, rule: a.Rule, maxShare: a.Above, byLevel: a.For < max(ruleWindow, shortestAverage)}
}

func (d *budgetDetector) observe(event *events.Event, now time.Time) {
	if event.Rule != d.rule || event.Limit <= 0 || event.WindowMS <= 0 {
		return
	}
	at, ruleWindow := eventTime(event, now), time.Duration(event.WindowMS)*time.Millisecond
	spentMicros := float64(event.Count-event.Refunded) * float64(ruleWindow.Microseconds()) / float64(event.Limit)
	spentMicros = max(-maxSpentMicros, min(spentMicros, maxSpentMicros))
	level := &d.add(event.Tenant, event.Tenant, int64(spentMicros), at, now).detail
	if at.Before(level.reportedAt) {
		return // Another replica has already reported a newer level.
	}
	if at.Sub(level.reportedAt) > d.forgetAfter {
		level.activeSince = at
	}
	// This looks at the previous level. If that was not above maxShare, a run can begin no earlier than now.
	if level.expired(at) || level.share() <= d.maxShare {
		level.aboveSince = at
	}
	level.used, level.limit, level.ruleWindow, level.reportedAt = event.Used, event.Limit, ruleWindow, at
	level.unit = event.Unit
}

func (d *budgetDetector) breaching(now time.Time) tenantBySubject {
	tenants := tenantBySubject{}
	if !d.byLevel {
		for tenant, sum := range d.aboveThreshold(now) {
			if now.Sub(sum.detail.activeSince) >= d.window { // One early burst is no average over the whole time.
				tenants[tenant] = tenant
			}
		}
		return tenants
	}
	for tenant, sum := range d.bySubject {
		level := &sum.detail
		// After its latest event, a level is taken to hold for at most the rule's window.
		aboveFor := level.reportedAt.Sub(level.aboveSince) + min(now.Sub(level.reportedAt), level.ruleWindow)
		if level.share() > d.maxShare && aboveFor >= d.window && !level.expired(now) {
			tenants[tenant] = tenant
		}
	}
	return tenants
}

// judgedShare returns the share of its limit that the alert holds a tenant to have used.
func (d *budgetDetector) judgedShare(sum *subjectSum[budgetLevel], now time.Time) float64 {
	if d.byLevel {
		return sum.detail.share()
	}
	// The total is negative when a charge has left the window and its refund has not.
	return float64(max(0, d.total(sum, now))) / float64(d.window.Microseconds())
}

func (d *budgetDetector) describe(alert *admin.Alert, now time.Time) {
	if sum := d.bySubject[alert.Subject]; sum != nil {
		alert.Count, alert.Rule, alert.Tenant = int64(math.Round(100*d.judgedShare(sum, now))), d.rule, alert.Subject
		alert.Limit = cmp.Or(alert.Limit, fmt.Sprintf("%d/%s", sum.detail.limit, duration(sum.detail.ruleWindow)))
		alert.Summary = budgetSummary(alert, d.window, &sum.detail)
	}
}

// fullest returns the budgets with the highest levels, whether or not they are past the threshold.
func (d *budgetDetector) fullest(now time.Time) []admin.Budget {
	top := []admin.Budget{}
	for tenant, sum := range d.bySubject {
		if level := &sum.detail; !level.expired(now) {
			budget := admin.Budget{
				Tenant: tenant, Rule: d.rule, Unit: level.unit, Used: level.used, Limit: level.limit, Share: level.share(), Average: d.judgedShare(sum, now),
			}
			top = insertBounded(top, budget, admin.MaxBudgets, func(a, b admin.Budget) int {
				return cmp.Or(cmp.Compare(b.Share, a.Share), cmp.Compare(a.Tenant, b.Tenant))
			})
		}
	}
	return top
}
