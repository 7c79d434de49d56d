package store

import (
	"cmp"
	"slices"
)

// Counter is the state of one key. Its zero value has nothing used. counters.lua repeats those of its
// methods that change state, and the tests hold the two equal.
type Counter struct {
	// Generation is replaced whenever an idle counter is charged. A refund is made only to the
	// generation that was charged, so it cannot free what was counted after a reset.
	Generation uint32
	// GenerationOffset is added to the next generation, and is not stored. It lets a batch that has one generation
	// start a counter from empty more than once.
	GenerationOffset uint32
	// At is the moment that Used, Carry and Log describe.
	At int64
	// Used is the amount in the current window, the sum of the log, or the whole tokens that a bucket lacks.
	Used int64
	// Carry is, for a sliding window, the amount in the previous window. For a bucket it is the
	// fraction of a token that it lacks besides Used, in units of 1/WindowMS.
	Carry        int64
	BlockedUntil int64
	// Log holds a sliding log's entries, oldest first, or the timetable of a bucket that gives turns.
	Log []LogEntry
}

// LogEntry is an amount that a sliding log admitted.
type LogEntry struct{ At, Amount int64 }

const (
	// exactEntries is how many entries a log keeps to the millisecond. Past that, the charges that fall
	// in the same 1/1024 of the window share an entry, which has the time of the last of them. That
	// bounds the log, and errs on the side of refusing.
	exactEntries = 1024
	// MaxLogEntries is the most entries that a sliding log can hold.
	MaxLogEntries = 2*exactEntries + 2
	// expiryGraceMS is how long a counter is kept after it has stopped mattering.
	expiryGraceMS = 10_000
)

// asOf returns a copy of the counter that has been advanced to a moment.
func (c Counter) asOf(q *Quota, now int64) Counter {
	c.advance(q, now)
	return c
}

// advance brings the counter to a moment, and takes out what has left its window or drained from its
// bucket. A moment before the counter's own is taken as that, so a clock that jumps back frees nothing.
func (c *Counter) advance(q *Quota, now int64) {
	if q.GivesTurns() {
		c.timetable(q, now).saveTo(c)
		return
	}
	now = max(now, c.At)
	switch q.Algorithm {
	case FixedWindow, SlidingWindow:
		if start, _ := q.WindowAt(now); c.At < start {
			c.Carry = 0
			if q.Algorithm == SlidingWindow && c.At >= start-q.WindowMS {
				c.Carry = c.Used
			}
			c.Used = 0
		}
	case SlidingLog:
		for len(c.Log) > 0 && c.Log[0].At+q.WindowMS <= now {
			c.Used, c.Log = c.Used-c.Log[0].Amount, c.Log[1:]
		}
	default:
		c.Used, c.Carry = q.drained(c.Used, min(c.Carry, q.WindowMS-1), now-c.At)
	}
	c.At = now
}

// drained returns what is left of an amount in a bucket after some time. Both kinds of bucket are
// counted as the amount that has been used, which drains at the rate of the limit.
func (q *Quota) drained(whole, fraction, elapsedMS int64) (int64, int64) {
	lessWhole, lessFraction := mulDiv(elapsedMS, q.Limit, q.WindowMS)
	return q.minus(whole, fraction, lessWhole, lessFraction)
}

// minus subtracts one amount from another, and stops at zero. Each is whole + fraction/WindowMS.
func (q *Quota) minus(whole, fraction, lessWhole, lessFraction int64) (int64, int64) {
	whole, fraction = whole-lessWhole, fraction-lessFraction
	if fraction < 0 {
		whole, fraction = whole-1, fraction+q.WindowMS
	}
	if whole < 0 {
		return 0, 0
	}
	return whole, fraction
}

// timeToDrain is how many milliseconds a bucket takes to drain to a level.
func (c *Counter) timeToDrain(q *Quota, level int64) int64 {
	if c.Used < level || q.Limit == 0 {
		return 0
	}
	whole, rest := mulDiv(c.Used-level, q.WindowMS, q.Limit)
	return whole + (rest+c.Carry+q.Limit-1)/q.Limit
}

// load is the amount that counts against the capacity. A sliding window counts the previous window's
// amount in proportion to how much of that window it still covers. The result is rounded up, which
// changes no decision, since it is only compared with whole numbers.
func (c *Counter) load(q *Quota) int64 {
	whole, fraction := int64(0), c.Carry
	if q.Algorithm == SlidingWindow && c.Carry > 0 {
		whole, fraction = mulDiv(c.Carry, q.WindowMS-c.At%q.WindowMS, q.WindowMS)
	}
	return c.Used + whole + min(fraction, 1)
}

// timeToFit is how many milliseconds it takes for the load to fall to a level that it is above now.
//
// For example, a sliding window of 10 a minute that is all spent at 0:30 has room for one at 1:06.
// By then it covers only 9/10 of the previous window.
func (c *Counter) timeToFit(q *Quota, level int64) int64 {
	switch q.Algorithm {
	case FixedWindow:
		_, end := q.WindowAt(c.At)
		return end - c.At
	case SlidingWindow:
		untilEnd := q.WindowMS - c.At%q.WindowMS
		if c.Used <= level {
			overlap, _ := mulDiv(level-c.Used, q.WindowMS, c.Carry)
			return untilEnd - overlap
		}
		overlap, _ := mulDiv(level, q.WindowMS, c.Used)
		return untilEnd + q.WindowMS - overlap
	case SlidingLog:
		left := c.Used
		for _, entry := range c.Log {
			left -= entry.Amount
			if left <= level {
				return entry.At + q.WindowMS - c.At
			}
		}
		return q.WindowMS
	default:
		return c.timeToDrain(q, level)
	}
}

// resetAt is when the window ends, the log is empty or the bucket is full again.
func (c *Counter) resetAt(q *Quota) int64 {
	if q.GivesTurns() && len(c.Log) > 0 {
		return c.Log[len(c.Log)-1].At + q.windowWithMarginMS()
	}
	switch q.Algorithm {
	case FixedWindow, SlidingWindow:
		_, end := q.WindowAt(c.At)
		return end
	case SlidingLog:
		if len(c.Log) == 0 {
			return c.At
		}
		return c.Log[len(c.Log)-1].At + q.WindowMS
	default:
		return c.At + c.timeToDrain(q, 0)
	}
}

// ExpiresAt is when a counter that was just changed can be forgotten.
func (c *Counter) ExpiresAt(q *Quota) int64 {
	idle := c.resetAt(q) + q.SpareLifetimeMS()
	if q.Algorithm == SlidingWindow {
		idle += q.WindowMS
	}
	return max(idle, c.BlockedUntil) + expiryGraceMS
}

// Idle says that the counter holds nothing.
func (c *Counter) Idle() bool { return c.Used == 0 && c.Carry == 0 }

func (c *Counter) renew(generation uint32) {
	c.Generation = (generation + c.GenerationOffset) & GenerationMask
}

func (c *Counter) add(q *Quota, amount int64, generation uint32) {
	if c.Idle() {
		c.renew(generation)
	}
	amount = min(amount, maxValue-1-c.Used)
	c.Used += amount
	if q.Algorithm != SlidingLog || amount == 0 {
		return
	}
	if n := len(c.Log); n > 0 {
		last, slice := &c.Log[n-1], (q.WindowMS+exactEntries-1)/exactEntries
		if last.At == c.At || (n >= exactEntries && last.At/slice == c.At/slice) {
			*last = LogEntry{c.At, last.Amount + amount}
			return
		}
	}
	c.Log = append(c.Log, LogEntry{c.At, amount})
}

// refund gives back up to amount of a charge, as far as the counter still holds it. A leaky bucket
// without a timetable gives nothing back, since it cannot tell which turns are free.
func (c *Counter) refund(q *Quota, charge Charge, amount int64) {
	if q.GivesTurns() {
		table := c.timetable(q, c.At)
		table.refund(charge, amount)
		table.saveTo(c)
		return
	}
	switch q.Algorithm {
	case FixedWindow, SlidingWindow:
		if start, _ := q.WindowAt(c.At); charge.At >= start {
			c.Used = max(0, c.Used-amount)
		} else if charge.At >= start-q.WindowMS {
			c.Carry = max(0, c.Carry-amount)
		}
	case SlidingLog:
		i, _ := slices.BinarySearchFunc(c.Log, charge.At, func(e LogEntry, at int64) int { return cmp.Compare(e.At, at) })
		if i == len(c.Log) || charge.At+q.WindowMS <= c.At {
			return
		}
		amount = min(amount, c.Log[i].Amount)
		c.Used -= amount
		c.Log[i].Amount -= amount
		if c.Log[i].Amount == 0 {
			c.Log = slices.Delete(c.Log, i, i+1)
		}
	case TokenBucket:
		// The part of the charge that has drained since is already back in the bucket, and others may
		// have spent it. Only the rest can be refunded.
		whole, fraction := q.drained(charge.Amount, 0, max(0, c.At-charge.At))
		if whole >= amount {
			whole, fraction = amount, 0
		}
		c.Used, c.Carry = q.minus(c.Used, c.Carry, whole, fraction)
	}
}
