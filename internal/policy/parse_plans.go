package policy

import (
	"maps"
	"slices"
	"strings"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// maxThresholds bounds a rule's notify.
const maxThresholds = 10

// ParseCycleDay reads a day of the month, such as "17" or "17th".
func ParseCycleDay(text string) (int, error) {
	text = normaliseText(text)
	for _, suffix := range []string{"st", "nd", "rd", "th", "."} {
		text = strings.TrimSuffix(text, suffix)
	}
	return countBetween(1, calendar.LastCycleDay)(text)
}

// readByTier reads a mapping from tiers to values. A single value stands for the default tier's.
func readByTier[T any](r *fileReader, n *node, parse func(string) (T, error)) map[string]T {
	values := map[string]T{}
	if n.shape != mapping {
		if value, ok := parseScalar(r, n, parse); ok {
			values[DefaultTier] = value
		}
		return values
	}
	r.eachEntry(n, check.Name, func(tier string, e entry) {
		if e.value.shape == absent && tier != "" && strings.ContainsAny(tier[:1], "0123456789") {
			r.faultAt(e.line, "%q stands alone, since a comma inside { } ends a value; write 60000 or 60k, not 60,000", e.key)
			return
		}
		r.checkLater(e.line, func() error { return r.policy.CheckTier(tier) })
		r.inSection(tier, func() {
			if value, ok := parseScalar(r, e.value, parse); ok {
				values[tier] = value
			}
		})
	})
	return values
}

// readRuleLimit reads one limit for all tiers, or a limit for each.
func (r *fileReader) readRuleLimit(rule *Rule, n *node) {
	before := len(r.faults)
	limits := readByTier(r, n, ParseRuleLimit)
	standard, hasDefault := limits[DefaultTier]
	rule.Limit = standard
	switch {
	case len(r.faults) > before:
	case !hasDefault:
		r.faultAt(n.line, `needs "default", which serves every tier that is not listed; "default: none" refuses them`)
	case n.shape == mapping || !standard.IsAmount():
		rule.ByTier = limits
	}
}

// shareWindow gives every tier's limit the window that those with a window have. It reports limits
// whose windows differ, since they could not keep one counter through a change of tier.
func (r *fileReader) shareWindow(rule *Rule, line int) {
	var shared Limit
	var sharedFrom string
	for _, tier := range slices.Sorted(maps.Keys(rule.ByTier)) {
		limit := rule.ByTier[tier]
		if err := checkWindow(limit, rule.Algorithm); err != nil {
			r.faultAt(line, "limit: %s: %v", tier, err)
		}
		switch {
		case limit.Window == 0:
		case shared.Window == 0:
			shared, sharedFrom = limit, tier
		case limit.Window != shared.Window || (rule.Algorithm == FixedWindow && limit.Calendar != shared.Calendar):
			r.faultAt(line, "limit: %s has %s and %s has %s, but all tiers share one counter, so they need one window; "+
				"use a second rule for the other window", sharedFrom, shared, tier, limit)
		}
	}
	if shared.Window == 0 && rule.Algorithm != Concurrency {
		shared = Limit{Window: month, Calendar: Months} // An unlimited tier is still counted, which takes a window.
	}
	for tier, limit := range rule.ByTier {
		limit.Window, limit.Calendar = shared.Window, shared.Calendar
		rule.ByTier[tier] = limit
	}
	rule.Limit = rule.ByTier[DefaultTier]
}

// checkPlanKeys reports a meter, an included or a notify that does not go with the rest of its rule.
func (r *fileReader) checkPlanKeys(rule *Rule, lines map[string]int) {
	if rule.ByTier != nil && rule.Scale && lines["scale"] != 0 {
		r.faultAt(lines["scale"], "scale: a limit by tier is not multiplied")
	}
	rule.Scale = rule.Scale && rule.ByTier == nil
	if rule.Meter && (!rule.Limited || rule.Algorithm == Concurrency) {
		r.faultAt(lines["meter"], "meter: needs a rule that counts checks, with a limit such as 1000/month or unlimited")
	}
	for _, key := range []string{"included", "notify"} {
		if lines[key] != 0 && (!rule.Limited || rule.Algorithm != FixedWindow) {
			r.faultAt(lines[key], `%s: goes by periods, so it needs a limit and "algorithm: fixed_window"`, key)
		}
	}
	slices.Sort(rule.Notify)
	rule.Notify = slices.Compact(rule.Notify)
	if len(rule.Notify) > maxThresholds {
		r.faultAt(lines["notify"], "notify: %d thresholds is more than the %d allowed", len(rule.Notify), maxThresholds)
	}
	for _, tier := range slices.Sorted(maps.Keys(rule.Included)) {
		limit, byTier := forTier(rule.ByTier, tier)
		if byTier && !limit.Unlimited && rule.Included[tier] > limit.Count {
			r.warnAt(lines["included"], "included: %s includes %s, but is refused at its limit of %s",
				tier, subjects.FormatAmount(rule.Included[tier], rule.Unit), limit)
		}
	}
}
