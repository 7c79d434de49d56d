package engine

import (
	"context"
	"slices"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// Reset forgets each counter that the request's fields are enough to name, and returns the names of
// the rules that those counters belong to. Given a rule, it looks only at that one. Otherwise it
// leaves out the rules whose counters all callers share. With localOnly it leaves the shared store alone.
func (e *Engine) Reset(ctx context.Context, request *check.Request, onlyRule string, localOnly bool) ([]string, error) {
	p := e.Policy()
	ownLimits := e.Overrides.OwnLimits(p)
	// Each rule has an operation of its own, so that a store can spread many over several scripts.
	var ops []store.Op
	rules := []string{}
	for _, rule := range p.Rules {
		if !ResetCovers(rule, onlyRule) || !rule.Limited {
			continue
		}
		call := policy.Call{Request: request, AppliedTier: request.Tier}
		present, lacking := rule.Counter(call)
		if lacking != "" {
			continue
		}
		rules = append(rules, rule.Name)
		for _, key := range slices.DeleteFunc([]string{present, rule.FormerCounter(call)}, func(key string) bool { return key == "" }) {
			ops = append(ops, resetOp(rule, key, request.Tenant, ownLimits[rule.Name]))
			// A lift reaches the other replicas by itself, so only the one that was asked makes it.
			if rule.Cooldown != nil && e.Cooldowns != nil && !localOnly {
				e.Cooldowns.Lift(key, e.Now())
			}
		}
	}
	stores := []store.Store{e.Local, e.Store}
	if localOnly {
		stores = stores[:1]
	}
	for _, s := range stores {
		for _, result := range s.Apply(ctx, e.StoreTime(), ops) {
			if result.Err != nil {
				return rules, result.Err
			}
		}
	}
	return rules, nil
}

// ResetCovers says whether [Engine.Reset], given onlyRule, looks at a rule.
func ResetCovers(rule *policy.Rule, onlyRule string) bool {
	return rule.Name == onlyRule || (onlyRule == "" && rule.CountsCallers())
}

// resetOp forgets a rule's usual counter, and the separate ones that tenants' own limits may have.
func resetOp(rule *policy.Rule, key, tenant string, ownLimits []policy.Limit) store.Op {
	// A reset counts nothing, so any valid quota will do. The store need only know if it holds leases.
	gate := store.Gate{Key: key, Tenant: CounterTenant(rule, tenant), Quota: store.Quota{Algorithm: store.FixedWindow, WindowMS: 1}}
	if rule.Wait > 0 {
		gate.Algorithm, gate.MaxWaitMS = store.LeakyBucket, 1
	}
	if rule.Algorithm == policy.Concurrency {
		gate.Algorithm = store.Leases
	}
	op, listed := store.Op{Kind: store.Reset, Gates: []store.Gate{gate}}, map[string]bool{}
	for _, limit := range ownLimits {
		gate.Separate = separateCounter(rule, limit, key)
		if gate.Separate != nil && !listed[gate.Separate.Key] {
			listed[gate.Separate.Key] = true
			op.Gates = append(op.Gates, gate)
		}
	}
	return op
}
