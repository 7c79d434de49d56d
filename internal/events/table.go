package events

import (
	"hash/maphash"
	"slices"
	"strings"
	"time"
)

// rememberedNames is how many callers and tenants a table remembers, to tell those who come back
// from the names that a flood makes up.
const rememberedNames = 1 << 16

// class says how readily an event gives up its detail.
type class int

const (
	// fromChecks events come as fast as callers send checks, so a flood of them is folded.
	fromChecks class = iota
	// paced events come at a rate that Weir sets, and programs act on each one. They are folded only
	// when an outage has filled the buffer.
	paced
	// ordered events are never merged, even with identical ones: a store's "down, up, down" must not
	// become "down, up", nor an operator's "set, unset, set".
	ordered
)

func classOf(kind Type) class {
	switch kind {
	case Hit, Block, Bypass, Agent, Budget:
		return fromChecks
	case Store, Admin, Adaptive:
		return ordered
	default:
		return paced
	}
}

// row is one distinct event, and how often it has occurred.
type row struct {
	// event has no id or count, and as a rule no time, so that it is equal to its repeats.
	event Event
	first time.Time
	count int64
	class class
	// bytes is about the size of the encoded event. It is zero once the row is merged into another.
	bytes int
	// hash is that of the whole event, and parts are those by which it is grouped with similar ones.
	hash  uint64
	parts partHashes
	// from is the [Event.From] of the first occurrence.
	from string
}

// table collects the events of the last second, with one row for all that are identical.
// It is not safe for concurrent use.
type table struct {
	rows []row
	// position finds a row by its hash. An event is too large to be held a second time as the key.
	position map[uint64]int
	bytes    int

	seed maphash.Seed
	// seen and regulars hold the hashes of callers and of tenants. A regular has been seen twice, and
	// is kept apart so that a flood of new names cannot push it out.
	seen, regulars *Recent[uint64]
}

func newTable() *table {
	return &table{
		position: map[uint64]int{}, seed: maphash.MakeSeed(),
		seen: NewRecent[uint64](rememberedNames), regulars: NewRecent[uint64](rememberedNames / 2),
	}
}

// add counts occurrences of an event that has no count.
func (t *table) add(event *Event, count int64, class class, now func() time.Time) {
	from := event.From
	event.From = "" // It would tell apart events that are published alike.
	hash := maphash.Comparable(t.seed, *event)
	if repeated := t.find(event, hash); repeated != nil {
		if repeated.count == 1 {
			t.noteNames(repeated.parts)
		}
		repeated.count = min(repeated.count+count, maxCount)
		return
	}
	added := row{event: *event, first: event.Time.UTC(), count: count, class: class, hash: hash, from: strings.Clone(from)}
	if event.Time.IsZero() {
		added.first = now().UTC().Truncate(time.Millisecond)
	}
	for _, text := range added.event.callersText() {
		*text = strings.Clone(*text) // It may be a slice of a much larger request.
	}
	t.measure(&added)
	t.noteNames(added.parts)
	t.insert(added)
}

func (t *table) find(event *Event, hash uint64) *row {
	if at, found := t.position[hash]; found && t.rows[at].event == *event {
		return &t.rows[at]
	}
	return nil
}

// noteNames records a sighting of an event's caller and of its tenant.
func (t *table) noteNames(parts partHashes) {
	for _, name := range []uint64{parts.caller, parts.tenant} {
		if t.regulars.Has(name) || t.seen.Add(name) {
			t.regulars.Add(name)
		}
	}
}

// measure sets the fields of a row that follow from its event, other than the hash.
func (t *table) measure(r *row) {
	r.bytes = encodedSize(&r.event)
	r.parts = hashParts(t.seed, &r.event)
}

func (t *table) insert(r row) {
	if r.class != ordered {
		t.position[r.hash] = len(t.rows)
	}
	t.rows = append(t.rows, r)
	t.bytes += r.bytes
}

// bytesUpTo adds up the rows of a class and of those that give way before it.
func (t *table) bytesUpTo(last class) (bytes int) {
	for i := range t.rows {
		if t.rows[i].class <= last {
			bytes += t.rows[i].bytes
		}
	}
	return bytes
}

// take removes the rows of a class and of those that give way after it, and passes on their events.
func (t *table) take(first class, pass func(*Event, class)) {
	for i := range t.rows {
		if r := &t.rows[i]; r.class >= first {
			r.event.Time, r.event.Count = r.first, r.count
			pass(&r.event, r.class)
			r.bytes = 0
		}
	}
	t.compact()
}

// compact drops the rows that were taken or merged, and joins those that merging has made identical.
func (t *table) compact() {
	before := t.rows
	t.rows, t.bytes = t.rows[:0], 0
	clear(t.position)
	for i := range before {
		r := &before[i]
		if r.bytes == 0 {
			continue
		}
		if same := t.find(&r.event, r.hash); same != nil {
			same.count = min(same.count+r.count, maxCount)
		} else {
			t.insert(*r)
		}
	}
	t.rows = slices.Delete(before, len(t.rows), len(before))
}

// callersText lists the fields whose text, and so whose length, a caller chooses.
func (e *Event) callersText() [9]*string {
	return [...]*string{&e.Resource, &e.Service, &e.Tenant, &e.User, &e.Principal, &e.KeyName, &e.IP, &e.Intent, &e.Webhook}
}

// encodedSize estimates the length of an event's JSON, for far less than it costs to encode it.
func encodedSize(event *Event) int {
	const fieldNames, escapeBytes = 200, len(`\u003c`)
	size := fieldNames + len(event.Rule) + len(event.Detail) + len(event.Error) + len(event.Reason)
	for _, text := range event.callersText() {
		for _, b := range []byte(*text) {
			if b < ' ' || b == '<' || b == '>' || b == '&' {
				size += escapeBytes
			} else {
				size++
			}
		}
	}
	return size
}
