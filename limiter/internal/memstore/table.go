package memstore

import (
	"container/heap"

	"github.com/weir/weir/limiter/internal/store"
)

// entry holds a counter, a receipt or a set of leases.
type entry struct {
	key     string
	counter store.Counter
	receipt *store.Receipt
	leases  *leases

	expires int64
	// protectedUntil is when the entry stops refusing, or else when it was last used.
	protectedUntil int64
	tick           uint64
	// weight is how many counters' worth of memory the entry takes. It is 0 outside the table.
	weight int
	places [2]int
}

// table finds an entry by its key, the one that expires first, and the one to evict first.
type table struct {
	byKey                  map[string]*entry
	byExpiry, byProtection *ranking
	size                   int
}

func newTable() table {
	return table{
		byKey:    map[string]*entry{},
		byExpiry: &ranking{place: 0, before: func(a, b *entry) bool { return a.expires < b.expires }},
		byProtection: &ranking{place: 1, before: func(a, b *entry) bool {
			return a.protectedUntil < b.protectedUntil || (a.protectedUntil == b.protectedUntil && a.tick < b.tick)
		}},
	}
}

// keep files an entry that has changed, or drops it if it has expired.
func (t *table) keep(e *entry, now int64) {
	switch {
	case e.expires <= now:
		t.remove(e)
		return
	case e.weight == 0:
		t.byKey[e.key] = e
		heap.Push(t.byExpiry, e)
		heap.Push(t.byProtection, e)
	default:
		t.reorder(e)
	}
	const logEntriesPerCounter = 16
	weight := 1 + len(e.counter.Log)/logEntriesPerCounter
	if e.leases != nil {
		weight += len(e.leases.byID) / 2
	}
	t.size, e.weight = t.size+weight-e.weight, weight
}

func (t *table) reorder(e *entry) {
	heap.Fix(t.byExpiry, e.places[t.byExpiry.place])
	heap.Fix(t.byProtection, e.places[t.byProtection.place])
}

func (t *table) remove(e *entry) {
	if e.weight == 0 {
		return
	}
	delete(t.byKey, e.key)
	heap.Remove(t.byExpiry, e.places[t.byExpiry.place])
	heap.Remove(t.byProtection, e.places[t.byProtection.place])
	t.size, e.weight = t.size-e.weight, 0
}

// forgetExpired removes up to so many expired entries, and says whether there were any.
func (t *table) forgetExpired(now int64, most int) bool {
	removed := 0
	for ; removed < most && t.byExpiry.Len() > 0 && t.byExpiry.entries[0].expires <= now; removed++ {
		t.remove(t.byExpiry.entries[0])
	}
	return removed > 0
}

func (t *table) leastProtected() *entry {
	if t.byProtection.Len() == 0 {
		return nil
	}
	return t.byProtection.entries[0]
}

// ranking is a heap whose entries know their place in it.
type ranking struct {
	entries []*entry
	before  func(a, b *entry) bool
	place   int
}

func (r *ranking) Len() int           { return len(r.entries) }
func (r *ranking) Less(i, j int) bool { return r.before(r.entries[i], r.entries[j]) }

func (r *ranking) Swap(i, j int) {
	r.entries[i], r.entries[j] = r.entries[j], r.entries[i]
	r.entries[i].places[r.place], r.entries[j].places[r.place] = i, j
}

func (r *ranking) Push(value any) {
	e, _ := value.(*entry)
	e.places[r.place] = len(r.entries)
	r.entries = append(r.entries, e)
}

func (r *ranking) Pop() any {
	last := len(r.entries) - 1
	e := r.entries[last]
	r.entries[last], r.entries = nil, r.entries[:last]
	return e
}
