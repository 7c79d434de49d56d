// Package policy reads the policy file, and says which of its rules apply to a check.
package policy

import (
	"math"
	"net/netip"
	"time"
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
	IDs      IDs
	Outbound Outbound
	Alerts   Alerts
	// Warnings name settings that are valid but probably not meant.
	Warnings []Fault

	byName   map[string]*Rule
	index    index
	services map[string]bool
}

// Rule returns the rule of that name, or nil.
func (p *Policy) Rule(name string) *Rule { return p.byName[name] }

// The tiers of a check that names none and whose tenant has none. Every policy has both.
const (
	DefaultTier   = "default"
	AnonymousTier = "anonymous"
)

// Tier is a plan.
type Tier struct {
	Multiplier float64
	// Only, unless nil, names the only rules that the tier meets.
	Only []string
}

// Scale multiplies an amount, rounding down, but never from something to nothing.
func (t Tier) Scale(amount int64) int64 {
	if amount == 0 || t.Multiplier == 1 {
		return amount
	}
	const slack = 1e-9 // 100 × 1.15 is 114.99999999999999 in floating point.
	return int64(min(max(1, math.Floor(float64(amount)*t.Multiplier+slack)), MaxLimit))
}

// Tenant holds what the file says of one tenant.
type Tenant struct {
	Tier string
	// Limits are absolute, by the name of a rule or a queue.
	Limits map[string]Limit
}

// Bypass lets the checks it matches skip every rule.
type Bypass struct {
	Name  string
	Match Matcher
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
}

// Queue is a set of leaky buckets: one per tenant, or one for all.
type Queue struct {
	Name      string
	Rate      Limit
	PerTenant bool
	// MaxPending is how many webhooks one bucket may hold.
	MaxPending int64
	// Final lists the HTTP statuses that are not retried.
	Final []int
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
	// Block, unless zero, is how long the subnet's anonymous traffic is shut out.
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
