package alerts

import (
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/events"
)

const (
	// A condition that is repeated while it lasts has ended once it goes unheard of for this long.
	storeQuiet   = 4 * events.DownReminder
	backlogQuiet = 3 * events.LevelInterval
	// maxReports is how many replicas, and how many backlogs, are followed.
	maxReports = 10_000

	storeSubject = "redis"
)

// report is the latest word of a condition. It is timed by when it was heard, so that a replica's
// clock can neither raise an alert nor hide one.
type report struct {
	events.Event
	heard time.Time
}

// age is how long the condition has lasted.
func (r *report) age(now time.Time) time.Duration {
	if r.Since.IsZero() {
		return now.Sub(r.heard)
	}
	return r.Time.Sub(r.Since) + now.Sub(r.heard)
}

func file(reports map[string]report, key string, event *events.Event, now time.Time) {
	if _, known := reports[key]; known || len(reports) < maxReports {
		reports[key] = report{*event, now}
	}
}

func forget(reports map[string]report, quiet time.Duration, now time.Time) {
	maps.DeleteFunc(reports, func(_ string, r report) bool { return now.Sub(r.heard) >= quiet })
}

// storeHealth detects that some replica has been without Redis for a time.
type storeHealth struct {
	after time.Duration
	down  map[string]report // by replica
	// lastWasUp tells a recovery from replicas that have only stopped talking.
	lastWasUp bool
}

func (s *storeHealth) observe(event *events.Event, now time.Time) {
	if s.lastWasUp = event.Status == events.Up; s.lastWasUp {
		delete(s.down, event.Replica)
	} else if event.Status == events.Down {
		file(s.down, event.Replica, event, now)
	}
}

func (s *storeHealth) longest(now time.Time) (longest report) {
	for _, r := range s.down {
		if longest.heard.IsZero() || r.age(now) > longest.age(now) {
			longest = r
		}
	}
	return longest
}

func (s *storeHealth) over(now time.Time) []string {
	forget(s.down, storeQuiet, now)
	if longest := s.longest(now); len(s.down) > 0 && longest.age(now) >= s.after {
		return []string{storeSubject}
	}
	return nil
}

func (s *storeHealth) describe(alert *alertadmin.Alert, now time.Time) {
	if longest := s.longest(now); len(s.down) > 0 {
		alert.Count = int64(len(s.down))
		alert.Summary = storeSummary(alert, longest.age(now), longest.Error)
	}
}

func (s *storeHealth) cleared(_, steady time.Duration) bool {
	return len(s.down) == 0 && (s.lastWasUp || steady >= storeQuiet)
}

// backlogs follows the buckets that the outbound role reports as past the threshold.
type backlogs struct {
	old map[string]report // by subject
}

func (b *backlogs) observe(event *events.Event, now time.Time) {
	subject := event.Queue
	if event.Tenant != "" {
		subject += "/" + event.Tenant
	}
	file(b.old, subject, event, now)
}

func (b *backlogs) over(now time.Time) []string {
	forget(b.old, backlogQuiet, now)
	return slices.Collect(maps.Keys(b.old))
}

func (b *backlogs) describe(alert *alertadmin.Alert, now time.Time) {
	if r, known := b.old[alert.Subject]; known {
		alert.Count, alert.Rule, alert.Tenant = r.Pending, r.Queue, r.Tenant
		alert.Summary = backlogSummary(alert, r.age(now))
	}
}

func (b *backlogs) cleared(_, steady time.Duration) bool { return steady >= backlogQuiet }
