package policy

import (
	"slices"

	"github.com/weir/weir/internal/check"
)

// comesFromKey says whether an issued key can change a field, after the gateway has sent its check.
func (f Field) comesFromKey() bool {
	return f.Name == tierField || slices.Contains(fieldsOfIssuedKeys, f.Name)
}

// KeyMayTellApart says whether a rule could hold the other check to more than the one, once the limiter has added
// what their API key says. The gateway cannot see that from their gates, since it does not know whose the key is.
func (p *Policy) KeyMayTellApart(one, other *check.Request) bool {
	if other.APIKey == "" {
		return false
	}
	a, b := Call{Request: one}, Call{Request: other}
	mayFit := func(m Matcher) bool {
		return !slices.ContainsFunc(m, func(c condition) bool { return !c.field.comesFromKey() && !c.fits(b) })
	}
	return slices.ContainsFunc(p.Rules, func(rule *Rule) bool {
		if len(rule.Match) > 0 && !slices.ContainsFunc(rule.Match, mayFit) {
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
