package engine

import (
	"strings"
	"sync"
	"time"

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

// Backlogs remembers, for each counter that has had a queue, the last turn that any replica gave. The shared store
// and the local ones know nothing of each other's turns, so after a change from one to the other two queues would
// leave side by side. The new one is put behind the old instead.
type Backlogs struct {
	mu    sync.Mutex
	byKey map[string]*backlog
	// untold holds the latest turn of each counter that the other replicas have not been told of.
	untold map[string]givenTurn
	news   chan struct{}
}

// NewBacklogs returns an empty table.
func NewBacklogs() *Backlogs {
	return &Backlogs{byKey: map[string]*backlog{}, untold: map[string]givenTurn{}, news: make(chan struct{}, 1)}
}

type backlog struct {
	key           string
	shared, local queue
}

// queue is the turns of one kind of store.
type queue struct {
	// lastTurn is in Unix milliseconds.
	lastTurn int64
	// shiftMS is added to each turn. It stays while the store has a queue, which keeps the spacing of its turns.
	shiftMS int64
}

type givenTurn struct {
	queue
	local bool
}

// queues returns the queue of one kind of store, and that of the other.
func (b *backlog) queues(local bool) (own, other *queue) {
	if local {
		return &b.local, &b.shared
	}
	return &b.shared, &b.local
}

func (e *Engine) keepsBacklogOf(t *Task) bool { return t.turn != "" && e.Local != e.Store }

// shortenWaits takes the time by which a task's turn will be shifted off its waits, so that the store refuses a
// call whose turn would be too late.
func (e *Engine) shortenWaits(t *Task, local bool) {
	if !e.keepsBacklogOf(t) {
		return
	}
	b, now := e.Backlogs, e.Now().UnixMilli()
	b.mu.Lock()
	defer b.mu.Unlock()
	for i := range t.Gates {
		gate := &t.op.Gates[i]
		if known := b.byKey[gate.Key]; known != nil && gate.GivesTurns() {
			own, _ := known.queues(local)
			gate.MaxWaitMS = max(1, t.Gates[i].Rule.Wait.Milliseconds()-min(own.shiftMS, max(0, own.lastTurn-now)))
		}
	}
}

// queueBehindBacklog delays an admitted check's turn until those that the other store gave have passed.
func (e *Engine) queueBehindBacklog(t *Task) {
	if !e.keepsBacklogOf(t) || t.refusal != "" || !t.result.OK || t.result.Duplicate {
		return
	}
	b, now := e.Backlogs, e.Now().UnixMilli()
	b.mu.Lock()
	defer b.mu.Unlock()
	var delay int64
	for i := range t.Gates {
		gate, given := &t.op.Gates[i], t.result.Usage[i].DelayMS
		if !gate.GivesTurns() || gate.Shadow {
			continue
		}
		delay = max(delay, given)
		known := b.byKey[gate.Key]
		if known == nil {
			continue
		}
		gapMicros := gate.GapMicros()
		if !t.Degraded { // A local gate is this replica's share already.
			gapMicros *= e.replicas()
		}
		own, other := known.queues(t.Degraded)
		behind := func(q *queue) int64 { return max(0, q.lastTurn+gapMicros/1000-now) }
		if given == 0 || behind(own) == 0 {
			own.shiftMS = min(own.shiftMS, behind(own))
		}
		own.shiftMS = min(max(own.shiftMS, behind(other)-given), t.Gates[i].Rule.Wait.Milliseconds()+gapMicros/1000)
		delay = max(delay, given+own.shiftMS)
	}
	for i := range t.Gates {
		if gate := &t.op.Gates[i]; delay > 0 && gate.GivesTurns() && !gate.Shadow {
			t.result.Usage[i].DelayMS = delay
			b.note(gate.Key, now+delay, t.Degraded)
		}
	}
}

func (b *Backlogs) of(key string) *backlog {
	known := b.byKey[key]
	if known == nil {
		if len(b.byKey) >= maxBacklogs {
			clear(b.byKey)
			clear(b.untold)
		}
		known = &backlog{key: strings.Clone(key)}
		b.byKey[known.key] = known
	}
	return known
}

func (b *Backlogs) note(key string, turn int64, local bool) {
	known := b.of(key)
	own, _ := known.queues(local)
	own.lastTurn = max(own.lastTurn, turn)
	b.untold[known.key] = givenTurn{*own, local}
	select {
	case b.news <- struct{}{}:
	default:
	}
}

// LastTurn is what a replica tells the others of a counter's queue.
type LastTurn struct {
	Counter string `json:"counter"`
	// InMS counts from the telling, since the replicas' clocks may differ.
	InMS    int64 `json:"in_ms"`
	ShiftMS int64 `json:"shift_ms,omitempty"`
	Local   bool  `json:"local,omitempty"`
}

// News is signalled when [Backlogs.TakeNews] has something.
func (b *Backlogs) News() <-chan struct{} { return b.news }

// TakeNews returns the last turns that this replica has given since the previous call.
func (b *Backlogs) TakeNews(now time.Time) (turns []LastTurn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for key, given := range b.untold {
		turns = append(turns, LastTurn{key, given.lastTurn - now.UnixMilli(), given.shiftMS, given.local})
	}
	clear(b.untold)
	return turns
}

// Hear takes in another replica's news. All must shift the shared store's turns alike, or those would fall on each other.
func (b *Backlogs) Hear(turns []LastTurn, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, turn := range turns {
		heard, _ := b.of(turn.Counter).queues(turn.Local)
		if at := now.UnixMilli() + turn.InMS; at > heard.lastTurn {
			if heard.lastTurn = at; !turn.Local {
				heard.shiftMS = turn.ShiftMS
			}
		}
	}
}
