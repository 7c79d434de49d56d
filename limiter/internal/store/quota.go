package store

import (
	"math/bits"

	"github.com/weir/weir/internal/calendar"
)

// Algorithm is how a counter counts. The Lua scripts have the same numbers.
type Algorithm uint8

// The algorithms.
const (
	FixedWindow Algorithm = iota + 1
	SlidingWindow
	SlidingLog
	TokenBucket
	LeakyBucket
	Leases
)

// Quota is what a counter is held to. It is not stored with the counter, so changing a limit keeps
// what was used.
type Quota struct {
	Algorithm Algorithm
	// A Shadow gate is judged and charged as if it were enforced, but never refuses the operation.
	Shadow bool
	// Metered says that what the gate admits is billed.
	Metered bool
	// Limit is the amount allowed in each WindowMS. For leases, WindowMS is how long one lasts.
	Limit, WindowMS int64
	// Capacity is the most that the counter holds: the limit, a token bucket's burst, or one more
	// than a leaky bucket's queue.
	Capacity int64
	// BlockMS is how long the gate goes on refusing once it has refused.
	BlockMS int64
	// MaxWaitMS, if set, makes a bucket give turns up to that far ahead. A leaky bucket's Capacity is then its limit.
	MaxWaitMS int64
	// Calendar makes fixed windows follow days or months.
	Calendar calendar.Calendar
}

// WindowAt returns the window that holds a moment. Its start is in the window, and its end is not.
func (q *Quota) WindowAt(now int64) (start, end int64) {
	if q.Calendar.Zone != nil {
		return q.Calendar.WindowAt(now)
	}
	start = now - now%q.WindowMS
	return start, start + q.WindowMS
}

// SpareLifetimeMS is how long a counter is kept past the end of its window, in case that end moves. A
// new cycle day can put it off by up to one window, and the tenant may make no call before the old end.
func (q *Quota) SpareLifetimeMS() int64 {
	const longestMonthMS = 31*24*60*60*1000 + 60*60*1000 // The hour is for daylight saving.
	if q.Calendar.Cycle == nil {
		return 0
	}
	return int64(q.Calendar.Months) * longestMonthMS
}

// UnlimitedCapacity is the capacity of a gate that only counts. No real use comes near it.
const UnlimitedCapacity = maxValue / 2

// maxValue caps amounts and waits, so that they fit the 6 bytes that Redis stores and stay exact in
// Lua's floating-point numbers.
const maxValue = 1 << 47

// mulDiv divides a × b by c without overflow. The quotient is capped at maxValue.
func mulDiv(a, b, c int64) (quotient, remainder int64) {
	high, low := bits.Mul64(uint64(a), uint64(b))
	if high >= uint64(c) {
		return maxValue, 0
	}
	q, r := bits.Div64(high, low, uint64(c))
	if q >= maxValue {
		return maxValue, 0
	}
	return int64(q), int64(r)
}
