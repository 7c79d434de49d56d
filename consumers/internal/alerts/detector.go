package alerts

import (
	"cmp"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// detector knows one alert's condition. It is a function of events and of a time passed in.
type detector interface {
	// over lists the subjects that are past the threshold.
	over(now time.Time) []string
	// describe sets the summary and the figures of an alert, if it still knows the subject.
	describe(alert *alertadmin.Alert, now time.Time)
	// cleared says whether a firing subject that is no longer over may resolve. It has not been
	// over for calm, and events have been read without a break for steady.
	cleared(calm, steady time.Duration) bool
}

// alarm is a detector as the policy sets it. Its detector is nil if the alert is off.
type alarm struct {
	name     string
	severity policy.Severity
	detector detector
	source   source
}

// byLatest says that the alarm goes by the latest report, and not by a sum.
func (a alarm) byLatest() bool {
	budgets, ok := a.detector.(*budgets)
	return a.source == reports || (ok && budgets.byLevel)
}

// source is one of the two readers of the event stream. Reports have their own so that store_down
// never waits behind a flood of hits.
type source int

const (
	counts source = iota
	reports
)

// settings is all of a policy that the detectors depend on.
type settings struct {
	policy.Alerts
	budgetWindow time.Duration
}

func settingsOf(p *policy.Policy) settings {
	s := settings{Alerts: p.Alerts}
	if s.TenantBudget != nil {
		if rule := p.Rule(s.TenantBudget.Rule); rule != nil {
			s.budgetWindow = rule.Limit.Window
		}
	}
	return s
}

// detectors is every detector under one policy. Those that are off are nil, except principals,
// which also feeds the list of the most limited.
type detectors struct {
	principals, addresses, deadLetters *counter
	subnets                            *surge
	budgets                            *budgets
	store                              *storeHealth
	backlogs                           *backlogs

	// alarms has the most urgent first.
	alarms []alarm
	// memory is how far back events matter.
	memory time.Duration
}

func newDetectors(s settings, tests testPages) *detectors {
	d := &detectors{alarms: []alarm{
		{name: alertadmin.StoreDown, source: reports}, {name: alertadmin.Test, source: reports, detector: tests},
		{name: alertadmin.SubnetSurge}, {name: alertadmin.AnonymousIPHits}, {name: alertadmin.TokenHits},
		{name: alertadmin.TenantBudget}, {name: alertadmin.WebhookBacklog, source: reports}, {name: alertadmin.DeadLetters},
	}}
	d.principals = newCounter(cmp.Or(s.TokenHits, &policy.CountAlert{Above: policy.MaxLimit, Within: time.Hour}), principalSummary)
	d.memory = d.principals.window
	if a := s.TokenHits; a != nil {
		d.arm(alertadmin.TokenHits, a.Severity, d.principals, a.Within)
	}
	if a := s.AnonymousIPHits; a != nil {
		d.addresses = newCounter(a, addressSummary)
		d.arm(alertadmin.AnonymousIPHits, a.Severity, d.addresses, a.Within)
	}
	if a := s.DeadLetters; a != nil {
		d.deadLetters = newCounter(a, deadLetterSummary)
		d.arm(alertadmin.DeadLetters, a.Severity, d.deadLetters, a.Within)
	}
	if a := s.SubnetSurge; a != nil {
		d.subnets = newSurge(a)
		d.arm(alertadmin.SubnetSurge, a.Severity, d.subnets, a.Within)
	}
	if a := s.TenantBudget; a != nil {
		d.budgets = newBudgets(a, s.budgetWindow)
		d.arm(alertadmin.TenantBudget, a.Severity, d.budgets, a.For+d.budgets.keep)
	}
	if a := s.StoreDown; a != nil {
		d.store = &storeHealth{after: a.For, down: map[string]report{}}
		d.arm(alertadmin.StoreDown, a.Severity, d.store, 0)
	}
	if a := s.WebhookBacklog; a != nil {
		d.backlogs = &backlogs{old: map[string]report{}}
		d.arm(alertadmin.WebhookBacklog, a.Severity, d.backlogs, 0)
	}
	return d
}

func (d *detectors) arm(name string, severity policy.Severity, on detector, memory time.Duration) {
	for i := range d.alarms {
		if a := &d.alarms[i]; a.name == name {
			a.severity, a.detector = severity, on
		}
	}
	d.memory = max(d.memory, memory)
}

func (d *detectors) observe(event *events.Event, now time.Time) {
	switch event.Type {
	case events.Hit:
		d.observeHit(event, now)
	case events.Budget:
		if d.budgets != nil {
			d.budgets.observe(event, now)
		}
	case events.Webhook:
		if d.deadLetters != nil && event.Status == events.Dead {
			d.deadLetters.observe(cmp.Or(event.Tenant, event.Queue), event.Queue, event, now)
		}
	case events.Store:
		if d.store != nil {
			d.store.observe(event, now)
		}
	case events.Backlog:
		if d.backlogs != nil {
			d.backlogs.observe(event, now)
		}
	}
}

func (d *detectors) observeHit(event *events.Event, now time.Time) {
	switch {
	case event.Shadow:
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

// sweep frees the subjects that have gone quiet.
func (d *detectors) sweep(now time.Time) {
	for _, c := range []*counter{d.principals, d.addresses, d.deadLetters} {
		if c != nil {
			c.sweep(now)
		}
	}
	if d.subnets != nil {
		d.subnets.sweep(now)
	}
	if d.budgets != nil {
		d.budgets.sweep(now)
	}
}

// happened is an event's time, unless its replica's clock is ahead of ours.
func happened(event *events.Event, now time.Time) time.Time {
	if event.Time.After(now) {
		return now
	}
	return event.Time
}
