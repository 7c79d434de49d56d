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
	unknown := func(field Field) bool {
		return field.Name == tierField || (request.APIKey != "" && slices.Contains(fieldsOfIssuedKeys, field.Name))
	}
	mayFit := func(m Matcher) bool {
		return !slices.ContainsFunc(m, func(c condition) bool { return !unknown(c.field) && !c.fits(call) })
	}
	surelyFits := func(m Matcher) bool {
		return !slices.ContainsFunc(m, func(c condition) bool { return unknown(c.field) || !c.fits(call) })
	}
	lacks := func(field Field) bool { return !unknown(field) && field.value(call) == "" }
	applies := func(rule *Rule) bool {
		return (len(rule.Match) == 0 || slices.ContainsFunc(rule.Match, mayFit)) && !slices.ContainsFunc(rule.Unless, surelyFits) &&
			(len(rule.Require) > 0 || !slices.ContainsFunc(rule.Per, lacks))
	}
	return slices.ContainsFunc(l.rules, applies) &&
		!slices.ContainsFunc(l.bypass, func(bypass Bypass) bool { return slices.ContainsFunc(bypass.Match, surelyFits) })
}

var fieldsOfIssuedKeys = []string{check.User, tenantField, scopesField, "attrs.credential"}
