// Package memstore keeps counters in this process, within a bound.
package memstore

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/store"
)

// Store holds a bounded number of counters, receipts and leases, and forgets them as they expire.
//
// When it is full, the tenant who holds the most gives way: its least recently used entry is evicted,
// and that count is lost. A counter that is refusing and a lease that is held are evicted last, and
// only for a tenant who holds less. If no room can be made, the operation gets [store.ErrFull].
type Store struct {
	// OnEviction, if set before the first use, is told whose entry was evicted. It must not block.
	OnEviction func(tenant string)

	mu        sync.Mutex
	table     table
	capacity  int
	evictions uint64
	// opNumber counts the operations, which orders those of one millisecond.
	opNumber uint64
	// firstGeneration is random, so that a counter's generation after a restart differs from the one before.
	firstGeneration uint32
}

// New returns a store with room for a number of counters. A long log or a large set of leases counts as several.
func New(capacity int) *Store {
	return &Store{capacity: capacity, table: newTable(), firstGeneration: rand.Uint32()}
}

// Stats describes a store for its metrics.
type Stats struct {
	// Size is how much of the capacity is in use.
	Size int
	// Evictions counts the entries that were removed before they expired.
	Evictions uint64
}

// Stats returns the present figures.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Stats{Size: s.table.size, Evictions: s.evictions}
}

// Partitions implements [store.Store].
func (*Store) Partitions() int { return 1 }

// PartitionOf implements [store.Store].
func (*Store) PartitionOf(*store.Op) int { return 0 }

// IsDownFor implements [store.Store].
func (*Store) IsDownFor(*store.Op) bool { return false }

// Apply implements [store.Store].
func (s *Store) Apply(_ context.Context, at time.Time, ops []store.Op) []store.Result {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at.IsZero() {
		at = time.Now()
	}
	now := at.UnixMilli()
	// Each batch removes more expired entries than it is likely to add. That keeps up with them, and
	// no batch has to pause for long when many expire at once.
	s.table.removeExpired(now, 1024+16*len(ops))
	results := make([]store.Result, len(ops))
	for i := range ops {
		s.opNumber++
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
	generation := (s.firstGeneration + uint32(s.opNumber)) & store.GenerationMask
	transaction := store.Transaction{Now: now, Generation: generation, Counters: make([]*store.Counter, len(op.Gates))}
	for i := range op.Gates {
		transaction.Counters[i] = &entries[i].counter
	}
	var receipt *entry
	if op.ID != "" {
		receipt = s.touch(receiptPrefix+op.ID, op, now)
		entries = append(entries, receipt)
		if receipt.receipt == nil {
			receipt.receipt = new(store.Receipt)
		}
		transaction.Receipt = receipt.receipt
	}
	if op.Kind == store.Check && !s.hasRoomFor(countNew(entries)) {
		// Nothing is evicted for a check that is going to be refused, or is a duplicate.
		trial := transaction.Apply(&store.Op{Kind: store.Peek, Gates: op.Gates})
		if trial.OK && !trial.Duplicate && !s.makeRoom(op.Tenant, countNew(entries), now) {
			return store.Result{Err: store.ErrFull}
		}
	}

	result := transaction.Apply(op)
	if op.Kind == store.Peek {
		return result
	}
	for i := range op.Gates {
		s.saveCounter(entries[i], op, i, &result)
	}
	if receipt != nil {
		s.table.save(receipt, receipt.receipt.Expires, now)
	}
	return result
}

// receiptPrefix keeps ids apart from counters, whose keys start with a rule's name.
const receiptPrefix = "_"

// saveCounter works out when the counter of gate i expires, and protects it from eviction for as long
// as it would refuse: the same amount if it has just refused that, and otherwise an amount of 1.
func (s *Store) saveCounter(e *entry, op *store.Op, i int, result *store.Result) {
	now, next, expires := result.Now, op.Gates[i], e.expires
	if e.counter.Idle() && e.counter.BlockedUntil <= now {
		expires = 0
	} else if e.counter.At >= now {
		expires = e.counter.ExpiresAt(&next.Quota)
	}
	if refused := len(result.Usage) > 0 && !result.Usage[i].Allowed; !refused {
		next.Amount = 1
	}
	e.protectedUntil = now + e.counter.Judge(&next, now).WaitMS
	s.table.save(e, expires, now)
}

func (s *Store) lookUp(op *store.Op, now int64) []*entry {
	entries := make([]*entry, len(op.Gates), len(op.Gates)+1)
	for i := range op.Gates {
		gate := &op.Gates[i]
		entries[i] = s.touch(gate.CounterKey(), op, now)
		if gate.Separate != nil && entries[i].weight == 0 {
			s.inherit(entries[i], gate)
		}
	}
	return entries
}

// inherit starts a new separate counter from the usual one, as [store.SeparateCounter] says.
func (s *Store) inherit(e *entry, gate *store.Gate) {
	if usual := s.table.byKey[gate.Key]; usual != nil && usual.counter.At <= gate.Separate.InheritUntil {
		e.counter, e.expires = usual.counter, usual.expires
		e.counter.Log = slices.Clone(e.counter.Log)
	}
}

// touch returns a key's entry and marks it as used. If there is none, it returns a new entry that is
// not in the table yet.
func (s *Store) touch(key string, op *store.Op, now int64) *entry {
	e := s.table.byKey[key]
	if e == nil {
		return &entry{key: key, owner: s.table.ownerOf(op.Tenant), protectedUntil: now, lastOp: s.opNumber}
	}
	if op.Kind != store.Peek {
		e.protectedUntil, e.lastOp = max(e.protectedUntil, now), s.opNumber
		s.table.reorder(e)
	}
	return e
}

func countNew(entries []*entry) (count int) {
	for _, e := range entries {
		if e.weight == 0 {
			count++
		}
	}
	return count
}

func (s *Store) hasRoomFor(needed int) bool { return s.table.size+needed <= s.capacity }

// makeRoom evicts until a tenant's new entries fit, and says whether they do.
func (s *Store) makeRoom(tenant string, needed int, now int64) bool {
	for !s.hasRoomFor(needed) {
		if s.table.removeExpired(now, 1) {
			continue
		}
		s.table.startEvicting()
		victim := s.chooseVictim(s.table.ownerOf(tenant), needed, now)
		if victim == nil {
			return needed == 0
		}
		s.table.remove(victim)
		s.evictions++
		if s.OnEviction != nil {
			s.OnEviction(victim.owner.tenant)
		}
	}
	return true
}

// chooseVictim returns the entry to evict for an owner who needs room, or nil if there is none.
func (s *Store) chooseVictim(asking *owner, needed int, now int64) *entry {
	for _, from := range [...]*owner{s.table.ownersBySize.first(), asking} {
		first := from.byEviction.first()
		if first == nil || first.lastOp == s.opNumber {
			continue // The operation at hand is using it.
		}
		if first.protectedUntil <= now || (needed > 0 && from.size > asking.size+needed) {
			return first
		}
	}
	return nil
}
