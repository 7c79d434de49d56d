package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Matcher is a set of conditions, all of which must fit. An empty one fits every check.
type Matcher []condition

// AnyOf is a list of matchers, of which one must fit. A rule's match and unless are such lists.
type AnyOf []Matcher

// Fits says whether any of the matchers fits. An empty list fits nothing.
func (a AnyOf) Fits(call Call) bool {
	for _, m := range a {
		if m.Fits(call) {
			return true
		}
	}
	return false
}

// surelyFits says whether one of the matchers fits, whatever the fields that are not known turn out to be.
func (a AnyOf) surelyFits(call Call, known func(Field) bool) bool {
	return slices.ContainsFunc(a, func(m Matcher) bool {
		return !slices.ContainsFunc(m, func(c condition) bool { return !known(c.field) || !c.fits(call) })
	})
}

// String describes the matchers in words.
func (a AnyOf) String() string { return strings.Join(convertEach(a, Matcher.String), ", or ") }

// mentions says whether any of the matchers has a condition on the field.
func (a AnyOf) mentions(field string) bool {
	return slices.ContainsFunc(a, func(m Matcher) bool { return m.on(field) != nil })
}

// on returns the condition on a field, or nil.
func (m Matcher) on(field string) *condition {
	if at := slices.IndexFunc(m, func(c condition) bool { return c.field.Name == field }); at >= 0 {
		return &m[at]
	}
	return nil
}

// condition fits a check whose field has any of the listed values.
type condition struct {
	field Field
	// written holds every value in its normal spelling. Each is also in one of the next three.
	written   []string
	exact     map[string]bool
	wildcards []wildcard
	networks  []netip.Prefix

	// The tables make a long list of wildcards or networks as quick to test as a short one.
	wildcardTable literalTable[wildcard]
	networkTable  networkTable[struct{}]
}

// buildTables must be called once, after the last value has been added.
func (c *condition) buildTables() {
	uses := map[literal]int{}
	for _, w := range c.wildcards {
		for _, l := range w.literals() {
			uses[l]++
		}
	}
	for _, w := range c.wildcards {
		c.wildcardTable.add(w.rarestLiteral(uses), w)
	}
	for _, network := range c.networks {
		c.networkTable.add(network, struct{}{})
	}
}

// Fits says whether every condition holds.
func (m Matcher) Fits(call Call) bool { return m.firstUnmet(call) == nil }

// firstUnmet returns the first condition that does not hold, or nil.
func (m Matcher) firstUnmet(call Call) *condition {
	for i := range m {
		if !m[i].fits(call) {
			return &m[i]
		}
	}
	return nil
}

func (c *condition) fits(call Call) bool {
	if c.field.Name == scopesField {
		return slices.ContainsFunc(call.Scopes, c.accepts)
	}
	if len(c.networks) > 0 && len(c.networkTable.appendMatches(nil, call.Addr)) > 0 {
		return true
	}
	value := c.field.value(call)
	return value != "" && c.accepts(value)
}

// accepts says whether the value is listed, or fits a listed wildcard.
func (c *condition) accepts(value string) bool {
	if c.exact[value] {
		return true
	}
	if len(c.wildcards) == 0 {
		return false
	}
	var scratch [4]wildcard
	candidates := c.wildcardTable.appendMatches(scratch[:0], value)
	return slices.ContainsFunc(candidates, func(w wildcard) bool { return w.fits(value) })
}

// String describes the condition in words. It shortens a long list.
func (c *condition) String() string {
	const maxShown = 20
	text := c.field.Name + " " + strings.Join(c.written[:min(len(c.written), maxShown)], " or ")
	if len(c.written) > maxShown {
		text += fmt.Sprintf(" or %d more", len(c.written)-maxShown)
	}
	return text
}

// String describes the conditions in words.
func (m Matcher) String() string {
	parts := convertEach(m, func(c condition) string { return c.String() })
	return strings.Join(parts, " and ")
}

// wildcard is a value with stars, held as the pieces of text around them: "a*b*" is "a", "b" and "".
type wildcard []string

// fits takes each inner piece at its first occurrence. That leaves the most text for the later
// pieces, so there is never a need to backtrack.
func (w wildcard) fits(value string) bool {
	rest, ok := strings.CutPrefix(value, w[0])
	for _, piece := range w[1 : len(w)-1] {
		if ok {
			_, rest, ok = strings.Cut(rest, piece)
		}
	}
	return ok && strings.HasSuffix(rest, w[len(w)-1])
}

// literals returns the pieces that a value must contain in order to fit, the cheapest to look for
// first. A wildcard of nothing but stars has the empty prefix, which every value contains.
func (w wildcard) literals() []literal {
	all := []literal{{atStart, w[0]}, {atEnd, w[len(w)-1]}}
	for _, piece := range w[1 : len(w)-1] {
		all = append(all, literal{anywhere, piece})
	}
	all = slices.DeleteFunc(all, func(l literal) bool { return l.text == "" })
	if len(all) == 0 {
		return []literal{{atStart, ""}}
	}
	return all
}

// rarestLiteral returns the literal that has the fewest uses, and so finds the fewest other wildcards.
func (w wildcard) rarestLiteral(uses map[literal]int) literal {
	return slices.MinFunc(w.literals(), func(a, b literal) int { return uses[a] - uses[b] })
}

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
