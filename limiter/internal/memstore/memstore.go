// Package memstore keeps counters in this process, within a bound.
package memstore

import (
	"context"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/store"
)

// Store holds at most so many counters and receipts, and forgets them as they expire.
//
// When it is full, a new key takes the place of the one least recently used, which loses that
// one's count. A counter that is refusing and a lease that is held are never evicted; when nothing
// else is left, new keys get [store.ErrFull].
type Store struct {
	mu        sync.Mutex
	table     table
	capacity  int
	evictions uint64
	// tick numbers the operations.
	tick uint64
}

// New makes a store for so many counters. A long log or a large set of leases counts as several.
func New(capacity int) *Store { return &Store{capacity: capacity, table: newTable()} }

// Stats is how many counters' worth the store holds, and how many it has evicted before they expired.
func (s *Store) Stats() (size int, evictions uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.table.size, s.evictions
}

// Apply implements [store.Store].
func (s *Store) Apply(_ context.Context, at time.Time, ops []store.Op) []store.Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at.IsZero() {
		at = time.Now()
	}
	now := at.UnixMilli()
	// Forgetting a few more than a batch can add keeps up, and spares one batch a long pause.
	s.table.forgetExpired(now, 1024+16*len(ops))
	results := make([]store.Result, len(ops))
	for i := range ops {
		s.tick++
		if op := &ops[i]; op.Kind.OnLeases() {
			results[i] = s.applyToLeases(op, now)
		} else {
			results[i] = s.applyToCounters(op, now)
		}
	}
	return results
}

func (s *Store) applyToCounters(op *store.Op, now int64) store.Result {
	entries := s.lookUp(op, now)
	ledger := store.Ledger{Now: now, Generation: uint32(s.tick) & store.GenerationMask, Counters: make([]*store.Counter, len(op.Gates))}
	for i := range op.Gates {
		ledger.Counters[i] = &entries[i].counter
	}
	var receipt *entry
	if op.ID != "" {
		receipt = s.touch(receiptPrefix+op.ID, op, now)
		if entries = append(entries, receipt); receipt.receipt == nil {
			receipt.receipt = new(store.Receipt)
		}
		ledger.Receipt = receipt.receipt
	}
	if op.Kind == store.Check && !s.makeRoom(entries, now, func() bool {
		trial := ledger.Apply(&store.Op{Kind: store.Peek, Gates: op.Gates})
		return trial.OK && !trial.Duplicate
	}) {
		return store.Result{Err: store.ErrFull}
	}

	result := ledger.Apply(op)
	if op.Kind == store.Peek {
		return result
	}
	for i := range op.Gates {
		s.keepCounter(entries[i], op, i, &result)
	}
	if receipt != nil {
		receipt.expires = receipt.receipt.Expires
		s.table.keep(receipt, now)
	}
	return result
}

// receiptPrefix keeps ids apart from counters, whose keys start with a rule's name.
const receiptPrefix = "_"

func (s *Store) keepCounter(e *entry, op *store.Op, i int, result *store.Result) {
	now, next := result.Now, op.Gates[i]
	if e.counter.Idle() && e.counter.BlockedUntil <= now {
		e.expires = 0
	} else if e.counter.At >= now {
		e.expires = e.counter.ExpiresAt(&next.Quota)
	}
	if refused := len(result.Usage) > 0 && !result.Usage[i].Allowed; !refused {
		next.Amount = 1
	}
	e.protectedUntil = now + e.counter.Judge(&next, now).Wait
	s.table.keep(e, now)
}

func (s *Store) lookUp(op *store.Op, now int64) []*entry {
	entries := make([]*entry, len(op.Gates), len(op.Gates)+1)
	for i := range op.Gates {
		entries[i] = s.touch(op.Gates[i].Key, op, now)
	}
	return entries
}

// touch returns a key's entry, or a new one that is not in the table yet.
func (s *Store) touch(key string, op *store.Op, now int64) *entry {
	e := s.table.byKey[key]
	if e == nil {
		return &entry{key: key, protectedUntil: now, tick: s.tick}
	}
	if op.Kind != store.Peek {
		e.protectedUntil, e.tick = max(e.protectedUntil, now), s.tick
		s.table.reorder(e)
	}
	return e
}

// makeRoom evicts until the new entries fit. An operation that is not going to be admitted needs none.
func (s *Store) makeRoom(entries []*entry, now int64, admitted func() bool) bool {
	needed := 0
	for _, e := range entries {
		if e.weight == 0 {
			needed++
		}
	}
	if s.table.size+needed <= s.capacity || !admitted() {
		return true
	}
	for s.table.size+needed > s.capacity {
		if s.table.forgetExpired(now, 1) {
			continue
		}
		oldest := s.table.leastProtected()
		if oldest == nil || oldest.protectedUntil > now || oldest.tick == s.tick {
			return needed == 0
		}
		s.table.remove(oldest)
		s.evictions++
	}
	return true
}
