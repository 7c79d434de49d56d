package alerts

import (
	"maps"
	"slices"
	"time"
)

const (
	// slotsPerWindow is how finely time is cut. An amount leaves with its slot, so up to 30 s early
	// in an hour, and never late: a total is never too high.
	slotsPerWindow = 120
	// maxRows is how many subjects a table follows. One more drops the half with the lowest totals.
	maxRows = 1 << 16
)

// table sums amounts by subject over a sliding window, and keeps a detail of type D for each.
type table[D any] struct {
	window time.Duration
	// keep is how long a subject is remembered after its latest amount.
	keep  time.Duration
	above int64
	rows  map[string]*row[D]
	// hot has every row that is above the threshold, so that finding those needs no full scan.
	hot map[string]*row[D]
}

type row[D any] struct {
	slots  []slot // in order of time
	total  int64
	latest time.Time
	detail D
}

type slot struct{ index, amount int64 }

func newTable[D any](window time.Duration, above int64) *table[D] {
	return &table[D]{window: window, keep: window, above: above, rows: map[string]*row[D]{}, hot: map[string]*row[D]{}}
}

func (t *table[D]) slotAt(at time.Time) int64 { return at.UnixNano() / int64(t.window/slotsPerWindow) }

// add counts an amount at a time, which may be earlier than that of the last but not later than now.
func (t *table[D]) add(subject string, amount int64, at, now time.Time) *row[D] {
	r := t.rows[subject]
	if r == nil {
		if len(t.rows) >= maxRows {
			t.evict(now)
		}
		r = new(row[D])
		t.rows[subject] = r
	}
	index, place := t.slotAt(at), len(r.slots)
	for place > 0 && r.slots[place-1].index > index {
		place--
	}
	if place > 0 && r.slots[place-1].index == index {
		r.slots[place-1].amount += amount
	} else {
		r.slots = slices.Insert(r.slots, place, slot{index, amount})
	}
	if r.total += amount; at.After(r.latest) {
		r.latest = at
	}
	if t.total(r, now) > t.above {
		t.hot[subject] = r
	}
	return r
}

// total is a row's sum over the window that ends now.
func (t *table[D]) total(r *row[D], now time.Time) int64 {
	gone, expired := t.slotAt(now.Add(-t.window)), 0
	for ; expired < len(r.slots) && r.slots[expired].index <= gone; expired++ {
		r.total -= r.slots[expired].amount
	}
	r.slots = slices.Delete(r.slots, 0, expired)
	return r.total
}

// over has the rows whose total is above the threshold.
func (t *table[D]) over(now time.Time) map[string]*row[D] {
	maps.DeleteFunc(t.hot, func(_ string, r *row[D]) bool { return t.total(r, now) <= t.above })
	return t.hot
}

// A count must stay down for this part of its window, 5 minutes of an hour, before its alert
// resolves. Otherwise one that hovers at the threshold would page again and again.
const calmPart = 12

func (t *table[D]) cleared(calm, _ time.Duration) bool { return calm >= t.window/calmPart }

func (t *table[D]) sweep(now time.Time) {
	for subject, r := range t.rows {
		if now.Sub(r.latest) > t.keep {
			t.drop(subject)
		}
	}
}

// evict keeps the heavy subjects, which are the ones that matter, however many light ones pass.
func (t *table[D]) evict(now time.Time) {
	totals := make([]int64, 0, len(t.rows))
	for _, r := range t.rows {
		totals = append(totals, t.total(r, now))
	}
	slices.Sort(totals)
	median := totals[len(totals)/2]
	lighter, _ := slices.BinarySearch(totals, median)
	ties := len(totals)/2 - lighter
	for subject, r := range t.rows {
		if r.total == median {
			ties--
		}
		if r.total < median || (r.total == median && ties >= 0) {
			t.drop(subject)
		}
	}
}

func (t *table[D]) drop(subject string) {
	delete(t.rows, subject)
	delete(t.hot, subject)
}

// keepBest adds an item to a sorted list of at most so many.
func keepBest[T any](best []T, item T, most int, order func(a, b T) int) []T {
	if len(best) == most {
		if order(item, best[most-1]) >= 0 {
			return best
		}
		best = best[:most-1]
	}
	place, _ := slices.BinarySearchFunc(best, item, order)
	return slices.Insert(best, place, item)
}
