// Package engine decides checks. It resolves each against the policy, runs it on a store, and falls back
// as each rule says when the store fails. It knows neither NATS nor Redis, and has no queue or goroutine
// of its own: a caller plans a task, passes it to [Engine.Run] if it needs the store, and reads its answer.
package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// Overrides is what operators have changed while Weir runs.
type Overrides interface {
	policy.TenantSettings
	Blocked(request *check.Request, now time.Time) (until time.Time, blocked bool)
	LimitSince(tenant, rule string, now time.Time) time.Time
	OwnLimits(p *policy.Policy) map[string][]policy.Limit
	// Version changes whenever anything else here does.
	Version() uint64
}

// Engine is safe for concurrent use.
type Engine struct {
	Policy    func() *policy.Policy
	Overrides Overrides
	Store     store.Store
	// Local holds the counters of the rules that fail "local", while Store is failing. It may be Store itself.
	Local store.Store
	Now   func() time.Time
	// StoreTime is the time given to the stores. It returns the zero time unless a test sets the
	// clock, so that replicas whose clocks differ all go by Redis's.
	StoreTime func() time.Time
	// Cooldowns and Factors may be nil. No counter is then shut out, and no limit adapts.
	Cooldowns Cooldowns
	Factors   Factors
	// Keys may be nil. Every API key is then taken as it comes.
	Keys Keys
	// Replicas counts the limiters that run, which share the turns while Store is failing. Nil means one.
	Replicas func() int
	// Backlogs may be nil if Local is Store. It keeps the turns that the two give apart.
	Backlogs *Backlogs
}

// PartitionOf says which partition of the store a task needs, as [store.Store] numbers them.
func (e *Engine) PartitionOf(task *Task) int {
	if task.group != nil {
		return task.group.partition
	}
	return e.Store.PartitionOf(&task.op)
}

// StoreIsDownFor says whether a partition of the store that the task needs is known to be failing.
func (e *Engine) StoreIsDownFor(task *Task) bool { return e.Store.IsDownFor(&task.op) }

// Run does the tasks that need a store, in order, and leaves each with its outcome.
func (e *Engine) Run(ctx context.Context, tasks []*Task) {
	var local []*Task
	for i, result := range e.applyToStore(ctx, tasks) {
		task := tasks[i]
		task.result = result
		task.setOpenAside()
		switch {
		case errors.Is(result.Err, store.ErrFull), errors.Is(result.Err, store.ErrBusy):
			task.Shed()
		case result.Err != nil:
			task.Degraded, task.denied = true, errors.Is(result.Err, store.ErrDenied)
			task.Doubts = store.DoubtsIn(result.Err)
			local = append(local, task)
		case task.isSettlement() && !result.OK && e.Local != e.Store:
			// Its check may have been admitted during an outage that has since ended.
			local = append(local, task)
		}
	}
	if len(local) > 0 {
		e.RunLocally(ctx, local)
	}
	for _, task := range tasks {
		e.applyCooldowns(task)
		e.queueBehindBacklog(task)
	}
}

var spareOps = sync.Pool{New: func() any { return new([]store.Op) }}

func (e *Engine) applyToStore(ctx context.Context, tasks []*Task) []store.Result {
	ops := spareOps.Get().(*[]store.Op)
	for _, task := range tasks {
		e.shortenWaits(task, false)
		*ops = append(*ops, task.op)
	}
	results := e.apply(ctx, e.Store, tasks, *ops)
	*ops = slices.Delete(*ops, 0, len(*ops))
	spareOps.Put(ops)
	return results
}

// RunLocally decides the tasks on this replica's own counters, using only the gates whose rules fail "local".
func (e *Engine) RunLocally(ctx context.Context, tasks []*Task) {
	var counted []*Task
	var ops []store.Op
	for _, task := range tasks {
		task.result = store.Result{OK: !task.isSettlement(), Now: task.planned.UnixMilli()}
		if task.keepLocalGates(); len(task.op.Gates) > 0 {
			e.shareTurns(task)
			e.shortenWaits(task, true)
			counted, ops = append(counted, task), append(ops, task.op)
		}
	}
	for i, result := range e.apply(ctx, e.Local, counted, ops) {
		task := counted[i]
		task.result = result
		task.Degraded = task.Degraded || result.OK // A settlement that only Local knows is degraded too.
		if result.Err != nil {
			task.Shed()
		}
	}
}
