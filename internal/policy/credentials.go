package policy

import "slices"

// CredentialValues returns every value, with or without a wildcard, that a rule or a bypass compares
// with a token or an API key.
func (p *Policy) CredentialValues() []string {
	var values []string
	collect := func(matchers ...Matcher) {
		for _, matcher := range matchers {
			for _, c := range matcher {
				if name := c.field.Name; name == "token" || name == "api_key" || name == principalField {
					values = append(values, c.written...)
				}
			}
		}
	}
	for _, bypass := range p.Bypass {
		collect(bypass.Match...)
	}
	for _, rule := range p.Rules {
		collect(slices.Concat(rule.Match, rule.Unless, AnyOf{rule.Require})...)
	}
	return values
}
