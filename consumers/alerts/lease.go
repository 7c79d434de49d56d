package alerts

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/roster"
)

const (
	leaderKey = "v1.leader"

	renewInterval = time.Second
	// takeOverAfter is how long a lease must go without a renewal before another process takes it.
	takeOverAfter = 4 * time.Second
)

// leaderLease chooses the leader. It is one key in a bucket, whose value is the leader's id.
//
// The leader writes the key again every second, which raises its revision. Every other process
// reads it, and takes it once the revision has stood still for takeOverAfter by its own clock, so
// no clocks are compared. Each write names the revision that it replaces, so only one can succeed.
//
// A leader that is cut off from NATS goes on believing that it leads until it sees a successor,
// which lets it keep its counts through an outage. Two leaders do no harm; see [alertStream].
type leaderLease struct {
	js       jetstream.JetStream
	replicas int
	// id is this process's name in the key.
	id string

	// bucket is nil after a failure, so that it is created again if NATS has lost it.
	bucket jetstream.KeyValue
	held   bool
	// revision is the last one that this process wrote or read.
	revision uint64
	// unchangedSince is when this process first read that revision, if another process wrote it.
	unchangedSince time.Time
}

// renewOrAcquire renews the lease if this process holds it, and otherwise takes it if it is free or
// has lapsed. An error says that NATS could not be asked, and leaves held as it was.
func (l *leaderLease) renewOrAcquire(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if l.bucket == nil {
		l.bucket, err = roster.OpenBucket(ctx, l.js, l.replicas)
	}
	if err == nil {
		err = l.writeIfEntitled(ctx)
	}
	if streams.IsWriteConflict(err) {
		return nil // Another process wrote first. The next call will see which.
	}
	if err != nil {
		// The leader may have been unable to renew for the same reason, so the wait starts again.
		l.bucket, l.unchangedSince = nil, time.Time{}
	}
	return err
}

func (l *leaderLease) writeIfEntitled(ctx context.Context) error {
	if l.held {
		err := l.recordWrite(l.bucket.Update(ctx, leaderKey, []byte(l.id), l.revision))
		if !streams.IsWriteConflict(err) {
			return err
		}
	}
	entry, err := l.bucket.Get(ctx, leaderKey)
	if errors.Is(err, jetstream.ErrKeyNotFound) {
		return l.recordWrite(l.bucket.Create(ctx, leaderKey, []byte(l.id)))
	} else if err != nil {
		return err
	}
	// The key may hold our own id at a revision that we do not know, if the answer to a write was lost.
	if string(entry.Value()) != l.id {
		if l.held || l.unchangedSince.IsZero() || entry.Revision() != l.revision {
			l.held, l.revision, l.unchangedSince = false, entry.Revision(), time.Now()
		}
		if time.Since(l.unchangedSince) < takeOverAfter {
			return nil
		}
	}
	return l.recordWrite(l.bucket.Update(ctx, leaderKey, []byte(l.id), entry.Revision()))
}

// recordWrite takes the result of a write of the key. If it succeeded, this process holds the lease.
func (l *leaderLease) recordWrite(revision uint64, err error) error {
	if err == nil {
		l.held, l.revision = true, revision
	}
	return err
}

// release deletes the key, so that another process can lead without waiting for the lease to lapse.
func (l *leaderLease) release() {
	if !l.held || l.bucket == nil || !l.js.Conn().IsConnected() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = l.bucket.Delete(ctx, leaderKey, jetstream.LastRevision(l.revision)) // If this fails, the lease lapses.
}
