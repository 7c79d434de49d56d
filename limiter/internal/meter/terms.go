package meter

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/engine"
)

// A period is billed by the plan that was in force at its end. Each check records the terms of its plan,
// but a plan can also change after a counter's last check. This file records those changes.

// reviewRestFactor keeps reviews, which read the whole running period, to a small share of the time.
const reviewRestFactor = 20

// termsOf returns the terms of a rule for a tenant and tier, in the period that holds a moment.
func termsOf(e *engine.Engine, p *policy.Policy, rule *policy.Rule, tenant, tier string, at time.Time) metering.Terms {
	gate := p.GateOf(rule, tenant, tier, e.Overrides, at)
	start, end := p.PeriodOf(&gate, at)
	terms := metering.Terms{At: metering.StampAt(e.Now().UnixMilli()), Included: metering.NothingIncluded, IncludedAtEnd: metering.NothingIncluded}
	if !rule.PerTenant() {
		terms.CallerTenant, terms.CallerTier = tenant, tier
	}
	lastMoment := end.Add(-time.Millisecond)
	terms.From, terms.To = metering.DayOf(start, p.Zone), metering.DayOf(lastMoment, p.Zone)
	// The history goes by days, so it cannot tell the overage of a window that does not.
	if len(rule.Included) == 0 || p.Calendar(&gate).Zone == nil {
		return terms
	}
	if included, ok := rule.IncludedFor(gate.Tier); ok {
		terms.Included = included
	}
	if included, ok := rule.IncludedFor(p.GateOf(rule, tenant, tier, e.Overrides, lastMoment).Tier); ok {
		terms.IncludedAtEnd = included
	}
	return terms
}

// PlanChanged is told that an operator has changed a tenant's tier, cycle day or limit. It records the new
// terms of the tenant's own counters at once. Those of its callers' counters follow with the next review.
func (m *Meter) PlanChanged(tenant string) {
	p, now := m.Engine.Policy(), m.Engine.Now()
	var request check.Request
	request.Tenant = tenant
	call := policy.Call{Request: &request}
	for _, rule := range p.Rules {
		if !rule.Meter {
			continue
		}
		m.plansChanged.Store(true)
		if len(rule.Per) == 1 && rule.PerTenant() {
			counter, _ := rule.Counter(call)
			m.table.addNote(metering.Record{
				Key: engine.MeteredKey(rule, call), Counter: counter, Day: metering.DayOf(now, p.Zone), Terms: termsOf(m.Engine, p, rule, tenant, "", now),
			})
		}
	}
}

// keepReviewingTerms reviews the recorded terms after a start, a new policy, or a change of a plan.
func (m *Meter) keepReviewingTerms(ctx context.Context) {
	var reviewed *policy.Policy
	for pause := m.Pace.Settling; retry.Sleep(ctx, pause) == nil; {
		pause = m.Pace.Interval
		p := m.Engine.Policy()
		if !m.plansChanged.Swap(false) && p == reviewed {
			continue
		}
		if reviewed = p; !p.Meters() {
			continue
		}
		if retry.Sleep(ctx, m.Pace.Settling) != nil {
			return
		}
		started := time.Now()
		if err := m.eachPage(ctx, m.reviewTerms); err != nil {
			m.plansChanged.Store(true)
		}
		pause = min(max(pause, reviewRestFactor*time.Since(started)), time.Minute)
	}
}

var errNoRoomForTerms = errors.New("the table has no room for new terms")

// reviewTerms records new terms for each counter whose period is running, if they differ from those on record.
func (m *Meter) reviewTerms(_ context.Context, counters []metering.Record) error {
	p, now := m.Engine.Policy(), m.Engine.Now()
	today := metering.DayOf(now, p.Zone)
	for i := range counters {
		counter := &counters[i]
		rule := p.Rule(counter.Rule)
		if rule == nil || !rule.Meter || counter.Terms.To < today {
			continue
		}
		terms := termsOf(m.Engine, p, rule, counter.Owner(), counter.Terms.CallerTier, now)
		recorded := counter.Terms
		recorded.At = terms.At
		if recorded != terms && !m.table.addNote(metering.Record{Key: counter.Key, Counter: counter.Counter, Day: today, Terms: terms}) {
			return errNoRoomForTerms
		}
	}
	return nil
}
