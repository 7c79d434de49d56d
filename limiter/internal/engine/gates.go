package engine

import (
	"cmp"
	"fmt"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// StoreGate returns a gate of the tenant as the store needs it.
func (e *Engine) StoreGate(p *policy.Policy, gate *policy.Gate, tenant string, now time.Time) store.Gate {
	var converted store.Gate
	e.fillStoreGate(&converted, p, gate, tenant, now)
	return converted
}

// fillStoreGate is [Engine.StoreGate] for an empty gate that is in its place already, which saves copying it.
func (e *Engine) fillStoreGate(converted *store.Gate, p *policy.Policy, gate *policy.Gate, tenant string, now time.Time) {
	converted.Key, converted.Tenant, converted.Amount = gate.Counter, CounterTenant(gate.Rule, tenant), gate.Amount
	fillQuota(&converted.Quota, gate, p)
	if separate := separateCounter(gate.Rule, gate.Limit, gate.Counter); separate != nil {
		separate.InheritUntil = max(0, e.Overrides.LimitSince(tenant, gate.Rule.Name, now).UnixMilli())
		converted.Separate = separate
	} else if gate.FormerCounter != "" {
		converted.Separate = &store.SeparateCounter{Key: gate.Counter, From: gate.FormerCounter, InheritUntil: now.UnixMilli()}
	}
}

// CounterTenant returns the [store.Gate.Tenant] of a rule's counter, given the tenant of a call. It is empty
// unless the rule counts per tenant, since calls in other tenants can then meet the same counter.
func CounterTenant(rule *policy.Rule, tenant string) string {
	if rule.PerTenant() {
		return tenant
	}
	return ""
}

func fillQuota(q *store.Quota, gate *policy.Gate, p *policy.Policy) {
	rule, limit := gate.Rule, &gate.Limit
	q.Algorithm, q.Shadow, q.Metered = storeAlgorithm(rule.Algorithm), rule.Shadow, rule.Meter
	q.Limit, q.Capacity, q.Calendar = limit.Count, gate.Capacity, p.Calendar(gate)
	q.BlockMS, q.MaxWaitMS = rule.Block.Milliseconds(), rule.Wait.Milliseconds()
	q.WindowMS = cmp.Or(limit.Window, rule.Limit.Window, rule.TTL).Milliseconds() // A limit of 0 needs no window.
	if limit.Unlimited {
		// To the store it is a shadow gate, so that it cannot refuse even if it should ever fill up.
		q.Limit, q.Capacity, q.BlockMS, q.Shadow = policy.MaxLimit, store.UnlimitedCapacity, 0, true
	}
}

func storeAlgorithm(algorithm policy.Algorithm) store.Algorithm {
	switch algorithm {
	case policy.SlidingWindow:
		return store.SlidingWindow
	case policy.FixedWindow:
		return store.FixedWindow
	case policy.SlidingLog:
		return store.SlidingLog
	case policy.TokenBucket:
		return store.TokenBucket
	case policy.LeakyBucket:
		return store.LeakyBucket
	default:
		return store.Leases
	}
}

// separateCounter returns the counter for a tenant's own limit whose window is not the rule's, or nil
// if the rule's usual counter will do.
//
// A user can call in several tenants. If one counter served 100 a minute in one tenant and 1,000 a day
// in another, each window would erase the other's count. A rule that counts per tenant needs no such
// care, since only one limit at a time applies to each of its counters.
func separateCounter(rule *policy.Rule, limit policy.Limit, usualKey string) *store.SeparateCounter {
	sameLength := limit.Window == rule.Limit.Window
	sameStart := rule.Algorithm != policy.FixedWindow || limit.Calendar == rule.Limit.Calendar
	if (sameLength && sameStart) || limit.Window == 0 || rule.PerTenant() {
		return nil
	}
	// Stored counters depend on the form of this key.
	separate := &store.SeparateCounter{Key: fmt.Sprintf("%s:%d", usualKey, limit.Window.Milliseconds())}
	if rule.Algorithm == policy.FixedWindow && limit.Calendar != policy.NoCalendar {
		separate.Key += map[policy.Calendar]string{policy.Days: "d", policy.Months: "m", policy.Years: "y"}[limit.Calendar]
	}
	if !sameLength {
		separate.InheritWindowMS = limit.Window.Milliseconds()
	}
	return separate
}
