package shard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	prefix = rpc.InternalPrefix + "webhook.lease."
	// workerPrefix is followed by a worker's id. A message there says that the worker is alive.
	workerPrefix = prefix + "worker."
	// changeSubject tells all workers to rebalance now, because one has joined, left or released a shard.
	changeSubject     = prefix + "change"
	rebalanceInterval = 2 * time.Second
)

var leaseStream = streams.WebhookLeases.With(jetstream.StreamConfig{
	Description: "Weir: which worker sends which webhooks",
	Subjects:    []string{prefix + "*.*"}, MaxMsgsPerSubject: 1, MaxAge: leaseTTL,
})

// leaseRecord is a lease as it is stored. A released lease has no owner. It lists the webhooks that
// were still in flight and for how long they may be, so that the next owner does not send them too.
type leaseRecord struct {
	Owner      string   `json:"owner,omitempty"`
	InFlight   []uint64 `json:"unfinished,omitempty"`
	InFlightMS int64    `json:"unfinished_ms,omitempty"`
}

// Owner does the work of the shards that a [Balancer] holds. Its methods may be called for several shards at once.
type Owner interface {
	// StartShard is called when the worker has taken a shard's lease.
	StartShard(*Lease)
	// StopShard returns once the owner will start nothing more in the shard. It returns the sequence
	// numbers of the webhooks that are still in flight, and how long their attempts can last.
	StopShard(*Lease) (inFlight map[uint64]bool, endsWithin time.Duration)
}

// Balancer takes, renews and releases leases so that one worker owns its share of the shards.
type Balancer struct {
	nc       *nats.Conn
	stream   *store.Stream
	log      *zap.Logger
	workerID string

	owner Owner
	held  [Count]*Lease
	// aliveSeq is the sequence number of the latest message which says that this worker is alive.
	aliveSeq uint64
	// started is false during the first rebalance.
	started     bool
	releasedAny atomic.Bool
}

// Open creates the stream of leases if it is missing.
func Open(ctx context.Context, client *store.Client, log *zap.Logger) (*Balancer, error) {
	stream, err := client.Open(ctx, leaseStream)
	return &Balancer{nc: client.NATS, stream: stream, log: log, workerID: WorkerID(client)}, err
}

// Start takes those of the worker's shards that are free, and then keeps rebalancing in the background.
// The returned function releases every shard.
func (b *Balancer) Start(owner Owner) (stop func(), err error) {
	changes := make(chan struct{}, 1)
	stopListening, err := store.Listen(b.nc, changeSubject, func([]byte) {
		select {
		case changes <- struct{}{}:
		default:
		}
	})
	if err != nil {
		return nil, err
	}
	b.owner = owner
	// Stopping must not cut a write short, or the worker could hold a lease without knowing to release it.
	ctx, stopping := context.Background(), make(chan struct{})
	b.rebalance(ctx)
	b.started = true
	b.announceChange()
	var running sync.WaitGroup
	running.Go(func() {
		for ticks := time.Tick(rebalanceInterval); ; b.rebalance(ctx) {
			select {
			case <-stopping:
				return
			case <-ticks:
			case <-changes:
			}
		}
	})
	return func() {
		stopListening()
		close(stopping)
		running.Wait()
		b.leave(ctx)
	}, nil
}

// announceChange only saves the other workers a wait, so it does not matter if the message is lost.
func (b *Balancer) announceChange() { _ = b.nc.Publish(changeSubject, nil) }

func (b *Balancer) rebalance(ctx context.Context) {
	workers, listErr := b.announceAndListWorkers(ctx)
	err := b.updateLeases(ctx, func(shard int) bool {
		if listErr != nil { // Without the list of workers, the best guess is that nothing has changed.
			return b.held[shard] != nil
		}
		return assignedOwner(shard, workers) == b.workerID
	})
	if err := errors.Join(listErr, err); err != nil {
		b.log.Warn("cannot renew the webhook leases", zap.Error(err))
	}
}

// leave releases every shard, and takes this worker off the list of those that are alive.
func (b *Balancer) leave(ctx context.Context) {
	err := b.updateLeases(ctx, func(int) bool { return false })
	if err == nil {
		err = b.stream.Delete(ctx, b.aliveSeq)
	}
	b.announceChange()
	if err != nil {
		b.log.Warn("cannot release the webhook leases; they will lapse", zap.Error(err))
	}
}

// announceAndListWorkers stores that this worker is alive, and returns the ids of all that are.
func (b *Balancer) announceAndListWorkers(ctx context.Context) (workers []string, err error) {
	ack, err := b.stream.Publish(ctx, workerPrefix+b.workerID, store.Encode(leaseRecord{Owner: b.workerID}, nil))
	if err != nil {
		return nil, err
	}
	b.aliveSeq = ack.Sequence
	return listWorkers(ctx, b.stream)
}

// WorkerID is the name of the client's replica, in characters that a subject takes as they are.
func WorkerID(client *store.Client) string {
	return strings.ReplaceAll(subjects.Escape(client.Heartbeat.Replica()), "=", "_")
}

// Workers returns the id of each worker that is alive.
func Workers(ctx context.Context, client *store.Client) ([]string, error) {
	stream, err := client.Open(ctx, leaseStream)
	if err != nil {
		return nil, err
	}
	return listWorkers(ctx, stream)
}

func listWorkers(ctx context.Context, stream *store.Stream) (workers []string, err error) {
	info, err := stream.Info(ctx, workerPrefix+"*")
	if err != nil {
		return nil, err
	}
	for subject := range info.State.Subjects {
		workers = append(workers, strings.TrimPrefix(subject, workerPrefix))
	}
	return workers, nil
}

// updateLeases takes or renews the lease of each wanted shard, and releases the others.
func (b *Balancer) updateLeases(ctx context.Context, wanted func(shard int) bool) error {
	var all errgroup.Group
	for shard := range Count {
		all.Go(func() error { return b.updateLease(ctx, shard, wanted(shard)) })
	}
	err := all.Wait()
	if b.releasedAny.Swap(false) {
		b.announceChange()
	}
	return err
}

func (b *Balancer) updateLease(ctx context.Context, shard int, wanted bool) error {
	lease := b.held[shard]
	switch {
	case lease == nil && !wanted:
		return nil
	case lease == nil:
		return b.acquire(ctx, shard)
	case !wanted:
		return b.release(ctx, lease)
	}
	err := b.replace(ctx, lease, leaseRecord{Owner: b.workerID})
	if !streams.IsWriteConflict(err) {
		return err
	}
	// The lease has lapsed, and another worker may have sent meanwhile. So the shard starts afresh.
	b.held[shard] = nil
	b.owner.StopShard(lease)
	return b.acquire(ctx, shard)
}

// acquire takes a shard's lease, unless another worker has it or gets it first.
func (b *Balancer) acquire(ctx context.Context, shard int) error {
	previous, revision, err := store.ReadLast[leaseRecord](ctx, b.stream, leaseSubject(shard))
	if err != nil || (previous.Owner != "" && previous.Owner != b.workerID) {
		return err
	}
	lease := &Lease{Shard: shard, nc: b.nc, inherited: map[uint64]bool{}}
	if err := b.write(ctx, lease, leaseRecord{Owner: b.workerID}, revision); streams.IsWriteConflict(err) {
		return nil
	} else if err != nil {
		return err
	}
	now := time.Now()
	lease.PreviousOwnerStopped, lease.inheritedUntil = now, now.Add(time.Duration(previous.InFlightMS)*time.Millisecond)
	// A starting worker that finds no lease knows that any owner stopped a margin ago, so its first webhook
	// need not wait. Later on, a lease can also be missing because NATS has just lost its store.
	if revision == 0 && !b.started {
		lease.PreviousOwnerStopped = now.Add(-SafetyMargin)
	}
	for _, seq := range previous.InFlight {
		lease.inherited[seq] = true
	}
	b.held[shard] = lease
	b.owner.StartShard(lease)
	return nil
}

// release stops the work of a shard, and then frees its lease for the next owner.
func (b *Balancer) release(ctx context.Context, lease *Lease) error {
	b.held[lease.Shard] = nil
	inFlight, endsWithin := b.owner.StopShard(lease)
	// The attempts of the owner before this one may still be running too.
	if left := time.Until(lease.inheritedUntil); left > 0 && len(lease.inherited) > 0 {
		maps.Copy(inFlight, lease.inherited)
		endsWithin = max(endsWithin, left)
	}
	b.releasedAny.Store(true)
	return b.replace(ctx, lease, leaseRecord{InFlight: slices.Collect(maps.Keys(inFlight)), InFlightMS: endsWithin.Milliseconds()})
}

// replace overwrites a lease that this worker holds, and returns a conflict if it no longer does. If the
// reply to its last write was lost, the revision that it knows is out of date, so it looks and tries again.
func (b *Balancer) replace(ctx context.Context, lease *Lease, next leaseRecord) error {
	firstErr := b.write(ctx, lease, next, lease.lastWrite.Load().revision)
	if !streams.IsWriteConflict(firstErr) {
		return firstErr
	}
	stored, revision, err := store.ReadLast[leaseRecord](ctx, b.stream, leaseSubject(lease.Shard))
	switch {
	case err != nil:
		return err
	case stored.Owner != b.workerID:
		return firstErr
	default:
		return b.write(ctx, lease, next, revision)
	}
}

// write stores a lease only if the stored one has the given revision. Revision 0 means that there is none.
func (b *Balancer) write(ctx context.Context, lease *Lease, next leaseRecord, replaces uint64) error {
	sent, reconnects := time.Now(), b.nc.Stats().Reconnects
	ack, err := b.stream.Replace(ctx, leaseSubject(lease.Shard), store.Encode(next, nil), replaces)
	if err == nil {
		lease.lastWrite.Store(&leaseWrite{ack.Sequence, sent, reconnects})
	}
	return err
}

func leaseSubject(shard int) string { return fmt.Sprint(prefix, "shard.", shard) }
