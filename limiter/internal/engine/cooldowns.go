package engine

import (
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// Cooldowns knows which counters are shut out for ignoring their waits.
type Cooldowns interface {
	// Until is when the gate's cooldown ends. It is the zero time if none is in force.
	Until(gate *policy.Gate, now time.Time) time.Time
	// Lift ends a counter's cooldown, if it has one, and forgets its earlier ones.
	Lift(counter string, now time.Time)
}

// findCooldowns notes which of a check's gates are in a cooldown. Such a check still goes to the store,
// as a peek, because a counter may have to wait for longer than the cooldown lasts.
func (e *Engine) findCooldowns(t *Task) {
	if e.Cooldowns == nil || !t.Policy.HasCooldowns() {
		return
	}
	for i := range t.Gates {
		gate := &t.Gates[i]
		until := e.Cooldowns.Until(gate, t.planned)
		if until.IsZero() {
			continue
		}
		if t.cooldowns == nil {
			t.cooldowns = map[*policy.Rule]time.Time{}
		}
		t.cooldowns[gate.Rule] = until
		if gate.Rule.Shadow {
			// An enforced rule would not have been charged either.
			t.op.Gates[i].Amount, t.op.Gates[i].Uncounted = 0, t.op.Gates[i].Amount
		} else {
			t.op.Kind = store.Peek
		}
	}
}

// CooldownUntil is when a rule's cooldown of the task's counter ends, or the zero time if it has none.
func (t *Task) CooldownUntil(rule *policy.Rule) time.Time { return t.cooldowns[rule] }

// refusesByCooldown says that the rule refuses the task whatever its counter holds.
func (t *Task) refusesByCooldown(rule *policy.Rule) bool {
	return enforced(rule) && !t.cooldowns[rule].IsZero()
}

// applyCooldowns makes the gates that are in a cooldown refuse, once the store has answered. The repeat
// of a check that was admitted earlier stays admitted.
func (e *Engine) applyCooldowns(t *Task) {
	if t.cooldowns == nil || t.result.Duplicate {
		return
	}
	now := e.Now()
	for i := range t.Gates {
		rule, usage := t.Gates[i].Rule, &t.result.Usage[i]
		until, found := t.cooldowns[rule]
		if !found {
			continue
		}
		usage.Allowed, usage.Blocked, usage.Remaining = false, true, 0
		if !t.op.Gates[i].NeverFits() {
			usage.WaitMS = max(usage.WaitMS, until.UnixMilli()-now.UnixMilli(), 1)
		}
		t.result.OK = t.result.OK && rule.Shadow
	}
}

// PlanStillHolds says that no cooldown of the task's counters has begun or ended since it was planned,
// that none of its limits has adapted, and that its key has been neither issued nor ended. Only then may its
// refusal be given again.
func (e *Engine) PlanStillHolds(t *Task, now time.Time) bool {
	if !e.keyStillHolds(t.Call.Request, now) {
		return false
	}
	watchesCooldowns := e.Cooldowns != nil && t.Policy.HasCooldowns()
	if !watchesCooldowns && len(t.Policy.Adaptive) == 0 {
		return true
	}
	for i := range t.Gates {
		gate := &t.Gates[i]
		if watchesCooldowns && !e.Cooldowns.Until(gate, now).Equal(t.cooldowns[gate.Rule]) {
			return false
		}
		if factor, _ := e.factorOf(t.Call, gate); factor != t.Adaptation(gate).Factor {
			return false
		}
	}
	return true
}
