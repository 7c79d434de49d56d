package meter

import (
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// doubtfulTasks holds the tasks that were decided without the store because it did not answer in time. If it
// carried them out all the same, their use is on a page, so they are billed only once that is known.
type doubtfulTasks struct {
	mu    sync.Mutex
	tasks []doubtfulTask
}

type doubtfulTask struct {
	doubts []*store.Doubt
	since  time.Time
	// degradedBill is what the task is billed if the store did nothing.
	*degradedBill
	// refusedForGood marks a refused check without an id. One that has an id can be sent again, and is then
	// admitted on the strength of what the store charged.
	refusedForGood bool
}

func (d *doubtfulTasks) add(task *engine.Task, uses []store.Use) {
	id, _ := task.Receipt()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tasks = append(d.tasks, doubtfulTask{task.Doubts, time.Now(), billOf(task, uses), id == "" && task.IsRefused()})
}

// oldest returns when the oldest task was decided, or the zero time if there is none.
func (d *doubtfulTasks) oldest() time.Time {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.tasks) == 0 {
		return time.Time{}
	}
	return d.tasks[0].since
}

// bill adds to a table the tasks whose doubts have ended. With giveUp, the store is taken to have done nothing for the rest.
func (d *doubtfulTasks) bill(t *table, billed *unconfirmed, giveUp bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tasks = slices.DeleteFunc(d.tasks, func(task doubtfulTask) bool {
		if !giveUp && slices.ContainsFunc(task.doubts, func(doubt *store.Doubt) bool { return doubt.Outcome() == nil }) {
			return false
		}
		for _, doubt := range task.doubts {
			late := doubt.Outcome()
			if late == nil {
				continue
			}
			task.uses = slices.DeleteFunc(task.uses, func(use store.Use) bool { return slices.Contains(late.Counters, use.Counter) })
			if task.refusedForGood {
				t.addUse(negated(late.Uses), false)
				late.Uses = nil // The tasks of a group share their doubt.
			}
		}
		t.addUse(task.uses, true)
		billed.add(task.degradedBill)
		return true
	})
}

// negated changes the uses into those that take them back.
func negated(uses []store.Use) []store.Use {
	for i := range uses {
		uses[i].Amount = -uses[i].Amount
	}
	return uses
}
