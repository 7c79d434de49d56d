package alerts

import (
	"cmp"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/roster"
)

// detector keeps the figures of one alert, and says which subjects are past its threshold. It does
// not know what is firing, and it reads no clock: the time is always passed in.
type detector interface {
	// breaching returns the subjects that are past the threshold now.
	breaching(now time.Time) tenantBySubject
	// describe sets an alert's summary and figures. It leaves them alone if it has forgotten the subject.
	describe(alert *admin.Alert, now time.Time)
	// mayResolve is asked about a firing subject that is no longer breaching. belowFor is how long
	// that has been so, and upToDateFor is how long the detector's input has been up to date.
	mayResolve(subject string, belowFor, upToDateFor time.Duration) bool
}

// tenantBySubject is a set of subjects, each with the tenant that it belongs to, or "" if it has none.
type tenantBySubject map[string]string

func withoutTenants[V any](bySubject map[string]V) tenantBySubject {
	subjects := tenantBySubject{}
	for subject := range bySubject {
		subjects[subject] = ""
	}
	return subjects
}

// input is where a detector's figures come from.
type input string

const (
	// countedEvents are those that detectors add up: hits, uses of a budget and dead letters.
	countedEvents input = "events"
	// statusEvents say that Redis is down or that a backlog is old. They have a reader of their own,
	// so that store_down never waits behind a flood of hits.
	statusEvents input = "reports"
	heartbeats   input = "heartbeats"
)

// definition is one alert as the policy sets it.
type definition struct {
	name     string
	input    input
	severity policy.Severity
	// detector is nil if the policy turns the alert off.
	detector detector
}

// goesByLatestReport says that the alert is judged by the latest thing that was heard, and not by a sum.
func (d definition) goesByLatestReport() bool {
	budgets, isBudget := d.detector.(*budgetDetector)
	return d.input != countedEvents || (isBudget && budgets.byLevel)
}

// thresholds is all of a policy that the detectors depend on.
type thresholds struct {
	policy.Alerts
	// budgetRuleWindow is the window of the rule that tenant_budget watches.
	budgetRuleWindow time.Duration
	withoutRedis     string
}

func thresholdsOf(p *policy.Policy) thresholds {
	t := thresholds{Alerts: p.Alerts, withoutRedis: admin.WithoutRedis(p)}
	if t.TenantBudget != nil {
		if rule := p.Rule(t.TenantBudget.Rule); rule != nil {
			t.budgetRuleWindow = rule.Limit.Window
		}
	}
	return t
}

// detectors is all the detectors for one set of thresholds. It passes each event to those that want it.
type detectors struct {
	// The detector of an alert that is off is nil. The exception is principals, which also supplies
	// the list of the most limited principals.
	principals, addresses, deadLetters *countDetector
	subnets                            *surgeDetector
	budgets                            *budgetDetector
	store                              *storeDownDetector
	backlogs                           *backlogDetector

	// definitions has every alert, on or off, in the order in which a round judges them: the most urgent first.
	definitions []definition
	// longestWindow is how old an event can be and still matter to some detector.
	longestWindow time.Duration
}

func newDetectors(t thresholds, testPages testPageDetector, replicas *roster.Roster) *detectors {
	d := &detectors{definitions: []definition{
		{name: admin.StoreDown, input: statusEvents}, {name: admin.TestAlert, input: statusEvents, detector: testPages},
		{name: admin.ReplicaSilent, input: heartbeats}, {name: admin.RoleFailing, input: heartbeats},
		{name: admin.TargetFailing, input: heartbeats}, {name: admin.CapacityFull, input: heartbeats},
		{name: admin.SubnetSurge, input: countedEvents}, {name: admin.AnonymousIPHits, input: countedEvents},
		{name: admin.TokenHits, input: countedEvents}, {name: admin.TenantBudget, input: countedEvents},
		{name: admin.WebhookBacklog, input: statusEvents}, {name: admin.DeadLettersAlert, input: countedEvents},
	}}
	d.principals = newCountDetector(cmp.Or(t.TokenHits, &policy.CountAlert{Above: policy.MaxLimit, Within: time.Hour}), principalSummary)
	d.longestWindow = d.principals.window
	if a := t.TokenHits; a != nil {
		d.enable(admin.TokenHits, a.Severity, d.principals, a.Within)
	}
	if a := t.AnonymousIPHits; a != nil {
		d.addresses = newCountDetector(a, addressSummary)
		d.enable(admin.AnonymousIPHits, a.Severity, d.addresses, a.Within)
	}
	if a := t.DeadLetters; a != nil {
		d.deadLetters = newCountDetector(a, deadLetterSummary)
		d.enable(admin.DeadLettersAlert, a.Severity, d.deadLetters, a.Within)
	}
	if a := t.SubnetSurge; a != nil {
		d.subnets = &surgeDetector{newWindowSums[subnet](a.Within, a.Above), a.Addresses, a.Block}
		d.enable(admin.SubnetSurge, a.Severity, d.subnets, a.Within)
	}
	if a := t.TenantBudget; a != nil {
		d.budgets = newBudgetDetector(a, t.budgetRuleWindow)
		d.enable(admin.TenantBudget, a.Severity, d.budgets, a.For+d.budgets.forgetAfter)
	}
	if a := t.StoreDown; a != nil {
		d.store = &storeDownDetector{after: a.For, effect: t.withoutRedis, down: latestReports{}}
		d.enable(admin.StoreDown, a.Severity, d.store, 0)
	}
	if a := t.WebhookBacklog; a != nil {
		d.backlogs = &backlogDetector{reports: latestReports{}}
		d.enable(admin.WebhookBacklog, a.Severity, d.backlogs, 0)
	}
	if a := t.ReplicaSilent; a != nil {
		d.enable(admin.ReplicaSilent, a.Severity, silentReplicaDetector{replicas, a.For}, 0)
	}
	enableProblemAlert := func(name string, a *policy.LastingAlert, summary problemSummary) {
		if a != nil {
			d.enable(name, a.Severity, problemDetector{replicas, name, a.For, summary}, 0)
		}
	}
	enableProblemAlert(admin.RoleFailing, t.RoleFailing, failingRoleSummary)
	enableProblemAlert(admin.TargetFailing, t.TargetFailing, failingTargetSummary)
	enableProblemAlert(admin.CapacityFull, t.CapacityFull, fullSummary)
	return d
}

// enable turns an alert on. window is how far back counted events matter to it.
func (d *detectors) enable(name string, severity policy.Severity, with detector, window time.Duration) {
	for i := range d.definitions {
		if alert := &d.definitions[i]; alert.name == name {
			alert.severity, alert.detector = severity, with
		}
	}
	d.longestWindow = max(d.longestWindow, window)
}

func (d *detectors) observe(event *events.Event, now time.Time) {
	switch {
	case event.Type == events.Hit:
		d.observeHit(event, now)
	case event.Type == events.Budget && d.budgets != nil:
		d.budgets.observe(event, now)
	case event.Type == events.Webhook && event.Status == events.Dead && d.deadLetters != nil:
		d.deadLetters.observe(cmp.Or(event.Tenant, event.Queue), event.Queue, event, now)
	case event.Type == events.Store && d.store != nil:
		d.store.observe(event, now)
	case event.Type == events.Backlog && d.backlogs != nil:
		d.backlogs.observe(event, now)
	}
}

func (d *detectors) observeHit(event *events.Event, now time.Time) {
	switch {
	case event.Shadow: // A shadow rule refused nobody.
	case event.Principal != "":
		d.principals.observe(event.Principal, event.Rule, event, now)
	case event.IP != "":
		if d.addresses != nil {
			d.addresses.observe(event.IP, event.Rule, event, now)
		}
		if d.subnets != nil {
			d.subnets.observe(event, now)
		}
	}
}

// forgetIdle frees the subjects whose events are all too old to matter.
func (d *detectors) forgetIdle(now time.Time) {
	d.principals.forgetIdle(now) // It counts even while token_hits is off.
	for _, alert := range d.definitions {
		if sums, ok := alert.detector.(interface{ forgetIdle(time.Time) }); ok {
			sums.forgetIdle(now)
		}
	}
}

// eventTime returns when an event happened, or now if the clock of its replica is ahead of ours.
func eventTime(event *events.Event, now time.Time) time.Time {
	if event.Time.After(now) {
		return now
	}
	return event.Time
}
