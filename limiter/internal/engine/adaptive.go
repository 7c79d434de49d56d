package engine

import (
	"math"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// Factors says how far each entry of the policy's adaptive section has lowered its limits.
type Factors interface {
	// Factor is the share of the limits that is in force. It is 1 while they are not lowered.
	Factor(entry *policy.Adaptive) float64
}

// Adaptation is how a gate's limit was adapted to the load of a service.
type Adaptation struct {
	// By is the entry whose Factor applied. It is nil if the factor is 1.
	By     *policy.Adaptive
	Factor float64
	// Usual is the limit that the gate has otherwise.
	Usual int64
}

// Adaptation describes the limit of one of the task's gates.
func (t *Task) Adaptation(gate *policy.Gate) Adaptation {
	if adaptation, found := t.adaptations[gate.Rule]; found {
		return adaptation
	}
	return Adaptation{Factor: 1, Usual: gate.Limit.Count}
}

// lowered says that a gate's limit is less than usual. A factor below 1 leaves a small limit as it is.
func (t *Task) lowered(gate *policy.Gate) bool {
	return t.adaptations != nil && gate.Limit.Count < t.Adaptation(gate).Usual
}

// factorOf returns the lowest factor that applies to a gate, and the entry that has it.
func (e *Engine) factorOf(call policy.Call, gate *policy.Gate) (lowest float64, by *policy.Adaptive) {
	lowest = 1
	if e.Factors == nil || gate.Limit.Count == 0 { // That covers "unlimited" and "none".
		return lowest, nil
	}
	for _, entry := range gate.Rule.Adaptive {
		if factor := e.Factors.Factor(entry); factor < lowest && !entry.Spares(call, gate) {
			lowest, by = factor, entry
		}
	}
	return lowest, by
}

// adaptLimits lowers the limits of a task that has just been resolved.
func (e *Engine) adaptLimits(t *Task) {
	if e.Factors == nil || len(t.Policy.Adaptive) == 0 {
		return
	}
	for i := range t.Gates {
		gate, stored := &t.Gates[i], &t.op.Gates[i]
		factor, by := e.factorOf(t.Call, gate)
		if by == nil {
			e.separateIfSpared(gate, stored)
			continue
		}
		if t.adaptations == nil {
			t.adaptations = map[*policy.Rule]Adaptation{}
		}
		t.adaptations[gate.Rule] = Adaptation{By: by, Factor: factor, Usual: gate.Limit.Count}
		lower(gate, factor)
		stored.Limit, stored.Capacity = gate.Limit.Count, gate.Capacity
	}
}

// lower multiplies a gate's limit and capacity, rounding up. An amount that fits the usual capacity
// also fits the lowered one, since a caller who is told "over_capacity" never comes back.
func lower(gate *policy.Gate, factor float64) {
	const slack = 1e-9 // 30 × 0.1 is a little more than 3 in floating point.
	scale := func(amount int64) int64 { return max(1, int64(math.Ceil(float64(amount)*factor-slack))) }
	capacity := scale(gate.Capacity)
	if gate.Amount <= gate.Capacity {
		capacity = max(capacity, gate.Amount)
	}
	gate.Capacity = capacity
	if gate.Rule.IsBucket() {
		gate.Limit.Count = scale(gate.Limit.Count)
	} else {
		gate.Limit.Count = capacity
	}
}

// separateIfSpared gives spared tiers a bucket of their own while the others' limit is lowered. A bucket
// drains at the limit of the check that looks at it, so in a shared one each spared call would refill
// it at the full rate for everyone.
func (e *Engine) separateIfSpared(gate *policy.Gate, stored *store.Gate) {
	if !gate.Rule.IsBucket() || gate.Rule.CountsOneCaller() {
		return
	}
	for _, entry := range gate.Rule.Adaptive {
		if e.Factors.Factor(entry) < 1 {
			stored.Separate = &store.SeparateCounter{Key: stored.CounterKey() + ":spared"}
			return
		}
	}
}
