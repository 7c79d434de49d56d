package keys

import (
	"bytes"
	"hash/maphash"
	"iter"
	"runtime"
	"slices"
	"sync"

	"github.com/weir/weir/internal/admin"
)

// blockBytes is the size of the blocks in which records lie one after another.
const blockBytes = 1 << 16

// table holds the keys in the order of the log, which is the same on every replica. A key's place in that order
// is counted from 1. Any number of goroutines may read the table, while one applies entries.
//
// The blocks are outside Go's heap, where they would take twice their size and slow every check's garbage down.
// So a record is always copied out, under the lock.
type table struct {
	unaudited unaudited

	mu     sync.RWMutex
	blocks [][]byte
	// spans says where the record of each key is.
	spans        []span
	digests, ids index
}

// span is where a record is, or has the length 0. In an index it also has some bits of a hash, so that a search
// reads only the record that it finds. With a million keys, each such read misses the processor's caches.
type span struct{ block, offset, length, hashBits uint16 }

// index finds a key by the part of its record between two offsets. It is a hash table with linear probing, at
// most three quarters full. A map would take over twice the memory.
type index struct {
	from, to int
	slots    []span
}

var seed = maphash.MakeSeed()

func newTable() *table {
	return &table{digests: index{0, idAt, make([]span, 16)}, ids: index{idAt, placeAt, make([]span, 16)}}
}

func (t *table) bytesOf(s span) []byte { return t.blocks[s.block][s.offset:][:s.length] }

// slot returns the slot of the key that has this part, or else the empty one where it belongs.
func (t *table) slot(x *index, part []byte) (slot *span, hashBits uint16) {
	hash, mask := maphash.Bytes(seed, part), uint64(len(x.slots)-1)
	for hashBits = uint16(hash >> 48); ; hash++ {
		slot = &x.slots[hash&mask]
		if slot.length == 0 || (slot.hashBits == hashBits && bytes.Equal(t.bytesOf(*slot)[x.from:x.to], part)) {
			return slot, hashBits
		}
	}
}

func (t *table) enter(x *index, s span) {
	slot, hashBits := t.slot(x, t.bytesOf(s)[x.from:x.to])
	s.hashBits = hashBits
	*slot = s
}

// grown returns the index, or a larger one if it has no room for another key.
func (t *table) grown(x index) index {
	if 4*len(t.spans) >= 3*len(x.slots) {
		x.slots = make([]span, 2*len(x.slots))
		for _, s := range t.spans {
			t.enter(&x, s)
		}
	}
	return x
}

func (t *table) apply(e *Entry) {
	if e.Revokes != "" {
		t.revoke(e.Revokes, e.At)
		return
	}
	added := recordOf(e, len(t.spans)+1)
	if t.placeOf(added.id()) != 0 {
		return
	}
	// Growing takes a while, so it is done before checks are locked out.
	spans, digests, ids := slices.Grow(t.spans, 1), t.grown(t.digests), t.grown(t.ids)
	t.mu.Lock()
	defer t.mu.Unlock()
	last := len(t.blocks) - 1
	if last < 0 || len(t.blocks[last])+len(added) > blockBytes {
		block, free := allocate(blockBytes)
		runtime.AddCleanup(t, func(free func()) { free() }, free)
		t.blocks, last = append(t.blocks, block[:0]), last+1
	}
	s := span{block: uint16(last), offset: uint16(len(t.blocks[last])), length: uint16(len(added))}
	spans = append(spans, s)
	t.blocks[last], t.spans, t.digests, t.ids = append(t.blocks[last], added...), spans, digests, ids
	t.enter(&t.digests, s)
	t.enter(&t.ids, s)
}

func (t *table) revoke(id string, atMS int64) {
	if r := t.find(&t.ids, []byte(id)); r != "" && r.number(revokedAt) == 0 {
		t.mu.Lock()
		defer t.mu.Unlock()
		copy(t.bytesOf(t.spans[r.number(placeAt)-1])[revokedAt:], appendNumber(nil, atMS))
	}
}

func (t *table) size() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.spans)
}

// find returns "" if no key has the part.
func (t *table) find(x *index, part []byte) record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if slot, _ := t.slot(x, part); slot.length > 0 {
		return record(t.bytesOf(*slot))
	}
	return ""
}

// placeOf returns 0 if no key has the id.
func (t *table) placeOf(id string) int {
	if r := t.find(&t.ids, []byte(id)); r != "" {
		return int(r.number(placeAt))
	}
	return 0
}

func (t *table) byID(id string) (admin.Key, bool) {
	if r := t.find(&t.ids, []byte(id)); r != "" {
		return r.key(), true
	}
	return admin.Key{}, false
}

// recordsAfter yields, in order, the records after a place that contain a text. Given any ids, it looks only at theirs.
func (t *table) recordsAfter(after int, text []byte, ids []string) iter.Seq[record] {
	var places []int
	for _, id := range ids {
		if place := t.placeOf(id); place > after {
			places = append(places, place)
		}
	}
	slices.Sort(places)
	return func(yield func(record) bool) {
		offer := func(place int) bool {
			r := t.containing(place, text)
			return r == "" || yield(r)
		}
		for _, place := range slices.Compact(places) {
			if !offer(place) {
				return
			}
		}
		for place, last := after+1, t.size(); len(ids) == 0 && place <= last; place++ {
			if !offer(place) {
				return
			}
		}
	}
}

// containing returns the record at a place, or "" if it lacks the text.
func (t *table) containing(place int, text []byte) record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if found := t.bytesOf(t.spans[place-1]); bytes.Contains(found[textsAt:], text) {
		return record(found)
	}
	return ""
}
