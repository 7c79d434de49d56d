package alerts

import (
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/roster"
)

// While a role has no replica, replica_silent fires until one starts or an operator dismisses it.
// Otherwise the work is being done, and the alert ends by itself.
const (
	// silentIfReplaced is how long it fires for a replica that a newer one has replaced.
	silentIfReplaced = time.Minute
	// silentIfRoleRuns is how long it fires for any other replica of a role that still runs.
	silentIfRoleRuns = time.Hour
)

// silentReplicaDetector detects replica_silent. Its subjects are processes, so that a process which
// runs five roles pages once.
type silentReplicaDetector struct {
	roster *roster.Roster
	after  time.Duration
}

// byProcess returns the missing replicas that on-call should be concerned with now.
func (d silentReplicaDetector) byProcess(now time.Time) map[string][]roster.Absence {
	after := max(d.after, roster.MaxGap)
	byProcess := map[string][]roster.Absence{}
	for _, absence := range d.roster.Absences() {
		firingFor := now.Sub(absence.LastHeard) - after
		over := (absence.Replaced && firingFor >= silentIfReplaced) || (!absence.RoleDown && firingFor >= silentIfRoleRuns)
		if absence.UnheardFor >= after && !over {
			byProcess[absence.Process] = append(byProcess[absence.Process], absence)
		}
	}
	return byProcess
}

func (d silentReplicaDetector) breaching(now time.Time) tenantBySubject {
	return withoutTenants(d.byProcess(now))
}

func (d silentReplicaDetector) describe(alert *admin.Alert, now time.Time) {
	if absences := d.byProcess(now)[alert.Subject]; len(absences) > 0 {
		alert.Count = int64(len(absences))
		alert.Summary = roster.Describe(absences).Summary + " Next: weir status"
	}
}

// mayResolve agrees at once for a process that is heard again. For any other, it waits until this
// process has listened for long enough that the alert would fire again if it were still true.
func (d silentReplicaDetector) mayResolve(subject string, _, upToDateFor time.Duration) bool {
	return d.roster.Runs(subject) || (d.roster.Merged() && upToDateFor >= max(d.after, roster.MaxGap)+roster.MaxGap)
}

// problemDetector detects one of role_failing, capacity_full and target_failing: some replica has
// been saying for a time that something is wrong.
type problemDetector struct {
	roster  *roster.Roster
	alert   string
	after   time.Duration
	summary problemSummary
}

// problemSummary writes an alert's summary from the report of the replica that has had the problem longest.
type problemSummary func(alert *admin.Alert, oldest roster.Report, age time.Duration) string

func (d problemDetector) breaching(now time.Time) tenantBySubject {
	subjects := tenantBySubject{}
	for subject, reports := range d.roster.Reports(d.alert) {
		if now.Sub(reports[0].Since) >= d.after {
			subjects[subject] = ""
		}
	}
	return subjects
}

func (d problemDetector) describe(alert *admin.Alert, now time.Time) {
	if reports := d.roster.Reports(d.alert)[alert.Subject]; len(reports) > 0 {
		alert.Count = int64(len(reports))
		alert.Summary = d.summary(alert, reports[0], now.Sub(reports[0].Since))
	}
}

// mayResolve agrees once no replica reports the problem, not even one that has had it too briefly to
// fire, and every replica has had time to be heard. So the alert goes on firing through the quick
// restart of a replica that still fails.
func (d problemDetector) mayResolve(subject string, belowFor, upToDateFor time.Duration) bool {
	return min(belowFor, upToDateFor) >= roster.MaxGap && len(d.roster.Reports(d.alert)[subject]) == 0
}
