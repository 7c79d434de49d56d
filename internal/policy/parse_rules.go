package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/suggest"
)

const (
	defaultLeaseTTL = time.Minute
	maxWait         = 24 * time.Hour
	// smallLimit is the largest limit at which a sliding window's estimate is noticeably unfair.
	smallLimit = 10
	// maxLeakyCompared is how many of the leaky buckets before it each one is compared with, to warn
	// of an overlap. Comparing every pair of 10,000 rules would take seconds.
	maxLeakyCompared = 100
)

// eachNamedItem reads a list whose items must each have a unique name. An item without a valid name is
// still read, with the name "", so that its other faults are found too.
func (r *fileReader) eachNamedItem(n *node, read func(name string, item *node)) {
	first := map[string]int{}
	for _, item := range n.asList() {
		at := slices.IndexFunc(item.entries, func(e entry) bool { return keyword(e.key) == "name" })
		var name string
		if at < 0 {
			r.faultAt(item.line, "each entry needs a name, as in \"- name: login\"")
		} else {
			into(r, &name, parseName)(item.entries[at].value)
		}
		if line, repeated := first[name]; repeated && name != "" {
			r.faultAt(item.line, "%q is given twice, first on line %d", name, line)
		}
		first[name] = item.line
		if name != "" {
			r.inSection(name, func() { read(name, item) })
		} else if item.shape == mapping {
			read(name, item)
		}
	}
}

func (r *fileReader) readBypass(n *node) {
	inherited := convertEach(r.policy.Bypass, func(b Bypass) string { return b.Name })
	r.eachNamedItem(n, func(name string, item *node) {
		bypass, disabled := Bypass{Name: name, Audit: true}, false
		before := len(r.faults)
		r.readKeys(item, keyReaders{
			"name":     func(*node) {},
			"match":    r.anyOfReader(&bypass.Match),
			"audit":    into(r, &bypass.Audit, parseBool),
			"disabled": into(r, &disabled, parseBool),
		})
		if !disabled && len(bypass.Match) == 0 && len(r.faults) == before {
			r.faultAt(item.line, "needs a match, or every check would skip every rule")
		}
		if slices.Contains(inherited, name) {
			r.policy.Bypass = slices.DeleteFunc(r.policy.Bypass, func(b Bypass) bool { return b.Name == name })
		} else if disabled && hasOnlyNameAndDisabled(item) {
			r.faultAt(item.line, "cannot be disabled: no bypass is named %q%s", name, suggest.Hint(name, inherited))
		}
		if !disabled {
			r.policy.Bypass = append(r.policy.Bypass, bypass)
		}
	})
}

// hasOnlyNameAndDisabled tells an entry that disables one of the preset's, whose name must therefore
// exist, from a whole entry of the file's own that is switched off.
func hasOnlyNameAndDisabled(item *node) bool { return len(item.entries) == 2 }

func (r *fileReader) readRules(n *node) {
	if len(n.items) > maxRules {
		r.faultAt(n.line, "%d rules is more than the %d allowed", len(n.items), maxRules)
		return
	}
	var leaky []*Rule
	r.eachNamedItem(n, func(name string, item *node) {
		p := r.policy
		rule, disabled := r.readRule(name, item)
		if name == "" {
			return
		}
		r.ruleLines[rule] = item.line
		if p.byName[name] != nil {
			r.changedPresetRules[name] = item.line
		}
		if disabled {
			if p.byName[name] == nil && !r.disabledRules[name] && hasOnlyNameAndDisabled(item) {
				r.faultAt(item.line, "cannot be disabled: %v", p.CheckRule(name))
			}
			r.disabledRules[name] = true
			delete(p.byName, name)
			return
		}
		if replaced := p.byName[name]; replaced == nil {
			if r.disabledRules[name] {
				p.Rules = slices.DeleteFunc(p.Rules, func(old *Rule) bool { return old.Name == name })
			}
			p.Rules = append(p.Rules, rule)
		} else if len(replaced.Match) > 0 && len(rule.Match) == 0 {
			r.warnAt(item.line, "replaces the whole of the preset's rule, so it now matches every check, not only %s", replaced.Match)
		}
		p.byName[name] = rule
		r.checkLater(item.line, func() error {
			if _, clash := p.Outbound.Queues[name]; clash {
				return fmt.Errorf("a queue has this name too, so a tenant's limit for %q would be ambiguous", name)
			}
			return nil
		})
		if rule.Algorithm == LeakyBucket && rule.Wait == 0 && !rule.Shadow {
			if at := slices.IndexFunc(leaky, rule.mayOverlap); at >= 0 {
				r.warnAt(item.line, "may apply together with the leaky bucket %q; the longer delay then holds, "+
					"so the other's calls are not evenly spaced", leaky[at].Name)
			}
			leaky = append(leaky[max(0, len(leaky)+1-maxLeakyCompared):], rule)
		}
	})
}

func (r *fileReader) readRule(name string, item *node) (rule *Rule, disabled bool) {
	rule = &Rule{Name: name, Algorithm: SlidingWindow, TTL: defaultLeaseTTL}
	dollars := dollarKeys{}
	capacityReader := func(key string, least int64) func(*node) {
		return func(n *node) {
			rule.Capacity = new(int64)
			into(r, rule.Capacity, dollars.parser(key, least))(n)
		}
	}
	before := len(r.faults)
	lines := r.readKeys(item, keyReaders{
		"name":             func(*node) {},
		"disabled":         into(r, &disabled, parseBool),
		"match":            r.anyOfReader(&rule.Match),
		"unless":           r.anyOfReader(&rule.Unless),
		"require":          r.matcherReader(&rule.Require),
		"per":              intoList(r, &rule.Per, parsePerField),
		"limit":            func(n *node) { r.readRuleLimit(rule, n) },
		"included":         func(n *node) { rule.Included = readByTier(r, n, dollars.parser("included", 0)) },
		"meter":            into(r, &rule.Meter, parseBool),
		"notify":           intoList(r, &rule.Notify, parseShare),
		"algorithm":        into(r, &rule.Algorithm, parseAlgorithm),
		"burst":            capacityReader("burst", 1),
		"queue":            capacityReader("queue", 0),
		"wait":             into(r, &rule.Wait, parseWait),
		"ttl":              into(r, &rule.TTL, parsePositiveDuration),
		"unit":             into(r, &rule.Unit, parseName),
		"block":            into(r, &rule.Block, ParseDuration),
		"cooldown":         func(n *node) { rule.Cooldown = r.readCooldown(n) },
		"scale":            into(r, &rule.Scale, parseBool),
		"shadow":           into(r, &rule.Shadow, parseBool),
		"action":           into(r, &rule.Action, oneOf("challenge")),
		"on_store_failure": into(r, &rule.OnStoreFailure, parseFailureMode),
	})
	// Sorting gives [ip, user] and [user, ip] the same counters.
	slices.SortFunc(rule.Per, func(a, b Field) int { return strings.Compare(a.Name, b.Name) })
	for i := 1; i < len(rule.Per); i++ {
		if name := rule.Per[i].Name; name == rule.Per[i-1].Name {
			r.faultAt(lines["per"], "per: %s is given twice", name)
		}
	}
	if lines["scale"] == 0 {
		rule.Scale = len(rule.Per) > 0 && !rule.countsBy(ipField, subnetField, nodeField)
	}
	if lines["wait"] != 0 {
		rule.OnStoreFailure = cmp.Or(rule.OnStoreFailure, FailLocal)
		if lines["algorithm"] == 0 {
			rule.Algorithm = LeakyBucket
		}
	}
	rule.Limited = lines["limit"] != 0
	if !disabled {
		r.checkDollars(rule, dollars, lines)
		r.checkRule(rule, item.line, lines, r.faults[before:])
		r.checkCooldown(rule, lines["cooldown"])
		r.checkWait(rule, lines)
	}
	return rule, disabled
}

var parseAlgorithm = oneOf(SlidingWindow, SlidingLog, FixedWindow, TokenBucket, LeakyBucket, Concurrency)

// algorithmOfKey holds the keys of a rule that go with one algorithm only.
var algorithmOfKey = map[string]Algorithm{"burst": TokenBucket, "queue": LeakyBucket, "ttl": Concurrency}

// checkRule reports keys of a rule that do not go together. It is given the faults already found in
// the rule, so that one mistake is not reported twice.
func (r *fileReader) checkRule(rule *Rule, line int, lines map[string]int, faults Faults) {
	failed := func(cause string) bool {
		return slices.ContainsFunc(faults, func(f Fault) bool { return strings.HasPrefix(f.Message, r.path+cause) })
	}
	if !failed("algorithm") && !failed("limit") {
		r.checkPlanKeys(rule, lines)
	}
	if !rule.Limited {
		if len(rule.Require) == 0 && !failed("require") && !failed("unknown key") {
			r.faultAt(line, "needs a limit, such as 100/minute")
		}
		return
	}
	if failed("algorithm") {
		return
	}
	for _, key := range slices.Sorted(maps.Keys(algorithmOfKey)) {
		if owner := algorithmOfKey[key]; lines[key] != 0 && rule.Algorithm != owner {
			r.faultAt(lines[key], "%s: belongs to algorithm %s, not %s", key, owner, rule.Algorithm)
		}
	}
	for _, key := range []string{"unit", "block"} {
		if lines[key] != 0 && rule.Algorithm == Concurrency {
			r.faultAt(lines[key], "%s: does not go with algorithm concurrency", key)
		}
	}
	if rule.ByTier != nil {
		r.shareWindow(rule, lines["limit"])
	} else if err := checkWindow(rule.Limit, rule.Algorithm); err != nil && !failed("limit") {
		r.faultAt(lines["limit"], "limit: %v", err)
	}
	if rule.TakesGrants() && rule.Limit.Window == 0 { // A grant on a bare 0 needs a period to last for.
		rule.Limit.Window, rule.Limit.Calendar = month, Months
	}
	if lines["per"] == 0 && rule.countsForSomeTier() {
		r.warnAt(line, "has no per, so all callers share one counter; write \"per: []\" if that is meant")
	}
	r.warnOfCalendar(rule, lines)
	r.warnOfCheckTier(rule, lines)
	if count := rule.Limit.Count; rule.Algorithm == SlidingWindow && count > 0 && count <= smallLimit {
		longest := rule.Limit.Window + rule.Limit.Window/time.Duration(count)
		r.warnAt(lines["limit"], "%s with sliding_window can mean a wait of %s; \"algorithm: sliding_log\" is exact",
			rule.Limit, FormatDuration(longest.Round(time.Millisecond)))
	}
}

func parseWait(text string) (time.Duration, error) {
	wait, err := parsePositiveDuration(text)
	if err == nil && (wait < time.Millisecond || wait > maxWait) {
		err = fmt.Errorf("%s is not between 1ms and %s", text, FormatDuration(maxWait))
	}
	return wait, err
}

func (r *fileReader) checkWait(rule *Rule, lines map[string]int) {
	switch line := lines["wait"]; {
	case line == 0 || rule.Algorithm == "":
	case !rule.IsBucket():
		r.faultAt(line, "wait: belongs to algorithm %s or %s, not %s", LeakyBucket, TokenBucket, rule.Algorithm)
	case lines["queue"] != 0 && rule.Algorithm == LeakyBucket:
		r.faultAt(lines["queue"], "queue: does not go with wait, which already says how long the queue may be")
	case !rule.Limited && len(rule.Require) > 0:
		r.faultAt(line, "wait: needs a limit, such as 80/second")
	}
}

// mayOverlap says whether one check might match both rules.
func (r *Rule) mayOverlap(other *Rule) bool {
	return len(r.Match) == 0 || len(other.Match) == 0 ||
		slices.ContainsFunc(r.Match, func(mine Matcher) bool { return slices.ContainsFunc(other.Match, mine.mayOverlap) })
}

// mayOverlap says no only if the matchers have conditions on the same field that share no value.
func (m Matcher) mayOverlap(other Matcher) bool {
	for i := range m {
		mine := &m[i]
		if mine.field.Name == scopesField || len(mine.wildcards)+len(mine.networks) > 0 {
			continue
		}
		for j := range other {
			theirs := &other[j]
			if theirs.field.Name == mine.field.Name && !slices.ContainsFunc(mine.written, theirs.accepts) {
				return false
			}
		}
	}
	return true
}

func parsePerField(text string) (Field, error) {
	field, err := fieldNamed(text)
	switch {
	case err != nil && strings.ContainsAny(text, ",+"):
		err = fmt.Errorf("%q is not one field; write several as a list, such as [ip, account]", text)
	case field.Name == scopesField, field.Name == "id":
		err = fmt.Errorf("a counter cannot be kept per %s", field.Name)
	}
	return field, err
}
