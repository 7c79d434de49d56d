package policy

import (
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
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
	// Why says why the rule does not apply, or why it forbids the check.
	Why string `json:"why,omitempty"`
}

// Explain resolves a check and accounts for every rule.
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
		e.Rules[i] = RuleExplanation{Rule: rule.Name, Algorithm: rule.Algorithm, Per: rule.perNames(), Unit: rule.Unit, Shadow: rule.Shadow}
		e.Rules[i].Why = p.whyNot(rule, &r, lease)
	}
	for _, skip := range r.Skipped {
		e.Rules[skip.Rule.position].Why = "it counts per " + skip.Lacking + ", which the check lacks"
	}
	for _, rule := range r.Unmet {
		e.Rules[rule.position].Applies, e.Rules[rule.position].Why = true, "forbidden: it requires "+rule.Require.String()
	}
	for _, gate := range r.Gates {
		explained := &e.Rules[gate.Rule.position]
		explained.Applies, explained.Limit, explained.Why = true, gate.Limit.String(), ""
	}
	return e, nil
}

func (p *Policy) whyNot(rule *Rule, r *Resolution, lease bool) string {
	misfit := rule.Match.misfit(r.Call)
	switch {
	case r.Bypass != nil:
		return "bypassed by " + r.Bypass.Name
	case !p.Tiers[r.Call.AppliedTier].meets(rule):
		return "tier " + r.Call.AppliedTier + " does not meet it"
	case misfit != nil:
		return "it needs " + misfit.String()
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

func (r *Rule) perNames() []string {
	names := make([]string, len(r.Per))
	for i, field := range r.Per {
		names[i] = field.Name
	}
	return names
}

// NamesService says whether a rule matches on exactly this service.
func (p *Policy) NamesService(service string) bool { return p.services[service] }

func servicesNamed(rules []*Rule) map[string]bool {
	services := map[string]bool{}
	for _, rule := range rules {
		if at := slices.IndexFunc(rule.Match, func(c condition) bool { return c.field.Name == "service" }); at >= 0 {
			maps.Copy(services, rule.Match[at].exact)
		}
	}
	return services
}
