package dashboard

import "time"

// SetClock replaces the clock of the history. It must be called before the first request.
func (d *Dashboard) SetClock(now func() time.Time) { d.now = now }

// AskEveryTime makes each request fetch the answers that pages share, as the slowest request of an open
// page does. It leaves out the poll of the limiters, which always takes Config.ReplicaWait. It must be called
// before the first request.
func (d *Dashboard) AskEveryTime() {
	d.roster.interval, d.alerts.interval, d.webhooks.interval = 0, 0, 0
	d.changes.interval, d.cooldowns.interval, d.policy.interval = 0, 0, 0
	d.replicas.interval = time.Hour
}
