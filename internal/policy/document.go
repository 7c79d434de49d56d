package policy

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strconv"

	"github.com/weir/weir/internal/secreturl"
)

// Document is a policy in the shape of its file, with the preset merged in and defaults written out.
// As JSON or YAML it is itself a valid policy file. Operators see it, and replicas compare its digest.
type Document struct {
	Version  int                          `json:"version"`
	Timezone string                       `json:"timezone"`
	Doors    []string                     `json:"doors,omitempty" yaml:"doors,omitempty,flow"`
	IDs      map[string]string            `json:"ids" yaml:"ids,flow"`
	Tiers    map[string]TierDocument      `json:"tiers"`
	Tenants  map[string]TenantDocument    `json:"tenants,omitempty"`
	Prices   map[string]map[string]string `json:"prices,omitempty"`
	Bypass   []BypassDocument             `json:"bypass,omitempty"`
	Rules    []RuleDocument               `json:"rules"`
	Adaptive []AdaptiveDocument           `json:"adaptive,omitempty"`
	Outbound OutboundDocument             `json:"outbound"`
	Alerts   map[string]AlertDocument     `json:"alerts"`
	Gateway  *Gateway                     `json:"gateway,omitempty"`
}

// TierDocument is a tier in a [Document].
type TierDocument struct {
	Multiplier float64   `json:"multiplier"`
	Only       *[]string `json:"only,omitempty" yaml:"only,omitzero,flow"`
}

// TenantDocument is a tenant in a [Document].
type TenantDocument struct {
	Tier     string            `json:"tier,omitempty"`
	CycleDay int               `json:"cycle_day,omitempty"`
	Limits   map[string]string `json:"limits,omitempty"`
}

// Conditions is a set of conditions, all of which must fit, in a [Document].
type Conditions map[string][]string

// BypassDocument is a bypass in a [Document].
type BypassDocument struct {
	Name  string         `json:"name"`
	Match ConditionsList `json:"match" yaml:"match,flow"`
	Audit bool           `json:"audit"`
}

// RuleDocument is a rule in a [Document].
type RuleDocument struct {
	Name           string            `json:"name"`
	Match          ConditionsList    `json:"match,omitempty" yaml:"match,omitempty,flow"`
	Unless         ConditionsList    `json:"unless,omitempty" yaml:"unless,omitempty,flow"`
	Require        Conditions        `json:"require,omitempty" yaml:"require,omitempty,flow"`
	Per            []string          `json:"per" yaml:"per,flow"`
	Limit          LimitDocument     `json:"limit,omitempty" yaml:"limit,omitempty,flow"`
	Included       map[string]Amount `json:"included,omitempty" yaml:"included,omitempty,flow"`
	Meter          bool              `json:"meter,omitempty"`
	Notify         []string          `json:"notify,omitempty" yaml:"notify,omitempty,flow"`
	Algorithm      Algorithm         `json:"algorithm"`
	Burst          *Amount           `json:"burst,omitempty"`
	Queue          *Amount           `json:"queue,omitempty" yaml:"queue,omitzero"`
	Wait           string            `json:"wait,omitempty"`
	TTL            string            `json:"ttl,omitempty"`
	Unit           string            `json:"unit,omitempty"`
	Block          string            `json:"block,omitempty"`
	Cooldown       *CooldownDocument `json:"cooldown,omitempty" yaml:"cooldown,omitempty,flow"`
	Scale          bool              `json:"scale"`
	Shadow         bool              `json:"shadow,omitempty"`
	Action         string            `json:"action,omitempty"`
	OnStoreFailure FailureMode       `json:"on_store_failure"`
}

// OutboundDocument is the outbound section of a [Document].
type OutboundDocument struct {
	AllowNetworks []string                 `json:"allow_networks" yaml:"allow_networks,flow"`
	Retry         []string                 `json:"retry" yaml:"retry,flow"`
	Timeout       string                   `json:"timeout"`
	Queues        map[string]QueueDocument `json:"queues"`
	// Proxy leaves out the proxy's credentials.
	Proxy string `json:"proxy,omitempty" yaml:"proxy,omitempty"`
}

// QueueDocument is a queue in a [Document].
type QueueDocument struct {
	Rate          string   `json:"rate"`
	Per           []string `json:"per" yaml:"per,flow"`
	MaxPending    int64    `json:"max_pending"`
	Final         []int    `json:"final,omitempty" yaml:"final,omitempty,flow"`
	KeepDelivered string   `json:"keep_delivered,omitempty" yaml:"keep_delivered,omitempty"`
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

// Document returns the policy in the shape of its file.
func (p *Policy) Document() Document {
	d := Document{
		Version: 1, Timezone: p.Zone.String(), Doors: convertEach(p.Doors, func(door *Door) string { return door.Name }),
		IDs:   map[string]string{"keep": FormatDuration(p.IDs.Keep), "keep_with_units": FormatDuration(p.IDs.KeepWithUnits)},
		Tiers: map[string]TierDocument{}, Tenants: map[string]TenantDocument{},
		Rules: convertEach(p.Rules, (*Rule).document), Outbound: p.Outbound.document(), Alerts: p.Alerts.document(),
		Adaptive: convertEach(p.Adaptive, (*Adaptive).document), Prices: p.prices.document(),
		Bypass: convertEach(p.Bypass, func(b Bypass) BypassDocument { return BypassDocument{b.Name, b.Match.document(), b.Audit} }),
	}
	if !reflect.DeepEqual(p.Gateway, defaultGateway()) {
		d.Gateway = &p.Gateway
	}
	for name, tier := range p.Tiers {
		written := TierDocument{Multiplier: tier.Multiplier}
		if tier.Only != nil {
			// A preset's tier may list a rule that the file has disabled.
			only := slices.DeleteFunc(slices.Clone(tier.Only), func(rule string) bool { return p.Rule(rule) == nil })
			written.Only = &only
		}
		d.Tiers[name] = written
	}
	for id, tenant := range p.Tenants {
		written := TenantDocument{Tier: tenant.Tier, CycleDay: tenant.CycleDay, Limits: map[string]string{}}
		for name, limit := range tenant.Limits {
			written.Limits[name] = limit.String()
		}
		d.Tenants[id] = written
	}
	return d
}

func convertEach[From, To any](items []From, convert func(From) To) []To {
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
		OnStoreFailure: r.OnStoreFailure, Cooldown: r.Cooldown.document(),
	}
	if r.Limited {
		d.Limit = r.limitDocument()
	}
	d.Included, d.Meter = map[string]Amount{}, r.Meter
	for tier, count := range r.Included {
		d.Included[tier] = Amount{Count: count}
	}
	var capacity *Amount
	if r.Capacity != nil {
		capacity = &Amount{Count: *r.Capacity}
	}
	for _, share := range r.Notify {
		d.Notify = append(d.Notify, formatShare(share))
	}
	if r.Wait > 0 {
		d.Wait = FormatDuration(r.Wait)
	}
	if r.Block > 0 {
		d.Block = FormatDuration(r.Block)
	}
	switch r.Algorithm {
	case TokenBucket:
		d.Burst = capacity
	case LeakyBucket:
		d.Queue = capacity
	case Concurrency:
		d.TTL = FormatDuration(r.TTL)
	}
	return d
}

func (o Outbound) document() OutboundDocument {
	d := OutboundDocument{
		AllowNetworks: convertEach(o.AllowNetworks, netip.Prefix.String), Retry: convertEach(o.Retry, FormatDuration),
		Timeout: FormatDuration(o.Timeout), Queues: map[string]QueueDocument{}, Proxy: secreturl.Redact(o.Proxy),
	}
	for name, queue := range o.Queues {
		per := []string{}
		if queue.PerTenant {
			per = append(per, tenantField)
		}
		described := QueueDocument{Rate: queue.Rate.String(), Per: per, MaxPending: queue.MaxPending, Final: queue.Final}
		if queue.KeepDelivered > 0 {
			described.KeepDelivered = FormatDuration(queue.KeepDelivered)
		}
		d.Queues[name] = described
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
		"token_hits":        alertDocument(a.TokenHits, count),
		"anonymous_ip_hits": alertDocument(a.AnonymousIPHits, count),
		"dead_letters":      alertDocument(a.DeadLetters, count),
		"store_down":        alertDocument(a.StoreDown, lasting),
		"webhook_backlog":   alertDocument(a.WebhookBacklog, lasting),
		"replica_silent":    alertDocument(a.ReplicaSilent, lasting),
		"role_failing":      alertDocument(a.RoleFailing, lasting),
		"capacity_full":     alertDocument(a.CapacityFull, lasting),
		"target_failing":    alertDocument(a.TargetFailing, lasting),
		"subnet_surge": alertDocument(a.SubnetSurge, func(s *SurgeAlert) AlertDocument {
			d := count(&s.CountAlert)
			d.Addresses, d.Block = s.Addresses, FormatDuration(s.Block)
			return d
		}),
		"tenant_budget": alertDocument(a.TenantBudget, func(b *BudgetAlert) AlertDocument {
			return AlertDocument{Rule: b.Rule, Above: formatShare(b.Above), For: FormatDuration(b.For), Severity: b.Severity}
		}),
	}
}

func formatShare(share float64) string { return fmt.Sprintf("%.14g%%", share*100) }

// alertDocument returns the document of an alert, which is nil if it is disabled.
func alertDocument[T any](alert *T, write func(*T) AlertDocument) AlertDocument {
	if alert == nil {
		return AlertDocument{Disabled: true}
	}
	return write(alert)
}

// LimitDocument is a rule's limit in a [Document], by tier. One limit for all tiers has the key "",
// and is written as a plain value.
type LimitDocument map[string]string

func (r *Rule) limitDocument() LimitDocument {
	if r.ByTier == nil {
		return LimitDocument{"": r.Limit.String()}
	}
	written := LimitDocument{}
	for tier, limit := range r.ByTier {
		written[tier] = limit.String()
	}
	return written
}

// MarshalYAML returns the limit as a policy file has it.
func (d LimitDocument) MarshalYAML() (any, error) { return d.asWritten(), nil }

// MarshalJSON writes the limit as a policy file has it.
func (d LimitDocument) MarshalJSON() ([]byte, error) { return json.Marshal(d.asWritten()) }

func (d LimitDocument) asWritten() any {
	if single, ok := d[""]; ok {
		return single
	}
	return map[string]string(d)
}

// UnmarshalJSON reads either form.
func (d *LimitDocument) UnmarshalJSON(data []byte) error {
	var single string
	if json.Unmarshal(data, &single) == nil {
		*d = LimitDocument{"": single}
		return nil
	}
	return json.Unmarshal(data, (*map[string]string)(d))
}

// ConditionsList is a match or an unless in a [Document]. A list of one is written without the list.
type ConditionsList []Conditions

func (a AnyOf) document() ConditionsList { return convertEach(a, Matcher.document) }

// MarshalYAML returns the conditions as a policy file has them.
func (l ConditionsList) MarshalYAML() (any, error) { return l.asWritten(), nil }

// MarshalJSON writes the conditions as a policy file has them.
func (l ConditionsList) MarshalJSON() ([]byte, error) { return json.Marshal(l.asWritten()) }

func (l ConditionsList) asWritten() any {
	if len(l) == 1 {
		return l[0]
	}
	return []Conditions(l)
}

// UnmarshalJSON reads either form.
func (l *ConditionsList) UnmarshalJSON(data []byte) error {
	var single Conditions
	if json.Unmarshal(data, &single) == nil {
		*l = ConditionsList{single}
		return nil
	}
	return json.Unmarshal(data, (*[]Conditions)(l))
}
