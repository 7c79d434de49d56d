// Package calendar finds the days, weeks and months that quotas are counted in. Every moment is in
// Unix milliseconds.
package calendar

import (
	"sync/atomic"
	"time"
)

// Calendar divides time into windows of a number of Days or Months in a time zone. Its zero value is
// no calendar.
type Calendar struct {
	Zone         *time.Location
	Days, Months int32
	// Cycle says on which day months begin. If it is nil, they begin on the first.
	Cycle *Cycle
}

// WindowAt returns the window that holds a moment. Its start is in the window, and its end is not.
func (c Calendar) WindowAt(now int64) (start, end int64) {
	if c.Cycle == nil || c.Months == 0 {
		return c.rememberedWindowAt(now)
	}
	return c.cycleWindowAt(now)
}

// knownWindow is a window of a calendar.
type knownWindow struct {
	calendar   Calendar
	start, end int64
}

// lastWindows holds the window that was last found for each of a few calendars. One check asks for the
// same window several times, and the arithmetic of dates would otherwise be much of its cost.
var lastWindows [16]atomic.Pointer[knownWindow]

func (c Calendar) rememberedWindowAt(now int64) (start, end int64) {
	last := &lastWindows[uint32(c.Days-c.Months)%uint32(len(lastWindows))]
	if known := last.Load(); known != nil && known.calendar == c && known.start <= now && now < known.end {
		return known.start, known.end
	}
	start, end = c.regularWindowAt(now, 1)
	last.Store(&knownWindow{c, start, end})
	return start, end
}

// regularWindowAt returns the window that holds a moment, supposing that months always begin on cycleDay.
func (c Calendar) regularWindowAt(now int64, cycleDay int) (start, end int64) {
	start, end = c.window(now, cycleDay, 0)
	switch {
	case now < start: // This month's cycle day is still to come.
		return c.window(now, cycleDay, -1)
	case now >= end: // The clocks were put back across midnight, so the next window has already begun.
		return c.window(now, cycleDay, 1)
	}
	return start, end
}

// window returns the window that holds the date of now, or the one that is a number of windows later.
// For months it looks only at the month of that date.
func (c Calendar) window(now int64, cycleDay, later int) (start, end int64) {
	year, month, day := time.UnixMilli(now).In(c.Zone).Date()
	if length := int(c.Months); length > 0 {
		first := (year*12+int(month)-1)/length*length + later*length
		return c.startOfMonth(first, cycleDay), c.startOfMonth(first+length, cycleDay)
	}
	// Days are counted from Monday 29 December 1969, so that weeks begin on Mondays.
	const monday, secondsPerDay = -2, 24 * 60 * 60
	length := int(c.Days)
	days := int(time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Unix()/secondsPerDay) + 1 - monday
	first := monday + days/length*length + later*length
	return c.midnight(1970, 1, first), c.midnight(1970, 1, first+length)
}

// startOfMonth is the first instant of a month's cycle day, or of its last day if the month is too
// short. Months are numbered from January of the year 0.
func (c Calendar) startOfMonth(month, cycleDay int) int64 {
	const shortestMonth = 28
	if cycleDay > shortestMonth {
		lastDay := time.Date(0, time.Month(month+2), 0, 0, 0, 0, 0, time.UTC).Day()
		cycleDay = min(cycleDay, lastDay)
	}
	return c.midnight(0, month+1, cycleDay)
}

// midnight is the first instant of a date, also where daylight saving skips or repeats 00:00.
func (c Calendar) midnight(year, month, day int) int64 {
	date := time.Date(year, time.Month(month), day, 0, 0, 0, 0, time.UTC)
	guess := time.Date(year, time.Month(month), day, 0, 0, 0, 0, c.Zone)
	zoneStart, zoneEnd := guess.ZoneBounds()
	if guess.Day() != date.Day() { // Midnight was skipped, so the date begins when the clocks change.
		return zoneEnd.UnixMilli()
	}
	// If the clocks changed earlier on this date, midnight came twice. The first is by the earlier offset.
	before := zoneStart.Add(-time.Second)
	if !zoneStart.IsZero() && before.YearDay() == guess.YearDay() && guess.Sub(before) < 24*time.Hour {
		_, offset := before.Zone()
		return (date.Unix() - int64(offset)) * 1000
	}
	return guess.UnixMilli()
}
