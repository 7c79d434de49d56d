package calendar

import (
	"testing"
	"time"
	_ "time/tzdata"
)

// These zones change their clocks at or across midnight, by half an hour, or skipped a whole day.
var awkwardZones = []string{
	"UTC", "Europe/Bratislava", "America/Santiago", "America/Havana", "America/Asuncion", "Asia/Beirut",
	"Atlantic/Azores", "Africa/Cairo", "Australia/Lord_Howe", "Asia/Kathmandu", "Pacific/Apia", "America/Nuuk",
}

func TestDaysBeginAtTheFirstInstantOfTheirDate(t *testing.T) {
	for _, name := range awkwardZones {
		zone, err := time.LoadLocation(name)
		if err != nil {
			t.Fatal(err)
		}
		date := func(ms int64) string { return time.UnixMilli(ms).In(zone).Format(time.DateOnly) }
		days := Calendar{Zone: zone, Days: 1}
		for _, year := range []int{2011, 2027} {
			from := time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC)
			for at := from; at.Before(from.AddDate(1, 0, 2)); at = at.Add(50 * time.Minute) {
				now := at.UnixMilli()
				start, end := days.WindowAt(now)
				if now < start || now >= end || date(start) != date(now) || date(start-1) == date(now) || date(end) == date(now) || date(end-1) != date(now) {
					t.Fatalf("%v is given the day %v to %v", at.In(zone), time.UnixMilli(start).In(zone), time.UnixMilli(end).In(zone))
				}
			}
		}
	}
}

func TestWeeksAndMonths(t *testing.T) {
	zone, _ := time.LoadLocation("Europe/Bratislava")
	now := time.Date(2028, time.February, 29, 23, 30, 0, 0, zone).UnixMilli()
	for want, calendar := range map[string]Calendar{
		"Mon 2028-02-28 00:00 to Mon 2028-03-06 00:00": {Zone: zone, Days: 7},
		"Tue 2028-02-01 00:00 to Wed 2028-03-01 00:00": {Zone: zone, Months: 1},
		"Sat 2028-01-01 00:00 to Sat 2028-04-01 00:00": {Zone: zone, Months: 3},
	} {
		const layout = "Mon 2006-01-02 15:04"
		start, end := calendar.WindowAt(now)
		if got := time.UnixMilli(start).In(zone).Format(layout) + " to " + time.UnixMilli(end).In(zone).Format(layout); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
