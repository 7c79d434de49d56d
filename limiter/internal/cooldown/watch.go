package cooldown

import (
	"slices"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/fair"
)

var graceMS = policy.CooldownGrace.Milliseconds()

const (
	// roundingMS is how much later than the exact wait a Retry-After header, in whole seconds, can end.
	roundingMS = 1000
	// tallySlices is into how many parts a window is cut to count the calls that came too early.
	tallySlices = 16
)

// Refusals is some refusals of one counter that came at about the same time. Times are Unix milliseconds.
type Refusals struct {
	Counter string `json:"counter"`
	// Owner is whose share of the table the counter takes.
	Owner    string `json:"owner,omitempty"`
	WindowMS int64  `json:"window_ms"`
	// At is when the first of them was refused, and RetryAt is when its wait ends.
	At      int64 `json:"at"`
	RetryAt int64 `json:"retry_at"`
	Count   int64 `json:"count"`
}

// watch tells the refusals of a caller that ignores its waits from those of one that honours them.
//
// Weir cannot tell a caller's parallel workers apart, but it can count them. The refusals up to the end
// of one wait are a round. A worker that honours its wait is refused at most once in a round, so an honest
// caller never has more refusals in a round than it has workers. The watch believes in as many workers as
// are refused in the first moments of a round, or come back just when they were told to. Every refusal
// beyond that number came too early.
type watch struct {
	// The present round began with a refusal at began, and has had so many refusals. It ends at retryAt.
	began, retryAt, refused int64
	// The round before had refusedBefore refusals, whose workers may come back until expectedUntil.
	refusedBefore, expectedUntil int64
	workers                      int64
	// early counts the calls that came too early, oldest first.
	early    []tally
	windowMS int64

	owner fair.Owner
	// caller is nil until this replica has refused the counter itself.
	caller *caller
}

type tally struct{ at, count int64 }

// add takes note of refusals, and returns how many calls have come too early within the window.
func (w *watch) add(r *Refusals) int64 {
	w.windowMS = r.WindowMS
	switch {
	case w.isOver(r):
		w.refusedBefore, w.expectedUntil = w.refused, w.retryAt+roundingMS+graceMS
		w.began, w.retryAt, w.refused = r.At, r.RetryAt, 0
	case r.At < w.began && r.RetryAt <= w.began+graceMS && r.RetryAt < w.retryAt-graceMS:
		// This is late news, from another replica, of the round before.
		w.refusedBefore += r.Count
		return 0
	default:
		w.began, w.retryAt = min(w.began, r.At), min(w.retryAt, r.RetryAt)
	}
	w.refused += r.Count
	if r.At < w.began+graceMS {
		w.workers = max(w.workers, w.refused)
	}
	if r.At < w.expectedUntil {
		w.workers = max(w.workers, w.backOnTime())
	}
	return w.countEarly(r.At, min(r.Count, w.refused-w.workers))
}

// backOnTime is how many workers have been seen since the last wait ended. The first to come back was admitted,
// which is how the wait ended. The others were refused again, and are no more than were told to wait.
func (w *watch) backOnTime() int64 {
	const admitted = 1
	return admitted + min(w.refused, w.refusedBefore)
}

// isOver says whether the refusals belong to a new round. By the clock of another replica, a round can
// begin a little before the last one ends. It is then known by its later wait.
func (w *watch) isOver(r *Refusals) bool {
	return r.At >= w.retryAt || (r.At >= w.retryAt-graceMS && r.RetryAt > w.retryAt+graceMS)
}

// countEarly adds calls that came too early, and returns the total of the last window. Calls in one
// slice of the window share the time of the first, which errs on the caller's side.
func (w *watch) countEarly(at, count int64) (total int64) {
	if count <= 0 {
		return 0
	}
	w.early = slices.DeleteFunc(w.early, func(t tally) bool { return t.at+w.windowMS <= at })
	if last := len(w.early) - 1; last >= 0 && at-w.early[last].at <= w.windowMS/tallySlices {
		w.early[last].count += count
	} else {
		w.early = append(w.early, tally{at, count})
	}
	for _, t := range w.early {
		total += t.count
	}
	return total
}

// expiresAt is when nothing that the watch knows matters any more.
func (w *watch) expiresAt() int64 {
	return w.retryAt + w.windowMS + roundingMS + graceMS
}
