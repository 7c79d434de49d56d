package policy

import "slices"

// ScopesThatMatter returns a few of a caller's scopes, which fit exactly the conditions that all of them do.
func (p *Policy) ScopesThatMatter(scopes []string) []string {
	var matchers []Matcher
	for _, rule := range p.Rules {
		matchers = append(append(append(matchers, rule.Match...), rule.Unless...), rule.Require)
	}
	for _, bypass := range p.Bypass {
		matchers = append(matchers, bypass.Match...)
	}
	var kept []string
	for _, m := range matchers {
		if c := m.on(scopesField); c != nil && !slices.ContainsFunc(kept, c.accepts) {
			if at := slices.IndexFunc(scopes, c.accepts); at >= 0 {
				kept = append(kept, scopes[at])
			}
		}
	}
	return kept
}
