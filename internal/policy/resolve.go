package policy

import (
	"cmp"
	"fmt"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// TenantSettings looks up a tenant's tier and own limits, which operators can change while Weir runs.
type TenantSettings interface {
	Tier(p *Policy, tenant string, now time.Time) string
	Limit(p *Policy, tenant, name string, now time.Time) (Limit, bool)
}

// Resolution is what the policy makes of a check, before any counter is read.
type Resolution struct {
	Call Call
	// Bypass, if set, lets the check skip every rule.
	Bypass *Bypass
	// Unmet holds the rules whose require the check does not meet.
	Unmet []*Rule
	Gates []Gate
	// Skipped holds the rules that match, but count by a field that the check lacks.
	Skipped []Skip

	tenantTier string
}

// Gate is a rule as it applies to one check.
type Gate struct {
	Rule    *Rule
	Counter string
	Amount  int64
	// Limit is the rule's, scaled by the tier or replaced by the tenant's own.
	Limit Limit
	// Capacity is the most that can be admitted at once.
	Capacity int64
}

// Skip is a rule that could not count a check.
type Skip struct {
	Rule    *Rule
	Lacking string
}

// Screen resolves a check only as far as its tier and its bypass. An unknown tier is a bad_request.
func (p *Policy) Screen(request *check.Request, settings TenantSettings, now time.Time) (Resolution, error) {
	tenantTier, usual := "", DefaultTier
	if request.Tenant != "" {
		tenantTier = settings.Tier(p, request.Tenant, now)
	}
	if request.Anonymous() {
		usual = AnonymousTier
	}
	call := Call{request, cmp.Or(request.Tier, tenantTier, usual)}
	r := Resolution{Call: call, tenantTier: tenantTier}
	if err := p.CheckTier(call.AppliedTier); err != nil {
		return r, &subjects.Error{Code: subjects.BadRequest, Message: fmt.Sprintf("tier: %v", err)}
	}
	for i := range p.Bypass {
		if p.Bypass[i].Match.Fits(call) {
			r.Bypass = &p.Bypass[i]
			break
		}
	}
	return r, nil
}

// Resolve screens a check, or a lease, and finds its gates: each meets only its own kind of rule.
func (p *Policy) Resolve(request *check.Request, lease bool, settings TenantSettings, now time.Time) (Resolution, error) {
	r, err := p.Screen(request, settings, now)
	if err != nil || r.Bypass != nil {
		return r, err
	}
	call := r.Call
	var scratch [32]*Rule
	matching := p.matching(scratch[:0], call)
	r.Gates = make([]Gate, 0, len(matching))
	for _, rule := range matching {
		if lease != (rule.Algorithm == Concurrency) {
			continue
		}
		if !rule.Require.Fits(call) {
			r.Unmet = append(r.Unmet, rule)
			continue
		}
		amount, carried := rule.Amount(request)
		if !carried || !rule.Limited {
			continue
		}
		counter, lacking := rule.Counter(call)
		if lacking != "" {
			r.Skipped = append(r.Skipped, Skip{rule, lacking})
			continue
		}
		gate := Gate{Rule: rule, Counter: counter, Amount: amount}
		gate.Limit, gate.Capacity = p.limitOf(rule, call, r.tenantTier, settings, now)
		r.Gates = append(r.Gates, gate)
	}
	return r, nil
}

func (p *Policy) limitOf(rule *Rule, call Call, tenantTier string, settings TenantSettings, now time.Time) (Limit, int64) {
	limit, own := Limit{}, false
	if call.Tenant != "" {
		limit, own = settings.Limit(p, call.Tenant, rule.Name, now)
	}
	tier := Tier{Multiplier: 1}
	if !own {
		if rule.Scale && tenantTier != "" && rule.PerTenant() {
			tier = p.Tiers[tenantTier]
		} else if rule.Scale {
			tier = p.Tiers[call.AppliedTier]
		}
		limit = rule.Limit
		limit.Count = tier.Scale(limit.Count)
	}
	capacity := limit.Count
	if rule.Capacity != nil && limit.Count > 0 {
		capacity = tier.Scale(*rule.Capacity)
	}
	if rule.Algorithm == LeakyBucket && limit.Count > 0 {
		capacity++ // The call that goes at once does not wait.
	}
	return limit, capacity
}
