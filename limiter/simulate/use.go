package simulate

import (
	"hash/maphash"
	"maps"
	"math"
	"slices"
	"time"
)

const (
	// The percentiles keep five leading digits, so amounts below this are exact, and the number of distinct ones is bounded.
	exactBelow = 100_000
	// maxAmount keeps the sum of a window from overflowing.
	maxAmount = 1 << 62
)

var counterSeed = maphash.MakeSeed()

// use sums up how much each of a rule's counters is asked for in each window. It keeps the counters of
// the windows that are still open, and of the others only how many had each amount.
type use struct {
	// open holds each counter's amount, by the end of its window in Unix milliseconds. There are several
	// ends only if tenants' months begin on different days.
	// A counter is known by a hash of 64 bits, which takes less memory than its key and is found sooner.
	open map[int64]map[uint64]int64
	// closed counts the past windows by their amount.
	closed  map[int64]int64
	windows int64
	most    int64
}

// add ignores an amount for a window that has ended.
func (u *use) add(counter string, amount int64, windowEnd, now time.Time) {
	if !windowEnd.After(now) {
		return
	}
	end := windowEnd.UnixMilli()
	amounts := u.open[end]
	if amounts == nil {
		if u.open == nil {
			u.open, u.closed = map[int64]map[uint64]int64{}, map[int64]int64{}
		}
		before := u.windows
		u.closeUntil(now.UnixMilli())
		amounts = make(map[uint64]int64, u.windows-before) // About as many counters will be in it as in the last.
		u.open[end] = amounts
	}
	hash := maphash.String(counterSeed, counter)
	amounts[hash] = min(max(amounts[hash]+amount, 0), maxAmount)
}

func (u *use) closeUntil(now int64) {
	for end, amounts := range u.open {
		if end > now {
			continue
		}
		for _, amount := range amounts {
			step := int64(1)
			for amount/step >= exactBelow {
				step *= 10
			}
			u.closed[amount/step*step]++
			u.windows, u.most = u.windows+1, max(u.most, amount)
		}
		delete(u.open, end)
	}
}

// report closes every window. It returns nil if there was none.
func (u *use) report() *Use {
	u.closeUntil(math.MaxInt64)
	if u.windows == 0 {
		return nil
	}
	return &Use{Windows: u.windows, Median: u.percentile(50), P99: u.percentile(99), Most: u.most}
}

// percentile is the least amount that this many percent of the windows stayed within.
func (u *use) percentile(percent int64) int64 {
	var within int64
	for _, amount := range slices.Sorted(maps.Keys(u.closed)) {
		if within += u.closed[amount]; within*100 >= u.windows*percent {
			return amount
		}
	}
	return u.most
}
