package calendar

import (
	"math/rand/v2"
	"testing"
	"time"
)

func TestMonthsBeginOnTheCycleDay(t *testing.T) {
	zone, _ := time.LoadLocation("Europe/Bratislava")
	for _, c := range []struct {
		day, months int
		at, want    string
	}{
		{17, 1, "2027-01-16", "2026-12-17 to 2027-01-17"},
		{17, 1, "2027-01-17", "2027-01-17 to 2027-02-17"},
		{31, 1, "2027-03-01", "2027-02-28 to 2027-03-31"},
		{30, 1, "2028-02-29", "2028-02-29 to 2028-03-30"},
		{17, 3, "2027-04-16", "2027-01-17 to 2027-04-17"},
	} {
		at, _ := time.ParseInLocation(time.DateOnly, c.at, zone)
		start, end := Calendar{Zone: zone, Months: int32(c.months), Cycle: Steady(c.day)}.WindowAt(at.UnixMilli())
		date := func(ms int64) string { return time.UnixMilli(ms).In(zone).Format(time.DateOnly) }
		if got := date(start) + " to " + date(end); got != c.want {
			t.Errorf("day %d at %s: got %s, want %s", c.day, c.at, got, c.want)
		}
	}
}

func TestChangesOfDayLeaveNoGapAndNeverMoveAStart(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 60 {
		now := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
		months := Calendar{Zone: time.UTC, Months: 1 + random.Int32N(2), Cycle: Steady(1 + random.IntN(31))}
		for range 8 {
			now = now.Add(time.Duration(random.IntN(80)) * 12 * time.Hour)
			before, _ := months.WindowAt(now.UnixMilli())
			months.Cycle = &Cycle{Day: 1 + random.IntN(31), Earlier: append(months.Cycle.Earlier, EarlierDay{months.Cycle.Day, now})}
			if start, end := months.WindowAt(now.UnixMilli()); start != before || end <= now.UnixMilli() {
				t.Fatalf("%+v: the window that began at %d is now from %d to %d", months.Cycle, before, start, end)
			}
		}
		start, end := months.WindowAt(now.AddDate(-1, 0, 0).UnixMilli())
		for at := start; at < now.AddDate(0, 3, 0).UnixMilli(); at += (24 * time.Hour).Milliseconds() {
			nextStart, nextEnd := months.WindowAt(at)
			if (at < end && (nextStart != start || nextEnd != end)) || (at >= end && nextStart != end) {
				t.Fatalf("%+v: %d is in the window from %d to %d, after that from %d to %d", months.Cycle, at, nextStart, nextEnd, start, end)
			}
			start, end = nextStart, nextEnd
		}
	}
}
