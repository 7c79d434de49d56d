package policy

import (
	"slices"

	"github.com/weir/weir/internal/check"
)

// LeaseRules is a policy's concurrency rules. With them the proxy can tell, without asking the limiter, that a
// request needs no lease.
type LeaseRules struct {
	rules  []*Rule
	bypass []Bypass
}

// LeaseRules returns nil if the policy has no concurrency rule.
func (p *Policy) LeaseRules() *LeaseRules {
	rules := slices.DeleteFunc(slices.Clone(p.Rules), func(rule *Rule) bool { return rule.Algorithm != Concurrency })
	if len(rules) == 0 {
		return nil
	}
	return &LeaseRules{rules, p.Bypass}
}

// MayApply says whether the limiter could hold a lease for the request to one of the rules.
func (l *LeaseRules) MayApply(request *check.Request) bool {
	call := Call{Request: request}
	// Only the limiter knows a tenant's tier, and whose an API key is.
	known := func(field Field) bool {
		return field.Name != tierField && (request.APIKey == "" || !field.comesFromKey())
	}
	lacks := func(field Field) bool { return known(field) && field.value(call) == "" }
	applies := func(rule *Rule) bool {
		return rule.mayMatch(call, known) && !rule.Unless.surelyFits(call, known) &&
			(len(rule.Require) > 0 || !slices.ContainsFunc(rule.Per, lacks))
	}
	return slices.ContainsFunc(l.rules, applies) &&
		!slices.ContainsFunc(l.bypass, func(bypass Bypass) bool { return bypass.Match.surelyFits(call, known) })
}
