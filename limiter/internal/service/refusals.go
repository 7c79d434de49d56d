package service

import (
	"hash/maphash"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/limiter/internal/engine"
)

const (
	// maxRefusalAge is how long a refund on another replica can go unnoticed.
	maxRefusalAge = time.Second
	// maxRefusals checks of up to maxRefusalBytes each are remembered.
	maxRefusals     = 16_384
	maxRefusalBytes = 1024
)

// refusals answers a flood from memory. A check that the store has refused twice running is refused
// again, byte for byte, until its wait is over or a second has passed. It never admits anything.
type refusals struct {
	mu    sync.RWMutex
	known map[string]*refusal
	// size lets traffic without refusals skip the lock.
	size atomic.Int64

	// refunds numbers this replica's refunds and resets. lastRefund holds the number of the latest
	// for each group of counters, so that a refund outdates few refusals besides its own.
	refunds    atomic.Uint64
	lastRefund [1024]atomic.Uint64
	seed       maphash.Seed
}

// refusal has no task after the first refusal, so that a caller who is refused once and tries again
// after a refund elsewhere always reaches the store.
type refusal struct {
	task    *engine.Task
	version uint64
	stamp
	until time.Time
}

// stamp brackets a call to the store. A refusal ends as counted from asked and its wait shrinks as
// counted from answered, so it neither outlasts the real wait nor tells a caller to come early.
type stamp struct {
	asked, answered time.Time
	refunds         uint64
}

func newRefusals() *refusals {
	return &refusals{known: map[string]*refusal{}, seed: maphash.MakeSeed()}
}

func (r *refusals) stamp(now time.Time) stamp { return stamp{asked: now, refunds: r.refunds.Load()} }

func (r *refusals) learn(j *job, at stamp) {
	for i := range j.items {
		it := &j.items[i]
		if !it.waiting() || len(it.text) > maxRefusalBytes {
			continue
		}
		stands := it.task.StandsFor()
		if stands == 0 {
			if it.refusedBefore {
				r.forget(it.text)
			}
			continue
		}
		learnt := &refusal{version: it.version, stamp: at, until: at.asked.Add(min(stands, maxRefusalAge))}
		r.mu.Lock()
		if r.known[string(it.text)] != nil {
			learnt.task = it.task
		}
		if learnt.task != nil || len(r.known) < maxRefusals {
			r.known[string(it.text)] = learnt
		}
		r.size.Store(int64(len(r.known)))
		r.mu.Unlock()
	}
}

func (r *refusals) forget(text []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.known, string(text))
	r.size.Store(int64(len(r.known)))
}

// find returns the check's last refusal, or nil.
func (r *refusals) find(text []byte) *refusal {
	if r.size.Load() == 0 {
		return nil
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.known[string(text)]
}

// stands says whether a refusal can be given again, and how old it is.
func (r *refusals) stands(known *refusal, e *engine.Engine, version uint64) (time.Duration, bool) {
	if known == nil || known.task == nil || known.version != version || known.task.Policy != e.Policy() {
		return 0, false
	}
	now := e.Now()
	if !now.Before(known.until) || now.Before(known.answered) {
		return 0, false
	}
	if r.refunds.Load() != known.refunds {
		for _, gate := range known.task.Gates {
			if r.groupOf(gate.Counter).Load() > known.refunds {
				return 0, false
			}
		}
	}
	return now.Sub(known.answered), true
}

func (r *refusals) groupOf(counter string) *atomic.Uint64 {
	return &r.lastRefund[maphash.String(r.seed, counter)%uint64(len(r.lastRefund))]
}

func (r *refusals) refunded(task *engine.Task) {
	number := r.refunds.Add(1)
	for _, gate := range task.Gates {
		r.groupOf(gate.Counter).Store(number)
	}
}

func (r *refusals) forgetAll() {
	number := r.refunds.Add(1)
	for i := range r.lastRefund {
		r.lastRefund[i].Store(number)
	}
}

// sweep drops the checks that have stopped coming.
func (r *refusals) sweep(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.known, func(_ string, known *refusal) bool { return now.Sub(known.until) > maxRefusalAge })
	r.size.Store(int64(len(r.known)))
}
