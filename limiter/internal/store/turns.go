package store

import (
	"slices"
	"sort"
)

// A bucket that gives turns keeps a timetable, which turns.lua repeats. Two things decide a turn.
//
// The bookings hold the limit: no window, lengthened by a margin, has more booked in it than the limit. They
// are kept at the moments when calls really leave, so a call that another rule holds back counts there, and
// leaves the time before it to others.
//
// The pace spreads the calls evenly. It is the next moment at which a call may leave, and each booking moves
// it on by the time that its amount takes at the rule's rate. A refund moves it back.

const (
	// A window is lengthened by 1/marginShare of itself, up to maxMarginMS, so that a receiver which counts
	// arrivals agrees even if timers and the network bunch them a little.
	marginShare, maxMarginMS = 40, 100
	// Past maxBookings, neighbours are merged, so a call's work does not grow with the queue. Those within a
	// window of the next turns may span 1/nearShare of a window, and the others 1/farShare of the timetable.
	maxBookings, nearShare, farShare = 512, 100, 200

	microsPerMS = 1000
)

// booking is an amount that leaves between two moments. It counts in every window that touches them.
type booking struct{ first, last, amount int64 }

// timetable is the counter of a bucket that gives turns, as it stands at one moment.
type timetable struct {
	*Quota
	now int64
	// spanMS is the window with its margin.
	spanMS int64
	// paceMicros has been moved on for every booking that starts by pacedUntil, and for no other.
	paceMicros, pacedUntil int64
	// bookings are in order, and do not overlap. total is their sum.
	bookings []booking
	total    int64
}

// GivesTurns says whether a call over the limit is told when it may go, rather than refused.
func (q *Quota) GivesTurns() bool { return q.MaxWaitMS > 0 }

func (q *Quota) windowWithMarginMS() int64 {
	return q.WindowMS + min(q.WindowMS/marginShare, maxMarginMS)
}

// GapMicros is how long the gate's amount takes at its rate, with the margin.
func (g *Gate) GapMicros() int64 {
	return (&timetable{Quota: &g.Quota, spanMS: g.windowWithMarginMS()}).microsFor(g.roomNeeded())
}

// timetable reads the counter's log. Its first entry holds pacedUntil, and how far the pace is ahead of At.
// Two entries follow for each booking: its start with its amount, and its end.
func (c *Counter) timetable(q *Quota, now int64) *timetable {
	t := &timetable{Quota: q, now: max(now, c.At), spanMS: q.windowWithMarginMS()}
	if len(c.Log)%2 == 1 {
		t.pacedUntil, t.paceMicros, t.total = c.Log[0].At, c.At*microsPerMS+c.Log[0].Amount, c.Used
		t.bookings = make([]booking, 0, len(c.Log)/2+1)
		for i := 1; i < len(c.Log); i += 2 {
			t.bookings = append(t.bookings, booking{c.Log[i].At, c.Log[i+1].At, c.Log[i].Amount})
		}
	}
	t.paceUpTo(t.now)
	for len(t.bookings) > 0 && t.bookings[0].last+t.spanMS <= t.now {
		t.total, t.bookings = t.total-t.bookings[0].amount, t.bookings[1:]
	}
	t.setPace(t.paceMicros)
	return t
}

func (t *timetable) saveTo(c *Counter) {
	c.At, c.Used, c.Carry, c.Log = t.now, 0, 0, nil
	if len(t.bookings) == 0 {
		return
	}
	c.Used = t.total
	c.Log = append(make([]LogEntry, 0, 1+2*len(t.bookings)), LogEntry{t.pacedUntil, t.paceMicros - t.now*microsPerMS})
	for _, b := range t.bookings {
		c.Log = append(c.Log, LogEntry{b.first, b.amount}, LogEntry{At: b.last})
	}
}

// setPace saves up no unused time, and forgets the pace along with the last booking.
func (t *timetable) setPace(micros int64) {
	if len(t.bookings) == 0 {
		micros, t.pacedUntil = 0, 0
	}
	t.paceMicros = min(max(micros, t.now*microsPerMS), t.now*microsPerMS+maxValue)
}

// microsFor is how long an amount takes at the rule's rate.
func (t *timetable) microsFor(amount int64) int64 {
	micros, _ := mulDiv(amount, t.spanMS*microsPerMS, max(t.Limit, 1))
	return micros
}

// leadMicros is how far ahead of the pace an amount may leave, which is what a token bucket's burst allows.
func (t *timetable) leadMicros(amount int64) int64 {
	if t.Algorithm != TokenBucket {
		return 0
	}
	return t.microsFor(max(0, t.Capacity-amount))
}

// endingFrom returns the index of the first booking that ends at or after a moment.
func (t *timetable) endingFrom(at int64) int {
	return sort.Search(len(t.bookings), func(i int) bool { return t.bookings[i].last >= at })
}

// paceUpTo moves the pace on for the bookings that start by a moment, and for those that it then reaches.
func (t *timetable) paceUpTo(at int64) {
	for _, b := range t.bookings[t.endingFrom(t.pacedUntil+1):] {
		if b.first > max(at, t.paceMicros/microsPerMS+1) { // Turns are rounded down, by under 1 ms.
			return
		}
		if b.first > t.pacedUntil {
			t.paceMicros = min(max(t.paceMicros, b.first*microsPerMS)+t.microsFor(b.amount), t.now*microsPerMS+maxValue)
			t.pacedUntil = b.first
		}
	}
}

// mostInWindow is the most that may be booked in one window.
func (t *timetable) mostInWindow() int64 {
	if t.Algorithm == TokenBucket {
		return t.Limit + t.Capacity
	}
	return t.Limit
}

// roomFrom returns the first moment, from the one given, at which no window would hold too much with the amount.
func (t *timetable) roomFrom(at, amount int64) int64 {
	room := max(0, t.mostInWindow()-amount)
	if t.total <= room || t.Capacity == UnlimitedCapacity {
		return at
	}
	oldest, sum := t.endingFrom(at-t.spanMS+1), int64(0)
	for _, newest := range t.bookings[oldest:] {
		if newest.first >= at+t.spanMS {
			break
		}
		for sum += newest.amount; sum > room; oldest++ {
			if b := t.bookings[oldest]; newest.first < b.last+t.spanMS {
				at = max(at, b.last+t.spanMS)
			}
			sum -= t.bookings[oldest].amount
		}
	}
	return at
}

// nextTurn is when an amount could leave if this were its only rule.
func (t *timetable) nextTurn(amount int64) int64 {
	if t.Capacity == UnlimitedCapacity {
		return t.now
	}
	return t.roomFrom(max(t.now, (t.paceMicros-t.leadMicros(amount))/microsPerMS), amount)
}

// book enters an amount that leaves at a moment. ownTurn is when this rule alone would have let it. If that is
// earlier, the pace does not wait for the booking, but is moved on when it gets there.
func (t *timetable) book(at, ownTurn, amount int64) {
	t.paceUpTo(ownTurn - 1)
	amount = min(amount, maxValue-1-t.total)
	i := t.endingFrom(at)
	if i == len(t.bookings) || t.bookings[i].first > at {
		t.bookings = slices.Insert(t.bookings, i, booking{first: at, last: at})
	}
	t.bookings[i].amount, t.total = t.bookings[i].amount+amount, t.total+amount
	if t.bookings[i].first <= t.pacedUntil {
		t.setPace(max(t.paceMicros, ownTurn*microsPerMS) + t.microsFor(amount))
	}
	t.paceUpTo(ownTurn)
	if len(t.bookings) > maxBookings {
		t.merge(at)
	}
}

// merge joins neighbouring bookings, which errs on the side of waiting.
func (t *timetable) merge(lastTurn int64) {
	nearMS := t.spanMS / nearShare
	farMS := max(nearMS, (t.bookings[len(t.bookings)-1].last-t.bookings[0].first)/farShare)
	merged := t.bookings[:1]
	for _, b := range t.bookings[1:] {
		before, widest := &merged[len(merged)-1], farMS
		near := func(at int64) bool { return b.last >= at-t.spanMS && before.first <= at+t.spanMS }
		if near(lastTurn) || near(t.paceMicros/microsPerMS) {
			widest = nearMS
		}
		if b.last-before.first <= widest {
			before.last, before.amount = b.last, before.amount+b.amount
		} else {
			merged = append(merged, b)
		}
	}
	t.bookings = merged
}

// refund takes an amount off a charge's booking. A whole turn that is still to come goes to the next call.
// Anything else brings the pace forward by its amount.
func (t *timetable) refund(charge Charge, amount int64) {
	i := t.endingFrom(charge.At)
	if i == len(t.bookings) || t.bookings[i].first > charge.At {
		return
	}
	paced, givenUp := t.bookings[i].first <= t.pacedUntil, amount == charge.Amount && charge.At > t.now
	amount = min(amount, t.bookings[i].amount)
	t.bookings[i].amount, t.total = t.bookings[i].amount-amount, t.total-amount
	if t.bookings[i].amount == 0 {
		t.bookings = slices.Delete(t.bookings, i, i+1)
	}
	switch freed := charge.At*microsPerMS + t.leadMicros(amount); {
	case givenUp && freed < t.paceMicros:
		t.pacedUntil = min(t.pacedUntil, charge.At-1)
		t.setPace(freed)
	case paced:
		t.setPace(t.paceMicros - t.microsFor(amount))
	default:
		t.setPace(t.paceMicros)
	}
	t.paceUpTo(t.now)
}

// waiting is the amount whose turn is still to come. A merged booking is taken to leave evenly.
func (t *timetable) waiting() (amount int64) {
	for _, b := range t.bookings[t.endingFrom(t.now+1):] {
		ahead := b.amount
		if b.first <= t.now {
			ahead, _ = mulDiv(b.amount, b.last-t.now, b.last-b.first+1)
		}
		amount += ahead
	}
	return amount
}

// judge says how the timetable would answer the gate if that were the check's only one.
func (t *timetable) judge(gate *Gate, now int64) Usage {
	usage := Usage{Used: t.total, Remaining: max(0, gate.Capacity-t.total), ResetAt: t.now, Waiting: t.waiting()}
	if n := len(t.bookings); n > 0 {
		usage.ResetAt = t.bookings[n-1].last + t.spanMS
	}
	if gate.NeverFits() {
		return usage
	}
	usage.TurnInMS = t.nextTurn(gate.roomNeeded()) - now
	if usage.Allowed = usage.TurnInMS <= gate.MaxWaitMS; usage.Allowed {
		usage.DelayMS = usage.TurnInMS
	} else {
		usage.WaitMS = usage.TurnInMS - gate.MaxWaitMS
	}
	return usage
}

// agreeOnTurn finds the first moment that suits all the enforced gates of a check that each would admit, and makes
// it their delay. If that is later than the most patient of them waits, the gate that put it so late refuses.
func (t *Transaction) agreeOnTurn(gates []Gate, usage []Usage) (found bool) {
	var delay, patience int64
	tables := make([]*timetable, len(gates))
	for i := range gates {
		if gate := &gates[i]; !gate.Shadow {
			delay, patience = max(delay, usage[i].DelayMS), max(patience, gate.MaxWaitMS)
			if gate.GivesTurns() && len(gates) > 1 {
				tables[i] = t.Counters[i].timetable(&gate.Quota, t.Now)
			}
		}
	}
	for moved := true; moved; {
		moved = false
		for i, table := range tables {
			if table == nil {
				continue
			}
			later := table.roomFrom(t.Now+delay, gates[i].roomNeeded()) - t.Now
			if later > delay && later > patience {
				usage[i].Allowed, usage[i].DelayMS, usage[i].WaitMS = false, 0, later-patience
				return false
			}
			delay, moved = later, moved || later > delay
		}
	}
	for i, table := range tables {
		if table != nil {
			usage[i].DelayMS = delay
		}
	}
	return true
}

// takeTurn books the turn that a gate was given.
func (t *Transaction) takeTurn(counter *Counter, gate *Gate, usage *Usage) {
	turn := t.Now + usage.DelayMS
	counter.book(&gate.Quota, t, turn, t.Now+usage.TurnInMS, gate.Amount)
	usage.Charge = Charge{Amount: gate.Amount, At: turn, Generation: counter.Generation}
	usage.Used, usage.Remaining = counter.Used, max(0, gate.Capacity-counter.Used)
	usage.ResetAt, usage.Generation = counter.resetAt(&gate.Quota), counter.Generation
}

func (c *Counter) book(q *Quota, t *Transaction, at, ownTurn, amount int64) {
	table := c.timetable(q, t.Now)
	if len(table.bookings) == 0 {
		c.renew(t.Generation)
	}
	table.book(max(at, table.now), max(ownTurn, table.now), amount)
	table.saveTo(c)
}
