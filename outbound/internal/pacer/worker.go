// Package pacer sends stored webhooks at their bucket's pace. A bucket belongs to one shard, and so to
// one worker, which keeps its pace in memory and takes each slot just before it sends.
package pacer

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/lease"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// maxBuckets are active on one worker. Further ones wait for a survey that finds room.
	maxBuckets = 100_000
	// stopGrace is how long the attempts in flight may go on when the worker stops.
	stopGrace         = 5 * time.Second
	complaintInterval = 5 * time.Second
)

// Config is what the parts of the outbound role share. Every field is required.
type Config struct {
	Queues  *queue.Queues
	Secrets *secret.Vault
	Policy  *policy.Source
	Live    *overrides.Live
	Events  *events.Publisher
	Logger  *zap.Logger
	Metrics prometheus.Registerer
	Now     func() time.Time
}

// Rate is a bucket's pace. Its count is zero if the bucket is paused, or the policy has lost its queue.
func (c *Config) Rate(p *policy.Policy, bucket queue.Key) policy.Limit {
	settings, known := p.Outbound.Queues[bucket.Queue]
	if !known {
		return policy.Limit{}
	}
	return c.Live.Rate(p, settings, bucket.Tenant, c.Now())
}

// BucketOf is the bucket that a tenant's webhooks are in. One that all tenants share names none.
func BucketOf(p *policy.Policy, key queue.Key) queue.Key {
	if shared(p, key.Queue) {
		key.Tenant = ""
	}
	return key
}

func shared(p *policy.Policy, name string) bool {
	settings, known := p.Outbound.Queues[name]
	return known && !settings.PerTenant
}

// Worker runs the buckets of the shards that it holds.
type Worker struct {
	Config
	keeper  *lease.Keeper
	stamps  *store.Stream
	sender  deliver.Sender
	flights flights
	metrics *metrics
	// sending ends when the attempts in flight must be abandoned.
	sending    context.Context
	stopping   atomic.Bool
	complained atomic.Int64
	resurvey   chan struct{}

	mu      sync.Mutex
	shards  [lease.Shards]*shard
	buckets map[queue.Key]*bucket
}

// shard is the buckets of one tenure.
type shard struct {
	tenure  *lease.Tenure
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	// leftovers were in flight from this worker's last tenure when this one began.
	leftovers map[uint64]bool
}

// Open creates the worker's own streams if they are missing.
func Open(ctx context.Context, client *store.Client, cfg Config) (w *Worker, err error) {
	w = &Worker{Config: cfg, buckets: map[queue.Key]*bucket{}, resurvey: make(chan struct{}, 1)}
	w.flights.shards = map[flight]int{}
	if w.stamps, err = client.Open(ctx, stampStream); err != nil {
		return nil, err
	}
	w.keeper, err = lease.Open(ctx, client, cfg.Logger)
	return w, err
}

// Start begins to send. Stop hands the shards over at once, and then waits for the attempts in flight.
func (w *Worker) Start() (stop func(), err error) {
	w.metrics = newMetrics(w.Metrics, &w.flights)
	stopWatching, err := w.Queues.Watch(w.notice)
	if err != nil {
		return nil, err
	}
	var abandon context.CancelFunc
	w.sending, abandon = context.WithCancel(context.Background())
	release, err := w.keeper.Start(w)
	if err != nil {
		stopWatching()
		abandon()
		return nil, err
	}
	var surveying sync.WaitGroup
	surveying.Go(func() { w.keepSurveying(w.sending) })
	return func() {
		w.stopping.Store(true)
		release()
		stopWatching()
		grace := time.AfterFunc(stopGrace, abandon)
		w.flights.running.Wait()
		grace.Stop()
		abandon()
		surveying.Wait()
		w.sender.Close()
	}, nil
}

// Take implements [lease.Owner].
func (w *Worker) Take(tenure *lease.Tenure) {
	s := &shard{tenure: tenure, leftovers: map[uint64]bool{}}
	for _, seq := range w.flights.inShard(tenure.Shard) {
		s.leftovers[seq] = true
	}
	s.ctx, s.cancel = context.WithCancel(w.sending)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.shards[tenure.Shard] = s
	w.metrics.shards.Inc()
	select {
	case w.resurvey <- struct{}{}:
	default:
	}
}

// Yield implements [lease.Owner].
func (w *Worker) Yield(tenure *lease.Tenure) (unfinished []uint64, within time.Duration) {
	w.mu.Lock()
	s := w.shards[tenure.Shard]
	w.shards[tenure.Shard] = nil
	w.mu.Unlock()
	w.metrics.shards.Dec()
	s.cancel()
	s.running.Wait()
	if within = w.Policy.Current().Outbound.Timeout; w.stopping.Load() {
		within = min(within, stopGrace)
	}
	return w.flights.inShard(tenure.Shard), within + store.CallTimeout
}

func (w *Worker) notice(notice queue.Notice) {
	if !notice.Purged {
		w.post(BucketOf(w.Policy.Current(), notice.Key), func(n *news) {
			n.pending, n.retries = n.pending || notice.Lane == queue.Pending, n.retries || notice.Lane == queue.Retrying
		})
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for key, b := range w.buckets {
		if notice.Covers(queue.Key{Queue: key.Queue, Tenant: cmp.Or(key.Tenant, notice.Tenant)}) {
			b.inbox.post(func(n *news) { n.purged = true })
		}
	}
}

// post gives news to a bucket, which it starts if need be, unless its shard is another worker's.
func (w *Worker) post(key queue.Key, add func(*news)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	b := w.buckets[key]
	if b == nil {
		s := w.shards[lease.ShardOf(key.Tokens())]
		if s == nil || len(w.buckets) >= maxBuckets {
			return
		}
		b = &bucket{worker: w, shard: s, key: key, inbox: inbox{signal: make(chan struct{}, 1)}, reader: newReader()}
		b.oldest.Store(int64(never))
		w.buckets[key] = b
		s.running.Go(func() {
			b.run(s.ctx)
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.buckets[key] == b {
				delete(w.buckets, key)
			}
		})
	}
	b.inbox.post(add)
}

// retire removes an idle bucket, unless news has come for it.
func (w *Worker) retire(b *bucket) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !b.inbox.empty() {
		return false
	}
	delete(w.buckets, b.key)
	return true
}

func (w *Worker) now() instant { return instantOf(w.Now()) }

// complain logs a JetStream failure, but not once for each of thousands of buckets.
func (w *Worker) complain(err error) {
	now, last := time.Now().UnixNano(), w.complained.Load()
	if now-last > int64(complaintInterval) && w.complained.CompareAndSwap(last, now) {
		w.Logger.Warn("webhooks are waiting for JetStream", zap.Error(err))
	}
}
