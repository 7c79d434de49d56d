package pacer

import (
	"container/heap"
	"maps"
	"net/http"
	"time"

	"github.com/weir/weir/outbound/internal/deliver"
)

const (
	// parkAfter failures in a row, a URL's webhooks are parked.
	parkAfter = 5
	// maxFailing URLs are followed in one bucket. Further ones are retried, but not parked.
	maxFailing = 1024
	maxRest    = time.Minute
	// maxProbed retries parked for one URL, its probes make no more out of first attempts.
	maxProbed = 100
	// maxHold is how long one Retry-After can hold back a URL's other webhooks.
	maxHold = time.Hour
)

// endpoint is a URL whose last attempt failed. Parking costs no write: its webhooks stay where they
// are stored, which also keeps their order across a restart.
type endpoint struct {
	failures int
	// shut means that only probes go out: one at a time, and not before probeAt.
	shut, probing bool
	probeAt       instant
	heldUntil     instant
	rest          time.Duration

	first, retries []entry
}

// waiting is the list that the next probe comes from. An untried webhook is the better probe: the fault
// may lie in those that failed, and trying them again would keep a healthy URL shut.
func (e *endpoint) waiting() *[]entry {
	if len(e.first) > 0 && len(e.retries) < maxProbed {
		return &e.first
	}
	return &e.retries
}

// health is what an attempt showed about its URL.
type health struct {
	url    uint64
	probe  bool
	failed bool
	// hold is how long the receiver asked to be left alone.
	hold  time.Duration
	ended instant
}

// faultsURL says whether a failed attempt counts against its URL, and not only against its webhook.
func faultsURL(status int, reason string) bool {
	switch status {
	case http.StatusConflict, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity:
		return false
	default:
		return reason != deliver.FinalStatus && reason != deliver.Forbidden
	}
}

// learn parks or releases a URL's webhooks. The rest between probes starts at the schedule's first
// pause and doubles, up to its last pause or a minute.
func (l *line) learn(h health, schedule []time.Duration, now instant) {
	url := l.failing[h.url]
	if url != nil && h.probe {
		url.probing = false
	}
	if !h.failed {
		if url != nil && url.heldUntil <= now {
			l.release(h.url, now)
		}
		return
	}
	if url == nil {
		if url = l.follow(h.url); url == nil {
			return
		}
	}
	shortest, longest := 5*time.Second, maxRest
	if len(schedule) > 0 {
		shortest, longest = schedule[0], min(schedule[len(schedule)-1], maxRest)
	}
	if url.failures++; url.failures >= parkAfter && (h.probe || url.rest == 0) {
		url.rest = min(max(2*url.rest, shortest), longest)
		url.shut, url.probeAt = true, now.add(url.rest)
	}
	if h.hold > 0 {
		url.shut, url.heldUntil = true, max(url.heldUntil, now.add(min(h.hold, maxHold)))
	}
	url.probeAt = max(url.probeAt, url.heldUntil)
}

// follow returns nil if there is no room for another URL.
func (l *line) follow(hash uint64) *endpoint {
	if len(l.failing) >= maxFailing {
		maps.DeleteFunc(l.failing, func(_ uint64, url *endpoint) bool { return len(*url.waiting()) == 0 })
	}
	if len(l.failing) < maxFailing {
		l.failing[hash] = new(endpoint)
	}
	return l.failing[hash]
}

func (l *line) release(hash uint64, now instant) {
	url := l.failing[hash]
	delete(l.failing, hash)
	l.parked -= len(url.first) + len(url.retries)
	for _, e := range url.first {
		e.parkedAt = 0
		l.add(e, now)
	}
	for _, e := range url.retries {
		l.postpone(e, e.due)
	}
}

// parkFront parks entries until the front of the heap may go, or is not due by the given time.
func (l *line) parkFront(waiting *entries, dueBy, now instant) {
	for waiting.Len() > 0 && waiting.list[0].due <= dueBy {
		e := waiting.list[0]
		url := l.failing[e.url]
		if url == nil || !url.shut {
			return
		}
		heap.Pop(waiting)
		if e.parkedAt = now; waiting == &l.first {
			url.first = append(url.first, e)
		} else {
			url.retries = append(url.retries, e)
		}
		l.parked++
		l.soonest = min(l.soonest, e.deadline())
	}
}

// nextProbe is the URL that is probed next, and when.
func (l *line) nextProbe() (next *endpoint, at instant) {
	if at = never; l.parked == 0 {
		return nil, at
	}
	for _, url := range l.failing {
		if !url.probing && url.probeAt < at && len(*url.waiting()) > 0 {
			next, at = url, url.probeAt
		}
	}
	return next, at
}

// held says whether a receiver's Retry-After is still running.
func (l *line) held(now instant) bool {
	for _, url := range l.failing {
		if url.heldUntil > now {
			return true
		}
	}
	return false
}
