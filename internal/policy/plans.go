package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/calendar"

	"github.com/weir/weir/internal/check"
)

// forTier returns the value for a tier, or else that for the default tier.
func forTier[T any](values map[string]T, tier string) (T, bool) {
	if value, listed := values[tier]; listed {
		return value, true
	}
	value, ok := values[DefaultTier]
	return value, ok
}

// IncludedFor returns how much of the rule a tier's price includes in each period, or false if the
// rule gives it no such amount. A tier of "" is the default tier.
func (r *Rule) IncludedFor(tier string) (int64, bool) { return forTier(r.Included, tier) }

// followsCycleDay says whether the rule, under this limit, counts in the months of each tenant.
func (r *Rule) followsCycleDay(limit Limit) bool {
	return r.Algorithm == FixedWindow && limit.Calendar == Months && r.PerTenant()
}

// Calendar returns the days, months or years in which a gate counts. It is zero unless the gate is a fixed
// window of those.
func (p *Policy) Calendar(gate *Gate) calendar.Calendar {
	switch limit := gate.Limit; {
	case gate.Rule.Algorithm != FixedWindow || limit.Calendar == NoCalendar:
		return calendar.Calendar{}
	case limit.Calendar == Days:
		return calendar.Calendar{Zone: p.Zone, Days: int32(limit.Window / day)}
	case limit.Calendar == Years:
		return calendar.Calendar{Zone: p.Zone, Months: 12 * int32(limit.Window/year)}
	default:
		return calendar.Calendar{Zone: p.Zone, Months: int32(limit.Window / month), Cycle: gate.Cycle}
	}
}

// PeriodOf returns the gate's fixed window that holds a moment. Its start is in it, and its end is
// not. The other algorithms have no periods of their own, so for them it returns the month.
func (p *Policy) PeriodOf(gate *Gate, at time.Time) (start, end time.Time) {
	windows := p.Calendar(gate)
	if gate.Rule.Algorithm != FixedWindow {
		windows = calendar.Calendar{Zone: p.Zone, Months: 1, Cycle: gate.Cycle}
	}
	var startMS, endMS int64
	if windows.Zone != nil {
		startMS, endMS = windows.WindowAt(at.UnixMilli())
	} else {
		length := max(1, gate.Limit.Window.Milliseconds()) // A limit of 0 needs no window.
		startMS = at.UnixMilli() - at.UnixMilli()%length
		endMS = startMS + length
	}
	return time.UnixMilli(startMS).In(p.Zone), time.UnixMilli(endMS).In(p.Zone)
}

// Period is [Policy.PeriodOf] for a tenant, which may be "". It follows the tenant's own limit and its
// cycle day, also the one that it had at a moment in the past.
func (p *Policy) Period(rule *Rule, tenant string, settings TenantSettings, at time.Time) (start, end time.Time) {
	gate := Gate{Rule: rule, Limit: rule.Limit}
	if own, ok := settings.Limit(p, tenant, rule.Name, at); ok && own.Window > 0 {
		gate.Limit = own
	}
	if rule.PerTenant() {
		gate.Cycle = settings.Cycle(p, tenant)
	}
	return p.PeriodOf(&gate, at)
}

// countsForSomeTier says whether any tier's limit is an amount, so that the counter's key matters.
func (r *Rule) countsForSomeTier() bool {
	for _, limit := range r.ByTier {
		if limit.IsAmount() {
			return true
		}
	}
	return r.ByTier == nil || r.Meter
}

// Grant is an amount that an operator added to a tenant's quota. It counts in the period that holds At.
type Grant struct {
	Amount int64     `json:"amount"`
	At     time.Time `json:"at"`
	// ID is a hash of the id that the grant was made with.
	ID string `json:"id,omitempty"`
}

// TakesGrants says whether the rule is a tenant's quota: one counter for the tenant, in fixed windows.
func (r *Rule) TakesGrants() bool {
	return r.Algorithm == FixedWindow && r.Limited && len(r.Per) == 1 && r.PerTenant()
}

// GrantedSince adds up the grants made from a moment on. They must be in the order of time.
func GrantedSince(grants []Grant, start time.Time) (sum int64) {
	for i := len(grants) - 1; i >= 0 && !grants[i].At.Before(start); i-- {
		sum += grants[i].Amount
	}
	return min(sum, MaxLimit)
}

// addGrants raises the gate's limit by the grants of the running period. That also opens a rule which
// is not in the tenant's plan, so that a feature can be tried.
func (p *Policy) addGrants(gate *Gate, grants []Grant, now time.Time) {
	if len(grants) == 0 || gate.Limit.Unlimited {
		return
	}
	start, _ := p.PeriodOf(gate, now)
	gate.Granted = GrantedSince(grants, start)
	if gate.Granted > 0 {
		gate.Limit.Count, gate.Limit.NotInPlan = min(gate.Limit.Count+gate.Granted, MaxLimit), false
	}
}

// Meters says whether any rule keeps a history of its use.
func (p *Policy) Meters() bool {
	return slices.ContainsFunc(p.Rules, func(rule *Rule) bool { return rule.Meter })
}

// GateOf returns a rule's gate, without a counter or an amount, for a check of this tenant and tier.
// Either may be empty, and a tier that the policy does not have counts as none.
func (p *Policy) GateOf(rule *Rule, tenant, tier string, settings TenantSettings, now time.Time) Gate {
	tenantTier := ""
	if tenant != "" {
		tenantTier = settings.Tier(p, tenant, now)
	}
	if _, known := p.Tiers[tier]; !known {
		tier = ""
	}
	gate := Gate{Rule: rule}
	p.setLimit(&gate, new(p.termsOf(tenant, cmp.Or(tier, tenantTier, DefaultTier), tenantTier, settings, now)))
	return gate
}

// CounterLabels says whose counter a call is charged to, in words that are safe to store. A token, an
// API key, an account and an address are named by their fingerprints. The detail lists the fields of Per
// that the tenant and the principal do not cover.
func (r *Rule) CounterLabels(call Call) (tenant, principal, detail string) {
	var others []string
	for i := range r.Per {
		name, value := r.Per[i].Name, r.Per[i].counted(call)
		if name == principalField {
			name, _ = call.Principal()
		}
		switch name {
		case check.Token, check.APIKey, "account", ipField, subnetField:
			value = check.Fingerprint(value)
		}
		switch {
		case name == tenantField:
			tenant = value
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
