package roster

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
)

// Absence is a replica that is silent, or that was stopped and has left its role without any.
type Absence struct {
	admin.Replica
	// UnheardFor is how long this process has listened for the replica in vain.
	UnheardFor time.Duration
	// Replaced says that a newer replica has taken the place of a silent one.
	Replaced bool
	// RoleDown says that no replica of the role is running.
	RoleDown bool
}

// Absences returns the replicas that are missed, and those that this process heard before they fell
// silent and were replaced. A replaced one that it never heard is left out, since that is how a
// replica looks which stopped cleanly while nobody was listening.
func (r *Roster) Absences() []Absence {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.absences()
}

func (r *Roster) absences() (absences []Absence) {
	running := r.judge()
	for _, known := range r.replicas {
		silent := known.State == admin.Silent && (!known.Replaced || known.heardHere)
		lastOfRole := known.State == admin.Stopped && !known.Replaced && !running[known.Role]
		if silent || lastOfRole {
			absences = append(absences, Absence{known.listed(), r.unheardFor(known), known.Replaced, !running[known.Role]})
		}
	}
	return absences
}

// unheardFor counts only the silence within the present unbroken run of heartbeats.
func (r *Roster) unheardFor(known *replica) time.Duration {
	return min(r.lastHeard.Sub(known.LastHeard), r.lastHeard.Sub(r.listeningSince))
}

// judge finds the replicas that have fallen silent or been replaced, and forgets those that no
// longer matter. It returns the roles that have a running replica.
func (r *Roster) judge() (running map[string]bool) {
	running = map[string]bool{}
	for _, known := range r.replicas {
		if known.State == admin.Running && r.unheardFor(known) >= MaxGap {
			known.State = admin.Silent
		}
		running[known.Role] = running[known.Role] || known.State == admin.Running
	}
	for _, newer := range r.replicas {
		if !newer.IsReplacement {
			r.findPredecessor(newer)
		}
	}
	r.replicas = slices.DeleteFunc(r.replicas, func(known *replica) bool {
		age := r.lastHeard.Sub(known.LastHeard)
		scaledDown := known.State == admin.Stopped && running[known.Role]
		return (known.Replaced && age > keepReplaced) || (scaledDown && age > keepStopped)
	})
	return running
}

// findPredecessor lets a replica take the place of the one of its role that was heard last before
// it appeared. If that one still counts as running, it will soon either be heard again or fall
// silent, so the choice waits. This keeps the restart of one replica from hiding the loss of another.
func (r *Roster) findPredecessor(newer *replica) {
	var latest *replica
	for _, known := range r.replicas {
		candidate := known.Role == newer.Role && !known.Replaced && known.LastHeard.Before(newer.FirstHeard)
		if candidate && (latest == nil || known.LastHeard.After(latest.LastHeard)) {
			latest = known
		}
	}
	if latest != nil && latest.State != admin.Running {
		latest.Replaced, newer.IsReplacement = true, true
	}
}

func (r *replica) listed() admin.Replica {
	listed := admin.Replica{
		Role: r.Role, Replica: r.Replica, Process: r.Process, Started: r.Started, LastHeard: r.LastHeard.UTC(), State: r.State,
	}
	if r.State == admin.Running {
		listed.Problem = r.reports[alertKey{admin.RoleFailing, r.Role}].Cause
		listed.Policy, listed.PolicyProblem = r.policy, r.policyProblem
	}
	return listed
}

// List returns the running and the missed replicas, and a problem for each process that has missed ones.
func (r *Roster) List() admin.Roster {
	r.mu.Lock()
	defer r.mu.Unlock()
	list := admin.Roster{Replicas: []admin.Replica{}, Problems: []admin.ReplicaProblem{}}
	byProcess := map[string][]Absence{}
	for _, absence := range r.absences() {
		if !absence.Replaced {
			list.Replicas = append(list.Replicas, absence.Replica)
			byProcess[absence.Process] = append(byProcess[absence.Process], absence)
		}
	}
	for _, known := range r.replicas {
		if known.State == admin.Running {
			list.Replicas = append(list.Replicas, known.listed())
		}
	}
	slices.SortFunc(list.Replicas, func(a, b admin.Replica) int {
		return cmp.Or(cmp.Compare(a.Role, b.Role), cmp.Compare(a.Process, b.Process), cmp.Compare(a.Replica, b.Replica))
	})
	for _, process := range slices.Sorted(maps.Keys(byProcess)) {
		list.Problems = append(list.Problems, Describe(byProcess[process]))
	}
	slices.SortStableFunc(list.Problems, func(a, b admin.ReplicaProblem) int { return len(b.RolesDown) - len(a.RolesDown) })
	return list
}

// Describe makes one problem of the absences of one process, of which there must be at least one.
func Describe(absences []Absence) admin.ReplicaProblem {
	process := absences[0].Process
	problem := admin.ReplicaProblem{
		Process: process, Host: process[:max(0, strings.LastIndex(process, ":"))], State: admin.Stopped, Dismiss: "weir status",
	}
	if plainName.MatchString(process) {
		problem.Dismiss = "weir dismiss " + process
	}
	roles, rolesDown, allReplaced := map[string]bool{}, map[string]bool{}, true
	for _, absence := range absences {
		roles[absence.Role] = true
		if absence.RoleDown {
			rolesDown[absence.Role] = true
		}
		if absence.State == admin.Silent {
			problem.State = admin.Silent
		}
		if absence.LastHeard.After(problem.Since) {
			problem.Since = absence.LastHeard
		}
		allReplaced = allReplaced && absence.Replaced
	}
	problem.Roles = slices.Sorted(maps.Keys(roles))
	problem.RolesDown = append([]string{}, slices.Sorted(maps.Keys(rolesDown))...)
	problem.Summary = summary(&problem, allReplaced)
	return problem
}

func summary(problem *admin.ReplicaProblem, replaced bool) string {
	text := fmt.Sprintf("Process %s, which runs %s, ", shown(problem.Process), shown(problem.Roles...))
	since := problem.Since.Format(time.RFC3339)
	if problem.State == admin.Silent {
		text += "has not been heard since " + since + " and did not stop cleanly. It may be frozen, cut off or dead."
	} else {
		text += "was stopped at " + since + "."
	}
	if replaced {
		return text + " A newer process has taken its place."
	}
	if len(problem.RolesDown) > 0 {
		text += " No other process runs " + shown(problem.RolesDown...) + "."
	}
	return text + " Restart it on host " + shown(problem.Host) + ", with the flags and environment that it had."
}

// plainName matches a name that needs no quoting, either for a reader or for a shell. Weir's own
// names are all such, but a heartbeat could hold any text.
var plainName = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.:-]*$`)

func shown(names ...string) string {
	names = slices.Clone(names)
	for i, name := range names {
		if !plainName.MatchString(name) {
			names[i] = fmt.Sprintf("%.80q", name)
		}
	}
	return strings.Join(names, ", ")
}
