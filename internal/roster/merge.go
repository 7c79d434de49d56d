package roster

import (
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
)

// maxStoredLag is how far the stored time of a replica's last heartbeat may fall behind. It spares
// the roster a write for every heartbeat.
const maxStoredLag = 30 * time.Second

// merge takes in the stored roster. It returns the records that should be stored in its place, and
// whether they differ enough to be worth a write. stored is nil if NATS has no roster at all.
func (r *Roster) merge(stored []record, now time.Time) (records []record, changed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.merged = true
	storedByKey, knownByKey := map[replicaKey]record{}, map[replicaKey]*replica{}
	for _, theirs := range stored {
		storedByKey[theirs.key()] = theirs
	}
	// A replica that has left the stored roster was dismissed through another process.
	r.replicas = slices.DeleteFunc(r.replicas, func(known *replica) bool {
		_, isStored := storedByKey[known.key()]
		isRunning := known.State == admin.Running && r.heardLately(known)
		return stored != nil && known.stored && !isStored && !isRunning
	})
	for _, known := range r.replicas {
		knownByKey[known.key()] = known
	}
	for _, theirs := range stored {
		known := knownByKey[theirs.key()]
		if known == nil {
			known = r.add(theirs)
		}
		r.mergeOne(known, theirs, now)
	}
	slices.SortStableFunc(r.replicas, func(a, b *replica) int { return a.FirstHeard.Compare(b.FirstHeard) })
	r.judge()

	records, changed = []record{}, len(stored) != len(r.replicas)
	for _, known := range r.replicas {
		records = append(records, known.record)
		changed = changed || r.outdates(known, storedByKey[known.key()])
	}
	return records, changed
}

// mergeOne adds what other processes know of a replica to what this one knows.
func (r *Roster) mergeOne(known *replica, theirs record, now time.Time) {
	known.stored = true
	known.IsReplacement = known.IsReplacement || theirs.IsReplacement
	if theirs.FirstHeard.Before(known.FirstHeard) {
		known.FirstHeard = theirs.FirstHeard
	}
	if !known.heardHere {
		known.LastHeard = theirs.LastHeard
		if known.LastHeard.After(now) { // The other process's clock is ahead.
			known.LastHeard = now
		}
	}
	// While this process hears the replica run, it knows best. Otherwise another may have heard it say
	// that it was stopping, or have found it silent or replaced first.
	heardRunning := r.heardLately(known) && known.State == admin.Running
	if !heardRunning && theirs.State != admin.Running {
		known.Replaced = known.Replaced || theirs.Replaced
		if known.State != admin.Stopped {
			known.State = theirs.State
		}
	}
}

// outdates says whether what is known of a replica should replace its stored record.
func (r *Roster) outdates(known *replica, theirs record) bool {
	return known.State != theirs.State || known.Replaced != theirs.Replaced || known.IsReplacement != theirs.IsReplacement ||
		r.ranBesideNewcomer(known, theirs.LastHeard) || known.LastHeard.Sub(theirs.LastHeard) > maxStoredLag
}

// ranBesideNewcomer says whether another replica of the role has started since a time, and this one has been
// heard after that. That must be stored at once. A process that read only the older time would think that
// this replica had stopped first and been replaced, and would not miss it if it died.
func (r *Roster) ranBesideNewcomer(known *replica, since time.Time) bool {
	return slices.ContainsFunc(r.replicas, func(other *replica) bool {
		return other.Role == known.Role && other.FirstHeard.After(since) && !other.FirstHeard.After(known.LastHeard)
	})
}

// markStored notes that records have been written.
func (r *Roster) markStored(records []record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	written := map[replicaKey]bool{}
	for _, one := range records {
		written[one.key()] = true
	}
	for _, known := range r.replicas {
		known.stored = known.stored || written[known.key()]
	}
}

// withoutDismissed splits records into those that stay and the replicas that a dismissal forgets,
// which are those of a process or a role that are neither running nor replaced.
func withoutDismissed(records []record, name string) (kept []record, dismissed []admin.Replica) {
	kept = []record{}
	for _, one := range records {
		if (one.Process == name || one.Role == name) && one.State != admin.Running && !one.Replaced {
			dismissed = append(dismissed, (&replica{record: one}).listed())
		} else {
			kept = append(kept, one)
		}
	}
	return kept, dismissed
}
