package pipeline

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
)

const (
	// maxRefusalAge is how long a refund on another replica can go unnoticed.
	maxRefusalAge = time.Second
	// maxRefusals checks are remembered, and maxRefusalsForOne of them may have one owner.
	maxRefusals       = 16_384
	maxRefusalsForOne = 8192
	// maxRefusalBytes is the size of the longest check that is remembered.
	maxRefusalBytes = 1024
)

// refusalCache answers a flood from memory. Once the store has refused the same text twice in a row,
// that text is refused again until its wait is over or a second has passed. The cache never admits
// anything.
type refusalCache struct {
	engine *engine.Engine

	mu     sync.RWMutex
	byText map[string]*refusal
	shares *fair.Shares
	// size is the length of byText. It lets traffic that has no refusals skip the lock.
	size atomic.Int64

	// refunds numbers this replica's refunds and resets. Counters are hashed into groups, and
	// lastRefund holds the number of each group's latest refund. A refund therefore invalidates the
	// refusals by its own counters, and few others.
	refunds    atomic.Uint64
	lastRefund [1024]atomic.Uint64
	seed       maphash.Seed
}

// refusal is the store's latest refusal of one text. It does not change once it is in the cache.
type refusal struct {
	// task is nil until the second refusal in a row. A caller who is refused once, and tries again after a
	// refund through another replica, therefore always reaches the store.
	task             *engine.Task
	overridesVersion uint64
	call             storeCall
	expires          time.Time
	owner            fair.Owner
	weight           int
}

// storeCall records when a call to the store began and ended. The store decided at some moment in
// between. A refusal's expiry is counted from asked, so that it never outlasts the real wait. Its age is
// counted from answered, so that a caller is never told to come back too early.
type storeCall struct {
	asked, answered time.Time
	// refundsBefore is how many refunds there had been when the call began.
	refundsBefore uint64
}

func newRefusalCache(e *engine.Engine) *refusalCache {
	return &refusalCache{
		engine: e, byText: map[string]*refusal{}, seed: maphash.MakeSeed(),
		shares: fair.NewShares(maxRefusalsForOne, maxRefusals),
	}
}

func (c *refusalCache) beginStoreCall() storeCall {
	return storeCall{asked: c.engine.Now(), refundsBefore: c.refunds.Load()}
}

// learn updates the cache from an item that the store has just decided.
func (c *refusalCache) learn(it *item, call storeCall) {
	if it.task.ChangedCharges() {
		c.invalidateCountersOf(it.task)
	}
	lifetime := min(it.task.RefusalHoldsFor(), maxRefusalAge)
	if (lifetime == 0 && !it.refusedBefore) || len(it.text) > maxRefusalBytes {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	previous := c.byText[string(it.text)]
	if previous != nil {
		c.remove(string(it.text), previous)
	}
	if lifetime == 0 || !c.shares.Take(it.owner, weight(it.task)) {
		return
	}
	latest := &refusal{
		overridesVersion: it.overridesVersion, call: call, expires: call.asked.Add(lifetime),
		owner: it.owner, weight: weight(it.task),
	}
	if previous != nil {
		latest.task = it.task
	}
	c.byText[string(it.text)] = latest
	c.size.Add(1)
}

// remove needs the lock to be held.
func (c *refusalCache) remove(text string, known *refusal) {
	delete(c.byText, text)
	c.shares.Release(known.owner, known.weight)
	c.size.Add(-1)
}

// find returns the latest refusal of a check, or nil.
func (c *refusalCache) find(text []byte) *refusal {
	if c.size.Load() == 0 {
		return nil
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.byText[string(text)]
}

// stillHolds says whether a refusal can be given again, and how old it is.
func (c *refusalCache) stillHolds(known *refusal, overridesVersion uint64) (age time.Duration, holds bool) {
	if known.task == nil || known.overridesVersion != overridesVersion || known.task.Policy != c.engine.Policy() {
		return 0, false
	}
	now := c.engine.Now()
	if !now.Before(known.expires) || now.Before(known.call.answered) || !c.engine.PlanStillHolds(known.task, now) {
		return 0, false
	}
	if c.refunds.Load() != known.call.refundsBefore {
		for _, gate := range known.task.Gates {
			if c.lastRefundOf(gate.Counter).Load() > known.call.refundsBefore {
				return 0, false
			}
		}
	}
	return now.Sub(known.call.answered), true
}

func (c *refusalCache) lastRefundOf(counter string) *atomic.Uint64 {
	return &c.lastRefund[maphash.String(c.seed, counter)%uint64(len(c.lastRefund))]
}

func (c *refusalCache) invalidateCountersOf(task *engine.Task) {
	number := c.refunds.Add(1)
	for _, gate := range task.Gates {
		c.lastRefundOf(gate.Counter).Store(number)
	}
}

func (c *refusalCache) invalidateAll() {
	number := c.refunds.Add(1)
	for i := range c.lastRefund {
		c.lastRefund[i].Store(number)
	}
}

// removeExpired drops the checks that have stopped coming. A refusal is kept for a while after it
// expires, so that a flood that goes on needs only one more trip to the store to renew it.
func (c *refusalCache) removeExpired() {
	now := c.engine.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	for text, known := range c.byText {
		if now.Sub(known.expires) > maxRefusalAge {
			c.remove(text, known)
		}
	}
}
