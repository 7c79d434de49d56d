package policy

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
)

// UsageGate is a counter that a caller's identity names.
type UsageGate struct {
	Gate
	// MayApply is false if the caller's tier or identity rules out that its calls meet the rule.
	MayApply bool
}

// ResolveUsage returns a gate, with an amount of 0, for each rule that counts per fields which the
// request has. What is being called does not matter, since the request need not say.
func (p *Policy) ResolveUsage(request *check.Request, settings TenantSettings, now time.Time) (Call, []UsageGate, error) {
	r, err := p.ResolveBypass(request, settings, now)
	if err != nil {
		return r.Call, nil, err
	}
	if request.Tenant != "" {
		// A question about a whole tenant has no principal, but it is not about anonymous callers.
		r.Call.AppliedTier = cmp.Or(request.Tier, r.tenantTier, DefaultTier)
	}
	var gates []UsageGate
	terms := p.termsOf(request.Tenant, r.Call.AppliedTier, r.tenantTier, settings, now)
	for _, rule := range p.Rules {
		if !rule.Limited || !slices.ContainsFunc(rule.Per, Field.canBeAbsent) {
			continue
		}
		counter, lacking := rule.Counter(r.Call)
		if lacking != "" {
			continue
		}
		gate := UsageGate{
			Gate{Rule: rule, Counter: counter, FormerCounter: rule.FormerCounter(r.Call)},
			p.Tiers[r.Call.AppliedTier].isSubjectTo(rule) && rule.mayApply(r.Call),
		}
		p.setLimit(&gate.Gate, &terms)
		gates = append(gates, gate)
	}
	return r.Call, gates, nil
}

// LimitFor returns a gate with the limit that a rule would have for a request, whether or not it applies.
func (p *Policy) LimitFor(rule *Rule, request *check.Request, settings TenantSettings, now time.Time) Gate {
	r, _ := p.ResolveBypass(request, settings, now) // An unknown tier has the limit 0.
	gate := Gate{Rule: rule}
	p.setLimit(&gate, new(p.termsOf(request.Tenant, r.Call.AppliedTier, r.tenantTier, settings, now)))
	return gate
}

// canBeAbsent is false for the fields that have a value even in an empty request.
func (f Field) canBeAbsent() bool {
	return f.Name != tierField && f.Name != signedInField && f.Name != costField
}

// mayApply says whether the rule could apply to a call of which only some fields are known.
func (r *Rule) mayApply(call Call) bool {
	known := func(field Field) bool {
		if field.Name == signedInField {
			return !call.Anonymous()
		}
		return field.Name != costField && field.value(call) != ""
	}
	return r.mayMatch(call, known) && !r.Unless.surelyFits(call, known)
}
