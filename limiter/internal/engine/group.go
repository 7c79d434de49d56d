package engine

import (
	"cmp"
	"context"
	"slices"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/internal/store"
)

// Group is several checks that are charged all or none. Their gates go to the store as one operation, so
// that is as exact as a single check. The members must be next to each other in one call of [Engine.Run].
type Group struct {
	terms   check.Group
	members []*Task
	// incomplete says that one of the checks could not be planned.
	incomplete bool
	partition  int
	// places holds, for each gate of each member in the latest joined operation, its index in that operation.
	places []int
}

// Join makes a group of checks that have been planned. A nil task stands for a check that could not be.
func (e *Engine) Join(tasks []*Task, terms check.Group) *Group {
	g := &Group{terms: terms, members: make([]*Task, 0, len(tasks)), incomplete: slices.Contains(tasks, nil)}
	for _, t := range tasks {
		if t == nil {
			continue
		}
		t.group, g.members = g, append(g.members, t)
		if terms.Spent {
			t.op.Kind, t.cooldowns = store.Check, nil
		}
	}
	g.keepOneTurn()
	if e.Store.Partitions() == 1 {
		return g
	}
	if op := g.joinedOp(g.members); len(op.Gates) > 0 {
		g.partition = e.Store.PartitionOf(&op)
	}
	return g
}

// Conclude is called once the members have run. If one was refused, those that had room become peeks,
// since they were charged nothing.
func (g *Group) Conclude() {
	refused := func(t *Task) bool { return t.refusal != "" || !t.result.OK }
	if !g.incomplete && !slices.ContainsFunc(g.members, refused) {
		return
	}
	for _, t := range g.members {
		if !refused(t) {
			t.Kind = store.Peek
		}
	}
}

// joinedOp is the operation that stands for some of the members. It sets g.places. A counter that several
// members meet is asked for their sum.
func (g *Group) joinedOp(members []*Task) store.Op {
	gates := 0
	for _, t := range members {
		gates += len(t.op.Gates)
	}
	op, placeOf := store.Op{Kind: store.Check, Gates: make([]store.Gate, 0, gates)}, map[string]int{}
	g.places = slices.Grow(g.places[:0], gates)
	if g.incomplete || slices.ContainsFunc(g.members, func(t *Task) bool { return t.refusal != "" || t.op.Kind == store.Peek }) {
		op.Kind = store.Peek
	}
	for _, t := range members {
		op.Tenant = cmp.Or(op.Tenant, t.op.Tenant)
		if t.turn != "" {
			op.ID, op.KeepMS, op.ReceiptTenant = t.op.ID, t.op.KeepMS, t.op.ReceiptTenant
		}
		for _, gate := range t.op.Gates {
			at, met := placeOf[gate.CounterKey()]
			if met {
				op.Gates[at].Amount += gate.Amount
				op.Gates[at].Uncounted += gate.Uncounted
			} else {
				at, op.Gates = len(op.Gates), append(op.Gates, gate)
				placeOf[gate.CounterKey()] = at
			}
			g.places = append(g.places, at)
		}
	}
	for i := range op.Gates {
		switch gate := &op.Gates[i]; {
		case gate.Shadow:
		case g.terms.Spent:
			gate.Capacity, gate.BlockMS = store.UnlimitedCapacity, 0
		case g.terms.MaxDelay > 0 && gate.GivesTurns():
			gate.MaxWaitMS = min(gate.MaxWaitMS, max(1, g.terms.MaxDelay.Milliseconds()))
		case g.terms.MaxDelay > 0 && gate.Algorithm == store.LeakyBucket:
			// The queue is cut to the calls that drain in that time, so a call that cannot wait takes no turn.
			ahead := float64(g.terms.MaxDelay.Milliseconds()) * float64(gate.Limit) / float64(gate.WindowMS)
			gate.Capacity = min(gate.Capacity, max(gate.Amount, 1)+int64(min(ahead, float64(gate.Capacity))))
		}
	}
	return op
}

// shareOf is a member's part of the result of a joined operation, in which its gates have these places.
func (t *Task) shareOf(joined store.Result, places []int) store.Result {
	result := store.Result{Err: joined.Err, Now: joined.Now, OK: joined.Err == nil}
	if joined.Err != nil {
		return result
	}
	result.Usage = slices.Grow(t.op.SpareUsage[:0], len(t.op.Gates))
	for i := range t.op.Gates {
		gate := &t.op.Gates[i]
		usage := joined.Usage[places[i]]
		usage.Remaining = min(usage.Remaining, max(0, gate.Capacity-usage.Used))
		result.Usage, result.OK = append(result.Usage, usage), result.OK && (usage.Allowed || gate.Shadow)
	}
	return result
}

// apply runs each task's operation on a store, and those of a group as one. It returns a result for each task,
// and may overwrite ops.
func (e *Engine) apply(ctx context.Context, on store.Store, tasks []*Task, ops []store.Op) []store.Result {
	if !slices.ContainsFunc(tasks, func(t *Task) bool { return t.group != nil }) {
		return on.Apply(ctx, e.StoreTime(), ops)
	}
	beginsOp := func(i int) bool { return i == 0 || tasks[i].group == nil || tasks[i].group != tasks[i-1].group }
	joined := ops[:0]
	for i, t := range tasks {
		if t.group == nil {
			joined = append(joined, ops[i])
		} else if beginsOp(i) {
			end := i + 1
			for end < len(tasks) && !beginsOp(end) {
				end++
			}
			joined = append(joined, t.group.joinedOp(tasks[i:end]))
		}
	}
	applied, results := on.Apply(ctx, e.StoreTime(), joined), make([]store.Result, len(tasks))
	op, gatesBefore := -1, 0
	for i, t := range tasks {
		if beginsOp(i) {
			op, gatesBefore = op+1, 0
		}
		if results[i] = applied[op]; t.group != nil {
			results[i] = t.shareOf(results[i], t.group.places[gatesBefore:])
			gatesBefore += len(t.op.Gates)
		}
	}
	return results
}
