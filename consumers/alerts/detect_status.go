package alerts

import (
	"maps"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
)

const (
	// A role repeats a report for as long as its condition lasts. If no repeat comes for this long,
	// the condition has ended or the replica has stopped.
	storeReportLasts   = 4 * events.DownReminder
	backlogReportLasts = 3 * events.LevelInterval
	// maxReports is how many replicas without Redis, and how many old backlogs, are followed.
	maxReports = 10_000

	// storeSubject is the only subject of store_down.
	storeSubject = "redis"
)

// report is an event which says that a condition holds, with the time at which we read it.
type report struct {
	events.Event
	readAt time.Time
}

// age returns how long the condition has lasted. It never subtracts the sender's time from ours, so
// a replica with a wrong clock can neither raise an alert nor hide one.
func (r *report) age(now time.Time) time.Duration {
	if r.Since.IsZero() {
		return now.Sub(r.readAt)
	}
	return r.Time.Sub(r.Since) + now.Sub(r.readAt)
}

// latestReports holds the latest report for each of up to maxReports keys.
type latestReports map[string]report

func (l latestReports) put(key string, event *events.Event, now time.Time) (stored bool) {
	if _, known := l[key]; !known && len(l) >= maxReports {
		return false
	}
	l[key] = report{*event, now}
	return true
}

func (l latestReports) forgetOlderThan(age time.Duration, now time.Time) {
	maps.DeleteFunc(l, func(_ string, r report) bool { return now.Sub(r.readAt) >= age })
}

// storeDownDetector detects store_down: some limiter replica has been without Redis for a time.
type storeDownDetector struct {
	after time.Duration
	// effect says what the rules do without Redis.
	effect string
	down   latestReports // by replica
	// lastWasUp says that the latest report from any replica was that Redis is up.
	lastWasUp bool
}

func (d *storeDownDetector) observe(event *events.Event, now time.Time) {
	d.lastWasUp = event.Status == events.Up
	if d.lastWasUp {
		delete(d.down, event.Replica)
	} else if event.Status == events.Down {
		d.down.put(event.Replica, event, now)
	}
}

// longestOutage returns the report of the replica that has been without Redis for the longest time.
func (d *storeDownDetector) longestOutage(now time.Time) (longest report, found bool) {
	for _, r := range d.down {
		if !found || r.age(now) > longest.age(now) {
			longest, found = r, true
		}
	}
	return longest, found
}

func (d *storeDownDetector) breaching(now time.Time) tenantBySubject {
	d.down.forgetOlderThan(storeReportLasts, now)
	if longest, found := d.longestOutage(now); found && longest.age(now) >= d.after {
		return tenantBySubject{storeSubject: ""}
	}
	return nil
}

func (d *storeDownDetector) describe(alert *admin.Alert, now time.Time) {
	if longest, found := d.longestOutage(now); found {
		alert.Count = int64(len(d.down))
		alert.Summary = storeSummary(alert, longest.age(now), longest.Error, d.effect)
	}
}

// mayResolve agrees at once when the last replica says that Redis is back. If the reports have merely
// stopped, it agrees only when we have listened for long enough to have heard a repeat.
func (d *storeDownDetector) mayResolve(_ string, _, upToDateFor time.Duration) bool {
	return len(d.down) == 0 && (d.lastWasUp || upToDateFor >= storeReportLasts)
}

// backlogDetector detects webhook_backlog. The outbound role applies the threshold itself, and
// reports only the backlogs that are past it.
type backlogDetector struct {
	reports latestReports // by subject
	overflow
}

func (d *backlogDetector) observe(event *events.Event, now time.Time) {
	subject := event.Queue
	if event.Tenant != "" {
		subject += "/" + event.Tenant
	}
	if !d.reports.put(subject, event, now) {
		d.overflow = overflow{happened: true}
	}
}

func (d *backlogDetector) breaching(now time.Time) tenantBySubject {
	d.reports.forgetOlderThan(backlogReportLasts, now)
	subjects := tenantBySubject{}
	for subject, r := range d.reports {
		subjects[subject] = r.Tenant
	}
	return subjects
}

func (d *backlogDetector) describe(alert *admin.Alert, now time.Time) {
	if r, known := d.reports[alert.Subject]; known {
		alert.Count, alert.Rule, alert.Tenant = r.Pending, r.Queue, r.Tenant
		alert.Summary = backlogSummary(alert, r.age(now))
	}
}

// mayResolve agrees when we have listened for long enough to have heard a repeat of the report.
func (d *backlogDetector) mayResolve(_ string, _, upToDateFor time.Duration) bool {
	return upToDateFor >= backlogReportLasts
}
