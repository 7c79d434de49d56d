// Package policy reads the policy file, and says which of its rules apply to a check.
//
// [Parse] turns YAML into a tree of text (tree.go), and reads each section of that tree into a
// [Policy] (parse*.go, with the helpers in values.go). [Policy.Resolve] then takes a check, finds its
// rules through an index, and returns a gate for each: the counter to charge and the limit to keep to.
package policy

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// Policy is a parsed policy file with its preset merged in. It is never changed once parsed.
type Policy struct {
	// Preset is the preset that the file extends, if any.
	Preset string
	// Zone is where fixed days and months begin.
	Zone     *time.Location
	Tiers    map[string]Tier
	Tenants  map[string]Tenant
	Bypass   []Bypass
	Rules    []*Rule
	Adaptive []*Adaptive
	IDs      IDs
	Outbound Outbound
	Alerts   Alerts
	Gateway  Gateway
	// Doors are those through which the file says that checks come. They decide only what is warned of.
	Doors []*Door
	// Warnings name settings that are valid but probably not meant.
	Warnings []Fault

	byName                 map[string]*Rule
	ruleIndex, bypassIndex index
	// services holds the services that some rule names without a wildcard.
	services     map[string]bool
	hasCooldowns bool
	// formerPrices are those of the policies that this one has replaced.
	prices, formerPrices priceList
	// ownRuleLines has the line of each rule that the file itself gives, and none of its preset's.
	ownRuleLines map[*Rule]int
	// ownRouteLines is the same for routes, by their paths.
	ownRouteLines map[string]int
	// setsUpGateway says that the file itself has a gateway section.
	setsUpGateway bool
}

// Rule returns the rule of that name, or nil.
func (p *Policy) Rule(name string) *Rule { return p.byName[name] }

// NamesService says whether some rule names this service without a wildcard.
func (p *Policy) NamesService(service string) bool { return p.services[check.Fold(service)] }

func servicesNamed(rules []*Rule) map[string]bool {
	services := map[string]bool{}
	for _, rule := range rules {
		for _, c := range slices.Concat(rule.Match...) {
			if c.field.Name == "service" {
				maps.Copy(services, c.exact)
			}
		}
	}
	return services
}

// A check gets one of these tiers if neither it nor its tenant has one. Every policy has both.
const (
	DefaultTier   = "default"
	AnonymousTier = "anonymous"
)

// Tier is a class of callers, such as a paid plan. It multiplies their limits.
type Tier struct {
	Multiplier float64
	// Only names the only rules that apply to the tier. If it is nil, all do.
	Only []string
	// onlySet holds the names in Only.
	onlySet map[string]bool
}

// isSubjectTo says whether the rule can apply to callers of this tier.
func (t Tier) isSubjectTo(rule *Rule) bool { return t.Only == nil || t.onlySet[rule.Name] }

// Scale multiplies an amount and rounds it down, but never rounds a positive amount to zero.
func (t Tier) Scale(amount int64) int64 {
	if amount == 0 || t.Multiplier == 1 {
		return amount
	}
	const slack = 1 + 1e-15 // 100 × 1.15 is 114.99999999999999 in floating point, and the error grows with the amount.
	return int64(min(max(1, math.Floor(float64(amount)*t.Multiplier*slack)), MaxLimit))
}

// Tenant holds what the file says of one tenant.
type Tenant struct {
	Tier string
	// CycleDay is the day of the month on which the tenant's months begin, or 0 if the file gives none.
	CycleDay int
	// Limits holds the tenant's own limits, by the name of a rule or a queue. No tier multiplies them.
	Limits map[string]Limit
}

// Bypass lets the checks it matches skip every rule.
type Bypass struct {
	Name  string
	Match AnyOf
	Audit bool
}

// IDs says how long the id of an admitted check is remembered.
type IDs struct {
	Keep          time.Duration
	KeepWithUnits time.Duration
}

// DefaultQueue takes the webhooks that name no queue. Every policy has it.
const DefaultQueue = "webhooks"

// Outbound configures webhook delivery.
type Outbound struct {
	// AllowNetworks are the non-public ranges that webhooks may reach.
	AllowNetworks []netip.Prefix
	// Retry is the pause before each further attempt.
	Retry   []time.Duration
	Timeout time.Duration
	Queues  map[string]Queue
	// Proxy is the URL of an egress proxy, or empty. It may hold a password.
	Proxy string
}

// Queue sets the pace of webhooks. It has a bucket for each tenant, or one for all tenants, and
// webhooks leave each bucket evenly spaced, at Rate.
type Queue struct {
	Name      string
	Rate      Limit
	PerTenant bool
	// MaxPending is how many webhooks one bucket may hold.
	MaxPending int64
	// Final lists the HTTP statuses that are not retried.
	Final []int
	// KeepDelivered is how long a delivered webhook is kept so that it can be sent again. It is 0 if none is.
	KeepDelivered time.Duration
}

// Severity ranks an alert.
type Severity string

// The severities, from least to most urgent.
const (
	Low      Severity = "low"
	Medium   Severity = "medium"
	High     Severity = "high"
	Critical Severity = "critical"
)

// Alerts holds each alert's thresholds. An alert that is off is nil.
type Alerts struct {
	TokenHits       *CountAlert
	AnonymousIPHits *CountAlert
	SubnetSurge     *SurgeAlert
	TenantBudget    *BudgetAlert
	StoreDown       *LastingAlert
	// WebhookBacklog fires when a bucket's oldest webhook has waited longer than For.
	WebhookBacklog *LastingAlert
	DeadLetters    *CountAlert

	// These watch Weir itself, through the heartbeats of its roles.
	ReplicaSilent, RoleFailing, CapacityFull, TargetFailing *LastingAlert
}

// CountAlert fires when more than Above things happen Within a time.
type CountAlert struct {
	Above    int64
	Within   time.Duration
	Severity Severity
}

// SurgeAlert is a [CountAlert] on a subnet, whose hits must come from at least Addresses addresses.
type SurgeAlert struct {
	CountAlert
	Addresses int
	// Block is how long the subnet's anonymous traffic is blocked. Zero means that it is not.
	Block time.Duration
}

// BudgetAlert fires when a tenant's use of a rule averages more than the share Above (0.8 for 80%)
// over the whole of For.
type BudgetAlert struct {
	Rule     string
	Above    float64
	For      time.Duration
	Severity Severity
}

// LastingAlert fires when a condition has held For a time.
type LastingAlert struct {
	For      time.Duration
	Severity Severity
}

// CheckTier returns an error unless the policy has the tier.
func (p *Policy) CheckTier(name string) error {
	if _, ok := p.Tiers[name]; !ok {
		return fmt.Errorf("no tier is named %.64q%s", name, hintAmong(name, p.Tiers))
	}
	return nil
}

// CheckRule returns an error unless the policy has the rule.
func (p *Policy) CheckRule(name string) error {
	if p.byName[name] == nil {
		return fmt.Errorf("no rule is named %.64q%s", name, hintAmong(name, p.byName))
	}
	return nil
}

// hintAmong suggests one of a map's keys in place of an unknown name. It does not search a large map,
// because a file can hold a thousand wrong names, and callers can send any number.
func hintAmong[T any](unknown string, known map[string]T) string {
	const maxSearched = 1000
	if len(known) > maxSearched {
		return ""
	}
	return suggest.Hint(unknown, slices.Sorted(maps.Keys(known)))
}

// CheckLimit returns an error unless a tenant can be given this limit for the rule or queue of that name.
func (p *Policy) CheckLimit(name string, limit Limit) error {
	if queue, ok := p.Outbound.Queues[name]; ok {
		if !queue.PerTenant {
			return fmt.Errorf("queue %q has one bucket for all, so a tenant cannot have a rate of its own", name)
		}
		if !limit.IsAmount() || limit.Dollars {
			return fmt.Errorf("queue %q needs a rate, such as 100/minute; 0 pauses it", name)
		}
		return checkWindow(limit, LeakyBucket)
	}
	if err := p.CheckRule(name); err != nil {
		return err
	}
	if !p.byName[name].Limited {
		return fmt.Errorf("rule %q has no limit to replace", name)
	}
	if limit.Dollars {
		if err := p.byName[name].CheckDollars(); err != nil {
			return err
		}
	}
	return checkWindow(limit, p.byName[name].Algorithm)
}

func checkWindow(limit Limit, algorithm Algorithm) error {
	switch {
	case algorithm == Concurrency && limit.Window != 0:
		return fmt.Errorf("a concurrency limit is a bare number, such as %d", limit.Count)
	case algorithm != Concurrency && limit.Window == 0 && limit.Count != 0:
		return fmt.Errorf("the limit needs a window, such as %s/minute", limit.amount())
	}
	return nil
}
