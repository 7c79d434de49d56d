package memstore

import (
	"container/heap"
	"strings"

	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
)

// entry holds a counter, a receipt or a set of leases. Its times are Unix milliseconds.
type entry struct {
	key     string
	counter store.Counter
	receipt *store.Receipt
	leases  *leaseSet
	// owner is the tenant whose operation created the entry.
	owner *owner

	expires int64
	// protectedUntil is when the counter stops refusing or the last lease expires. For any other
	// entry it is when it was last used. An owner's entries are evicted in this order.
	protectedUntil int64
	// lastOp is the number of the last operation that used the entry.
	lastOp uint64
	// weight is how many plain counters take as much memory as the entry. It is 0 outside the table.
	weight                     int32
	expiryIndex, evictionIndex int32
}

func (e *entry) currentWeight() int32 {
	const logEntriesPerCounter, chargesPerCounter, leasesPerCounter = 16, 8, 2
	weight := 1 + len(e.counter.Log)/logEntriesPerCounter
	if e.receipt != nil {
		weight += len(e.receipt.Charges) / chargesPerCounter
	}
	if e.leases != nil {
		weight += len(e.leases.byID) / leasesPerCounter
	}
	return int32(weight)
}

// owner is one tenant's part of the table. Checks without a tenant count as one tenant.
type owner struct {
	tenant     string
	size       int
	sizeIndex  int32
	byEviction indexedHeap[*entry]
}

// table finds an entry by its key, the entry that expires first, and the owner who holds the most.
type table struct {
	byKey        map[string]*entry
	byExpiry     indexedHeap[*entry]
	owners       map[fair.Owner]*owner
	ownersBySize indexedHeap[*owner]
	// size is the sum of the entries' weights.
	size int
	// evicting says that each owner's entries are kept in the order of eviction. Most stores never fill
	// up, so that work begins only when one first does.
	evicting bool
}

func newTable() table {
	return table{
		byKey: map[string]*entry{}, owners: map[fair.Owner]*owner{},
		byExpiry: indexedHeap[*entry]{
			before: func(a, b *entry) bool { return a.expires < b.expires },
			index:  func(e *entry) *int32 { return &e.expiryIndex },
		},
		ownersBySize: indexedHeap[*owner]{
			before: func(a, b *owner) bool { return a.size > b.size },
			index:  func(o *owner) *int32 { return &o.sizeIndex },
		},
	}
}

// ownerOf never removes an owner, since there are only so many values of [fair.Owner].
func (t *table) ownerOf(tenant string) *owner {
	id := fair.Named(tenant)
	o := t.owners[id]
	if o == nil {
		o = &owner{byEviction: indexedHeap[*entry]{
			before: func(a, b *entry) bool {
				return a.protectedUntil < b.protectedUntil || (a.protectedUntil == b.protectedUntil && a.lastOp < b.lastOp)
			},
			index: func(e *entry) *int32 { return &e.evictionIndex },
		}}
		t.owners[id] = o
		heap.Push(&t.ownersBySize, o)
	}
	if o.tenant != tenant {
		o.tenant = strings.Clone(tenant) // It would otherwise keep the whole request in memory.
	}
	return o
}

// save adds an entry or notes that it has changed, and sets when it expires. If that is past, it removes
// the entry instead.
func (t *table) save(e *entry, expires, now int64) {
	expiryMoved := expires != e.expires
	e.expires = expires
	switch {
	case e.expires <= now:
		t.remove(e)
		return
	case e.weight == 0:
		t.byKey[e.key] = e
		heap.Push(&t.byExpiry, e)
		heap.Push(&e.owner.byEviction, e)
	default:
		if expiryMoved {
			heap.Fix(&t.byExpiry, int(e.expiryIndex))
		}
		t.reorder(e)
	}
	t.setWeight(e, e.currentWeight())
}

func (t *table) setWeight(e *entry, weight int32) {
	if weight == e.weight {
		return
	}
	t.size += int(weight - e.weight)
	e.owner.size += int(weight - e.weight)
	e.weight = weight
	heap.Fix(&t.ownersBySize, int(e.owner.sizeIndex))
}

// reorder moves an entry to its place in the order of eviction.
func (t *table) reorder(e *entry) {
	if t.evicting {
		heap.Fix(&e.owner.byEviction, int(e.evictionIndex))
	}
}

// startEvicting puts each owner's entries in the order of eviction, unless they are kept so already.
func (t *table) startEvicting() {
	if t.evicting {
		return
	}
	t.evicting = true
	for _, o := range t.owners {
		heap.Init(&o.byEviction)
	}
}

func (t *table) remove(e *entry) {
	if e.weight == 0 {
		return
	}
	delete(t.byKey, e.key)
	heap.Remove(&t.byExpiry, int(e.expiryIndex))
	heap.Remove(&e.owner.byEviction, int(e.evictionIndex))
	t.setWeight(e, 0)
}

// removeExpired removes up to a number of expired entries, and says whether there were any.
func (t *table) removeExpired(now int64, most int) bool {
	for removed := range most {
		first := t.byExpiry.first()
		if first == nil || first.expires > now {
			return removed > 0
		}
		t.remove(first)
	}
	return true
}
