package pacer

import (
	"time"

	"github.com/weir/weir/internal/policy"
)

const (
	// A bucket whose gap is under shortGap catches up by at most maxFastCatchUp, and a slow one by at most maxSlowCatchUp.
	shortGap       = 100 * time.Millisecond
	maxFastCatchUp = 5 * time.Millisecond
	maxSlowCatchUp = 300 * time.Millisecond
	// maxMargin is the most that is added to a window for the network's sake.
	maxMargin = 20 * time.Millisecond
)

// pace is a rate expressed as the gap between two starts.
//
// No window ever holds more starts than the rate allows. The gaps of one window add up to slightly
// more than the window, so that a receiver which counts arrivals agrees even if the network bunches
// them a little. At 100 a minute the gap is 600.2 ms, and at 80 a second it is 12.8 ms.
type pace struct {
	gap time.Duration
	// catchUp is how much shorter a gap may be after a late start. The gaps of a window are longer by this
	// much in all, so catching up never breaks the rate, and lateness costs once in a window and not at every start.
	catchUp time.Duration
}

// paceOf returns the pace of a rate, whose count must be above zero.
func paceOf(rate policy.Limit) pace {
	count := time.Duration(rate.Count)
	withCatchUp := func(catchUp time.Duration) pace {
		allGaps := rate.Window + catchUp + min(rate.Window/50, maxMargin)
		return pace{gap: (allGaps + count - 1) / count, catchUp: catchUp} // The gap is rounded up.
	}
	switch plain := withCatchUp(0); {
	case rate.Window/count < shortGap:
		// Timers fire about a millisecond late, which is much of such a gap.
		return withCatchUp(min(rate.Window/100, maxFastCatchUp))
	case plain.slow() && count > 1:
		// A worker can run many thousands of slow buckets, and those whose slots coincide make each other late.
		return withCatchUp(min(rate.Window/200, maxSlowCatchUp))
	default:
		return plain
	}
}

// slotAfter returns the earliest moment for the start that follows the given one.
func (p pace) slotAfter(lastStart time.Time) time.Time { return lastStart.Add(p.gap) }

// countedStart returns the time from which the next gap is measured. A start that was late by no more
// than catchUp counts as made at its slot.
func (p pace) countedStart(slot, start time.Time) time.Time {
	return start.Add(-min(max(start.Sub(slot), 0), p.catchUp))
}

// readAfter returns until when a bucket puts off reading its next webhook while an attempt is running.
//
// To find a tenant's next webhook, JetStream has to pass all those of other tenants that lie in between. It does
// that several times faster once the tenant's earlier one is deleted. A fast bucket has no time to wait for that.
func (p pace) readAfter(lastStart time.Time) time.Time {
	if p.gap < shortGap {
		return lastStart
	}
	return lastStart.Add(min(p.gap/4, time.Second))
}
