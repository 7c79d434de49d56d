package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
)

// Meters says whether any rule keeps a history of its use.
func (p *Policy) Meters() bool {
	return slices.ContainsFunc(p.Rules, func(rule *Rule) bool { return rule.Meter })
}

// GateOf returns a rule's gate, without a counter or an amount, for a check of this tenant and tier.
// Either may be empty, and a tier that the policy does not have counts as none.
func (p *Policy) GateOf(rule *Rule, tenant, tier string, settings TenantSettings, now time.Time) Gate {
	var r Resolution
	if tenant != "" {
		r.tenantTier = settings.Tier(p, tenant, now)
	}
	if _, known := p.Tiers[tier]; !known {
		tier = ""
	}
	var request check.Request
	request.Tenant = tenant
	r.Call = Call{&request, cmp.Or(tier, r.tenantTier, DefaultTier)}
	gate := Gate{Rule: rule}
	p.setLimit(&gate, &r, settings, now)
	return gate
}

// CounterLabels says whose counter a call is charged to, in words that are safe to store. A token, an
// API key, an account and an address are named by their fingerprints. The detail lists the fields of Per
// that the tenant and the principal do not cover.
func (r *Rule) CounterLabels(call Call) (tenant, principal, detail string) {
	var others []string
	for i := range r.Per {
		name, value := r.Per[i].Name, r.Per[i].value(call)
		if name == principalField {
			name, _ = call.Principal()
		}
		switch name {
		case check.Token, check.APIKey, "account", ipField, subnetField:
			value = check.Fingerprint(value)
		}
		switch {
		case name == tenantField:
			tenant = strings.Clone(value)
		case principal == "" && (name == check.User || name == check.Token || name == check.APIKey):
			principal = name + ":" + value
		default:
			others = append(others, name+"="+detailEscapes.Replace(value))
		}
	}
	return tenant, principal, strings.Join(others, " ")
}

// detailEscapes keeps a caller's value from posing as the next field.
var detailEscapes = strings.NewReplacer("%", "%25", " ", "%20")
