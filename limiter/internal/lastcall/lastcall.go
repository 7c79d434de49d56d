// Package lastcall remembers what callers last asked, so that an operator who has only a caller's name can
// have the engine judge a real call, with its tenant, tier and key.
//
// It is a cache of fixed size. A caller's calls all go to one small set, so remembering a call is a hash,
// an uncontended lock and a copy into memory that is used again.
package lastcall

import (
	"context"
	"hash/maphash"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

const (
	// Retention is how long a call is remembered if its place is not needed.
	Retention = time.Hour
	// sweepInterval is how long after that it may still be in memory. docs/operations.md repeats both.
	sweepInterval = time.Minute
	// MaxBytes bounds a call with its caller's ids. Of a longer one, only the ids are kept.
	MaxBytes = 1024

	setCount, setSize = 4096, 8
	// maxPerCaller is how many different calls of one caller are kept.
	maxPerCaller = 4
	// ownerCount is how many tenants are told apart when places are shared out. Names are hashed to that many.
	ownerCount = 4096
)

// Caller is the fields by which a call is found. Its tenant and user may come from its key.
type Caller struct {
	Tenant, User, Token, APIKey string
	Addr                        netip.Addr
}

// Call is a remembered check, or request for a lease.
type Call struct {
	Caller
	// Turn is when the call could go ahead, which is later than At if it had to wait.
	At, Turn time.Time
	// Text is the check as it was sent, in either form. It is empty if that was too long.
	Text  string
	Lease bool
	// Refused says how it was answered.
	Refused bool
}

// Table is safe for concurrent use.
type Table struct {
	seed maphash.Seed
	sets [setCount]set
	// latest has a hash of each caller's last call and its second. It is small enough for the processor's cache,
	// which the sets are not, so a caller that repeats itself costs one visit to its set a second.
	latest [setCount * setSize]atomic.Uint32
	// held counts each owner's places.
	held [ownerCount]atomic.Int32
}

type set struct {
	mu sync.Mutex
	// kinds tells the entries apart, and is 0 for a free one. It stands alone, to be searched in one cache line.
	kinds   [setSize]uint32
	entries [setSize]entry
}

type entry struct {
	caller uint32
	owner  uint16
	// ends has where the tenant, the user, the token and the key end in data. The check's text follows them.
	ends           [4]uint16
	lease, refused bool
	atMS, delayMS  int64
	addr           netip.Addr
	data           []byte
}

func (e *entry) hasExpired(nowMS int64) bool { return nowMS-e.atMS >= Retention.Milliseconds() }

// New returns an empty table.
func New() *Table { return &Table{seed: maphash.MakeSeed()} }

// Remember notes a call and its decision. It replaces the caller's last call of the same resource that
// ended in the same way, so a refusal outlasts the calls that pass meanwhile. A call that repeats the caller's
// last within a second keeps that one's time.
func (t *Table) Remember(r *check.Request, text []byte, lease bool, d *subjects.Decision, at time.Time) {
	const mix = 0x9E3779B97F4A7C15
	tenant := maphash.String(t.seed, r.Tenant)
	_, name := r.Principal()
	owner := tenant
	if name == "" {
		name, owner = r.IP, ^tenant // Addresses are easy to come by, and must not push out callers with names.
	}
	caller := tenant*mix + maphash.String(t.seed, name)
	kind := caller*mix + maphash.String(t.seed, r.Resource)
	if !d.Allowed {
		kind = kind*mix + maphash.String(t.seed, d.Rule)
	}
	if lease {
		kind = ^kind
	}

	stamp := uint32(((kind*mix+maphash.Bytes(t.seed, text))*mix+uint64(at.Unix()))*mix>>32) | 1
	latest := &t.latest[caller%uint64(len(t.latest))]
	if latest.Load() == stamp && d.DelayMS == 0 { // A write would take the memory from the other processors.
		return
	}
	latest.Store(stamp)

	s, tag := &t.sets[caller%setCount], uint32(kind>>32)|1
	s.mu.Lock()
	defer s.mu.Unlock()
	place := slices.Index(s.kinds[:], tag)
	if place < 0 {
		place = t.take(s, uint32(caller>>32), uint16(owner%ownerCount), at.UnixMilli())
		s.kinds[place] = tag
	}
	e := &s.entries[place]
	clear(e.data) // Or the end of a longer call would stay behind this one.
	e.lease, e.refused, e.atMS, e.addr, e.data = lease, !d.Allowed, at.UnixMilli(), r.Addr, e.data[:0]
	e.delayMS = d.DelayMS
	for i, id := range [...]string{r.Tenant, r.User, r.Token, r.APIKey} {
		e.data = append(e.data, id...)
		e.ends[i] = uint16(len(e.data))
	}
	if len(e.data)+len(text) <= MaxBytes {
		e.data = append(e.data, text...)
	}
}

// take gives a caller a place in its set. That is its own oldest if it has all that it may, or else one that is
// free or has expired, or else the oldest of whichever tenant holds the most of the whole table.
func (t *Table) take(s *set, caller uint32, owner uint16, nowMS int64) (place int) {
	own, oldestOwn, most := 0, 0, int32(-1)
	for i := range s.entries {
		e, held := &s.entries[i], int32(setCount*setSize+1)
		if s.kinds[i] != 0 && !e.hasExpired(nowMS) {
			held = t.held[e.owner].Load()
			if e.caller == caller {
				if own++; own == 1 || e.atMS < s.entries[oldestOwn].atMS {
					oldestOwn = i
				}
			}
		}
		if held > most || (held == most && e.atMS < s.entries[place].atMS) {
			place, most = i, held
		}
	}
	if own >= maxPerCaller {
		place = oldestOwn
	}
	e := &s.entries[place]
	if s.kinds[place] == 0 {
		t.held[owner].Add(1)
	} else if e.owner != owner {
		t.held[e.owner].Add(-1)
		t.held[owner].Add(1)
	}
	e.caller, e.owner = caller, owner
	return place
}

// Sweep erases the calls that have expired, until ctx ends. They hold addresses, accounts and tokens, and on a quiet
// replica nothing would overwrite them.
func (t *Table) Sweep(ctx context.Context, now func() time.Time) {
	for tick := time.Tick(sweepInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		nowMS := now().UnixMilli()
		for i := range t.sets {
			t.eraseExpired(&t.sets[i], nowMS)
		}
	}
}

func (t *Table) eraseExpired(s *set, nowMS int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.entries {
		if e := &s.entries[i]; s.kinds[i] != 0 && e.hasExpired(nowMS) {
			t.held[e.owner].Add(-1)
			clear(e.data)
			s.kinds[i], *e = 0, entry{}
		}
	}
}

// Find returns up to so many of the calls whose caller is wanted, and how many there are. The latest comes first,
// then those that were refused, then the others, each by their time.
func (t *Table) Find(wanted func(Caller) bool, most int, now time.Time) (calls []Call, total int) {
	var inSet []Call
	var latest Call
	for i := range t.sets {
		inSet = t.sets[i].appendCalls(inSet[:0], func(e *entry) bool { return !e.hasExpired(now.UnixMilli()) })
		for _, call := range inSet {
			if !wanted(call.Caller) {
				continue
			}
			if total++; total == 1 || call.At.After(latest.At) {
				if latest, call = call, latest; total == 1 {
					continue
				}
			}
			place, _ := slices.BinarySearchFunc(calls, call, refusedFirst)
			calls = slices.Insert(calls, place, call)
			calls = calls[:min(len(calls), most-1)]
		}
	}
	if total == 0 {
		return nil, 0
	}
	return slices.Insert(calls, 0, latest), total
}

// Waiting returns up to so many of the calls whose turn is still to come, the longest wait first.
func (t *Table) Waiting(most int, now time.Time) (calls []Call) {
	for i := range t.sets {
		calls = t.sets[i].appendCalls(calls, func(e *entry) bool { return e.delayMS > 0 && e.atMS+e.delayMS > now.UnixMilli() })
	}
	slices.SortFunc(calls, func(a, b Call) int { return b.Turn.Compare(a.Turn) })
	return calls[:min(len(calls), most)]
}

func refusedFirst(a, b Call) int {
	switch {
	case a.Refused == b.Refused:
		return b.At.Compare(a.At)
	case a.Refused:
		return -1
	default:
		return 1
	}
}

// appendCalls copies the set's calls, so that checks do not wait while they are searched.
func (s *set) appendCalls(calls []Call, wanted func(*entry) bool) []Call {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.entries {
		e := &s.entries[i]
		if s.kinds[i] == 0 || !wanted(e) {
			continue
		}
		data := string(e.data)
		calls = append(calls, Call{
			Caller: Caller{data[:e.ends[0]], data[e.ends[0]:e.ends[1]], data[e.ends[1]:e.ends[2]], data[e.ends[2]:e.ends[3]], e.addr},
			At:     time.UnixMilli(e.atMS), Turn: time.UnixMilli(e.atMS + e.delayMS),
			Text: data[e.ends[3]:], Lease: e.lease, Refused: e.refused,
		})
	}
	return calls
}
