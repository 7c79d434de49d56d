// Package engine decides checks: it resolves them against the policy, runs them on a store, and
// falls back as each rule says when the store fails. It knows neither NATS nor Redis.
package engine

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// maxGatesPerScript keeps one script to a few milliseconds, so that a large batch can never make a
// healthy Redis miss its time-out.
const maxGatesPerScript = 2048

// Overrides is what operators have changed while Weir runs.
type Overrides interface {
	policy.TenantSettings
	Blocked(request *check.Request, now time.Time) (until time.Time, blocked bool)
}

// Engine is safe for concurrent use.
type Engine struct {
	Policy    func() *policy.Policy
	Overrides Overrides
	Store     store.Store
	// Local counts for the rules that fail "local". It may be Store itself.
	Local store.Store
	Now   func() time.Time
	// StoreTime is the time given to the stores. It returns the zero time unless a test sets the
	// clock, so that replicas whose clocks differ all go by Redis's.
	StoreTime func() time.Time
}

// Run does the tasks that need a store, in order, and leaves each with its outcome.
func (e *Engine) Run(ctx context.Context, tasks []*Task) {
	for len(tasks) > 0 {
		count, gates := 1, len(tasks[0].op.Gates)
		for ; count < len(tasks) && gates+len(tasks[count].op.Gates) <= maxGatesPerScript; count++ {
			gates += len(tasks[count].op.Gates)
		}
		e.run(ctx, tasks[:count])
		tasks = tasks[count:]
	}
}

func (e *Engine) run(ctx context.Context, tasks []*Task) {
	ops := make([]store.Op, len(tasks))
	for i, task := range tasks {
		ops[i] = task.op
	}
	var missed []*Task
	for i, result := range e.Store.Apply(ctx, e.StoreTime(), ops) {
		task := tasks[i]
		task.result = result
		switch {
		case errors.Is(result.Err, store.ErrFull):
			task.Shed()
		case result.Err != nil:
			task.Degraded = true
			missed = append(missed, task)
		case task.settles() && !result.OK && e.Local != e.Store:
			// Its check may have been admitted during an outage that has since ended.
			missed = append(missed, task)
		}
	}
	if len(missed) > 0 {
		e.RunLocally(ctx, missed)
	}
}

// RunLocally does the tasks without the store, on the gates whose rules fail "local".
func (e *Engine) RunLocally(ctx context.Context, tasks []*Task) {
	var counted []*Task
	var ops []store.Op
	for _, task := range tasks {
		task.result = store.Result{OK: !task.settles(), Now: task.planned.UnixMilli()}
		if task.keepLocalGates(); len(task.op.Gates) > 0 {
			counted, ops = append(counted, task), append(ops, task.op)
		}
	}
	for i, result := range e.Local.Apply(ctx, e.StoreTime(), ops) {
		task := counted[i]
		task.result, task.Degraded = result, task.Degraded || result.OK
		if result.Err != nil {
			task.Shed()
		}
	}
}

// Reset forgets the counters that are kept by nothing but the request's fields, under one rule or
// under all, and returns the rules' names. If local is set it leaves the shared store alone.
func (e *Engine) Reset(ctx context.Context, request *check.Request, rule string, local bool) ([]string, error) {
	op, rules := store.Op{Kind: store.Reset}, []string{}
	for _, r := range e.Policy().Rules {
		if rule != r.Name && (rule != "" || !r.CountsCallers()) {
			continue
		}
		if key, lacking := r.Counter(policy.Call{Request: request, AppliedTier: request.Tier}); lacking == "" && r.Limited {
			op.Gates = append(op.Gates, store.Gate{Key: key, Quota: store.Quota{Algorithm: store.FixedWindow, Window: 1}})
			rules = append(rules, r.Name)
		}
	}
	err := e.Local.Apply(ctx, e.StoreTime(), []store.Op{op})[0].Err
	if !local && err == nil {
		err = e.Store.Apply(ctx, e.StoreTime(), []store.Op{op})[0].Err
	}
	return rules, err
}
