package calendar

import "time"

// LastCycleDay stands for the last day of every month.
const LastCycleDay = 31

// Cycle is the day of the month on which a tenant's months begin, and the days on which they used to.
// It is never changed once made.
//
// A change of day never starts a new window. The window that is running keeps its start, and so what
// was used in it, and ends when the new day next comes.
type Cycle struct {
	Day int
	// Earlier lists the days that were in force before, oldest first.
	Earlier []EarlierDay
}

// EarlierDay is a cycle day that has been replaced.
type EarlierDay struct {
	Day   int       `json:"day"`
	Until time.Time `json:"until"`
}

// steadyCycles lets all tenants that have always had the same day share one Cycle.
var steadyCycles = func() (cycles [LastCycleDay + 1]Cycle) {
	for day := range cycles {
		cycles[day].Day = max(day, 1)
	}
	return cycles
}()

// Steady returns the cycle that has always begun on the given day. A day of 0 means the first.
func Steady(day int) *Cycle { return &steadyCycles[day] }

// dayAfter returns the day that was in force after the given number of changes.
func (c *Cycle) dayAfter(changes int) int {
	if changes == len(c.Earlier) {
		return c.Day
	}
	return c.Earlier[changes].Day
}

func (c Calendar) cycleWindowAt(now int64) (start, end int64) {
	earlier := c.Cycle.Earlier
	changedAt := func(change int) int64 { return earlier[change].Until.UnixMilli() }
	changes := len(earlier)
	for changes > 0 && now < changedAt(changes-1) {
		changes--
	}
	start, end = c.regularWindowAt(now, c.Cycle.dayAfter(changes))
	// If the day was changed in this window, the window began as it did under the day before.
	for i := changes - 1; i >= 0 && changedAt(i) >= start; i-- {
		start, _ = c.regularWindowAt(changedAt(i), c.Cycle.dayAfter(i))
	}
	// If the day was changed later in this window, the window ends as it does under the day after.
	for i := changes; i < len(earlier) && changedAt(i) < end; i++ {
		_, end = c.regularWindowAt(changedAt(i), c.Cycle.dayAfter(i+1))
	}
	return start, end
}
