package pacer

import (
	"container/heap"
	"maps"
	"time"
)

// This file is the part of the scheduler that deals with a URL which keeps failing. Sending to such a
// URL would use up the bucket's slots and each webhook's attempts for nothing. So its webhooks are
// parked: they wait in lists of their own while the bucket's other URLs go ahead. Now and then one of
// them is sent as a probe, and when an attempt succeeds, or fails in a way that is not the URL's
// fault, they all return in their old order.
//
// Parking happens only in memory. The webhooks stay where they are stored, so it costs no write, and
// a bucket that is started afresh simply learns again which URLs are failing.

const (
	// failuresToPark is how many attempts at a URL must fail in a row before its webhooks are parked.
	failuresToPark = 5
	// maxFailingURLs is how many failing URLs a bucket tracks. Webhooks to further ones are retried, but not parked.
	maxFailingURLs = 1024
	// firstProbePause is the first pause between probes if the policy has no retry pauses.
	// longestProbePause caps the pause under any policy.
	firstProbePause, longestProbePause = 5 * time.Second, time.Minute
	// Once a failing URL has probeWithRetriesAt retries parked, Weir probes with one of them and not
	// with a new webhook, so that new ones keep all their attempts.
	probeWithRetriesAt = 100
	// maxRetryAfterParking is the longest that one Retry-After header parks a URL's other webhooks.
	maxRetryAfterParking = time.Hour
	// maxParkedTime is how long a webhook waits for its URL to recover before it becomes a dead letter.
	maxParkedTime = 24 * time.Hour
)

// failingURL is a URL whose latest attempt failed.
type failingURL struct {
	failuresInARow int
	// host and lastError are for telling operators why its webhooks are parked.
	host, lastError string
	// isParked means that only probes are sent to it: one at a time, and none before nextProbeAt.
	isParked, probeInFlight bool
	nextProbeAt             unixMS
	probePause              time.Duration
	// retryAfterEnds is the end of the wait that the receiver has asked for, if it has.
	retryAfterEnds unixMS

	// untried and retries are its parked webhooks, in order.
	untried, retries []entry
}

// probeCandidates returns the list whose first entry is the next probe. An untried webhook is the better
// probe: the fault may lie in the webhooks that failed, and trying those again would keep a healthy URL parked.
func (u *failingURL) probeCandidates() *[]entry {
	if len(u.untried) > 0 && len(u.retries) < probeWithRetriesAt {
		return &u.untried
	}
	return &u.retries
}

// recordOutcome parks or unparks a URL according to how an attempt ended. The pause between probes
// starts at the first of the policy's retry pauses and doubles, up to the last of them or a minute.
func (s *scheduler) recordOutcome(attempt finishedAttempt, retryPauses []time.Duration, now unixMS) {
	url := s.failing[attempt.urlHash]
	if url != nil && attempt.wasProbe {
		url.probeInFlight = false
	}
	if !attempt.URLFailed {
		if url != nil && url.retryAfterEnds <= now {
			s.unpark(attempt.urlHash, now)
		}
		return
	}
	url = s.trackFailingURL(attempt.urlHash)
	if url == nil {
		return
	}
	shortest, longest := firstProbePause, longestProbePause
	if len(retryPauses) > 0 {
		shortest, longest = retryPauses[0], min(retryPauses[len(retryPauses)-1], longestProbePause)
	}
	url.failuresInARow++
	url.host, url.lastError = attempt.Host, attempt.Error
	// Attempts that were in flight when the URL was parked fail too, but only a failed probe doubles the pause.
	if url.failuresInARow >= failuresToPark && (attempt.wasProbe || url.probePause == 0) {
		url.probePause = min(max(2*url.probePause, shortest), longest)
		url.isParked, url.nextProbeAt = true, now.add(url.probePause)
	}
	if attempt.URLRetryAfter > 0 {
		url.isParked = true
		url.retryAfterEnds = max(url.retryAfterEnds, now.add(min(attempt.URLRetryAfter, maxRetryAfterParking)))
	}
	url.nextProbeAt = max(url.nextProbeAt, url.retryAfterEnds)
}

// trackFailingURL returns the record of a URL, which it adds if need be, or nil if there is no room.
// To make room it forgets the URLs that have nothing parked.
func (s *scheduler) trackFailingURL(urlHash uint64) *failingURL {
	if s.failing[urlHash] == nil && len(s.failing) >= maxFailingURLs {
		maps.DeleteFunc(s.failing, func(_ uint64, url *failingURL) bool { return len(*url.probeCandidates()) == 0 })
	}
	if s.failing[urlHash] == nil && len(s.failing) < maxFailingURLs {
		s.failing[urlHash] = new(failingURL)
	}
	return s.failing[urlHash]
}

// unpark forgets that a URL was failing, and returns its webhooks to their places among the others.
func (s *scheduler) unpark(urlHash uint64, now unixMS) {
	url := s.failing[urlHash]
	delete(s.failing, urlHash)
	s.parked -= len(url.untried) + len(url.retries)
	for _, e := range url.untried {
		e.parkedAt = 0
		s.add(e, now)
	}
	for _, e := range url.retries {
		s.postpone(e, e.due)
	}
}

// parkFront parks the entries at the front of a heap for as long as their URL is parked and they are
// due by the given time. So a webhook is parked only when it would otherwise have been chosen.
func (s *scheduler) parkFront(waiting *entryHeap, dueBy, now unixMS) {
	for waiting.Len() > 0 && waiting.list[0].due <= dueBy {
		e := waiting.list[0]
		url := s.failing[e.urlHash]
		if url == nil || !url.isParked {
			return
		}
		heap.Pop(waiting)
		e.parkedAt = now
		if untried, _ := s.heapsFor(e); waiting == untried {
			url.untried = append(url.untried, e)
		} else {
			url.retries = append(url.retries, e)
		}
		s.parked++
		s.earliestDeadline = min(s.earliestDeadline, e.deadline())
	}
}

// nextProbe returns the URL that is to be probed first and the time for it, or nil and never.
func (s *scheduler) nextProbe() (next *failingURL, at unixMS) {
	if s.parked == 0 {
		return nil, never
	}
	at = never
	for _, url := range s.failing {
		if !url.probeInFlight && url.nextProbeAt < at && len(*url.probeCandidates()) > 0 {
			next, at = url, url.nextProbeAt
		}
	}
	return next, at
}

// waitsForRetryAfter says whether some receiver has asked for a wait that is not yet over.
func (s *scheduler) waitsForRetryAfter(now unixMS) bool {
	for _, url := range s.failing {
		if url.retryAfterEnds > now {
			return true
		}
	}
	return false
}
