package policy

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// These warnings are about policies that are valid, but that limit less than their author expects.

// warnOfCalendar reports a monthly or yearly limit that does not start again with the month or the year.
func (r *fileReader) warnOfCalendar(rule *Rule, lines map[string]int) {
	const rolling = "with %s a %s is the last %d days, and the count never starts again; " +
		`write "algorithm: fixed_window" for calendar %[2]ss, or a window in days to keep this`
	switch limit, fixed := rule.Limit, rule.Algorithm == FixedWindow; {
	case !rule.countsForSomeTier():
	case limit.Calendar == Months && !fixed:
		r.warnAt(lines["limit"], rolling, rule.Algorithm, "month", month/day)
	case limit.Calendar == Years && !fixed:
		r.warnAt(lines["limit"], rolling, rule.Algorithm, "year", year/day)
	case limit.Calendar == Days && limit.Window >= 52*week && fixed:
		r.warnAt(lines["limit"], `windows of %d days do not begin on 1 January; write "/year" for calendar years`, limit.Window/day)
	}
}

// ruleFamily is the rules that match on a tier and count the same calls in the same way.
type ruleFamily struct {
	rules []*Rule
	// forAllTiers says that one of the rules does not match on a tier, and so leaves none out.
	forAllTiers bool
}

// warnOfUncoveredTiers reports rules that share the tiers out among themselves and leave some over,
// whose callers then meet none of them. A lone rule for one tier is taken to be meant, unless it is a
// tenant's quota.
func (r *fileReader) warnOfUncoveredTiers() {
	families := map[string]*ruleFamily{}
	for _, rule := range r.policy.Rules {
		if !rule.Limited || rule.Shadow || len(rule.Match) > 1 {
			continue
		}
		key := rule.familyKey()
		if families[key] == nil {
			families[key] = new(ruleFamily)
		}
		if rule.tierCondition() != nil || rule.Unless.mentions(tierField) {
			families[key].rules = append(families[key].rules, rule)
		} else {
			families[key].forAllTiers = true
		}
	}
	for _, key := range slices.Sorted(maps.Keys(families)) {
		if family := families[key]; !family.forAllTiers {
			r.warnOfFamily(family.rules)
		}
	}
}

func (r *fileReader) warnOfFamily(rules []*Rule) {
	own := slices.IndexFunc(rules, func(rule *Rule) bool { return r.ruleLines[rule] != 0 && rule.tierCondition() != nil })
	if own < 0 || (len(rules) == 1 && !rules[0].PerTenant()) {
		return
	}
	const maxShown = 10
	var uncovered []string
	for _, name := range slices.Sorted(maps.Keys(r.policy.Tiers)) {
		// Anonymous callers have no user or key to be counted by, and a tier with "only" is meant to skip rules.
		expected := name != AnonymousTier && r.policy.Tiers[name].Only == nil
		if expected && len(uncovered) < maxShown && !slices.ContainsFunc(rules, func(rule *Rule) bool { return rule.coversTier(name) }) {
			uncovered = append(uncovered, name)
		}
	}
	if len(uncovered) == 0 {
		return
	}
	consequence := ""
	if slices.Contains(uncovered, DefaultTier) {
		consequence = ", so a caller without a tier is not limited"
	}
	r.warnAt(r.ruleLines[rules[own]], "rules: %s: matches on tier, and no such rule covers %s%s; "+
		"one rule with a limit by tier, such as {default: 100/day, pro: 1000/day}, covers all and keeps its count through an upgrade",
		rules[own].Name, strings.Join(uncovered, ", "), consequence)
}

// familyKey is the same for rules that differ only in their tiers and amounts.
func (r *Rule) familyKey() string {
	parts := []string{strings.Join(r.perNames(), ","), r.Unit, r.Limit.Window.String()}
	for _, c := range slices.Concat(r.Match...) {
		if c.field.Name != tierField {
			parts = append(parts, c.field.Name+"="+strings.Join(slices.Sorted(slices.Values(c.written)), ","))
		}
	}
	slices.Sort(parts[3:])
	return strings.Join(parts, "\n")
}

// tierCondition returns the condition on the tier in the rule's first match, or nil.
func (r *Rule) tierCondition() *condition {
	if len(r.Match) == 0 {
		return nil
	}
	return r.Match[0].on(tierField)
}

func (r *Rule) coversTier(name string) bool {
	if c := r.tierCondition(); c != nil {
		return c.accepts(name)
	}
	return !slices.ContainsFunc(r.Unless, func(m Matcher) bool { return len(m) == 1 && m.on(tierField) != nil && m[0].accepts(name) })
}

// warnOfCheckTier reports a rule that counts per tenant, but that each check can enter or leave by
// naming a tier of its own.
func (r *fileReader) warnOfCheckTier(rule *Rule, lines map[string]int) {
	warn := func(key string, conditions AnyOf) {
		if rule.PerTenant() && len(rule.Per) == 1 && conditions.mentions(tierField) {
			r.warnAt(lines[key], "%s: tier is the check's own if it names one, and only otherwise the tenant's; "+
				"a limit by tier follows the tenant's alone", key)
		}
	}
	warn("match", rule.Match)
	warn("unless", rule.Unless)
}

// warnOfUnusedVariable reports that [SimpleLimitVariable] is set, but does not decide what it is meant to.
func (r *fileReader) warnOfUnusedVariable() {
	if simpleLimitSetting() == "" {
		return
	}
	if r.policy.Preset != Simple {
		r.warnAt(1, "%s is set but unused: only the simple preset reads it", SimpleLimitVariable)
		return
	}
	for _, name := range rulesOfSimpleLimit {
		if line := r.ruleLines[r.policy.Rule(name)]; line != 0 {
			r.warnAt(line, "rules: %s: replaces the whole of the preset's rule, so %s does not set its limit", name, SimpleLimitVariable)
		}
	}
}

// warnOfAlertWithoutRule reports that the budget alert is off for want of its rule, if the file has set
// the alert up or has taken the rule from its preset. Any other file never asked for the alert.
func (r *fileReader) warnOfAlertWithoutRule(rule string) {
	line := cmp.Or(r.changedPresetRules[rule], r.budgetAlertLine)
	if line != 0 {
		r.warnAt(line, `the alert tenant_budget is off, because there is no rule %q with "per: [tenant]" and a window; `+
			`under "alerts: tenant_budget:", give it another as "rule", or write "disabled: true"`, rule)
	}
}

// warnOfUnusedCycleDay reports a cycle day in a policy that has no rule to follow it.
func (r *fileReader) warnOfUnusedCycleDay() {
	follows := func(rule *Rule) bool { return rule.followsCycleDay(rule.Limit) || (rule.Meter && rule.PerTenant()) }
	if r.cycleDayLine != 0 && !slices.ContainsFunc(r.policy.Rules, follows) {
		r.warnAt(r.cycleDayLine, `tenants: cycle_day: no rule follows it; that takes "per: [tenant]", "algorithm: fixed_window" and a limit per month`)
	}
}
