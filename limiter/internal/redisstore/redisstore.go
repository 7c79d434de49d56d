// Package redisstore keeps counters in Redis or Valkey, with one atomic script call for each batch, or several
// if the batch is large.
package redisstore

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/bits"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/redisconn"
	"github.com/weir/weir/limiter/internal/store"
)

// The ways in which Redis can be deployed.
const (
	Single   = redisconn.Single
	Cluster  = redisconn.Cluster
	Sentinel = redisconn.Sentinel
)

// maxPartitions lets a set of partitions fit the bits of a uint64.
const maxPartitions = 64

// Config says how to reach Redis. Every field but Prefix, Placement and TLS is required.
type Config struct {
	URL  string
	Mode string
	// Prefix begins every key. The default is [redisconn.DefaultPrefix].
	Prefix string
	// Partitions is how many slots of a cluster the keys are spread over.
	Partitions int
	// Placement is [ByKey], which is the default, or [Spread].
	Placement string
	// TLS replaces the default settings of a rediss:// URL.
	TLS *tls.Config
	// Timeout bounds one round trip to a partition, unless Redis is known to be busy.
	Timeout time.Duration
	Logger  *zap.Logger
}

// Store is a [store.Store] and a [store.Shared] in Redis.
type Store struct {
	client     redis.UniversalClient
	placement  placement
	partitions []*partition
	// steps has a queue for each partition, for the operations that span several.
	steps []*stepQueue
	// full is nil unless the placement is [Spread].
	full   *fullCounters
	stop   context.CancelFunc
	probes sync.WaitGroup
}

// Open fails only on a wrong setting or a missing permission. If Redis is down, the store starts with an outage.
func Open(cfg Config) (*Store, error) {
	cfg.Mode = check.Name(cfg.Mode)
	if cfg.Partitions < 1 || cfg.Partitions > maxPartitions || (cfg.Partitions > 1 && cfg.Mode != Cluster) {
		return nil, fmt.Errorf("redis partitions: must be 1, or up to %d in cluster mode", maxPartitions)
	}
	placed, err := newPlacement(check.Name(cfg.Placement), cfg.Mode, cfg.Partitions)
	if err != nil {
		return nil, err
	}
	if placed.spread && cfg.Partitions == 1 {
		cfg.Logger.Warn("with one partition, one master does all the work; set --redis-partitions to the number of masters")
	}
	prefix, err := redisconn.KeyPrefix(cfg.Prefix)
	if err != nil {
		return nil, fmt.Errorf("redis settings: %w", err)
	}
	// The client's time-outs are no shorter than a partition's, which alone decides how long to wait.
	client, err := redisconn.New(redisconn.Config{
		URL: cfg.URL, Mode: cfg.Mode, TLS: cfg.TLS, DialTimeout: cfg.Timeout, CallTimeout: cfg.Timeout * BusyTimeoutFactor,
	})
	if err != nil {
		return nil, fmt.Errorf("redis settings: %w", err)
	}

	ctx, stop := context.WithCancel(context.Background())
	s := &Store{client: client, placement: placed, stop: stop}
	if placed.spread {
		s.full = newFullCounters()
	}
	var probed sync.WaitGroup
	for i, tag := range placed.hashTags() {
		p := &partition{
			client: client, prefix: prefix, timeout: cfg.Timeout, log: cfg.Logger,
			idleSenders: make(chan *sender, maxIdleSenders), outageBegan: make(chan struct{}, 1), loneFailures: rate.Sometimes{Interval: time.Minute},
		}
		if cfg.Mode == Cluster {
			p.suffix, p.maxFields, p.log = tag, maxFieldsInCluster, cfg.Logger.With(zap.Int("partition", i))
		}
		s.partitions, s.steps = append(s.partitions, p), append(s.steps, newStepQueue(p))
		probed.Add(1)
		s.probes.Go(func() {
			p.probe(ctx)
			probed.Done()
			p.keepProbing(ctx)
		})
		s.probes.Go(func() { p.keepSweeping(ctx, countersKey) })
		s.probes.Go(func() { p.keepSweeping(ctx, receiptsKey) })
	}
	probed.Wait()
	for _, p := range s.partitions {
		if outage := p.outage.Load(); outage != nil && errors.Is(outage.Err, store.ErrDenied) {
			return nil, errors.Join(fmt.Errorf("redis: %w", outage.Err), s.Close())
		}
	}
	return s, nil
}

// Apply implements [store.Store].
func (s *Store) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	if len(s.partitions) == 1 {
		return s.partitions[0].Apply(ctx, at, ops)
	}
	var needed uint64
	for i := range ops {
		needed |= s.partitionsOf(&ops[i])
	}
	if bits.OnesCount64(needed) == 1 {
		return s.partitions[bits.TrailingZeros64(needed)].Apply(ctx, at, ops)
	}
	if err := ctx.Err(); err != nil { // Once begun, the steps are seen through, so that none is left half done.
		return store.Failed(ops, err)
	}
	return s.applyAcross(at, ops)
}

// Partitions implements [store.Store].
func (s *Store) Partitions() int { return len(s.partitions) }

// PartitionOf implements [store.Store].
func (s *Store) PartitionOf(op *store.Op) int {
	needed := s.partitionsOf(op)
	if bits.OnesCount64(needed) > 1 {
		return len(s.partitions)
	}
	return max(0, bits.Len64(needed)-1)
}

// IsDownFor implements [store.Store].
func (s *Store) IsDownFor(op *store.Op) bool { return s.outageFor(op) != nil }

// outageFor returns the outage of a partition that the operation needs, or nil if none has one.
func (s *Store) outageFor(op *store.Op) *Outage {
	for i, p := range s.partitions {
		if outage := p.outage.Load(); outage != nil && s.partitionsOf(op)&(1<<i) != 0 {
			return outage
		}
	}
	return nil
}

// partitionsOf returns the partitions that hold an operation's keys, as a bit for each.
func (s *Store) partitionsOf(op *store.Op) (needed uint64) {
	if len(s.partitions) == 1 {
		return 1
	}
	for i := range op.Gates {
		needed |= 1 << s.placement.ofGate(&op.Gates[i])
	}
	if op.ID != "" && !op.Kind.OnLeases() {
		needed |= 1 << s.placement.ofReceipt(op)
	}
	return needed
}

// Outage returns the oldest outage among the partitions, or nil if all of them work.
func (s *Store) Outage() *Outage {
	var oldest *Outage
	for _, p := range s.partitions {
		if outage := p.outage.Load(); outage != nil && (oldest == nil || outage.Since.Before(oldest.Since)) {
			oldest = outage
		}
	}
	return oldest
}

// Close stops probing and closes the connections.
func (s *Store) Close() error {
	s.stopProbing()
	return s.client.Close()
}

func (s *Store) stopProbing() {
	s.stop()
	s.probes.Wait()
}
