// Package memstore keeps counters in this process, within a bound, and can keep a copy of them on disk.
package memstore

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/store"
)

// Store holds a bounded number of counters and leases, and apart from them of receipts, so that neither can
// push the other out. It forgets them as they expire.
//
// What a bill rests on is never evicted: a metered quota, and a metered reservation that is still open. Of the
// rest, the tenant who holds the most gives way, with the entry whose loss matters least. A counter that is
// refusing and a lease that is held go last, and only for a tenant who holds less. If no room can be made,
// the operation gets [store.ErrFull].
type Store struct {
	// OnFull, if set before the first use, is told whose entry was evicted or found no room. It must not block.
	OnFull func(tenant string)

	mu                 sync.Mutex
	counters, receipts *table
	evictions          uint64
	// opNumber counts the operations, which orders those of one millisecond.
	opNumber uint64
	// firstGeneration is random, so that a counter's generation after a restart differs from the one before.
	firstGeneration uint32
	// scratch is memory that each operation uses again.
	scratch struct {
		entries  []*entry
		counters []*store.Counter
		gate     store.Gate
	}
}

// New returns a store with room for a number of counters, and for twice as many receipts, since one caller
// leaves many. A long log or a large set of leases counts as several.
func New(capacity int) *Store {
	return &Store{
		OnFull: func(string) {}, counters: newTable(capacity), receipts: newTable(2 * capacity), firstGeneration: rand.Uint32(),
	}
}

// Stats describes a store for its metrics.
type Stats struct {
	// Size is how much is held, in plain counters.
	Size int
	// Evictions counts the entries that were removed before they expired.
	Evictions uint64
}

// Stats returns the present figures.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Stats{Size: s.counters.size + s.receipts.size, Evictions: s.evictions}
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
	s.counters.removeExpired(now, 1024+16*len(ops))
	s.receipts.removeExpired(now, 1024+len(ops))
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
	s.scratch.counters = s.scratch.counters[:0]
	for _, e := range entries {
		s.scratch.counters = append(s.scratch.counters, &e.counter)
	}
	transaction := store.Transaction{Now: now, Generation: generation, Counters: s.scratch.counters}
	var receipt *entry
	if op.ID != "" {
		receipt = s.touch(s.receipts, op.ID, op, false, now)
		if receipt.receipt == nil {
			receipt.receipt = new(store.Receipt)
		}
		transaction.Receipt = receipt.receipt
	}
	if op.Kind == store.Check && !s.makeRoomForCheck(op, &transaction, entries, receipt) {
		return store.Result{Err: store.ErrFull}
	}

	result := transaction.Apply(op)
	if op.Kind == store.Peek {
		return result
	}
	for i := range op.Gates {
		s.saveCounter(entries[i], op, i, &result)
	}
	if receipt != nil {
		s.saveReceipt(receipt, op, now)
	}
	return result
}

// isQuota says that a gate's count would be missed for long if it were lost.
func isQuota(gate *store.Gate) bool {
	return gate.Algorithm != store.Leases && gate.WindowMS >= time.Hour.Milliseconds()
}

// isMeteredQuota says that a gate's count is what keeps a bill within a plan.
func isMeteredQuota(gate *store.Gate) bool { return gate.Metered && !gate.Shadow && isQuota(gate) }

// reservesMeteredUse says that the operation is billed at an estimate until it is settled.
func reservesMeteredUse(op *store.Op) bool {
	return op.Reserves && slices.ContainsFunc(op.Gates, func(gate store.Gate) bool { return gate.Metered })
}

// saveCounter works out when the counter of gate i expires, and protects it from eviction for as long
// as it would refuse: the same amount if it has just refused that, and otherwise an amount of 1.
func (s *Store) saveCounter(e *entry, op *store.Op, i int, result *store.Result) {
	const millionths = 1e6
	now, next, expires := result.Now, &s.scratch.gate, e.expires
	*next = op.Gates[i]
	if e.counter.Idle() && e.counter.BlockedUntil <= now {
		expires = 0
	} else if e.counter.At >= now {
		expires = e.counter.ExpiresAt(&next.Quota)
	}
	if refused := len(result.Usage) > 0 && !result.Usage[i].Allowed; !refused {
		next.Amount = 1
	}
	usage := e.counter.Judge(next, now)
	if e.protectedUntil = 0; usage.WaitMS > 0 {
		e.protectedUntil = now + usage.WaitMS
	}
	if e.owner.hasQuotas {
		e.worth = int64(millionths * float64(usage.Used) / float64(max(1, next.Capacity)))
	}
	s.counters.setPinned(e, isMeteredQuota(next))
	s.counters.save(e, expires, now)
}

// saveReceipt ranks a settled receipt lowest, since only a late repeat could miss it.
func (s *Store) saveReceipt(e *entry, op *store.Op, now int64) {
	if e.protectedUntil, e.worth = 0, e.receipt.Expires; e.receipt.Settled {
		e.worth = 0
	}
	s.receipts.setPinned(e, !e.receipt.Settled && reservesMeteredUse(op))
	s.receipts.save(e, e.receipt.Expires, now)
}

func (s *Store) lookUp(op *store.Op, now int64) []*entry {
	entries := slices.Grow(s.scratch.entries[:0], len(op.Gates))[:len(op.Gates)]
	s.scratch.entries = entries
	for i := range op.Gates {
		gate := &op.Gates[i]
		entries[i] = s.touch(s.counters, gate.CounterKey(), op, isQuota(gate), now)
		if gate.Separate != nil && entries[i].weight == 0 {
			s.inherit(entries[i], gate)
		}
	}
	return entries
}

// inherit starts a new separate counter from the usual one, as [store.SeparateCounter] says.
func (s *Store) inherit(e *entry, gate *store.Gate) {
	if usual := s.counters.byKey[gate.Key]; usual != nil && usual.counter.At <= gate.Separate.InheritUntil {
		e.counter, e.expires = usual.counter, usual.expires
		e.counter.Log = slices.Clone(e.counter.Log)
	}
}

// touch returns a key's entry, and puts it behind all that are unprotected until it is saved. If there is
// none, it returns a new entry that is not in the table yet.
func (s *Store) touch(t *table, key string, op *store.Op, isQuota bool, now int64) *entry {
	e := t.byKey[key]
	if e == nil {
		return &entry{key: key, owner: t.ownerOf(op.Tenant, isQuota), lastOp: s.opNumber}
	}
	if op.Kind != store.Peek {
		e.protectedUntil, e.lastOp = max(e.protectedUntil, now), s.opNumber
		t.reorder(e)
	}
	return e
}

func countNew(entries ...*entry) (count int) {
	for _, e := range entries {
		if e != nil && e.weight == 0 {
			count++
		}
	}
	return count
}

// makeRoomForCheck says whether a check can go ahead. Its receipt is nil if it has no id.
func (s *Store) makeRoomForCheck(op *store.Op, transaction *store.Transaction, counters []*entry, receipt *entry) bool {
	newCounters, newReceipts := countNew(counters...), countNew(receipt)
	withinShare := newReceipts == 0 || s.receipts.mayPin(receipt.owner) || !reservesMeteredUse(op)
	for i, e := range counters {
		withinShare = withinShare && (e.weight > 0 || !isMeteredQuota(&op.Gates[i]) || s.counters.mayPin(e.owner))
	}
	if withinShare && s.counters.hasRoomFor(newCounters) && s.receipts.hasRoomFor(newReceipts) {
		return true
	}
	// A check that is going to be refused, or is a duplicate, needs no room.
	if trial := transaction.Apply(&store.Op{Kind: store.Peek, Gates: op.Gates}); !trial.OK || trial.Duplicate {
		return true
	}
	if !withinShare {
		s.OnFull(op.Tenant)
		return false
	}
	return s.makeRoom(s.receipts, op.Tenant, newReceipts, transaction.Now) && s.makeRoom(s.counters, op.Tenant, newCounters, transaction.Now)
}

// makeRoom evicts until a tenant's new entries fit, and says whether they do. A log that grows can take a table
// past its capacity, so there may be something to evict although nothing is needed.
func (s *Store) makeRoom(t *table, tenant string, needed int, now int64) bool {
	for !t.hasRoomFor(needed) {
		if t.removeExpired(now, 1) {
			continue
		}
		victim := t.victim(tenant, needed, s.opNumber, now)
		if needed == 0 && (victim == nil || victim.protectedUntil > now) {
			break
		}
		if victim == nil {
			s.OnFull(tenant)
			return false
		}
		t.forget(victim)
		s.evictions++
		s.OnFull(victim.owner.tenant)
	}
	return true
}
