// Package pacer decides when each stored webhook is sent.
//
// A bucket is the webhooks that share one rate: one tenant's in one queue, or a whole queue's if the
// queue is not per tenant. Each bucket belongs to one shard, and each shard to one [Worker] at a time
// (see package shard). So a bucket's pace can be kept in the memory of one goroutine, with no lock
// between processes.
//
// That goroutine (bucket.go) repeats three things. It reads stored webhooks (reader.go). It chooses
// which goes next (scheduler.go), leaving out those whose URL keeps failing (parking.go). And it starts
// an attempt at that one when the next slot has come (pace.go). A slot is a moment at which the rate
// allows one attempt to start. The attempt runs in a goroutine of its own (inflight.go), which tells
// the bucket how it ended (inbox.go). Between starts it also finds high-priority webhooks deep in its
// backlog (priority.go), and cancels webhooks on request (withdraw.go). Otherwise it sleeps (sleep.go).
//
// A worker hears of new webhooks by notices, which can be lost. So it also recounts the stored webhooks
// now and then, to find those that no notice announced (recount.go).
package pacer

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/shard"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// maxBuckets is how many buckets one worker runs. A further one starts at a recount that finds room.
	maxBuckets = 100_000
	// stopGrace is how long the attempts in flight may go on when the worker stops.
	stopGrace = 5 * time.Second
)

// Config is what a [Worker] needs. Every field is required.
type Config struct {
	// Queues holds the webhooks, and says at what rate each bucket sends.
	Queues *queue.Queues
	// Deliverer makes each attempt, and stores its result.
	Deliverer *deliver.Deliverer
	Reporter  *deliver.Reporter
	Policy    *policy.Source
	Now       func() time.Time
}

// Worker runs the buckets of the shards that this process owns.
type Worker struct {
	Config
	nc         *nats.Conn
	balancer   *shard.Balancer
	lastStarts *store.Stream
	inFlight   attemptsInFlight
	// attemptsCtx ends when the attempts in flight must be abandoned.
	attemptsCtx context.Context
	stopping    atomic.Bool
	recountNow  chan struct{}

	mu      sync.Mutex
	shards  [shard.Count]*ownedShard
	buckets map[queue.Key]*bucket
}

// ownedShard is a shard for as long as this worker holds its lease.
type ownedShard struct {
	lease *shard.Lease
	// ctx ends when the shard's buckets must stop.
	ctx     context.Context
	cancel  context.CancelFunc
	buckets sync.WaitGroup
	// inFlightAtStart has the sequence numbers of the webhooks that this worker was still sending, from
	// an earlier lease of the same shard, when this lease began.
	inFlightAtStart map[uint64]bool
}

// Open creates the worker's own streams if they are missing.
func Open(ctx context.Context, client *store.Client, cfg Config) (w *Worker, err error) {
	w = &Worker{Config: cfg, nc: client.NATS, buckets: map[queue.Key]*bucket{}, recountNow: make(chan struct{}, 1)}
	w.inFlight.shardOf = map[attemptID]int{}
	if w.lastStarts, err = client.Open(ctx, lastStartStream); err != nil {
		return nil, err
	}
	w.balancer, err = shard.Open(ctx, client, cfg.Reporter.Logger)
	return w, err
}

// Start begins to send. The returned function hands the shards to other workers at once, and then
// waits for the attempts in flight.
func (w *Worker) Start() (stop func(), err error) {
	stopWatching, err := w.Queues.Watch(w.handleNotice)
	if err != nil {
		return nil, err
	}
	var abandonAttempts context.CancelFunc
	w.attemptsCtx, abandonAttempts = context.WithCancel(context.Background())
	releaseShards, err := w.balancer.Start(w)
	if err != nil {
		stopWatching()
		abandonAttempts()
		return nil, err
	}
	var background sync.WaitGroup
	background.Go(func() { w.keepRecounting(w.attemptsCtx) })
	background.Go(func() { w.keepWatching(w.attemptsCtx) })
	return func() {
		w.stopping.Store(true)
		releaseShards()
		stopWatching()
		defer time.AfterFunc(stopGrace, abandonAttempts).Stop()
		w.inFlight.running.Wait()
		abandonAttempts()
		background.Wait()
	}, nil
}

// StartShard implements [shard.Owner]. The recount that it asks for finds the shard's buckets.
func (w *Worker) StartShard(lease *shard.Lease) {
	owned := &ownedShard{lease: lease, inFlightAtStart: w.inFlight.inShard(lease.Shard)}
	owned.ctx, owned.cancel = context.WithCancel(w.attemptsCtx)
	w.acceptWithdrawals(owned)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.shards[lease.Shard] = owned
	w.Reporter.Shards.Inc()
	wake(w.recountNow)
}

// StopShard implements [shard.Owner].
func (w *Worker) StopShard(lease *shard.Lease) (inFlight map[uint64]bool, endsWithin time.Duration) {
	w.mu.Lock()
	owned := w.shards[lease.Shard]
	w.shards[lease.Shard] = nil
	w.mu.Unlock()
	w.Reporter.Shards.Dec()
	owned.cancel()
	owned.buckets.Wait()
	attemptTime := w.Policy.Current().Outbound.Timeout
	if w.stopping.Load() {
		attemptTime = min(attemptTime, stopGrace)
	}
	return w.inFlight.inShard(lease.Shard), attemptTime + store.CallTimeout
}

// handleNotice tells the buckets concerned that some worker has stored or purged webhooks.
func (w *Worker) handleNotice(notice queue.Notice) {
	if !notice.Purged {
		w.tellBucket(queue.BucketOf(w.Policy.Current(), notice.Key), func(u *updates) {
			u.newPending = u.newPending || notice.State == queue.Pending
			u.newRetries = u.newRetries || notice.State == queue.Retrying
			u.announced = max(u.announced, notice.Seq)
			u.newMarks = u.newMarks || notice.High
		})
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for key, b := range w.buckets {
		// A bucket that all tenants share names no tenant, and is touched by the purge of any.
		if notice.Covers(queue.Key{Queue: key.Queue, Tenant: cmp.Or(key.Tenant, notice.Tenant)}) {
			b.inbox.add(func(u *updates) { u.purged = true })
		}
	}
}

// tellBucket puts an update in a bucket's inbox, and starts the bucket if it is not running. It does
// nothing if the bucket's shard belongs to another worker.
func (w *Worker) tellBucket(key queue.Key, update func(*updates)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if b := w.buckets[key]; b != nil {
		b.inbox.add(update)
		return
	}
	owned := w.shards[shard.Of(key.Tokens())]
	if owned == nil {
		return
	}
	if len(w.buckets) >= maxBuckets {
		w.Reporter.Full("buckets", "", "Further tenants' webhooks wait. Run more outbound workers.")
		return
	}
	b := &bucket{worker: w, shard: owned, key: key, inbox: inbox{arrived: make(chan struct{}, 1)}, reader: newReader()}
	b.oldestAccepted.Store(int64(never))
	b.delay.Store(&Delay{})
	b.inbox.add(update)
	w.buckets[key] = b
	owned.buckets.Go(func() {
		b.run(owned.ctx)
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.buckets[key] == b {
			delete(w.buckets, key)
		}
	})
}

// removeIdleBucket forgets a bucket that has nothing to do, and says whether it did. It does not if an
// update has just arrived, which would otherwise be lost.
func (w *Worker) removeIdleBucket(b *bucket) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !b.inbox.empty() {
		return false
	}
	delete(w.buckets, b.key)
	return true
}

func (w *Worker) now() unixMS { return toUnixMS(w.Now()) }
