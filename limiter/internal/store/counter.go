package store

import (
	"cmp"
	"slices"
)

// Counter is the state of one key. Its zero value has nothing used. All its arithmetic is in whole
// numbers, and counters.lua repeats the part of it that changes state.
type Counter struct {
	// Generation changes when an idle counter is charged, so a refund from before a reset finds nothing.
	Generation uint32
	// At is the time that Used, Carry and Log are true of.
	At int64
	// Used is the current window's amount, the log's total, or the whole tokens missing from a bucket.
	Used int64
	// Carry is a sliding window's previous amount, or a further Carry/Window of a token.
	Carry        int64
	BlockedUntil int64
	Log          []LogEntry
}

// LogEntry is an amount that a sliding log admitted.
type LogEntry struct{ At, Amount int64 }

// exactEntries is how many entries a log keeps to the millisecond. Past that, charges within
// 1/1024 of the window share an entry and leave with its last, so a log never exceeds 2,050 entries.
const exactEntries = 1024

// Grace is how long a counter outlives its last use.
const Grace = 10_000

// advanced is the counter as it stands now. Time never runs backwards for a counter.
func (c Counter) advanced(q *Quota, now int64) Counter {
	now = max(now, c.At)
	switch q.Algorithm {
	case FixedWindow, SlidingWindow:
		if start, _ := q.WindowAt(now); c.At < start {
			if c.Carry = 0; q.Algorithm == SlidingWindow && c.At >= start-q.Window {
				c.Carry = c.Used
			}
			c.Used = 0
		}
	case SlidingLog:
		for len(c.Log) > 0 && c.Log[0].At+q.Window <= now {
			c.Used, c.Log = c.Used-c.Log[0].Amount, c.Log[1:]
		}
	default:
		c.Used, c.Carry = q.drained(c.Used, min(c.Carry, q.Window-1), now-c.At)
	}
	c.At = now
	return c
}

// drained is what is left of an amount in a bucket after a time.
func (q *Quota) drained(whole, part, elapsed int64) (int64, int64) {
	lessWhole, lessPart := mulDiv(elapsed, q.Limit, q.Window)
	return q.minus(whole, part, lessWhole, lessPart)
}

// minus subtracts amounts that are whole + part/Window, and stops at zero.
func (q *Quota) minus(whole, part, lessWhole, lessPart int64) (int64, int64) {
	if whole, part = whole-lessWhole, part-lessPart; part < 0 {
		whole, part = whole-1, part+q.Window
	}
	if whole < 0 {
		return 0, 0
	}
	return whole, part
}

// timeToDrain is how long a bucket takes to come down to a level.
func (c *Counter) timeToDrain(q *Quota, level int64) int64 {
	if c.Used < level || q.Limit == 0 {
		return 0
	}
	whole, rest := mulDiv(c.Used-level, q.Window, q.Limit)
	return whole + (rest+c.Carry+q.Limit-1)/q.Limit
}

// load is the amount that counts against the capacity. Rounding it up loses nothing, since what is
// compared with it is whole.
func (c *Counter) load(q *Quota) int64 {
	whole, part := int64(0), c.Carry
	if q.Algorithm == SlidingWindow {
		whole, part = mulDiv(c.Carry, q.Window-c.At%q.Window, q.Window)
	}
	return c.Used + whole + min(part, 1)
}

// timeToFit is how long until the load has come down to a level that it is above now.
//
// A sliding window of 10 a minute, all spent at 0:30, has room for one at 1:06, when the previous
// window's weight has fallen to 9/10.
func (c *Counter) timeToFit(q *Quota, level int64) int64 {
	switch q.Algorithm {
	case FixedWindow:
		_, end := q.WindowAt(c.At)
		return end - c.At
	case SlidingWindow:
		untilEnd := q.Window - c.At%q.Window
		if c.Used <= level {
			overlap, _ := mulDiv(level-c.Used, q.Window, c.Carry)
			return untilEnd - overlap
		}
		overlap, _ := mulDiv(level, q.Window, c.Used)
		return untilEnd + q.Window - overlap
	case SlidingLog:
		left := c.Used
		for _, entry := range c.Log {
			if left -= entry.Amount; left <= level {
				return entry.At + q.Window - c.At
			}
		}
		return q.Window
	default:
		return c.timeToDrain(q, level)
	}
}

// resetAt is when the window ends, the log is empty or the bucket is full again.
func (c *Counter) resetAt(q *Quota) int64 {
	switch q.Algorithm {
	case FixedWindow, SlidingWindow:
		_, end := q.WindowAt(c.At)
		return end
	case SlidingLog:
		if len(c.Log) == 0 {
			return c.At
		}
		return c.Log[len(c.Log)-1].At + q.Window
	default:
		return c.At + c.timeToDrain(q, 0)
	}
}

// ExpiresAt is when a counter that was just changed can be forgotten.
func (c *Counter) ExpiresAt(q *Quota) int64 {
	idle := c.resetAt(q)
	if q.Algorithm == SlidingWindow {
		idle += q.Window
	}
	return max(idle, c.BlockedUntil) + Grace
}

// Idle says that the counter holds nothing.
func (c *Counter) Idle() bool { return c.Used == 0 && c.Carry == 0 }

func (c *Counter) add(q *Quota, amount int64, generation uint32) {
	if c.Idle() {
		c.Generation = generation
	}
	amount = min(amount, ceiling-1-c.Used)
	c.Used += amount
	if q.Algorithm != SlidingLog || amount == 0 {
		return
	}
	if n := len(c.Log); n > 0 {
		last, slice := &c.Log[n-1], (q.Window+exactEntries-1)/exactEntries
		if last.At == c.At || (n >= exactEntries && last.At/slice == c.At/slice) {
			*last = LogEntry{c.At, last.Amount + amount}
			return
		}
	}
	c.Log = append(c.Log, LogEntry{c.At, amount})
}

// refund returns up to amount of a charge, as far as the counter still holds it. A leaky bucket
// returns nothing, since later calls have been given the slots behind it.
func (c *Counter) refund(q *Quota, charge Charge, amount int64) {
	switch q.Algorithm {
	case FixedWindow, SlidingWindow:
		if start, _ := q.WindowAt(c.At); charge.At >= start {
			c.Used = max(0, c.Used-amount)
		} else if charge.At >= start-q.Window {
			c.Carry = max(0, c.Carry-amount)
		}
	case SlidingLog:
		i, _ := slices.BinarySearchFunc(c.Log, charge.At, func(e LogEntry, at int64) int { return cmp.Compare(e.At, at) })
		if i == len(c.Log) || charge.At+q.Window <= c.At {
			return
		}
		amount = min(amount, c.Log[i].Amount)
		c.Used -= amount
		if c.Log[i].Amount -= amount; c.Log[i].Amount == 0 {
			c.Log = slices.Delete(c.Log, i, i+1)
		}
	case TokenBucket:
		// What has been refilled since is already back, and may have been spent by others.
		whole, part := q.drained(charge.Amount, 0, max(0, c.At-charge.At))
		if whole >= amount {
			whole, part = amount, 0
		}
		c.Used, c.Carry = q.minus(c.Used, c.Carry, whole, part)
	}
}
