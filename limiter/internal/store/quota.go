package store

import (
	"math/bits"
	"time"
)

// Algorithm is how a counter counts. The Lua script knows these numbers.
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

// Quota is what a counter is held to. It is no part of the stored state, so changing it keeps what was used.
type Quota struct {
	Algorithm Algorithm
	// A Shadow gate is judged and charged as if it were enforced, but never refuses the operation.
	Shadow bool
	// Limit is the amount per Window. For leases, Window is how long one lasts.
	Limit, Window int64
	// Capacity is the most that the counter holds: the limit, a token bucket's burst, or one more
	// than a leaky bucket's queue.
	Capacity int64
	// Block is how long a refusal keeps the gate shut.
	Block int64
	// Calendar makes fixed windows follow days or months.
	Calendar Calendar
}

// Calendar is a window of so many Days or Months in a Zone. Its zero value is no calendar.
type Calendar struct {
	Zone         *time.Location
	Days, Months int32
}

// WindowAt is the window around a time: start is in it, and end is not.
func (q *Quota) WindowAt(now int64) (start, end int64) {
	if q.Calendar.Zone == nil {
		start = now - now%q.Window
		return start, start + q.Window
	}
	start, end = q.Calendar.around(now, 0)
	if now >= end { // Clocks went back across midnight, so the date has been here before.
		return q.Calendar.around(now, 1)
	}
	return start, end
}

// around is the window that holds now's date, or one that many windows later.
func (c Calendar) around(now int64, later int) (start, end int64) {
	year, month, day := time.UnixMilli(now).In(c.Zone).Date()
	if length := int(c.Months); length > 0 {
		first := (year*12+int(month)-1)/length*length + later*length
		return c.midnight(0, first+1, 1), c.midnight(0, first+length+1, 1)
	}
	// Days are counted from Monday 29 December 1969, so that weeks begin on Mondays.
	const monday, secondsPerDay = -2, 24 * 60 * 60
	length := int(c.Days)
	days := int(time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Unix()/secondsPerDay) + 1 - monday
	first := monday + days/length*length + later*length
	return c.midnight(1970, 1, first), c.midnight(1970, 1, first+length)
}

// midnight is the first instant of a date, also where daylight saving skips or repeats 00:00.
func (c Calendar) midnight(year, month, day int) int64 {
	date := time.Date(year, time.Month(month), day, 0, 0, 0, 0, time.UTC)
	guess := time.Date(year, time.Month(month), day, 0, 0, 0, 0, c.Zone)
	zoneStart, zoneEnd := guess.ZoneBounds()
	if guess.Day() != date.Day() {
		return zoneEnd.UnixMilli()
	}
	if before := zoneStart.Add(-time.Second); !zoneStart.IsZero() && before.YearDay() == guess.YearDay() && guess.Sub(before) < 24*time.Hour {
		_, offset := before.Zone()
		return (date.Unix() - int64(offset)) * 1000
	}
	return guess.UnixMilli()
}

// ceiling is where amounts and waits stop growing. Lua's numbers are exact well beyond it.
const ceiling = 1 << 47

// mulDiv divides a × b by c without overflow. A quotient past the ceiling is the ceiling.
func mulDiv(a, b, c int64) (quotient, remainder int64) {
	high, low := bits.Mul64(uint64(a), uint64(b))
	if high >= uint64(c) {
		return ceiling, 0
	}
	q, r := bits.Div64(high, low, uint64(c))
	if q >= ceiling {
		return ceiling, 0
	}
	return int64(q), int64(r)
}
