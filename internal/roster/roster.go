// Package roster knows which replicas of which roles a deployment has had, and which are missing.
//
// Every alerts process and every limiter keeps a [Roster] from the heartbeats that it hears, so each
// of those two roles can tell of the other's absence. A [Keeper] merges its roster with the one that
// is stored in NATS, which is how a replica is still missed after every process has restarted.
package roster

import (
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
)

const (
	// MaxGap is the longest time that may pass without a heartbeat while nothing is wrong.
	MaxGap = 3 * role.HeartbeatInterval
	// maxReplicas is how many replicas the roster holds. One more replaces the one that was heard longest ago.
	maxReplicas = 1000
	// A replica that is not missed is kept for a while after its last heartbeat. A replaced one may
	// still be the subject of an alert, and a stopped one may be about to be restarted.
	keepReplaced, keepStopped = time.Hour, 10 * time.Minute
)

// Roster is the replicas that this process knows of. Its zero value is ready for use. It reads no
// clock: the time is passed in.
type Roster struct {
	mu       sync.Mutex
	replicas []*replica // in the order in which they were first heard
	// lastHeard is when any heartbeat last arrived, and listeningSince is when the present unbroken
	// run of them began. This process hears its own heartbeats, so a break means that it was itself
	// frozen or cut off. Nobody else is blamed for silence during a break.
	lastHeard, listeningSince time.Time
	// merged says that the stored roster has been read at least once.
	merged bool
}

// record is what is stored of one run of one role. Its JSON names never change.
type record struct {
	Role       string             `json:"role"`
	Replica    string             `json:"replica"`
	Process    string             `json:"process"`
	Started    time.Time          `json:"started"`
	FirstHeard time.Time          `json:"first_heard"`
	LastHeard  time.Time          `json:"last_heard"`
	State      admin.ReplicaState `json:"state"`
	Format     int                `json:"format,omitempty"`
	// Replaced is set on a silent or stopped replica once a newer one has taken its place, and
	// IsReplacement is set on the newer one, so that it stands in for no other.
	Replaced      bool `json:"replaced,omitempty"`
	IsReplacement bool `json:"is_replacement,omitempty"`
}

type replicaKey struct{ role, replica string }

func (r *record) key() replicaKey { return replicaKey{r.Role, r.Replica} }

// replica is a record, and what only this process knows of it.
type replica struct {
	record
	// heardHere is false for a replica that is known only from the stored roster.
	heardHere bool
	// stored says that the stored roster has had the replica.
	stored bool
	// reports has what the latest heartbeat said was wrong.
	reports               map[alertKey]Report
	policy, policyProblem string
}

// alertKey names one alert about one subject.
type alertKey struct{ alert, subject string }

// Report is one thing that a replica says is wrong.
type Report struct {
	Since time.Time
	// Cause is the error of a role or of a target. For capacity_full, Full is set instead.
	Cause string
	Full  role.Full
}

// Hear records a heartbeat that has just arrived.
func (r *Roster) Hear(message role.Heartbeat, now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.Sub(r.lastHeard) > MaxGap {
		r.listeningSince = now
	}
	r.lastHeard = now

	at := slices.IndexFunc(r.replicas, func(known *replica) bool { return known.Replica == message.Replica && known.Role == message.Role })
	if at < 0 {
		r.add(record{Role: message.Role, Replica: message.Replica, Process: message.Process, Started: message.Started, FirstHeard: now})
		at = len(r.replicas) - 1
	}
	sender := r.replicas[at]
	reports := reportsIn(message)
	for key, current := range reports {
		current.Since = now
		if earlier, continues := sender.reports[key]; continues {
			current.Since = earlier.Since
		}
		reports[key] = current
	}
	sender.LastHeard, sender.heardHere, sender.reports = now, true, reports
	sender.Format, sender.policy, sender.policyProblem = message.Format, message.Policy, message.PolicyProblem
	sender.State, sender.Replaced = admin.Running, false
	if message.Stopping {
		sender.State = admin.Stopped
	}
}

func (r *Roster) add(added record) *replica {
	if len(r.replicas) == maxReplicas {
		oldest := slices.MinFunc(r.replicas, func(a, b *replica) int { return a.LastHeard.Compare(b.LastHeard) })
		r.replicas = slices.DeleteFunc(r.replicas, func(known *replica) bool { return known == oldest })
	}
	r.replicas = append(r.replicas, &replica{record: added})
	return r.replicas[len(r.replicas)-1]
}

// reportsIn lists what a heartbeat says is wrong, each under the alert that it would fire.
func reportsIn(message role.Heartbeat) map[alertKey]Report {
	if message.Stopping {
		return nil
	}
	reports := map[alertKey]Report{}
	if message.Problem != "" {
		reports[alertKey{admin.RoleFailing, message.Role}] = Report{Cause: message.Problem}
	}
	for _, full := range message.Full {
		reports[alertKey{admin.CapacityFull, message.Role + "/" + full.What}] = Report{Full: full}
	}
	for target, cause := range message.FailingTargets {
		reports[alertKey{admin.TargetFailing, target}] = Report{Cause: cause}
	}
	return reports
}

// UpToDateSince returns when the present unbroken run of heartbeats began, or zero during a break.
func (r *Roster) UpToDateSince(now time.Time) time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.Sub(r.lastHeard) > MaxGap {
		return time.Time{}
	}
	return r.listeningSince
}

// Merged says whether the stored roster has been read. Until then, missing replicas may be unknown.
func (r *Roster) Merged() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.merged
}

// Runs says whether a replica in a process has been heard lately, and is not stopping.
func (r *Roster) Runs(process string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.replicas, func(known *replica) bool {
		return known.Process == process && known.State == admin.Running && r.heardLately(known)
	})
}

// Running counts the replicas of a role that have neither stopped nor been found silent.
func (r *Roster) Running(name string) (count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, known := range r.replicas {
		if known.Role == name && known.State == admin.Running {
			count++
		}
	}
	return count
}

func (r *Roster) heardLately(known *replica) bool {
	return known.heardHere && r.lastHeard.Sub(known.LastHeard) < MaxGap
}

// Reports returns what running replicas say is wrong for one alert, by subject. Each subject has
// one report from each replica that has the problem, and the one that began first comes first.
func (r *Roster) Reports(alert string) map[string][]Report {
	r.mu.Lock()
	defer r.mu.Unlock()
	bySubject := map[string][]Report{}
	for _, known := range r.replicas {
		for key, report := range known.reports {
			if key.alert == alert && r.heardLately(known) {
				bySubject[key.subject] = append(bySubject[key.subject], report)
			}
		}
	}
	for _, reports := range bySubject {
		slices.SortFunc(reports, func(a, b Report) int { return a.Since.Compare(b.Since) })
	}
	return bySubject
}
