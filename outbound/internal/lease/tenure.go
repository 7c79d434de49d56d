// Package lease shares a fixed set of shards among the workers that are alive, so that each shard has
// at most one owner at any moment. Ownership is proved only by a write that names the last revision.
package lease

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	// Shards is how many there are. Workers of different releases must agree on it, and on [ShardOf].
	Shards = 32
	// ttl outlasts a NATS election, which takes 4 to 9 s.
	ttl = 15 * time.Second
	// Margin is how long before its lease lapses an owner that cannot renew it stops.
	Margin = 2 * time.Second
)

// ShardOf is the shard that a name belongs to.
func ShardOf(name string) int { return int(hash(name) % Shards) }

func hash(text string) uint64 {
	sum := sha256.Sum256([]byte(text))
	return binary.BigEndian.Uint64(sum[:])
}

// rightfulOwner ranks the workers anew for each shard, so a worker's coming or going moves only its share.
func rightfulOwner(shard int, workers []string) (owner string) {
	var best uint64
	for _, worker := range workers {
		if rank := hash(fmt.Sprint(worker, "/", shard)); rank >= best {
			owner, best = worker, rank
		}
	}
	return owner
}

// Tenure is one worker's unbroken ownership of a shard.
type Tenure struct {
	Shard int
	// QuietSince is a moment after which no earlier owner started anything.
	QuietSince time.Time

	// unfinished is the work that earlier owners may be busy with until unfinishedUntil.
	unfinished      map[uint64]bool
	unfinishedUntil time.Time

	nc    *nats.Conn
	proof atomic.Pointer[proof]
}

// proof is a successful write of the lease.
type proof struct {
	revision   uint64
	sent       time.Time
	reconnects uint64
}

// Valid says whether the owner may start something now. After a reconnection the lease must be
// proved again, since the server may have come back without it.
func (t *Tenure) Valid() bool {
	p := t.proof.Load()
	return time.Since(p.sent) < ttl-Margin && t.nc.IsConnected() && t.nc.Stats().Reconnects == p.reconnects
}

// Unfinished says whether an earlier owner may still be busy with this piece of work.
func (t *Tenure) Unfinished(work uint64) bool {
	return t.unfinished[work] && time.Now().Before(t.unfinishedUntil)
}
