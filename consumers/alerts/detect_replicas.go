package alerts

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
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

// incident is a missing process, or else each run of one that keeps crashing, the latest last.
type incident [][]roster.Absence

// incidents returns what on-call should be concerned with now. A crash loop stays under the name of its first process.
func (d silentReplicaDetector) incidents(now time.Time) map[string]incident {
	after := max(d.after, roster.MaxGap)
	byProcess := map[string][]roster.Absence{}
	for _, absence := range d.roster.Absences() {
		over := !absence.RoleDown && now.Sub(absence.LastHeard)-after >= silentIfRoleRuns
		if absence.UnheardFor >= after && !over {
			byProcess[absence.Process] = append(byProcess[absence.Process], absence)
		}
	}
	lastHeard := func(run []roster.Absence) time.Time { return roster.Describe(run).Since }
	incidents, loops := map[string]incident{}, map[string]string{}
	for _, run := range slices.SortedFunc(maps.Values(byProcess), func(a, b []roster.Absence) int {
		return cmp.Or(lastHeard(a).Compare(lastHeard(b)), cmp.Compare(a[0].Process, b[0].Process))
	}) {
		process := roster.Describe(run)
		subject, place := process.Process, fmt.Sprint(process.Host, process.Roles)
		if !slices.ContainsFunc(run, func(a roster.Absence) bool { return !a.Replaced }) {
			if loop := incidents[loops[place]]; loop != nil && process.Since.Sub(lastHeard(loop[len(loop)-1])) < silentIfReplaced {
				subject = loops[place]
			}
			loops[place] = subject
		}
		incidents[subject] = append(incidents[subject], run)
	}
	maps.DeleteFunc(incidents, func(_ string, runs incident) bool {
		latest := &runs[len(runs)-1]
		*latest = slices.DeleteFunc(*latest, func(a roster.Absence) bool { return a.Replaced && now.Sub(a.LastHeard)-after >= silentIfReplaced })
		return len(*latest) == 0
	})
	return incidents
}

func (d silentReplicaDetector) breaching(now time.Time) tenantBySubject {
	return withoutTenants(d.incidents(now))
}

func (d silentReplicaDetector) describe(alert *admin.Alert, now time.Time) {
	runs := d.incidents(now)[alert.Subject]
	if len(runs) == 0 {
		return
	}
	latest := runs[len(runs)-1]
	alert.Count, alert.Summary = int64(len(latest)), roster.Describe(latest).Summary
	if len(runs) > 1 {
		alert.Summary += fmt.Sprintf(" It is the last of %d that have died there in a row, so see their logs.", len(runs))
	}
	alert.Summary += " Next: weir status"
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
