package engine

import (
	"strings"
	"sync"

	"github.com/weir/weir/limiter/internal/store"
)

// This file keeps a rule with a wait within its limit while the shared store fails, and when it comes back.

// shareTurns slows the task's rules with a wait to this replica's share, since every replica gives turns on its own.
// It lengthens the window instead of dividing the limit, so that a large amount, or a limit of 1, still fits.
func (e *Engine) shareTurns(t *Task) {
	for i := range t.op.Gates {
		if gate := &t.op.Gates[i]; gate.GivesTurns() && gate.Capacity != store.UnlimitedCapacity {
			replicas := e.replicas()
			gate.WindowMS *= replicas
			if gate.Algorithm == store.TokenBucket {
				gate.Capacity = min(gate.Capacity, max(1, gate.Capacity/replicas, gate.Amount))
			}
		}
	}
}

func (e *Engine) replicas() int64 {
	if e.Replicas == nil || e.Local == e.Store {
		return 1
	}
	return int64(max(1, e.Replicas()))
}

// maxBacklogs bounds the counters whose last turn is remembered. A full table is emptied, and learnt again.
const maxBacklogs = 65_536

// Backlogs remembers, for each counter that has had a queue, the last turn that this replica gave. The shared store
// and the local one know nothing of each other's turns, so after a change from one to the other two queues would
// leave side by side. The new one is put behind the old instead.
type Backlogs struct {
	mu    sync.Mutex
	byKey map[string]*backlog
}

type backlog struct {
	// lastTurn is in Unix milliseconds, and local says which store gave it.
	lastTurn int64
	local    bool
	// shiftMS is added to each turn. It stays while the store has a queue, which keeps the spacing of its turns.
	shiftMS int64
}

// queueBehindBacklog delays an admitted check's turn until those that the other store gave have passed.
func (e *Engine) queueBehindBacklog(t *Task) {
	if t.turn == "" || e.Local == e.Store || t.refusal != "" || !t.result.OK || t.result.Duplicate {
		return
	}
	b, now := e.Backlogs, e.Now().UnixMilli()
	b.mu.Lock()
	defer b.mu.Unlock()
	var delay int64
	for i := range t.op.Gates {
		gate, given := &t.op.Gates[i], t.result.Usage[i].DelayMS
		if !gate.GivesTurns() || gate.Shadow {
			continue
		}
		delay = max(delay, given)
		known := b.byKey[gate.Key]
		if known == nil {
			continue
		}
		if known.local != t.Degraded {
			known.local, known.shiftMS = t.Degraded, gate.MaxWaitMS
		} else if given > 0 || known.shiftMS == 0 {
			delay = max(delay, given+known.shiftMS)
			continue
		}
		gapMicros := gate.GapMicros()
		if !t.Degraded { // A local gate is this replica's share already.
			gapMicros *= e.replicas()
		}
		known.shiftMS = min(known.shiftMS, max(0, known.lastTurn+gapMicros/1000-now-given))
		delay = max(delay, given+known.shiftMS)
	}
	for i := range t.op.Gates {
		if gate := &t.op.Gates[i]; delay > 0 && gate.GivesTurns() && !gate.Shadow {
			t.result.Usage[i].DelayMS = delay
			b.note(gate.Key, now+delay, t.Degraded)
		}
	}
}

func (b *Backlogs) note(key string, turn int64, local bool) {
	if known := b.byKey[key]; known != nil {
		known.lastTurn = max(known.lastTurn, turn)
		return
	}
	if b.byKey == nil || len(b.byKey) >= maxBacklogs {
		b.byKey = map[string]*backlog{}
	}
	b.byKey[strings.Clone(key)] = &backlog{lastTurn: turn, local: local}
}
