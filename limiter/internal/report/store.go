package report

import (
	"time"

	"github.com/weir/weir/internal/events"
)

// storeReport is the status in the last Store event, and when that was emitted.
type storeReport struct {
	status string
	at     time.Time
}

// reportStore emits an event when the health of Redis changes, and repeats it while Redis is down.
func (r *Reporter) reportStore(last storeReport) storeReport {
	health, now := r.StoreStatus(), r.Now()
	event := events.Event{Type: events.Store, Replica: r.Replica, Status: events.Up}
	if !health.Up {
		event.Status, event.Error = events.Down, health.Error
		// The store times its outage by the real clock, while events use one that a test may have set.
		event.Since = now.Add(-time.Since(health.Since)).UTC()
	}
	reminderDue := !health.Up && now.Sub(last.at) >= events.DownReminder
	if health.Kind == "memory" || (event.Status == last.status && !reminderDue) {
		return last
	}
	r.Events.Emit(event)
	return storeReport{event.Status, now}
}
