package policy

import (
	"slices"

	"github.com/weir/weir/internal/check"
)

// comesFromKey says whether an issued key can change a field, after the gateway has sent its check.
func (f Field) comesFromKey() bool {
	return slices.Contains([]string{check.User, tenantField, tierField, scopesField, "attrs.credential"}, f.Name)
}

// KeyMayTellApart says whether a rule could hold the other check to more than the one, once the limiter has added
// what their API key says. The gateway cannot see that from their gates, since it does not know whose the key is.
func (p *Policy) KeyMayTellApart(one, other *check.Request) bool {
	if other.APIKey == "" {
		return false
	}
	a, b := Call{Request: one}, Call{Request: other}
	return slices.ContainsFunc(p.Rules, func(rule *Rule) bool {
		if !rule.mayMatch(b, func(field Field) bool { return !field.comesFromKey() }) {
			return false
		}
		goesByKey, differs := false, other.Cost > one.Cost
		for _, field := range rule.Per {
			goesByKey, differs = goesByKey || field.comesFromKey(), differs || field.value(a) != field.value(b)
		}
		for _, c := range slices.Concat(slices.Concat(rule.Match, rule.Unless, AnyOf{rule.Require})...) {
			goesByKey, differs = goesByKey || c.field.comesFromKey(), differs || c.fits(a) != c.fits(b)
		}
		return goesByKey && differs
	})
}
