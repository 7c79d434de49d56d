package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
)

// Document is a policy in the shape of its file, with the preset merged in and defaults written out.
// As JSON or YAML it is itself a valid policy file.
type Document struct {
	Version  int                       `json:"version"`
	Timezone string                    `json:"timezone"`
	IDs      map[string]string         `json:"ids" yaml:"ids,flow"`
	Tiers    map[string]TierDocument   `json:"tiers"`
	Tenants  map[string]TenantDocument `json:"tenants,omitempty"`
	Bypass   []BypassDocument          `json:"bypass,omitempty"`
	Rules    []RuleDocument            `json:"rules"`
	Outbound OutboundDocument          `json:"outbound"`
	Alerts   map[string]AlertDocument  `json:"alerts"`
}

// TierDocument is a tier in a [Document].
type TierDocument struct {
	Multiplier float64   `json:"multiplier"`
	Only       *[]string `json:"only,omitempty" yaml:"only,omitzero,flow"`
}

// TenantDocument is a tenant in a [Document].
type TenantDocument struct {
	Tier   string            `json:"tier,omitempty"`
	Limits map[string]string `json:"limits,omitempty"`
}

// Conditions is a match, unless or require in a [Document].
type Conditions map[string][]string

// BypassDocument is a bypass in a [Document].
type BypassDocument struct {
	Name  string     `json:"name"`
	Match Conditions `json:"match" yaml:"match,flow"`
	Audit bool       `json:"audit"`
}

// RuleDocument is a rule in a [Document].
type RuleDocument struct {
	Name           string      `json:"name"`
	Match          Conditions  `json:"match,omitempty" yaml:"match,omitempty,flow"`
	Unless         Conditions  `json:"unless,omitempty" yaml:"unless,omitempty,flow"`
	Require        Conditions  `json:"require,omitempty" yaml:"require,omitempty,flow"`
	Per            []string    `json:"per" yaml:"per,flow"`
	Limit          string      `json:"limit,omitempty"`
	Algorithm      Algorithm   `json:"algorithm"`
	Burst          *int64      `json:"burst,omitempty"`
	Queue          *int64      `json:"queue,omitempty" yaml:"queue,omitzero"`
	TTL            string      `json:"ttl,omitempty"`
	Unit           string      `json:"unit,omitempty"`
	Block          string      `json:"block,omitempty"`
	Scale          bool        `json:"scale"`
	Shadow         bool        `json:"shadow,omitempty"`
	Action         string      `json:"action,omitempty"`
	OnStoreFailure FailureMode `json:"on_store_failure"`
}

// OutboundDocument is the outbound section of a [Document].
type OutboundDocument struct {
	AllowNetworks []string                 `json:"allow_networks" yaml:"allow_networks,flow"`
	Retry         []string                 `json:"retry" yaml:"retry,flow"`
	Timeout       string                   `json:"timeout"`
	Queues        map[string]QueueDocument `json:"queues"`
}

// QueueDocument is a queue in a [Document].
type QueueDocument struct {
	Rate       string   `json:"rate"`
	Per        []string `json:"per" yaml:"per,flow"`
	MaxPending int64    `json:"max_pending"`
	Final      []int    `json:"final,omitempty" yaml:"final,omitempty,flow"`
}

// AlertDocument is an alert in a [Document].
type AlertDocument struct {
	Disabled  bool     `json:"disabled,omitempty"`
	Rule      string   `json:"rule,omitempty"`
	Above     string   `json:"above,omitempty"`
	Within    string   `json:"within,omitempty"`
	For       string   `json:"for,omitempty"`
	Addresses int      `json:"addresses,omitempty"`
	Block     string   `json:"block,omitempty"`
	Severity  Severity `json:"severity,omitempty"`
}

// Document writes the policy out.
func (p *Policy) Document() Document {
	d := Document{
		Version: 1, Timezone: p.Zone.String(),
		IDs:   map[string]string{"keep": FormatDuration(p.IDs.Keep), "keep_with_units": FormatDuration(p.IDs.KeepWithUnits)},
		Tiers: map[string]TierDocument{}, Tenants: map[string]TenantDocument{},
		Rules: mapped(p.Rules, (*Rule).document), Outbound: p.Outbound.document(), Alerts: p.Alerts.document(),
		Bypass: mapped(p.Bypass, func(b Bypass) BypassDocument { return BypassDocument{b.Name, b.Match.document(), b.Audit} }),
	}
	for name, tier := range p.Tiers {
		written := TierDocument{Multiplier: tier.Multiplier}
		if tier.Only != nil {
			written.Only = new(slices.DeleteFunc(slices.Clone(tier.Only), func(rule string) bool { return p.Rule(rule) == nil }))
		}
		d.Tiers[name] = written
	}
	for id, tenant := range p.Tenants {
		written := TenantDocument{Tier: tenant.Tier, Limits: map[string]string{}}
		for name, limit := range tenant.Limits {
			written.Limits[name] = limit.String()
		}
		d.Tenants[id] = written
	}
	return d
}

func mapped[From, To any](items []From, convert func(From) To) []To {
	converted := make([]To, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}

func (m Matcher) document() Conditions {
	written := Conditions{}
	for _, c := range m {
		written[c.field.Name] = c.written
	}
	return written
}

func (r *Rule) document() RuleDocument {
	d := RuleDocument{
		Name: r.Name, Match: r.Match.document(), Unless: r.Unless.document(), Require: r.Require.document(),
		Per: r.perNames(), Algorithm: r.Algorithm, Unit: r.Unit, Scale: r.Scale, Shadow: r.Shadow, Action: r.Action,
		OnStoreFailure: r.OnStoreFailure,
	}
	if r.Limited {
		d.Limit = r.Limit.String()
	}
	if r.Block > 0 {
		d.Block = FormatDuration(r.Block)
	}
	switch r.Algorithm {
	case TokenBucket:
		d.Burst = r.Capacity
	case LeakyBucket:
		d.Queue = r.Capacity
	case Concurrency:
		d.TTL = FormatDuration(r.TTL)
	}
	return d
}

func (o Outbound) document() OutboundDocument {
	d := OutboundDocument{
		AllowNetworks: mapped(o.AllowNetworks, netip.Prefix.String), Retry: mapped(o.Retry, FormatDuration),
		Timeout: FormatDuration(o.Timeout), Queues: map[string]QueueDocument{},
	}
	for name, queue := range o.Queues {
		per := []string{}
		if queue.PerTenant {
			per = append(per, tenantField)
		}
		d.Queues[name] = QueueDocument{queue.Rate.String(), per, queue.MaxPending, queue.Final}
	}
	return d
}

func (a Alerts) document() map[string]AlertDocument {
	count := func(c *CountAlert) AlertDocument {
		return AlertDocument{Above: strconv.FormatInt(c.Above, 10), Within: FormatDuration(c.Within), Severity: c.Severity}
	}
	lasting := func(l *LastingAlert) AlertDocument {
		return AlertDocument{For: FormatDuration(l.For), Severity: l.Severity}
	}
	return map[string]AlertDocument{
		"token_hits":        unlessOff(a.TokenHits, count),
		"anonymous_ip_hits": unlessOff(a.AnonymousIPHits, count),
		"dead_letters":      unlessOff(a.DeadLetters, count),
		"store_down":        unlessOff(a.StoreDown, lasting),
		"webhook_backlog":   unlessOff(a.WebhookBacklog, lasting),
		"subnet_surge": unlessOff(a.SubnetSurge, func(s *SurgeAlert) AlertDocument {
			d := count(&s.CountAlert)
			d.Addresses, d.Block = s.Addresses, FormatDuration(s.Block)
			return d
		}),
		"tenant_budget": unlessOff(a.TenantBudget, func(b *BudgetAlert) AlertDocument {
			return AlertDocument{Rule: b.Rule, Above: fmt.Sprintf("%.6g%%", b.Above*100), For: FormatDuration(b.For), Severity: b.Severity}
		}),
	}
}

func unlessOff[T any](alert *T, write func(*T) AlertDocument) AlertDocument {
	if alert == nil {
		return AlertDocument{Disabled: true}
	}
	return write(alert)
}
