package meter

import (
	"hash/maphash"
	"slices"
	"sync"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// rememberedIDs is how many of the latest things that happened to ids a replica knows again, at least.
const rememberedIDs = 65_536

// idMemory stands in for the store's receipts where a check or its settlement was decided without the store.
type idMemory struct {
	seed maphash.Seed

	mu   sync.Mutex
	seen *events.Recent[idEvent]
}

type idEvent struct {
	receipt uint64
	// interval numbers the time of the event in lifetimes of an id. An id that is used again much later
	// belongs to another check.
	interval int64
	step     idStep
}

type idStep uint8

const (
	admittedWithoutStore idStep = iota
	settledWithoutStore
	settledInStore
	voided
)

func newIDMemory() *idMemory {
	return &idMemory{seed: maphash.MakeSeed(), seen: events.NewRecent[idEvent](rememberedIDs)}
}

// has says whether the task's id has had any of the steps. The caller holds mu.
func (ids *idMemory) has(task *engine.Task, steps ...idStep) bool {
	return slices.ContainsFunc(steps, func(step idStep) bool {
		event := ids.eventOf(task, step)
		return ids.seen.Has(event) || ids.seen.Has(idEvent{event.receipt, event.interval - 1, step})
	})
}

func (ids *idMemory) eventOf(task *engine.Task, step idStep) idEvent {
	name, keepMS := task.Receipt()
	return idEvent{maphash.String(ids.seed, name), task.DecidedAt().UnixMilli() / max(keepMS, 1), step}
}

// isRepeat remembers a task that changes metered use, and says whether it repeats an earlier one and
// was decided without the store, which could have told.
func (ids *idMemory) isRepeat(task *engine.Task) (repeat bool) {
	if name, _ := task.Receipt(); name == "" || (task.Kind == store.Check && !task.Degraded) {
		return false
	}
	ids.mu.Lock()
	defer ids.mu.Unlock()
	var step idStep
	switch {
	case task.Kind == store.Check: // A void frees its id for another check.
		step, repeat = admittedWithoutStore, ids.has(task, admittedWithoutStore) && !ids.has(task, voided)
	case task.Kind == store.Void:
		step = voided
	case task.Degraded:
		step, repeat = settledWithoutStore, ids.has(task, settledWithoutStore, settledInStore)
	default:
		step = settledInStore
	}
	if !repeat {
		ids.seen.Add(ids.eventOf(task, step))
	}
	return repeat
}

// settleOwn says whether a settlement is the first of a check that this replica admitted without the store.
func (ids *idMemory) settleOwn(task *engine.Task) bool {
	ids.mu.Lock()
	defer ids.mu.Unlock()
	open := ids.has(task, admittedWithoutStore) && !ids.has(task, settledWithoutStore, settledInStore, voided)
	if open {
		ids.seen.Add(ids.eventOf(task, settledWithoutStore))
	}
	return open
}

// SettledElsewhere is told of a settlement that another replica was asked for and found no receipt for, once
// it has been run on this one's local counters. billed says that the other has taken it at its word.
func (m *Meter) SettledElsewhere(task *engine.Task, billed bool) {
	m.forgetVoided(task)
	uses := task.AppendClaimedUse(nil)
	switch {
	case task.Kind != store.Settle || len(uses) == 0:
	case billed:
		task.Degraded = true
		m.ids.isRepeat(task) // A repeat that comes here is then known.
	case m.ids.settleOwn(task):
		m.table.addUse(uses, true)
	}
}
