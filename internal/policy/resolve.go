package policy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// TenantSettings looks up a tenant's tier, own limits, cycle day and grants, which operators can change while Weir runs.
type TenantSettings interface {
	Tier(p *Policy, tenant string, now time.Time) string
	Limit(p *Policy, tenant, name string, now time.Time) (Limit, bool)
	// HasOwnLimits is false only if Limit would find none for the tenant.
	HasOwnLimits(p *Policy, tenant string) bool
	Cycle(p *Policy, tenant string) *calendar.Cycle
	Grants(tenant, rule string, now time.Time) []Grant
}

// Resolution is what the policy makes of a check, before any counter is read.
type Resolution struct {
	Call Call
	// Bypass, if set, lets the check skip every rule.
	Bypass *Bypass
	// Unmet holds the rules that match the check, but whose Require it does not fit, or that count money
	// and have no price for it.
	Unmet []*Rule
	// Gates holds the rules that count the check, in the order of the policy.
	Gates []Gate
	// Skipped holds the rules that match, but count by a field that the check lacks.
	Skipped []Skip

	// tenantTier is the tenant's tier, or "" if it has none. The check may name another.
	tenantTier string
}

// Gate is a rule as it applies to one check, with its counter and its limit.
type Gate struct {
	Rule *Rule
	// Counter is the key under which the store keeps the count.
	Counter string
	// FormerCounter, if set, is a stored counter whose count carries over to Counter. See [Rule.FormerCounter].
	FormerCounter string
	// Amount is what the check adds to the count.
	Amount int64
	// Tier is the tier whose plan applies. On a rule that counts per tenant it is the tenant's,
	// whatever the check says.
	Tier string
	// Cycle is set if the gate counts in the tenant's own months.
	Cycle *calendar.Cycle
	// Limit is the rule's for that tier, or the tenant's own.
	Limit Limit
	// Granted is the part of the limit that grants have added.
	Granted int64
	// Capacity is the most that can be admitted at once.
	Capacity int64
}

// Skip is a rule that could not count a check.
type Skip struct {
	Rule *Rule
	// Lacking names the field of Per that the check does not have.
	Lacking string
}

// ResolveBypass does the cheap first part of [Policy.Resolve]: it finds the check's tier and its bypass, and
// looks at no rule. An unknown tier is a bad_request.
func (p *Policy) ResolveBypass(request *check.Request, settings TenantSettings, now time.Time) (Resolution, error) {
	tenantTier, fallbackTier := "", DefaultTier
	if request.Tenant != "" {
		tenantTier = settings.Tier(p, request.Tenant, now)
	}
	if request.Anonymous() {
		fallbackTier = AnonymousTier
	}
	call := Call{Request: request, AppliedTier: cmp.Or(request.Tier, tenantTier, fallbackTier)}
	if len(request.Units) > 0 {
		call.price = p.prices.of(request.Attrs[subjects.ModelAttr])
	}
	r := Resolution{Call: call, tenantTier: tenantTier}
	if err := p.CheckTier(call.AppliedTier); err != nil {
		return r, &subjects.Error{Code: subjects.BadRequest, Message: fmt.Sprintf("tier: %v", err)}
	}
	var scratch [8]int
	for _, i := range p.bypassIndex.candidates(scratch[:0], call) {
		if p.Bypass[i].Match.Fits(call) {
			r.Bypass = &p.Bypass[i]
			break
		}
	}
	return r, nil
}

// Resolve finds the tier, the bypass and the gates of a check, or of a request for a lease. Only
// concurrency rules apply to a lease, and only the other rules to a check.
func (p *Policy) Resolve(request *check.Request, lease bool, settings TenantSettings, now time.Time) (Resolution, error) {
	return p.ResolveInto(nil, request, Purpose{Lease: lease}, settings, now)
}

// Purpose is what a check is resolved for. Its zero value is to decide it.
type Purpose struct {
	Lease bool
	// Settlement says that the check has been admitted. It keeps its gates even if its model has lost its price since.
	Settlement bool
	// KeepsCost says that the settlement changes units alone. It then gets no gate that it could only leave as it is.
	KeepsCost bool
}

// needs says whether a rule has a part in the purpose. A settlement meets a rule that is metered, gives turns or
// does not fail open even if the amount stays, since those act on it without the store too.
func (to Purpose) needs(rule *Rule) bool {
	if to.KeepsCost && rule.Unit == "" && !rule.Meter && rule.Wait == 0 && rule.OnStoreFailure == FailOpen {
		return false
	}
	return to.Lease == (rule.Algorithm == Concurrency)
}

// ResolveInto is [Policy.Resolve] for a caller that has memory to spare for the gates.
func (p *Policy) ResolveInto(gates []Gate, request *check.Request, to Purpose, settings TenantSettings, now time.Time) (Resolution, error) {
	r, err := p.ResolveBypass(request, settings, now)
	if err != nil || r.Bypass != nil {
		return r, err
	}
	if to.Settlement && r.Call.price == nil {
		r.Call.price = p.formerPrices.of(request.Attrs[subjects.ModelAttr])
	}
	call := r.Call
	var scratch [32]int
	tier := p.Tiers[call.AppliedTier]
	matching := slices.DeleteFunc(p.ruleIndex.candidates(scratch[:0], call), func(position int) bool {
		rule := p.Rules[position]
		return !to.needs(rule) || !tier.isSubjectTo(rule) || !rule.matches(call) || rule.exempts(call)
	})
	r.Gates = slices.Grow(gates[:0], len(matching))
	terms := p.termsOf(request.Tenant, call.AppliedTier, r.tenantTier, settings, now)
	for _, position := range matching {
		rule := p.Rules[position]
		unpriced := rule.cannotPrice(call)
		if !rule.Require.Fits(call) || (unpriced && !to.Settlement && rule.concernsUnpriced(call)) {
			r.Unmet = append(r.Unmet, rule)
			continue
		}
		amount, carried := rule.Amount(call)
		if (!carried && !unpriced) || !rule.Limited {
			continue
		}
		counter, lacking := rule.Counter(call)
		if lacking != "" {
			r.Skipped = append(r.Skipped, Skip{rule, lacking})
			continue
		}
		r.Gates = append(r.Gates, Gate{})
		gate := &r.Gates[len(r.Gates)-1]
		gate.Rule, gate.Counter, gate.FormerCounter, gate.Amount = rule, counter, rule.FormerCounter(call), amount
		p.setLimit(gate, &terms)
	}
	return r, nil
}

// terms is all that a caller's limits depend on. It is looked up once for all of a check's gates.
type terms struct {
	tenant       string
	hasOwnLimits bool
	// The tenant's plan serves the rules that count per tenant. All of its callers share those counters, so their
	// own tiers must not move the limits.
	ofCaller, ofTenant plan
	settings           TenantSettings
	now                time.Time
}

// plan is the tier whose limits apply, and the multiplier for a rule that scales.
type plan struct {
	tier       string
	multiplier float64
}

// termsOf takes the tier that applies to a call, and the tenant's, which may be "".
func (p *Policy) termsOf(tenant, appliedTier, tenantTier string, settings TenantSettings, now time.Time) terms {
	ofCaller := plan{appliedTier, p.Tiers[appliedTier].Multiplier}
	ofTenant := plan{DefaultTier, ofCaller.multiplier}
	if tenantTier != "" {
		ofTenant = plan{tenantTier, p.Tiers[tenantTier].Multiplier}
	}
	return terms{tenant, tenant != "" && settings.HasOwnLimits(p, tenant), ofCaller, ofTenant, settings, now}
}

// setLimit fills in the gate's tier, cycle, limit and capacity. A tenant's own limit is used as it is,
// and so is a limit by tier. Any other is multiplied by a tier, if the rule scales.
func (p *Policy) setLimit(gate *Gate, t *terms) {
	rule, plan := gate.Rule, &t.ofCaller
	if rule.PerTenant() {
		plan = &t.ofTenant
	}
	gate.Tier = plan.tier
	limit, own := &gate.Limit, false
	if t.hasOwnLimits {
		*limit, own = t.settings.Limit(p, t.tenant, rule.Name, t.now)
	}
	tier := Tier{Multiplier: 1}
	switch {
	case own && limit.Window == 0: // A bare 0, "none" or "unlimited" keeps the rule's periods.
		limit.Window, limit.Calendar = rule.Limit.Window, rule.Limit.Calendar
	case own:
	case rule.ByTier != nil:
		*limit, _ = forTier(rule.ByTier, gate.Tier)
	default:
		if rule.Scale {
			tier.Multiplier = plan.multiplier
		}
		*limit = rule.Limit
		limit.Count = tier.Scale(limit.Count)
	}
	limit.Dollars = rule.Unit == subjects.MicroUSD
	if rule.followsCycleDay(*limit) {
		gate.Cycle = t.settings.Cycle(p, t.tenant)
	}
	if rule.TakesGrants() {
		p.addGrants(gate, t.settings.Grants(t.tenant, rule.Name, t.now), t.now)
	}
	gate.Capacity = limit.Count
	if rule.Capacity != nil && limit.Count > 0 {
		gate.Capacity = tier.Scale(*rule.Capacity)
	}
	if rule.Algorithm == LeakyBucket && rule.Wait == 0 && limit.Count > 0 {
		gate.Capacity++ // The queue counts the calls that wait, and one more goes ahead at once.
	}
}
