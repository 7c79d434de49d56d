package pacer

import (
	"container/heap"
	"math"
	"slices"
	"time"
)

const (
	// probeEvery contended slots, one may go to a URL whose webhooks are parked.
	probeEvery = 10
	// maxParked is how long a webhook waits for its URL to recover.
	maxParked = 24 * time.Hour
	// sweepInterval keeps the search for overdue entries from running at every step.
	sweepInterval = 250 * time.Millisecond
	never         = instant(math.MaxInt64)
)

// instant is a time in Unix milliseconds, a third the size of a [time.Time].
type instant int64

func instantOf(t time.Time) instant               { return instant(t.UnixMilli()) }
func (i instant) add(d time.Duration) instant     { return i + instant(d.Milliseconds()) }
func (i instant) since(old instant) time.Duration { return time.Duration(i-old) * time.Millisecond }

// entry is all that is kept in memory of a waiting webhook.
type entry struct {
	seq uint64
	url uint64 // a hash
	// due is when a retry may go, and when a first attempt was accepted.
	due      instant
	expires  instant
	parkedAt instant // 0 unless it is parked
	retry    bool
}

// deadline is when the entry is given up.
func (e entry) deadline() instant {
	if e.parkedAt == 0 {
		return e.expires
	}
	return min(e.expires, e.parkedAt.add(maxParked))
}

// line decides which of a bucket's webhooks gets the next slot. It does no I/O and reads no clock.
//
// First attempts go in the order of their acceptance, and retries by due time. When both wait they
// take turns. The webhooks of a failing URL stand aside, in order, until a probe succeeds.
type line struct {
	first, later entries
	failing      map[uint64]*endpoint
	parked       int
	// overdue entries are past their deadline, and wait only to be made dead letters.
	overdue []entry

	retryOwed  bool
	sinceProbe int
	// No deadline is before soonest.
	soonest, swept instant
}

func newLine() *line {
	return &line{
		first:   entries{before: func(a, b entry) bool { return a.seq < b.seq }},
		later:   entries{before: func(a, b entry) bool { return a.due < b.due || (a.due == b.due && a.seq < b.seq) }},
		failing: map[uint64]*endpoint{}, soonest: never,
	}
}

func (l *line) size() int { return l.first.Len() + l.later.Len() + l.parked + len(l.overdue) }

func (l *line) add(e entry, now instant) {
	switch {
	case e.expires <= now:
		l.overdue = append(l.overdue, e)
	case e.retry:
		l.postpone(e, e.due)
	default:
		heap.Push(&l.first, e)
		l.soonest = min(l.soonest, e.expires)
	}
}

// postpone makes an entry that is not in the line wait among the retries.
func (l *line) postpone(e entry, until instant) {
	e.due, e.parkedAt = until, 0
	heap.Push(&l.later, e)
	l.soonest = min(l.soonest, e.expires)
}

// turn is the entry that gets the next slot. It holds until the line is changed.
type turn struct {
	entry
	from *entries // nil for a probe
	// contended says that a retry or a probe was also ready.
	contended bool
}

func (t turn) probe() bool { return t.from == nil }

// next returns the turn, or else when something may become ready.
func (l *line) next(now instant) (t turn, ok bool, ready instant) {
	l.sweep(now)
	l.parkFront(&l.first, never, now)
	l.parkFront(&l.later, now, now)
	first, retryAt := l.first.Len() > 0, never
	if l.later.Len() > 0 {
		retryAt = l.later.list[0].due
	}
	probed, probeAt := l.nextProbe()
	retry, probe := retryAt <= now, probeAt <= now
	switch {
	case first && (!l.retryOwed || !retry && (!probe || l.sinceProbe < probeEvery-1)):
		return turn{l.first.list[0], &l.first, retry || probe}, true, now
	case probe && (!retry || l.sinceProbe >= probeEvery-1):
		return turn{entry: (*probed.waiting())[0]}, true, now
	case retry:
		return turn{entry: l.later.list[0], from: &l.later}, true, now
	default:
		return t, false, min(retryAt, probeAt)
	}
}

// remove takes the turn's entry out of the line without spending a slot.
func (l *line) remove(t turn) {
	if !t.probe() {
		heap.Pop(t.from)
		return
	}
	waiting := l.failing[t.url].waiting()
	*waiting = (*waiting)[1:]
	l.parked--
}

// spend takes the turn's entry out of the line for an attempt.
func (l *line) spend(t turn) {
	l.remove(t)
	l.retryOwed = t.contended
	if l.sinceProbe++; t.probe() {
		l.sinceProbe, l.failing[t.url].probing = 0, true
	}
}

// oldest is when the longest-waiting first attempt was accepted, or never.
func (l *line) oldest() instant {
	oldest := never
	if l.first.Len() > 0 {
		oldest = l.first.list[0].due
	}
	if l.parked > 0 {
		for _, url := range l.failing {
			if len(url.first) > 0 {
				oldest = min(oldest, url.first[0].due)
			}
		}
	}
	return oldest
}

// sweep moves every entry whose deadline has come to overdue.
func (l *line) sweep(now instant) {
	if now < l.soonest || (now >= l.swept && now < l.swept.add(sweepInterval)) {
		return
	}
	l.soonest, l.swept, l.parked = never, now, 0
	overdue := func(e entry) bool {
		if e.deadline() <= now {
			l.overdue = append(l.overdue, e)
			return true
		}
		l.soonest = min(l.soonest, e.deadline())
		return false
	}
	for _, waiting := range []*entries{&l.first, &l.later} {
		waiting.list = slices.DeleteFunc(waiting.list, overdue)
		heap.Init(waiting)
	}
	for _, url := range l.failing {
		url.first, url.retries = slices.DeleteFunc(url.first, overdue), slices.DeleteFunc(url.retries, overdue)
		l.parked += len(url.first) + len(url.retries)
	}
}

// entries is a heap.
type entries struct {
	list   []entry
	before func(a, b entry) bool
}

func (h *entries) Len() int           { return len(h.list) }
func (h *entries) Less(i, j int) bool { return h.before(h.list[i], h.list[j]) }
func (h *entries) Swap(i, j int)      { h.list[i], h.list[j] = h.list[j], h.list[i] }
func (h *entries) Push(e any)         { h.list = append(h.list, e.(entry)) }

func (h *entries) Pop() any {
	last := h.list[len(h.list)-1]
	h.list = h.list[:len(h.list)-1]
	return last
}
