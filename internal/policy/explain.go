package policy

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"

	"github.com/weir/weir/subjects"
)

// Explanation says which rules apply to a check, and why the others do not.
type Explanation struct {
	Tier   string `json:"tier"`
	Bypass string `json:"bypass,omitempty"`
	// Rules lists every rule of the policy, in its order.
	Rules []RuleExplanation `json:"rules"`
}

// RuleExplanation is one rule's part in an [Explanation].
type RuleExplanation struct {
	Rule    string `json:"rule"`
	Applies bool   `json:"applies"`
	// Limit is the limit for this check, where the rule counts it.
	Limit     string    `json:"limit,omitempty"`
	Algorithm Algorithm `json:"algorithm"`
	Per       []string  `json:"per"`
	Unit      string    `json:"unit,omitempty"`
	Shadow    bool      `json:"shadow,omitempty"`
	// Amount is how much of Unit the check is charged.
	Amount int64 `json:"amount,omitempty"`
	// Why says why the rule does not apply, or why it forbids the check.
	Why string `json:"why,omitempty"`
	// Note says, in a running service, that the limit is lowered or that the counter is in a cooldown.
	Note string `json:"note,omitempty"`
}

// Of returns the part of one of the policy's rules.
func (e *Explanation) Of(rule *Rule) *RuleExplanation { return &e.Rules[rule.position] }

// Explain resolves a check, or a lease, and says for every rule whether it applies and why.
func (p *Policy) Explain(request *check.Request, lease bool, settings TenantSettings, now time.Time) (Explanation, error) {
	r, err := p.Resolve(request, lease, settings, now)
	if err != nil {
		return Explanation{}, err
	}
	e := Explanation{Tier: r.Call.AppliedTier, Rules: make([]RuleExplanation, len(p.Rules))}
	if r.Bypass != nil {
		e.Bypass = r.Bypass.Name
	}
	for i, rule := range p.Rules {
		// Each rule starts as one that does not apply. The loops below correct those that do.
		e.Rules[i] = RuleExplanation{Rule: rule.Name, Algorithm: rule.Algorithm, Per: rule.perNames(), Unit: rule.Unit, Shadow: rule.Shadow}
		e.Rules[i].Why = p.whyNotCounted(rule, &r, lease)
	}
	for _, skip := range r.Skipped {
		e.Rules[skip.Rule.position].Why = "it counts per " + skip.Lacking + ", which the check lacks"
	}
	for _, rule := range r.Unmet {
		e.Rules[rule.position].Applies = true
		e.Rules[rule.position].Why = "forbidden: " + cmp.Or(rule.MissingPrice(r.Call), "it requires "+rule.Require.String())
	}
	for _, gate := range r.Gates {
		explained := &e.Rules[gate.Rule.position]
		explained.Applies, explained.Limit, explained.Why = true, gate.Limit.String(), ""
		if gate.Rule.Unit != "" {
			explained.Amount = gate.Amount
		}
		if gate.Limit.NotInPlan {
			explained.Why = "not in the plan of tier " + gate.Tier
		}
	}
	return e, nil
}

// whyNotCounted gives the first reason for which a rule does not count the check, supposing that it does not.
func (p *Policy) whyNotCounted(rule *Rule, r *Resolution, lease bool) string {
	switch {
	case r.Bypass != nil:
		return "bypassed by " + r.Bypass.Name
	case !p.Tiers[r.Call.AppliedTier].isSubjectTo(rule):
		return "tier " + r.Call.AppliedTier + " does not meet it"
	case !rule.matches(r.Call):
		return "it needs " + strings.Join(convertEach(rule.Match, func(m Matcher) string { return m.firstUnmet(r.Call).String() }), ", or ")
	case rule.exempts(r.Call):
		return "it exempts " + rule.Unless.String()
	case lease && rule.Algorithm != Concurrency:
		return "leases meet only concurrency rules"
	case !lease && rule.Algorithm == Concurrency:
		return "it applies only to leases"
	case !rule.Limited:
		return "its require is met, and it has no limit"
	default:
		return "the check carries no units." + rule.Unit
	}
}

// MaxSummaryTextBytes bounds the Covers and the Requires of a rule's summary.
const MaxSummaryTextBytes = 200

// Summary describes the rule to a caller whom it has refused under the given limit.
//
// An end user may read it, so it shows only conditions on what is being called. The values of other
// conditions, such as users, tokens and networks, are left out.
func (r *Rule) Summary(call Call, limit Limit) *subjects.RuleSummary {
	summary := &subjects.RuleSummary{Unit: r.Unit, Period: limit.period(), Per: r.perNames(), Covers: shortened(r.Match.covers())}
	if unmet := r.Require.firstUnmet(call); unmet != nil {
		summary.Requires = shortened(unmet.field.Name)
		if unmet.field.Name == scopesField {
			summary.Requires = shortened("the scope " + strings.Join(unmet.written, " or "))
		}
	}
	return summary
}

// covers puts the conditions on what is being called in words. It is empty if any call may fit.
func (a AnyOf) covers() string {
	var alternatives []string
	for _, matcher := range a {
		var covers []string
		for i := range matcher {
			switch c := &matcher[i]; c.field.Name {
			case "resource", "service", "operation":
				covers = append(covers, c.String())
			}
		}
		if len(covers) == 0 {
			return ""
		}
		alternatives = append(alternatives, strings.Join(covers, " and "))
	}
	return strings.Join(alternatives, ", or ")
}

// period is the limit's window in words, such as "day" or "15 minutes". It is empty if there is none.
func (l Limit) period() string {
	switch count, unit := l.windowInUnits(); count {
	case 0:
		return ""
	case 1:
		return unit.word
	default:
		return fmt.Sprintf("%d %ss", count, unit.word)
	}
}

func shortened(text string) string {
	const more = "..."
	if len(text) <= MaxSummaryTextBytes {
		return text
	}
	return strings.ToValidUTF8(text[:MaxSummaryTextBytes-len(more)], "") + more
}
