package usage

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/subjects"
)

// pageTime is how long a page is worked on before it is sent as it is, so that no request times out and
// other requests get their turn.
const pageTime = 2 * time.Second

// cursor is where the next page begins: in a shard, and after a key if it has one.
type cursor struct {
	Shard int           `json:"shard"`
	After *metering.Key `json:"after,omitempty"`
}

func (c cursor) String() string {
	text, _ := json.Marshal(c) // A number and strings always encode.
	return base64.RawURLEncoding.EncodeToString(text)
}

func parseCursor(text string) (c cursor, err error) {
	if text == "" {
		return c, nil
	}
	decoded, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || json.Unmarshal(decoded, &c) != nil || c.Shard < 0 || c.Shard >= metering.Shards {
		return c, rpc.BadRequest("after: must be the next of an earlier reply")
	}
	return c, nil
}

// scan is one page's pass over the history. It goes shard by shard, so the cost of all pages together
// grows no faster than the days that they read.
type scan struct {
	// from and to are the days that are asked about, and margin days before and after them are read too.
	// Unless margin is 0, so is the whole of any period that those show to have a day in the range.
	from, to, margin metering.Day
	after            string
	wanted           func(*metering.Record) bool
	// add makes a key's records hold one more, which is being decoded and must not be kept.
	add func(held []metering.Record, part *metering.Record) []metering.Record
	// take is given each key's records, in no order. It returns false if the page has no room for them.
	take func([]metering.Record) bool
}

var errCatchingUp = rpc.Errorf(subjects.Unavailable, "the history is catching up with the journal; ask again in a moment")

// run returns the cursor of the next page, or "" after the last. It sees all that limiters have published.
func (h *history) run(ctx context.Context, s scan) (next string, err error) {
	at, err := parseCursor(s.after)
	if err != nil {
		return "", err
	}
	journal, err := h.readJournal(ctx)
	if err != nil {
		return "", err
	}
	if !journal.whole {
		return "", errCatchingUp
	}
	places, err := h.placesByShard(ctx, journal)
	if err != nil {
		return "", err
	}
	for started := time.Now(); at.Shard < metering.Shards; {
		if time.Since(started) > pageTime {
			return at.String(), nil
		}
		held, err := h.readShard(ctx, &s, places[at.Shard], journal, at.After)
		if err != nil {
			return "", err
		}
		for _, key := range held.sortedKeys() {
			if !s.take(held.byKey[key]) {
				return at.String(), nil
			}
			at.After = &key
		}
		if held.last == nil {
			at = cursor{Shard: at.Shard + 1}
		}
	}
	return "", nil
}

// readShard collects the records of the keys past after. It starts again if they show a period that goes
// beyond the margin, which takes a tenant's own longer window or repeated changes of its cycle day.
func (h *history) readShard(ctx context.Context, s *scan, places []metering.Place, journal *journalStart, after *metering.Key) (*heldRecords, error) {
	for first, last := s.from-s.margin, s.to+s.margin; ; {
		held := &heldRecords{scan: s, after: after, bound: h.bounds.heldRecords, byKey: map[metering.Key][]metering.Record{}}
		neededFirst, neededLast := first, last
		inRange := slices.DeleteFunc(slices.Clone(places), func(place metering.Place) bool { return place.Day < first || place.Day > last })
		err := h.eachBlock(ctx, inRange, func(block storedBlock) error {
			return block.eachRecord(block.takeNew(journal.parts[block.place]), func(r *metering.Record) {
				if s.margin > 0 && r.Terms.From <= s.to && s.from <= r.Terms.To {
					neededFirst, neededLast = min(neededFirst, r.Terms.From), max(neededLast, r.Terms.To)
				}
				held.add(r)
			})
		})
		if err != nil || (neededFirst == first && neededLast == last) {
			return held, err
		}
		first, last = neededFirst, neededLast
	}
}

// placesByShard lists the places that have a block or a part of the journal.
func (h *history) placesByShard(ctx context.Context, journal *journalStart) (byShard [metering.Shards][]metering.Place, err error) {
	state, err := h.blocks.Info(ctx, jetstream.WithSubjectFilter(metering.AllBlocks))
	if err != nil {
		return byShard, fmt.Errorf("read the history: %w", err)
	}
	places := map[metering.Place]bool{}
	for place := range journal.parts {
		places[place] = true
	}
	for subject := range state.State.Subjects {
		if place, ok := metering.PlaceOf(subject); ok {
			places[place] = true
		}
	}
	for place := range places {
		byShard[place.Shard] = append(byShard[place.Shard], place)
	}
	return byShard, nil
}

// heldRecords collects a shard's records by key. Past its bound it lets go of the later half of the keys,
// which another pass over the shard then collects.
type heldRecords struct {
	scan  *scan
	byKey map[metering.Key][]metering.Record
	// Only keys past after and up to last are collected. Either may be nil.
	after, last  *metering.Key
	count, bound int
}

func (h *heldRecords) add(part *metering.Record) {
	if !h.scan.wanted(part) || (h.after != nil && part.Compare(*h.after) <= 0) || (h.last != nil && part.Compare(*h.last) > 0) {
		return
	}
	before := h.byKey[part.Key]
	records := h.scan.add(before, part)
	h.byKey[records[0].Key] = records
	h.count += len(records) - len(before)
	if h.count <= h.bound || len(h.byKey) == 1 {
		return
	}
	keys := h.sortedKeys()
	for _, key := range keys[len(keys)/2:] {
		h.count -= len(h.byKey[key])
		delete(h.byKey, key)
	}
	h.last = &keys[len(keys)/2-1]
}

func (h *heldRecords) sortedKeys() []metering.Key {
	return slices.SortedFunc(maps.Keys(h.byKey), metering.Key.Compare)
}

// counters answers a limiter that has lost its store, or wants to check the terms that are recorded.
func (h *history) counters(ctx context.Context, request metering.CountersRequest, today, margin metering.Day) (metering.CountersPage, error) {
	var encoded []byte
	next, err := h.run(ctx, scan{
		from: today, to: today, margin: margin, after: request.After,
		wanted: func(r *metering.Record) bool { return r.Principal != metering.Others },
		add: func(held []metering.Record, part *metering.Record) []metering.Record {
			at := slices.IndexFunc(held, func(r metering.Record) bool { return r.Counter == part.Counter })
			if at < 0 {
				return append(held, copyOf(part))
			}
			held[at].Add(new(copyOf(part)))
			return held
		},
		take: func(records []metering.Record) bool {
			before := len(encoded)
			for i := range records {
				encoded = metering.AppendRecord(encoded, &records[i])
			}
			// In JSON, bytes grow by a third. The rest is room for the cursor.
			if before > 0 && len(encoded) > h.bounds.pageBytes*2/3 {
				encoded = encoded[:before]
				return false
			}
			return true
		},
	})
	return metering.CountersPage{Records: metering.EncodeRecords(metering.Records(encoded)), Next: next}, err
}
