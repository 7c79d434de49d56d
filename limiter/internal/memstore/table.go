package memstore

import (
	"cmp"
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
	owner   *owner
	expires int64

	// An owner's entries are evicted in the order of the next three fields, lowest first.

	// protectedUntil is when the counter stops refusing or the last lease expires. Otherwise it is 0.
	protectedUntil int64
	// worth ranks what would be lost: the share of a quota that is used, or when an unsettled id expires.
	worth int64
	// lastOp is the number of the last operation that used the entry.
	lastOp uint64

	// weight is how many plain counters take as much memory as the entry. It is 0 outside the table.
	weight                     int32
	expiryIndex, evictionIndex int32
	// pinned says that a bill rests on the entry, so that it is never evicted.
	pinned bool
	// unsaved says that the entry is in its table's list of changes.
	unsaved bool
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

func evictedBefore(a, b *entry) bool {
	return cmp.Or(cmp.Compare(a.protectedUntil, b.protectedUntil), cmp.Compare(a.worth, b.worth), cmp.Compare(a.lastOp, b.lastOp)) < 0
}

// owner is one tenant's quotas, or all its other entries. The two are apart so that a flood of the one kind
// evicts its own kind. Checks without a tenant count as one tenant.
type owner struct {
	tenant    string
	hasQuotas bool
	// size is the weight of the entries in byEviction, and pinnedSize that of the others.
	size, pinnedSize int
	sizeIndex        int32
	byEviction       indexedHeap[*entry]
}

type ownerName struct {
	tenant    fair.Owner
	hasQuotas bool
}

// table holds entries up to a capacity. It finds an entry by its key, the entry that expires first, and
// the entry to evict.
type table struct {
	byKey        map[string]*entry
	byExpiry     indexedHeap[*entry]
	owners       map[ownerName]*owner
	ownersBySize indexedHeap[*owner]
	// size is the weight of all entries, and pinnedSize that of the pinned ones.
	size, pinnedSize, capacity int
	// evicting says that each owner's entries are kept in the order of eviction. Most stores never fill
	// up, so that work begins only when one first does.
	evicting bool
	// While tracking is set, changes lists the entries that have changed or gone since they were last saved.
	tracking bool
	changes  []*entry
}

func newTable(capacity int) *table {
	return &table{
		capacity: capacity, byKey: map[string]*entry{}, owners: map[ownerName]*owner{},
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
func (t *table) ownerOf(tenant string, hasQuotas bool) *owner {
	name := ownerName{fair.Named(tenant), hasQuotas}
	o := t.owners[name]
	if o == nil {
		o = &owner{hasQuotas: hasQuotas, byEviction: indexedHeap[*entry]{
			before: evictedBefore, index: func(e *entry) *int32 { return &e.evictionIndex },
		}}
		t.owners[name] = o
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
		t.forget(e)
		return
	case e.weight == 0:
		t.byKey[e.key] = e
		heap.Push(&t.byExpiry, e)
		if !e.pinned {
			heap.Push(&e.owner.byEviction, e)
		}
	default:
		if expiryMoved {
			heap.Fix(&t.byExpiry, int(e.expiryIndex))
		}
		t.reorder(e)
	}
	t.setWeight(e, e.currentWeight())
	t.noteChange(e)
}

// setPinned takes an entry out of the table if it changes, so it must be followed by save.
func (t *table) setPinned(e *entry, pinned bool) {
	if e.pinned != pinned {
		t.forget(e)
		e.pinned = pinned
	}
}

func (t *table) setWeight(e *entry, weight int32) {
	growth := int(weight - e.weight)
	t.size, e.weight = t.size+growth, weight
	if e.pinned {
		t.pinnedSize, e.owner.pinnedSize = t.pinnedSize+growth, e.owner.pinnedSize+growth
	} else if growth != 0 {
		e.owner.size += growth
		heap.Fix(&t.ownersBySize, int(e.owner.sizeIndex))
	}
}

// noteChange gives tracking up if the changes outnumber what the table can hold, as they may while a disk hangs.
func (t *table) noteChange(e *entry) {
	if t.tracking && !e.unsaved {
		e.unsaved, t.changes = true, append(t.changes, e)
		t.tracking = len(t.changes) <= 2*t.capacity
	}
}

// reorder moves an entry to its place in the order of eviction.
func (t *table) reorder(e *entry) {
	if t.evicting && !e.pinned {
		heap.Fix(&e.owner.byEviction, int(e.evictionIndex))
	}
}

// forget removes an entry before its time, which a saved copy has to be told.
func (t *table) forget(e *entry) {
	if e.weight > 0 {
		t.remove(e)
		t.noteChange(e)
	}
}

func (t *table) remove(e *entry) {
	delete(t.byKey, e.key)
	heap.Remove(&t.byExpiry, int(e.expiryIndex))
	if !e.pinned {
		heap.Remove(&e.owner.byEviction, int(e.evictionIndex))
	}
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

func (t *table) hasRoomFor(needed int) bool { return t.size+needed <= t.capacity }

// mayPin says whether an owner may have one more pinned entry. One that is alone may take nine tenths of the
// table, so that there is room for other tenants, and for entries that are not pinned.
func (t *table) mayPin(o *owner) bool { return o.pinnedSize < 9*(t.capacity-t.pinnedSize) }

// victim returns the entry to evict for a tenant who needs room, or nil if there is none. It spares those that
// the operation at hand is using.
func (t *table) victim(tenant string, needed int, opNumber uint64, now int64) *entry {
	if !t.evicting {
		t.evicting = true
		for _, o := range t.owners {
			heap.Init(&o.byEviction)
		}
	}
	counts, quotas := t.ownerOf(tenant, false), t.ownerOf(tenant, true)
	for _, from := range [...]*owner{t.ownersBySize.first(), counts, quotas} {
		first := from.byEviction.first()
		if first == nil || first.lastOp == opNumber {
			continue
		}
		if first.protectedUntil <= now || from.size > counts.size+quotas.size+needed {
			return first
		}
	}
	return nil
}

// indexedHeap is for use with container/heap. Each item records its own index, so that it can be
// moved or removed without a search.
type indexedHeap[T any] struct {
	items  []T
	before func(a, b T) bool
	index  func(T) *int32
}

// first returns the item that comes before all others, or the zero value if there is none.
func (h *indexedHeap[T]) first() (item T) {
	if len(h.items) > 0 {
		item = h.items[0]
	}
	return item
}

func (h *indexedHeap[T]) Len() int           { return len(h.items) }
func (h *indexedHeap[T]) Less(i, j int) bool { return h.before(h.items[i], h.items[j]) }

func (h *indexedHeap[T]) Swap(i, j int) {
	h.items[i], h.items[j] = h.items[j], h.items[i]
	*h.index(h.items[i]), *h.index(h.items[j]) = int32(i), int32(j)
}

func (h *indexedHeap[T]) Push(value any) {
	item, _ := value.(T)
	*h.index(item) = int32(len(h.items))
	h.items = append(h.items, item)
}

func (h *indexedHeap[T]) Pop() any {
	last := len(h.items) - 1
	item := h.items[last]
	clear(h.items[last:])
	h.items = h.items[:last]
	// Each tenant has a heap, so one that was once large must give its memory back.
	if len(h.items) < cap(h.items)/4 {
		h.items = append([]T(nil), h.items...)
	}
	return item
}
