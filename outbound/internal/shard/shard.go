// Package shard divides the work of sending webhooks among the workers that are running.
//
// Each bucket is hashed to one of 32 shards, and each shard is owned by at most one worker at a time.
// Only the owner sends a shard's webhooks, which is how a rate holds however many workers there are.
//
// A worker owns a shard by holding its lease: a message in JetStream that names the worker, and that
// JetStream deletes unless it is renewed. Every write of a lease names the revision that it replaces,
// so of two workers that want one shard only one succeeds. A read proves nothing, as it may be out of date.
//
// Workers need no leader. Each announces that it is alive, and all work out from the same list of
// workers who should own which shard. Each then releases the shards that should be another's, and
// takes those that should be its own once they are free.
package shard

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	// Count is how many shards there are. Workers of different releases must agree on it, and on [Of].
	Count = 32
	// leaseTTL is how long a lease lasts unless it is renewed. It outlasts a NATS election, which takes 4 to 9 s.
	leaseTTL = 15 * time.Second
	// SafetyMargin is how long before its lease lapses an owner that cannot renew it stops sending.
	SafetyMargin = 2 * time.Second
)

// Of returns the shard of the bucket that has this name.
func Of(name string) int { return int(hash(name) % Count) }

func hash(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return binary.BigEndian.Uint64(sum[:])
}

// assignedOwner returns the worker that should own a shard: the one whose name, hashed with the shard's
// number, is highest. With this method, rendezvous hashing, a worker that joins or leaves moves only its own shards.
func assignedOwner(shard int, workers []string) (owner string) {
	var highest uint64
	for _, worker := range workers {
		if rank := hash(fmt.Sprint(worker, "/", shard)); rank >= highest {
			owner, highest = worker, rank
		}
	}
	return owner
}

// Lease is one worker's unbroken ownership of one shard.
type Lease struct {
	Shard int
	// PreviousOwnerStopped is a moment after which no earlier owner started an attempt.
	PreviousOwnerStopped time.Time

	// inherited has the sequence numbers of the webhooks that earlier owners were still sending when
	// they released the shard. Those attempts are over by inheritedUntil.
	inherited      map[uint64]bool
	inheritedUntil time.Time

	nc        *nats.Conn
	lastWrite atomic.Pointer[leaseWrite]
}

// leaseWrite describes a successful write of a lease.
type leaseWrite struct {
	revision uint64
	// sent is a time before JetStream stored the write, so the lease lasts at least leaseTTL from then.
	sent time.Time
	// reconnects is how many times the connection had reconnected by then.
	reconnects uint64
}

// Valid says whether the owner may start an attempt now. After a reconnection it may not until the
// lease has been renewed, since the server may have come back without it.
func (l *Lease) Valid() bool {
	last := l.lastWrite.Load()
	return time.Since(last.sent) < leaseTTL-SafetyMargin && l.nc.IsConnected() && l.nc.Stats().Reconnects == last.reconnects
}

// StillInFlight says whether an earlier owner may still be sending the webhook with this sequence number.
func (l *Lease) StillInFlight(seq uint64) bool {
	return l.inherited[seq] && time.Now().Before(l.inheritedUntil)
}
