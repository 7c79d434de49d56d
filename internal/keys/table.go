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
const blockBytes = 1 << 20

// table holds the keys in the order of the log, which is the same on every replica. A key's place in that order
// is counted from 1. Any number of goroutines may read the table, while one applies entries.
//
// The blocks are outside Go's heap, where they would take twice their size and slow every check's garbage down.
// So a record is always copied out, under the lock.
type table struct {
	mu     sync.RWMutex
	blocks [][]byte
	// spans says where the record of each key is.
	spans        []span
	digests, ids index
}

type span struct {
	offset        uint32
	block, length uint16
}

// index finds a key by the part of its record between two offsets. It is a hash table with linear probing, at
// most half full, whose slots hold places. A map would take four times the memory.
type index struct {
	from, to int
	slots    []uint32
}

var seed = maphash.MakeSeed()

func newTable() *table {
	return &table{digests: index{0, idAt, make([]uint32, 16)}, ids: index{idAt, createdAt, make([]uint32, 16)}}
}

func (t *table) bytesAt(place int) []byte {
	s := t.spans[place-1]
	return t.blocks[s.block][s.offset:][:s.length]
}

// slot returns the slot of the key that has this part, or else the empty one where it belongs.
func (t *table) slot(x *index, part []byte) *uint32 {
	for hash, mask := maphash.Bytes(seed, part), uint64(len(x.slots)-1); ; hash++ {
		if slot := &x.slots[hash&mask]; *slot == 0 || bytes.Equal(t.bytesAt(int(*slot))[x.from:x.to], part) {
			return slot
		}
	}
}

func (t *table) enter(x *index, place int) {
	*t.slot(x, t.bytesAt(place)[x.from:x.to]) = uint32(place)
}

// grown returns the index, or a larger one if it has no room for another key.
func (t *table) grown(x index) index {
	if 2*len(t.spans) >= len(x.slots) {
		x.slots = make([]uint32, 2*len(x.slots))
		for i := range t.spans {
			t.enter(&x, i+1)
		}
	}
	return x
}

func (t *table) apply(e *Entry) {
	if e.Revokes != "" {
		t.revoke(e.Revokes, e.At)
		return
	}
	added := recordOf(e)
	if place, _ := t.find(&t.ids, []byte(added.id())); place != 0 {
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
	t.spans = append(spans, span{uint32(len(t.blocks[last])), uint16(last), uint16(len(added))})
	t.blocks[last], t.digests, t.ids = append(t.blocks[last], added...), digests, ids
	t.enter(&t.digests, len(t.spans))
	t.enter(&t.ids, len(t.spans))
}

func (t *table) revoke(id string, atMS int64) {
	if place, r := t.find(&t.ids, []byte(id)); place != 0 && r.ms(revokedAt) == 0 {
		t.mu.Lock()
		defer t.mu.Unlock()
		copy(t.bytesAt(place)[revokedAt:], appendTime(nil, atMS))
	}
}

func (t *table) size() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.spans)
}

// find returns zero values if no key has the part.
func (t *table) find(x *index, part []byte) (place int, r record) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if place = int(*t.slot(x, part)); place != 0 {
		r = record(t.bytesAt(place))
	}
	return place, r
}

func (t *table) byID(id string) (admin.Key, bool) {
	if place, r := t.find(&t.ids, []byte(id)); place != 0 {
		return r.key(), true
	}
	return admin.Key{}, false
}

// recordsAfter yields, in order, the records after a place that contain a text. Given any ids, it looks only at theirs.
func (t *table) recordsAfter(after int, text []byte, ids []string) iter.Seq[record] {
	var places []int
	for _, id := range ids {
		if place, _ := t.find(&t.ids, []byte(id)); place > after {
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
	if found := t.bytesAt(place); bytes.Contains(found[textsAt:], text) {
		return record(found)
	}
	return ""
}
