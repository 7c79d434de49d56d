package policy

import "slices"

// index finds the rules that may match a check without trying them all. Each rule is filed under the
// values of one of its conditions, so a check costs the same with ten rules or a thousand.
type index struct {
	// always holds the rules that have no condition to be filed under.
	always  []*Rule
	shelves []*shelf
}

// shelf files rules by the value of one field, or by how that value starts.
type shelf struct {
	field         Field
	exact, prefix map[string][]*Rule
	prefixLengths []int
}

func newIndex(rules []*Rule) index {
	// A rule goes under the condition that it shares with the fewest other rules.
	sharing := map[string]int{}
	for _, rule := range rules {
		for i := range rule.Match {
			sharing[rule.Match[i].String()]++
		}
	}
	var x index
	for _, rule := range rules {
		var best *condition
		for i := range rule.Match {
			if c := &rule.Match[i]; c.fileable() && (best == nil || sharing[c.String()] < sharing[best.String()]) {
				best = c
			}
		}
		if best == nil {
			x.always = append(x.always, rule)
		} else {
			x.shelfFor(best.field).file(best, rule)
		}
	}
	return x
}

func (c *condition) fileable() bool {
	return len(c.networks) == 0 && !slices.ContainsFunc(c.wildcards, func(pieces []string) bool { return pieces[0] == "" })
}

func (x *index) shelfFor(field Field) *shelf {
	for _, s := range x.shelves {
		if s.field.Name == field.Name {
			return s
		}
	}
	s := &shelf{field: field, exact: map[string][]*Rule{}, prefix: map[string][]*Rule{}}
	x.shelves = append(x.shelves, s)
	return s
}

func (s *shelf) file(c *condition, rule *Rule) {
	for value := range c.exact {
		s.exact[value] = append(s.exact[value], rule)
	}
	for _, pieces := range c.wildcards {
		start := pieces[0]
		s.prefix[start] = append(s.prefix[start], rule)
		if !slices.Contains(s.prefixLengths, len(start)) {
			s.prefixLengths = append(s.prefixLengths, len(start))
		}
	}
}

func (s *shelf) appendFiled(rules []*Rule, value string) []*Rule {
	rules = append(rules, s.exact[value]...)
	for _, length := range s.prefixLengths {
		if length <= len(value) {
			rules = append(rules, s.prefix[value[:length]]...)
		}
	}
	return rules
}

// matching appends to an empty slice the rules that the call's tier meets and whose match and unless
// fit it, in the policy's order.
func (p *Policy) matching(rules []*Rule, call Call) []*Rule {
	rules = append(rules, p.index.always...)
	for _, s := range p.index.shelves {
		if s.field.Name != scopesField {
			rules = s.appendFiled(rules, s.field.value(call))
			continue
		}
		for _, scope := range call.Scopes {
			rules = s.appendFiled(rules, scope)
		}
	}
	slices.SortFunc(rules, func(a, b *Rule) int { return a.position - b.position })
	tier := p.Tiers[call.AppliedTier]
	return slices.DeleteFunc(slices.Compact(rules), func(rule *Rule) bool {
		return !tier.meets(rule) || !rule.Match.Fits(call) || rule.exempts(call)
	})
}

func (t Tier) meets(rule *Rule) bool { return t.Only == nil || slices.Contains(t.Only, rule.Name) }
