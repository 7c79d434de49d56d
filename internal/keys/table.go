package keys

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash/maphash"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
)

// record is a key in one string, which takes a third of the memory of a struct, and from which a check takes
// its fields without allocating. It holds the SHA-256, the id, three times of six bytes each, and then
// texts, each after two bytes of length: tenant, user, name, tier, scopes and first characters.
type record string

// Where the parts of a record begin.
const (
	idAt      = sha256.Size
	createdAt = idAt + check.FingerprintLength
	expiresAt = createdAt + timeBytes
	revokedAt = expiresAt + timeBytes
	textsAt   = revokedAt + timeBytes

	timeBytes = 6
	// scopeSeparator is a control character, which no scope has.
	scopeSeparator = "\n"
)

func recordOf(e *Entry) record {
	var scratch [256]byte
	b, _ := hex.AppendDecode(scratch[:0], []byte(e.SHA256)) // An entry is checked when it is decoded.
	b = append(b, check.Fingerprint(e.SHA256)...)
	b = appendTime(appendTime(appendTime(b, e.At), e.Expires), 0)
	for _, text := range [...]string{e.Tenant, e.User, e.Name, e.Tier, strings.Join(e.Scopes, scopeSeparator), e.Start} {
		b = append(binary.BigEndian.AppendUint16(b, uint16(len(text))), text...)
	}
	return record(b)
}

func appendTime(to []byte, ms int64) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(to, uint16(ms>>32)), uint32(ms))
}

func (r record) digest() string { return string(r[:idAt]) }
func (r record) id() string     { return string(r[idAt:createdAt]) }

func (r record) ms(at int) (ms int64) {
	for _, b := range []byte(r[at : at+timeBytes]) {
		ms = ms<<8 | int64(b)
	}
	return ms
}

func (r record) time(at int) time.Time {
	if r.ms(at) == 0 {
		return time.Time{}
	}
	return time.UnixMilli(r.ms(at)).UTC()
}

func (r record) texts() (texts [6]string) {
	rest := string(r[textsAt:])
	for i := range texts {
		end := 2 + int(rest[0])<<8 + int(rest[1])
		texts[i], rest = rest[2:end], rest[end:]
	}
	return texts
}

func (r record) issued() check.IssuedKey {
	texts := r.texts()
	key := check.IssuedKey{
		ID: r.id(), Tenant: texts[0], User: texts[1], Name: texts[2], Tier: texts[3], ExpiresMS: r.ms(expiresAt), Revoked: r.ms(revokedAt) != 0,
	}
	if texts[4] != "" {
		key.Scopes = strings.Split(texts[4], scopeSeparator)
	}
	return key
}

func (r record) key() admin.Key {
	k := r.issued()
	return admin.Key{
		ID: k.ID, Tenant: k.Tenant, User: k.User, Name: k.Name, Tier: k.Tier, Scopes: k.Scopes, Start: r.texts()[5],
		Created: r.time(createdAt), Expires: r.time(expiresAt), Revoked: r.time(revokedAt),
	}
}

// index finds records by one of their parts. It is a hash table with linear probing, at most half full, whose
// slots hold a record's place, counted from 1. A map would take six times the memory.
type index struct {
	part  func(record) string
	slots []uint32
}

var seed = maphash.MakeSeed()

// slot returns the slot of the record whose part this is, or else the empty one where it belongs.
func (x *index) slot(records []record, hash uint64, fits func(record) bool) *uint32 {
	for mask := uint64(len(x.slots) - 1); ; hash++ {
		if slot := &x.slots[hash&mask]; *slot == 0 || fits(records[*slot-1]) {
			return slot
		}
	}
}

// grownFor returns the index, or a larger one if it has no room for another record.
func (x index) grownFor(records []record) index {
	if 2*len(records) < len(x.slots) {
		return x
	}
	x.slots = make([]uint32, 2*len(x.slots))
	for i := range records {
		x.add(records, i+1)
	}
	return x
}

func (x *index) add(records []record, place int) {
	*x.slot(records, maphash.String(seed, x.part(records[place-1])), func(record) bool { return false }) = uint32(place)
}

// table holds the keys in the order of the log, which is the same on every replica. Any number of goroutines
// may read it, while one applies entries.
type table struct {
	mu           sync.RWMutex
	records      []record
	digests, ids index
}

func newTable() *table {
	return &table{digests: index{record.digest, make([]uint32, 16)}, ids: index{record.id, make([]uint32, 16)}}
}

func (t *table) apply(e *Entry) {
	if e.Revokes != "" {
		if place, found := t.placeOfID(e.Revokes); found && t.records[place-1].ms(revokedAt) == 0 {
			t.mu.Lock()
			defer t.mu.Unlock()
			old := t.records[place-1]
			t.records[place-1] = old[:revokedAt] + record(appendTime(nil, e.At)) + old[textsAt:]
		}
		return
	}
	added := recordOf(e)
	if _, exists := t.placeOfID(added.id()); exists {
		return
	}
	// Growing takes a while, so it is done before checks are locked out.
	records, digests, ids := slices.Grow(t.records, 1), t.digests.grownFor(t.records), t.ids.grownFor(t.records)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.records, t.digests, t.ids = append(records, added), digests, ids
	t.digests.add(t.records, len(t.records))
	t.ids.add(t.records, len(t.records))
}

func (t *table) size() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return len(t.records)
}

// byDigest returns "" if no key has the SHA-256.
func (t *table) byDigest(digest *[sha256.Size]byte) record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	place := *t.digests.slot(t.records, maphash.Bytes(seed, digest[:]), func(r record) bool { return r.digest() == string(digest[:]) })
	if place == 0 {
		return ""
	}
	return t.records[place-1]
}

func (t *table) placeOfID(id string) (place int, found bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	place = int(*t.ids.slot(t.records, maphash.String(seed, id), func(r record) bool { return r.id() == id }))
	return place, place != 0
}

func (t *table) at(place int) record {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.records[place-1]
}

func (t *table) byID(id string) (admin.Key, bool) {
	place, found := t.placeOfID(id)
	if !found {
		return admin.Key{}, false
	}
	return t.at(place).key(), true
}

// recordsAfter yields the records after a place, in order. Given any ids, it yields only theirs.
func (t *table) recordsAfter(after int, ids []string) iter.Seq[record] {
	var places []int
	for _, id := range ids {
		if place, _ := t.placeOfID(id); place > after {
			places = append(places, place)
		}
	}
	slices.Sort(places)
	return func(yield func(record) bool) {
		for _, place := range slices.Compact(places) {
			if !yield(t.at(place)) {
				return
			}
		}
		for place, last := after+1, t.size(); len(ids) == 0 && place <= last; place++ {
			if !yield(t.at(place)) {
				return
			}
		}
	}
}
