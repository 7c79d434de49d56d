package alerts

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// slotsPerWindow is how many slots of time a window is cut into. An amount leaves the window
	// together with its slot, which is up to 30 s early in an hour and never late. So a total is never too high.
	slotsPerWindow = 120
	// maxSubjects is how many subjects one alert keeps sums for. One more drops half of them; see evict.
	maxSubjects = 1 << 16
	// A total must stay at or below its threshold for 1/resolveDivisor of the window, which is 5 minutes
	// of an hour, before its alert resolves. Otherwise one that hovers there would page again and again.
	resolveDivisor = 12
)

// windowSums adds up amounts for each subject over a sliding window. With each sum it keeps a
// detail of type D, for the detector's own use.
type windowSums[D any] struct {
	window time.Duration
	// forgetAfter is how long a subject is remembered after its latest amount.
	forgetAfter time.Duration
	threshold   int64
	// capacity is maxSubjects, except in tests.
	capacity int
	overflow
	bySubject map[string]*subjectSum[D]
	// candidates has the sums that were above the threshold when they were last added to, so that
	// a round need not look at all the others.
	candidates map[string]*subjectSum[D]
}

type subjectSum[D any] struct {
	slots []slot // the oldest first
	// total is the sum of slots, some of which may have expired. Read it through [windowSums.total].
	total int64
	// latest is the time of the newest amount, and tenant is that of the last one added.
	latest time.Time
	tenant string
	detail D
}

// slot is the amount of one slot of time. Slots are numbered from the Unix epoch.
type slot struct{ number, amount int64 }

func newWindowSums[D any](window time.Duration, threshold int64) *windowSums[D] {
	return &windowSums[D]{
		window: window, forgetAfter: window, threshold: threshold, capacity: maxSubjects,
		bySubject: map[string]*subjectSum[D]{}, candidates: map[string]*subjectSum[D]{},
	}
}

func (w *windowSums[D]) slotNumber(at time.Time) int64 {
	return at.UnixNano() / int64(w.window/slotsPerWindow)
}

// add counts an amount at a time that is no later than now. The times may come out of order, since
// the events of several replicas interleave.
func (w *windowSums[D]) add(subject, tenant string, amount int64, at, now time.Time) *subjectSum[D] {
	sum := w.bySubject[subject]
	if sum == nil {
		if len(w.bySubject) >= w.capacity {
			w.evict(now)
		}
		sum = new(subjectSum[D])
		w.bySubject[subject] = sum
	}
	number := w.slotNumber(at)
	place, found := slices.BinarySearchFunc(sum.slots, number, func(s slot, wanted int64) int { return cmp.Compare(s.number, wanted) })
	if !found {
		sum.slots = slices.Insert(sum.slots, place, slot{number: number})
	}
	sum.slots[place].amount += amount
	sum.total += amount
	sum.tenant = tenant
	if at.After(sum.latest) {
		sum.latest = at
	}
	if w.total(sum, now) > w.threshold {
		w.candidates[subject] = sum
	}
	return sum
}

// total drops a sum's expired slots, and returns its total over the window that ends now.
func (w *windowSums[D]) total(sum *subjectSum[D], now time.Time) int64 {
	lastExpired, expired := w.slotNumber(now.Add(-w.window)), 0
	for ; expired < len(sum.slots) && sum.slots[expired].number <= lastExpired; expired++ {
		sum.total -= sum.slots[expired].amount
	}
	sum.slots = slices.Delete(sum.slots, 0, expired)
	return sum.total
}

// aboveThreshold returns the sums whose total is above the threshold, by subject.
func (w *windowSums[D]) aboveThreshold(now time.Time) map[string]*subjectSum[D] {
	maps.DeleteFunc(w.candidates, func(_ string, sum *subjectSum[D]) bool { return w.total(sum, now) <= w.threshold })
	return w.candidates
}

// mayResolve implements that method of [detector] for every detector that embeds a windowSums.
func (w *windowSums[D]) mayResolve(_ string, belowFor, _ time.Duration) bool {
	return belowFor >= w.window/resolveDivisor
}

func (w *windowSums[D]) forgetIdle(now time.Time) {
	for subject, sum := range w.bySubject {
		if now.Sub(sum.latest) > w.forgetAfter {
			w.forget(subject)
		}
	}
}

// evict makes room by forgetting half of the subjects. It keeps the quarter with the highest totals,
// so that no number of small totals hides a large one. It shares another quarter evenly among the
// tenants, so that one tenant's many subjects do not push out another's few.
func (w *windowSums[D]) evict(now time.Time) {
	type ranked struct {
		subject, tenant string
		total           int64
		// rankInTenant is 0 for a tenant's highest total, 1 for its next, and so on.
		rankInTenant int
	}
	all := make([]ranked, 0, len(w.bySubject))
	for subject, sum := range w.bySubject {
		all = append(all, ranked{subject: subject, tenant: sum.tenant, total: w.total(sum, now)})
	}
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Compare(b.total, a.total) })

	held := newAllowance(w.capacity)
	for i := range all {
		all[i].rankInTenant = held.byTenant[all[i].tenant]
		held.take(all[i].tenant)
	}
	w.overflow = overflow{happened: true, tenant: held.largest}

	quarter := len(all) / 4
	rest := all[quarter:]
	slices.SortFunc(rest, func(a, b ranked) int {
		return cmp.Or(cmp.Compare(a.rankInTenant, b.rankInTenant), cmp.Compare(b.total, a.total))
	})
	for _, dropped := range rest[quarter:] {
		w.forget(dropped.subject)
	}
}

func (w *windowSums[D]) forget(subject string) {
	delete(w.bySubject, subject)
	delete(w.candidates, subject)
}
