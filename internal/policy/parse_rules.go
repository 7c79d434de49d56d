package policy

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

const (
	defaultLeaseTTL = time.Minute
	// smallLimit and below, a sliding window's estimate is noticeably unfair.
	smallLimit = 10
)

// eachNamed reads a list whose items each have a unique name, and leads their faults with it.
func (r *reading) eachNamed(n *node, read func(name string, item *node)) {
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
			r.within(name, func() { read(name, item) })
		} else if item.shape == mapping {
			read(name, item)
		}
	}
}

func (r *reading) readBypass(n *node) {
	r.eachNamed(n, func(name string, item *node) {
		bypass, disabled := Bypass{Name: name, Audit: true}, false
		before := len(r.faults)
		r.section(item, keys{
			"name":     func(*node) {},
			"match":    r.matcher(&bypass.Match),
			"audit":    into(r, &bypass.Audit, parseBool),
			"disabled": into(r, &disabled, parseBool),
		})
		if !disabled && len(bypass.Match) == 0 && len(r.faults) == before {
			r.faultAt(item.line, "needs a match, or every check would skip every rule")
		}
		known := mapped(r.policy.Bypass, func(b Bypass) string { return b.Name })
		if disabled && len(item.entries) == 2 && !slices.Contains(known, name) {
			r.faultAt(item.line, "cannot be disabled: no bypass is named %q%s", name, suggest.Hint(name, known))
		}
		r.policy.Bypass = slices.DeleteFunc(r.policy.Bypass, func(b Bypass) bool { return b.Name == name })
		if !disabled {
			r.policy.Bypass = append(r.policy.Bypass, bypass)
		}
	})
}

func (r *reading) readRules(n *node) {
	if len(n.items) > maxRules {
		r.faultAt(n.line, "%d rules is more than the %d allowed", len(n.items), maxRules)
		return
	}
	var leaky []*Rule
	r.eachNamed(n, func(name string, item *node) {
		p := r.policy
		rule, disabled := r.readRule(name, item)
		if name == "" {
			return
		}
		if disabled {
			if p.byName[name] == nil && !r.dropped[name] && len(item.entries) == 2 {
				r.faultAt(item.line, "cannot be disabled: %v", p.CheckRule(name))
			}
			r.dropped[name] = true
			delete(p.byName, name)
			return
		}
		if replaced := p.byName[name]; replaced == nil {
			p.Rules = append(slices.DeleteFunc(p.Rules, func(old *Rule) bool { return r.dropped[name] && old.Name == name }), rule)
		} else if len(replaced.Match) > 0 && len(rule.Match) == 0 {
			r.warnAt(item.line, "replaces the whole of the preset's rule, so it now matches every check, not only %s", replaced.Match)
		}
		p.byName[name] = rule
		r.later(item.line, func() error {
			if _, clash := p.Outbound.Queues[name]; clash {
				return fmt.Errorf("a queue has this name too, so a tenant's limit for %q would be ambiguous", name)
			}
			return nil
		})
		if rule.Algorithm == LeakyBucket && !rule.Shadow {
			if at := slices.IndexFunc(leaky, rule.mayOverlap); at >= 0 {
				r.warnAt(item.line, "may apply together with the leaky bucket %q; the longer delay then holds, "+
					"so the other's calls are not evenly spaced", leaky[at].Name)
			}
			leaky = append(leaky, rule)
		}
	})
}

func (r *reading) readRule(name string, item *node) (rule *Rule, disabled bool) {
	rule = &Rule{Name: name, Algorithm: SlidingWindow, TTL: defaultLeaseTTL}
	capacity := func(least int64) func(*node) {
		return func(n *node) {
			rule.Capacity = new(int64)
			into(r, rule.Capacity, countBetween(least, MaxLimit))(n)
		}
	}
	before := len(r.faults)
	lines := r.section(item, keys{
		"name":             func(*node) {},
		"disabled":         into(r, &disabled, parseBool),
		"match":            r.matcher(&rule.Match),
		"unless":           r.matcher(&rule.Unless),
		"require":          r.matcher(&rule.Require),
		"per":              intoList(r, &rule.Per, parsePerField),
		"limit":            into(r, &rule.Limit, ParseLimit),
		"algorithm":        into(r, &rule.Algorithm, parseAlgorithm),
		"burst":            capacity(1),
		"queue":            capacity(0),
		"ttl":              into(r, &rule.TTL, parsePositiveDuration),
		"unit":             into(r, &rule.Unit, parseName),
		"block":            into(r, &rule.Block, ParseDuration),
		"scale":            into(r, &rule.Scale, parseBool),
		"shadow":           into(r, &rule.Shadow, parseBool),
		"action":           into(r, &rule.Action, oneOf("challenge")),
		"on_store_failure": into(r, &rule.OnStoreFailure, parseFailureMode),
	})
	// The order of per is not part of a counter's identity.
	slices.SortFunc(rule.Per, func(a, b Field) int { return strings.Compare(a.Name, b.Name) })
	for i := 1; i < len(rule.Per); i++ {
		if name := rule.Per[i].Name; name == rule.Per[i-1].Name {
			r.faultAt(lines["per"], "per: %s is given twice", name)
		}
	}
	if lines["scale"] == 0 {
		rule.Scale = len(rule.Per) > 0 && !rule.countsBy(ipField, subnetField, nodeField)
	}
	rule.Limited = lines["limit"] != 0
	if !disabled {
		r.checkRule(rule, item.line, lines, r.faults[before:])
	}
	return rule, disabled
}

var parseAlgorithm = oneOf(SlidingWindow, SlidingLog, FixedWindow, TokenBucket, LeakyBucket, Concurrency)

// checkRule looks at how a rule's keys go together, unless a fault in one of them makes that moot.
func (r *reading) checkRule(rule *Rule, line int, lines map[string]int, faults Faults) {
	failed := func(cause string) bool {
		return slices.ContainsFunc(faults, func(f Fault) bool { return strings.HasPrefix(f.Message, r.path+cause) })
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
	for key, owner := range map[string]Algorithm{"burst": TokenBucket, "queue": LeakyBucket, "ttl": Concurrency} {
		if lines[key] != 0 && rule.Algorithm != owner {
			r.faultAt(lines[key], "%s: belongs to algorithm %s, not %s", key, owner, rule.Algorithm)
		}
	}
	for _, key := range []string{"unit", "block"} {
		if lines[key] != 0 && rule.Algorithm == Concurrency {
			r.faultAt(lines[key], "%s: does not go with algorithm concurrency", key)
		}
	}
	if err := checkWindow(rule.Limit, rule.Algorithm); err != nil && !failed("limit") {
		r.faultAt(lines["limit"], "limit: %v", err)
	}
	if lines["per"] == 0 {
		r.warnAt(line, "has no per, so all callers share one counter; write \"per: []\" if that is meant")
	}
	if count := rule.Limit.Count; rule.Algorithm == SlidingWindow && count > 0 && count <= smallLimit {
		longest := rule.Limit.Window + rule.Limit.Window/time.Duration(count)
		r.warnAt(lines["limit"], "%s with sliding_window can mean a wait of %s; \"algorithm: sliding_log\" is exact",
			rule.Limit, FormatDuration(longest.Round(time.Millisecond)))
	}
}

// mayOverlap is false only when some field provably keeps the two rules apart.
func (r *Rule) mayOverlap(other *Rule) bool {
	for i := range r.Match {
		mine := &r.Match[i]
		if mine.field.Name == scopesField || len(mine.wildcards)+len(mine.networks) > 0 {
			continue
		}
		for j := range other.Match {
			theirs := &other.Match[j]
			if theirs.field.Name == mine.field.Name && !slices.ContainsFunc(mine.written, theirs.lists) {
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

func (r *reading) matcher(destination *Matcher) func(*node) {
	return func(n *node) {
		r.named(n, fieldName, func(_ string, e entry) {
			field, err := fieldNamed(e.key)
			if err != nil {
				r.faultAt(e.line, "%v", err)
				return
			}
			c := condition{field: field, exact: map[string]bool{}}
			r.within(field.Name, func() {
				if len(e.value.asList()) == 0 {
					r.faultAt(e.line, `needs a value; "*" stands for any`)
				}
				intoList(r, &c.written, c.add)(e.value)
				r.checkValues(&c, e.line)
			})
			*destination = append(*destination, c)
		})
	}
}

// checkValues reports values that are well formed but would never match as they were meant to.
func (r *reading) checkValues(c *condition, line int) {
	for _, value := range c.written {
		if c.field.Name == tierField && c.exact[value] {
			r.later(line, func() error { return r.policy.CheckTier(value) })
		}
		const oneValue = "%q is one value; write several as a list, such as [%[1]s]"
		if c.field.folded && strings.Contains(value, ",") {
			r.faultAt(line, oneValue, value)
		} else if strings.Contains(value, ", ") { // An id may hold a comma.
			r.warnAt(line, oneValue, value)
		}
	}
}

// add lists one more value, and returns it normalised.
func (c *condition) add(value string) (string, error) {
	if c.field.folded {
		value = check.Name(value)
	}
	switch name := c.field.Name; {
	case value == "":
		return "", fmt.Errorf("an empty value never matches; %q stands for any", "*")
	case value == "*":
	case name == ipField, name == subnetField:
		network, err := check.ParseNetwork(value)
		c.networks = append(c.networks, network)
		return network.String(), err
	case name == costField, strings.HasPrefix(name, "units."):
		if !strings.Contains(value, "*") {
			amount, err := parseCount(value)
			if err != nil {
				return "", err
			}
			value = strconv.FormatInt(amount, 10)
		}
	case name == signedInField:
		signedIn, err := parseBool(value)
		if err != nil {
			return "", err
		}
		value = strconv.FormatBool(signedIn)
	}
	if strings.Contains(value, "*") {
		c.wildcards = append(c.wildcards, strings.Split(value, "*"))
	} else {
		c.exact[value] = true
	}
	return value, nil
}
