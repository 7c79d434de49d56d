package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// maxCompared bounds the bypasses and the other rules with which each rule is compared, since comparing
// every pair of 10,000 would take minutes.
const maxCompared = 100

// Review is what a policy fails to limit at some doors. It errs towards silence: a rule that it names never counts.
type Review struct {
	// Warnings are the policy's own, and one for each of the file's rules that never counts or that callers can get round.
	Warnings []Fault
	// IdlePresetRules are those of the preset that never count. A preset is written for every door, so they are no mistake.
	IdlePresetRules []IdleRule
	// Where names the doors in words.
	Where string
}

// IdleRule is a rule that no check can meet.
type IdleRule struct {
	Rule string `json:"rule"`
	Why  string `json:"why"`
}

// Review holds the rules up against what the doors can put in a check. Without doors, it supposes NATS.
func (p *Policy) Review(setup Setup) Review {
	if len(setup.Doors) == 0 {
		setup.Doors = []*Door{NATS}
	}
	review := Review{Where: strings.Join(convertEach(setup.Doors, func(door *Door) string { return door.Title }), " or ")}
	var profiles []profile
	for _, door := range setup.Doors {
		profiles = append(profiles, door.profiles(p, setup)...)
	}
	holders := map[*profile][]*Rule{}
	warnings := slices.Clone(Faults(p.Warnings))
	for _, rule := range p.Rules {
		line, why := p.ownRuleLines[rule], p.whyNeverCounts(rule, profiles)
		switch {
		case why != "" && line == 0:
			review.IdlePresetRules = append(review.IdlePresetRules, IdleRule{rule.Name, why})
		case why != "":
			warnings = append(warnings, Fault{line, fmt.Sprintf("rules: %s: never counts through %s: %s", rule.Name, review.Where, why)})
		case line != 0 && p.forbidsForWantOfPrices(rule, profiles):
			warnings = append(warnings, Fault{line, fmt.Sprintf(`rules: %s: forbids every call to a model, since the policy has no "prices"`, rule.Name)})
		case line != 0 && rule.Wait > time.Second && setup.waitsOnlyBriefly():
			warnings = append(warnings, Fault{line, fmt.Sprintf("rules: %s: wait: through %s a call waits for at most a third of Envoy's timeout, so set that to %s",
				rule.Name, review.Where, FormatDuration(3*rule.Wait))})
		case line != 0:
			if way := p.wayRound(rule, profiles, holders); way != "" {
				warnings = append(warnings, Fault{line, fmt.Sprintf("rules: %s: %s", rule.Name, way)})
			}
		}
	}
	warnings = append(warnings, p.reviewRoutes(setup.Doors)...)
	review.Warnings = warnings.sorted()
	return review
}

// forbidsForWantOfPrices says that a rule counts money which neither the policy nor any caller can work out.
func (p *Policy) forbidsForWantOfPrices(rule *Rule, profiles []profile) bool {
	return rule.Unit == subjects.MicroUSD && len(p.prices.byName) == 0 && !slices.ContainsFunc(profiles, func(s profile) bool {
		return s.fields["units.*"].filled() || s.fields["units."+subjects.MicroUSD].filled()
	})
}

// stage is how far the checks of a profile get towards being counted by a rule.
type stage uint8

const (
	unmatched stage = iota
	exempted
	bypassed
	outsideTiers
	wrongKind
	lackingUnit
	lackingField
	counted
)

// approach is the furthest that a profile gets, with the name of the field or the bypass that stops it there.
type approach struct {
	stage stage
	name  string
	// matcher is the entry of the rule's match by which it gets so far.
	matcher Matcher
}

func (p *Policy) approach(rule *Rule, s *profile) (best approach) {
	matchers := rule.Match
	if len(matchers) == 0 {
		matchers = AnyOf{nil}
	}
	for _, matcher := range matchers {
		if s.mayFit(matcher) {
			if next := p.approachBy(matcher, rule, s); next.stage > best.stage {
				best, best.matcher = next, matcher
			}
		}
	}
	return best
}

func (p *Policy) approachBy(matcher Matcher, rule *Rule, s *profile) approach {
	if s.surelyFits(rule.Unless, matcher) {
		return approach{stage: exempted}
	}
	for _, bypass := range p.Bypass[:min(len(p.Bypass), maxCompared)] {
		if s.surelyFits(bypass.Match, matcher) {
			return approach{stage: bypassed, name: bypass.Name}
		}
	}
	switch {
	case !p.hasTierFor(matcher, rule, s):
		return approach{stage: outsideTiers}
	case s.lease != (rule.Algorithm == Concurrency):
		return approach{stage: wrongKind}
	case !rule.Limited, !s.mayFit(rule.Require): // The rule forbids, and needs no counter for that.
		return approach{stage: counted}
	case rule.Unit != "" && !s.of("units."+rule.Unit).filled():
		return approach{stage: lackingUnit}
	}
	for _, field := range rule.Per {
		if !s.of(field.Name).filled() {
			return approach{stage: lackingField, name: field.Name}
		}
	}
	return approach{stage: counted}
}

// hasTierFor says whether a check of the profile can have a tier that fits the matcher and meets the rule.
func (p *Policy) hasTierFor(matcher Matcher, rule *Rule, s *profile) bool {
	wanted, possible := matcher.on(tierField), s.of(tierField)
	for name, tier := range p.Tiers {
		if tier.isSubjectTo(rule) && (wanted == nil || wanted.accepts(name)) && possible.holds(name) {
			return true
		}
	}
	return false
}

// whyNeverCounts explains what stops the profile that comes closest. It is empty if the rule can count.
func (p *Policy) whyNeverCounts(rule *Rule, profiles []profile) string {
	var best approach
	for i := range profiles {
		if next := p.approach(rule, &profiles[i]); next.stage == counted {
			return ""
		} else if next.stage > best.stage {
			best = next
		}
	}
	switch best.stage {
	case exempted:
		return "its unless exempts every check that it matches"
	case bypassed:
		return fmt.Sprintf("the bypass %s takes every check that it matches", best.name)
	case outsideTiers:
		return `each tier that could meet it leaves it out of its "only"`
	case wrongKind:
		if rule.Algorithm != Concurrency {
			return "what it matches is only ever a lease, which meets concurrency rules alone"
		}
		return "nothing that it matches holds a lease; of the gateway's doors only the proxy does"
	case lackingUnit:
		return fmt.Sprintf("it counts the unit %s, which no check that it matches reports", rule.Unit)
	case lackingField:
		return fmt.Sprintf("it counts per %s, which no check that it matches has%s", best.name, hintFor(best.name, profiles))
	default:
		return whyUnmatched(rule.Match, profiles)
	}
}

func whyUnmatched(match AnyOf, profiles []profile) string {
	for _, c := range match[0] {
		switch {
		case slices.ContainsFunc(profiles, func(s profile) bool { return s.of(c.field.Name).mayFit(&c) }):
		case slices.ContainsFunc(profiles, func(s profile) bool { return s.of(c.field.Name).digests }):
			return fmt.Sprintf("a key's %s is its SHA-256 in hex, and the rule names none", c.field.Name) // It may name a key in the clear.
		case c.field.Name == check.APIKey, c.field.Name == check.Token, c.field.Name == principalField:
			return "no check has the " + c.field.Name + " that it names" + hintFor(c.field.Name, profiles)
		default:
			return "no check has " + c.String() + hintFor(c.field.Name, profiles)
		}
	}
	return "no check has all that its match asks for"
}

const fromFields = "a route's fields, and from a body only at the proxy"

// gatewaySettings names the setting by which the proxy and forward auth fill a field.
var gatewaySettings = map[string]string{
	"resource": "a route", "service": "a route", "operation": "a route", "account": fromFields, "attrs": fromFields,
	check.User: "gateway.jwt or an issued key", check.APIKey: "gateway.api_key_header", principalField: "gateway.jwt or gateway.api_key_header",
	tenantField: "gateway.jwt.claims.tenant or an issued key", tierField: "gateway.jwt.claims.tier or an issued key", scopesField: "gateway.jwt.claims.scopes or an issued key",
}

func hintFor(field string, profiles []profile) string {
	overHTTP := slices.ContainsFunc(profiles, func(s profile) bool { return s.unverified != "" })
	family, _, _ := strings.Cut(field, ".")
	if setting := gatewaySettings[family]; setting != "" && overHTTP {
		return "; that comes from " + setting
	}
	return ""
}

// credentialFields are those that a request has only if it carries a key or a token.
var credentialFields = []string{principalField, check.User, check.APIKey, tenantField}

// wayRound describes how a caller escapes a rule by not saying who they are, where no other rule holds them instead.
// It remembers in holders which rules count each profile.
func (p *Policy) wayRound(rule *Rule, profiles []profile, holders map[*profile][]*Rule) string {
	for i := range profiles {
		s := &profiles[i]
		if s.unverified == "" || rule.Shadow {
			continue
		}
		skip := p.approach(rule, s)
		if skip.stage != lackingField || !slices.Contains(credentialFields, skip.name) {
			continue
		}
		if _, known := holders[s]; !known {
			holders[s] = slices.DeleteFunc(slices.Clone(p.Rules), func(other *Rule) bool {
				return other.Shadow || p.approach(other, s).stage != counted
			})
		}
		standsIn := func(other *Rule) bool { return other.standsIn(rule, skip.matcher, s) }
		if len(holders[s]) <= maxCompared && !slices.ContainsFunc(holders[s], standsIn) {
			return fmt.Sprintf(`%s has no %s, and so is not held to it; add a rule with the same match and "per: [ip]", `+
				`or refuse such callers with "require: {%[2]s: '*'}"`, s.unverified, skip.name)
		}
	}
	return ""
}

// standsIn says whether the rule holds the checks of a profile that fit a matcher of another, which skips them. It
// must forbid them, single out the same calls, or be nearly as tight: a wide guard on addresses does not stand in.
func (r *Rule) standsIn(skipping *Rule, matcher Matcher, s *profile) bool {
	if len(r.Match) > 0 && !s.surelyFits(r.Match, matcher) {
		return false
	}
	if !s.mayFit(r.Require) {
		return true
	}
	const callersPerAddress = 10
	rate := func(l Limit) float64 { return float64(l.Count) / cmp.Or(l.Window.Seconds(), 1) }
	held, byTier := forTier(r.ByTier, s.of(tierField).listed[0])
	if !byTier {
		held = r.Limit
	}
	return r.Limited && !held.Unlimited && r.Unit == skipping.Unit &&
		(r.Match.covers() != "" || skipping.Limit.Unlimited || rate(held) <= callersPerAddress*rate(skipping.Limit))
}

// mayFit says whether some check of the profile fits the matcher.
func (s *profile) mayFit(matcher Matcher) bool {
	for i := range matcher {
		if !s.of(matcher[i].field.Name).mayFit(&matcher[i]) {
			return false
		}
	}
	return true
}

// surelyFits says whether one of the matchers fits every check of the profile that fits given.
func (s *profile) surelyFits(matchers AnyOf, given Matcher) bool {
	mayFail := func(c condition) bool {
		rejects := func(value string) bool { return !c.accepts(value) && !slices.Contains(c.written, value) }
		// A wildcard that fits the text of another, stars included, fits all that the other does.
		if known := given.on(c.field.Name); known != nil && !slices.ContainsFunc(known.written, rejects) {
			return false
		}
		v := s.of(c.field.Name)
		return v.optional || !v.filled() || slices.ContainsFunc(v.listed, rejects) || (v.digests && rejects("*")) ||
			slices.ContainsFunc(v.prefixes, func(prefix string) bool { return rejects(prefix + "*") })
	}
	return slices.ContainsFunc(matchers, func(m Matcher) bool { return !slices.ContainsFunc(m, mayFail) })
}

func (v values) holds(value string) bool {
	return slices.Contains(v.listed, value) || (v.digests && check.IsKeyDigest(value)) ||
		slices.ContainsFunc(v.prefixes, func(prefix string) bool { return strings.HasPrefix(value, prefix) })
}

func (v values) mayFit(c *condition) bool {
	if slices.ContainsFunc(v.listed, c.accepts) {
		return true
	}
	if len(v.prefixes) == 0 && !v.digests {
		return false
	}
	return slices.ContainsFunc(c.written, v.holds) || slices.ContainsFunc(c.wildcards, func(w wildcard) bool {
		return (v.digests && strings.Trim(strings.Join(w, ""), "0123456789abcdef") == "") ||
			slices.ContainsFunc(v.prefixes, func(prefix string) bool { return strings.HasPrefix(prefix, w[0]) })
	})
}
