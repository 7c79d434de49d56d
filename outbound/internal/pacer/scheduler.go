package pacer

import (
	"container/heap"
	"math"
	"slices"
	"time"
)

const (
	// slotsPerProbe limits probes while other webhooks are waiting: one slot in this many may be a probe.
	slotsPerProbe = 10
	// maxHighInARow leaves ordinary webhooks every fifth slot while high-priority ones are waiting too.
	maxHighInARow = 4
	// overdueSearchInterval keeps the search for overdue entries, which visits them all, from running at every step.
	overdueSearchInterval = 250 * time.Millisecond
	never                 = unixMS(math.MaxInt64)
)

// unixMS is a time in Unix milliseconds. It is a third the size of a [time.Time], which matters
// because a bucket can have 100,000 entries.
type unixMS int64

func toUnixMS(t time.Time) unixMS           { return unixMS(t.UnixMilli()) }
func (t unixMS) time() time.Time            { return time.UnixMilli(int64(t)).UTC() }
func (t unixMS) add(d time.Duration) unixMS { return t + unixMS(d.Milliseconds()) }
func (t unixMS) since(earlier unixMS) time.Duration {
	return time.Duration(t-earlier) * time.Millisecond
}

// entry is the little that is kept in memory about a waiting webhook.
type entry struct {
	// seq is the webhook's sequence number in its stream.
	seq     uint64
	urlHash uint64
	// due is when the webhook may be sent. For one that is untried, that is when it was accepted.
	due     unixMS
	expires unixMS
	// parkedAt is 0 unless the webhook is parked.
	parkedAt        unixMS
	isRetry, isHigh bool
}

// deadline is when the webhook is given up.
func (e entry) deadline() unixMS {
	if e.parkedAt == 0 {
		return e.expires
	}
	return min(e.expires, e.parkedAt.add(maxParkedTime))
}

// scheduler chooses which of a bucket's webhooks gets the next slot. It does no I/O and reads no clock.
//
// Untried webhooks go in the order in which they were accepted, and retries in the order in which they
// fall due. When both are waiting, they alternate. The webhooks of a failing URL are parked, and go
// only as probes: see parking.go. High-priority webhooks go before all of those, in four slots out of five.
//
// Each entry is in exactly one place: one of the heaps, a failing URL's lists, or overdue.
type scheduler struct {
	untried, retries         entryHeap
	highUntried, highRetries entryHeap
	// failing is keyed by the hash of the URL. parked counts the entries in all of its lists.
	failing map[uint64]*failingURL
	parked  int
	// overdue entries are past their deadline, and wait only to be made dead letters.
	overdue []entry

	// retriesHaveNextSlot says that an untried webhook took the last slot while a retry or a probe was ready.
	retriesHaveNextSlot         bool
	slotsSinceProbe, highInARow int
	// No entry's deadline is before earliestDeadline, so until then there is no need to search for overdue ones.
	earliestDeadline, lastOverdueSearch unixMS
}

func newScheduler() *scheduler {
	bySeq := entryHeap{before: func(a, b entry) bool { return a.seq < b.seq }}
	byDue := entryHeap{before: func(a, b entry) bool { return a.due < b.due || (a.due == b.due && a.seq < b.seq) }}
	return &scheduler{
		untried: bySeq, retries: byDue, highUntried: bySeq, highRetries: byDue, failing: map[uint64]*failingURL{}, earliestDeadline: never,
	}
}

func (s *scheduler) size() int {
	return s.untried.Len() + s.highUntried.Len() + s.retryCount() + s.parked + len(s.overdue)
}

func (s *scheduler) retryCount() int { return s.retries.Len() + s.highRetries.Len() }

// heapsFor returns the heaps of an entry's priority.
func (s *scheduler) heapsFor(e entry) (untried, retries *entryHeap) {
	if e.isHigh {
		return &s.highUntried, &s.highRetries
	}
	return &s.untried, &s.retries
}

func (s *scheduler) add(e entry, now unixMS) {
	switch {
	case e.expires <= now:
		s.overdue = append(s.overdue, e)
	case e.isRetry:
		s.postpone(e, e.due)
	default:
		untried, _ := s.heapsFor(e)
		heap.Push(untried, e)
		s.earliestDeadline = min(s.earliestDeadline, e.expires)
	}
}

// postpone adds an entry to the retries, even an untried one, so that it waits until the given time.
func (s *scheduler) postpone(e entry, until unixMS) {
	e.due, e.parkedAt = until, 0
	_, retries := s.heapsFor(e)
	heap.Push(retries, e)
	s.earliestDeadline = min(s.earliestDeadline, e.expires)
}

// choice is the entry that gets the next slot. It is valid only until the scheduler is next changed.
type choice struct {
	entry
	// from is the heap that has the entry at its front. It is nil for a probe, whose entry is parked.
	from *entryHeap
	// passedOverRetries says that the entry is untried, and that a retry or a probe was ready too.
	passedOverRetries bool
}

func (c choice) isProbe() bool { return c.from == nil }

// next chooses the entry for the next slot, and leaves it in the scheduler. If none may go now, it
// returns when one may, which can be never.
func (s *scheduler) next(now unixMS) (c choice, found bool, readyAt unixMS) {
	s.collectOverdue(now)
	const anyDueTime = never
	s.parkFront(&s.untried, anyDueTime, now)
	s.parkFront(&s.highUntried, anyDueTime, now)
	s.parkFront(&s.retries, now, now)
	s.parkFront(&s.highRetries, now, now)
	ordinary, found, readyAt := s.nextOrdinary(now)
	// Of the high-priority webhooks, the one that has been due for longest goes first.
	high := &s.highUntried
	if due := s.highRetries.firstDue(); due <= now && due < high.firstDue() {
		high = &s.highRetries
	}
	if high.Len() > 0 && (!found || s.highInARow < maxHighInARow) {
		return choice{entry: high.list[0], from: high}, true, now
	}
	return ordinary, found, min(readyAt, s.highRetries.firstDue())
}

// nextOrdinary is [scheduler.next] for the ordinary webhooks and the probes.
func (s *scheduler) nextOrdinary(now unixMS) (c choice, found bool, readyAt unixMS) {
	retryAt := s.retries.firstDue()
	probeURL, probeAt := s.nextProbe()
	retryReady, probeReady := retryAt <= now, probeAt <= now
	probeIsOwed := probeReady && s.slotsSinceProbe >= slotsPerProbe-1
	untriedMustWait := s.retriesHaveNextSlot && (retryReady || probeIsOwed)
	switch {
	case s.untried.Len() > 0 && !untriedMustWait:
		return choice{s.untried.list[0], &s.untried, retryReady || probeReady}, true, now
	case probeIsOwed || (probeReady && !retryReady):
		return choice{entry: (*probeURL.probeCandidates())[0]}, true, now
	case retryReady:
		return choice{entry: s.retries.list[0], from: &s.retries}, true, now
	default:
		return choice{}, false, min(retryAt, probeAt)
	}
}

// remove takes the chosen entry out of the scheduler, without counting a slot as used.
func (s *scheduler) remove(c choice) {
	if !c.isProbe() {
		heap.Pop(c.from)
		return
	}
	candidates := s.failing[c.urlHash].probeCandidates()
	*candidates = (*candidates)[1:]
	s.parked--
}

// takeForAttempt takes the chosen entry out of the scheduler, and notes what the slot was used for.
func (s *scheduler) takeForAttempt(c choice) {
	s.remove(c)
	s.slotsSinceProbe++
	if c.isHigh && !c.isProbe() {
		s.highInARow++
		return
	}
	s.retriesHaveNextSlot, s.highInARow = c.passedOverRetries, 0
	if c.isProbe() {
		s.slotsSinceProbe, s.failing[c.urlHash].probeInFlight = 0, true
	}
}

// firstRetryDue returns when the first retry that is not parked falls due, or never.
func (s *scheduler) firstRetryDue() unixMS {
	return min(s.retries.firstDue(), s.highRetries.firstDue())
}

// oldestAccepted returns when the longest-waiting untried webhook was accepted, or never.
func (s *scheduler) oldestAccepted() unixMS {
	oldest := min(s.untried.firstDue(), s.highUntried.firstDue())
	if s.parked > 0 {
		for _, url := range s.failing {
			if len(url.untried) > 0 {
				oldest = min(oldest, url.untried[0].due)
			}
		}
	}
	return oldest
}

// collectOverdue moves every entry whose deadline has come to overdue.
func (s *scheduler) collectOverdue(now unixMS) {
	searchedRecently := now >= s.lastOverdueSearch && now < s.lastOverdueSearch.add(overdueSearchInterval)
	if now < s.earliestDeadline || searchedRecently {
		return
	}
	s.earliestDeadline, s.lastOverdueSearch = never, now
	s.deleteWaiting(func(e entry) bool {
		if e.deadline() <= now {
			s.overdue = append(s.overdue, e)
			return true
		}
		s.earliestDeadline = min(s.earliestDeadline, e.deadline())
		return false
	})
}

// forget takes out the entry of a webhook that is no longer stored, wherever it is.
func (s *scheduler) forget(gone entry) {
	same := func(e entry) bool { return e.seq == gone.seq && e.isRetry == gone.isRetry }
	s.deleteWaiting(same)
	s.overdue = slices.DeleteFunc(s.overdue, same)
}

// deleteWaiting visits every entry that is not overdue, and deletes those that the function picks.
func (s *scheduler) deleteWaiting(pick func(entry) bool) {
	for _, waiting := range []*entryHeap{&s.untried, &s.retries, &s.highUntried, &s.highRetries} {
		waiting.list = slices.DeleteFunc(waiting.list, pick)
		heap.Init(waiting)
	}
	s.parked = 0
	for _, url := range s.failing {
		url.untried, url.retries = slices.DeleteFunc(url.untried, pick), slices.DeleteFunc(url.retries, pick)
		s.parked += len(url.untried) + len(url.retries)
	}
}

// entryHeap implements [heap.Interface]. Its first entry is before all the others.
type entryHeap struct {
	list   []entry
	before func(a, b entry) bool
}

// firstDue returns when the first entry is due, or never if there is none.
func (h *entryHeap) firstDue() unixMS {
	if len(h.list) == 0 {
		return never
	}
	return h.list[0].due
}

func (h *entryHeap) Len() int           { return len(h.list) }
func (h *entryHeap) Less(i, j int) bool { return h.before(h.list[i], h.list[j]) }
func (h *entryHeap) Swap(i, j int)      { h.list[i], h.list[j] = h.list[j], h.list[i] }
func (h *entryHeap) Push(e any)         { h.list = append(h.list, e.(entry)) }

func (h *entryHeap) Pop() any {
	last := h.list[len(h.list)-1]
	h.list = h.list[:len(h.list)-1]
	return last
}
