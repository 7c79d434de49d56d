package engine

import (
	"crypto/rand"
	"slices"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// UsageQuery asks how much a caller has used, and changes nothing. Its tasks are run like any others.
type UsageQuery struct {
	// Counters reads the rules that count checks, and Leases those that count leases.
	Counters, Leases *Task
	gates            []policy.UsageGate
}

// PlanUsage finds the counters that an identity names. Its error is a [*subjects.Error].
func (e *Engine) PlanUsage(identity *check.Request) (*UsageQuery, error) {
	p, now := e.Policy(), e.Now()
	if e.Identify(p, identity); e.RefusesKey(p, identity, now) {
		return nil, errInvalidKey
	}
	call, gates, err := p.ResolveUsage(identity, e.Overrides, now)
	if err != nil {
		return nil, err
	}
	newTask := func(kind store.Kind) *Task {
		t := &Task{Kind: kind, Policy: p, planned: now, Resolution: policy.Resolution{Call: call}}
		for _, gate := range gates {
			if kind.OnLeases() == (gate.Rule.Algorithm == policy.Concurrency) {
				t.Gates = append(t.Gates, gate.Gate)
			}
		}
		e.prepareOp(t)
		e.adaptLimits(t)
		return t
	}
	q := &UsageQuery{Counters: newTask(store.Peek), Leases: newTask(store.Renew), gates: gates}
	q.Leases.op.ID = rand.Text() // Renewing a lease that nobody holds only counts the others.
	return q, nil
}

// Reply answers the query once its tasks have run. Without the store there is no answer, since one
// replica's own counters would show too little.
func (q *UsageQuery) Reply() (subjects.UsageReply, error) {
	reply := subjects.UsageReply{Usage: []subjects.RuleUsage{}, Key: keyOf(q.Counters.Call.Request)}
	switch {
	case q.Counters.refusal == subjects.Overloaded, q.Leases.refusal == subjects.Overloaded:
		return reply, ErrOverloaded
	case q.Counters.Degraded, q.Leases.Degraded:
		return reply, &subjects.Error{Code: subjects.Unavailable, Message: "the store of counters is failing; send it again"}
	}
	reply.Usage = slices.Grow(reply.Usage, len(q.gates))
	var counters, leases int
	for i := range q.gates {
		task, next := q.Counters, &counters
		if q.gates[i].Rule.Algorithm == policy.Concurrency {
			task, next = q.Leases, &leases
		}
		gate, state := &task.Gates[*next], task.result.Usage[*next]
		if *next++; task == q.Leases {
			state.ResetAt = 0
		}
		if q.gates[i].MayApply || state.Used > 0 {
			usage := usageOf(gate, state)
			if task.lowered(gate) {
				usage.Factor = task.Adaptation(gate).Factor
			}
			reply.Usage = append(reply.Usage, usage)
		}
	}
	return reply, nil
}

func usageOf(gate *policy.Gate, state store.Usage) subjects.RuleUsage {
	rule := gate.Rule
	usage := subjects.RuleUsage{
		Rule: rule.Name, Unit: rule.Unit, Used: state.Used, Granted: gate.Granted, NotInPlan: gate.Limit.NotInPlan, Shadow: rule.Shadow,
		Waiting: state.Waiting, NextTurnMS: state.TurnInMS,
	}
	if !gate.Limit.Unlimited {
		usage.Limit, usage.Remaining = new(gate.Limit.Count), new(state.Remaining)
	}
	if !gate.Limit.NotInPlan {
		usage.Reset = (state.ResetAt + 999) / 1000
	}
	if included, ok := rule.IncludedFor(gate.Tier); ok {
		usage.Included = new(included)
	}
	return usage
}
