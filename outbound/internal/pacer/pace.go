package pacer

import (
	"time"

	"github.com/weir/weir/internal/policy"
)

// pace is a rate as the gaps between starts.
//
// No half-open window holds more starts than the rate allows: Count gaps add up to the window plus a
// margin, so that a receiver which counts arrivals agrees despite some jitter on the way. At 100 a
// minute the gap is 600.2 ms; at 80 a second it is 12.8 ms.
type pace struct {
	gap time.Duration
	// catchUp is how much of a late start the next gap may make up. Timers fire about a millisecond
	// late, which would otherwise cost a fast bucket much of its rate. The gap has paid for it.
	catchUp time.Duration
}

// paceOf needs a rate that is not paused.
func paceOf(rate policy.Limit) pace {
	const fast, maxCatchUp, maxMargin = 100 * time.Millisecond, 5 * time.Millisecond, 20 * time.Millisecond
	var p pace
	count := time.Duration(rate.Count)
	if rate.Window/count < fast {
		p.catchUp = min(rate.Window/100, maxCatchUp)
	}
	p.gap = (rate.Window + p.catchUp + min(rate.Window/50, maxMargin) + count - 1) / count
	return p
}

// slot is the earliest start after one that counted as made at last.
func (p pace) slot(last time.Time) time.Time { return last.Add(p.gap) }

// counted is when a start counts as made: at its slot if it was only a little late.
func (p pace) counted(slot, start time.Time) time.Time {
	return start.Add(-min(max(start.Sub(slot), 0), p.catchUp))
}
