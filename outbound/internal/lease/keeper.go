package lease

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	prefix       = rpc.InternalPrefix + "webhook.lease."
	workerPrefix = prefix + "worker."
	// changeSubject tells the workers not to wait for their next round.
	changeSubject = prefix + "change"
	roundInterval = 2 * time.Second
)

var leaseStream = jetstream.StreamConfig{
	Name: "WEIR_WEBHOOK_LEASES", Description: "Weir: which worker sends which webhooks",
	Subjects: []string{prefix + "*.*"}, MaxMsgsPerSubject: 1, MaxAge: ttl, MaxBytes: 16 << 20,
}

// record is a stored lease. One without an owner was released.
type record struct {
	Owner        string   `json:"owner,omitempty"`
	Unfinished   []uint64 `json:"unfinished,omitempty"`
	UnfinishedMS int64    `json:"unfinished_ms,omitempty"`
}

// Owner does a shard's work. Its methods may be called for several shards at once.
type Owner interface {
	Take(*Tenure)
	// Yield returns once the owner will start nothing more in the shard. It names the work that is
	// still under way, and how long that can last.
	Yield(*Tenure) (unfinished []uint64, within time.Duration)
}

// Keeper holds one worker's leases.
type Keeper struct {
	nc     *nats.Conn
	stream *store.Stream
	log    *zap.Logger
	id     string

	owner     Owner
	held      [Shards]*Tenure
	heartbeat uint64
	// seasoned is set after the first round.
	seasoned bool
	released atomic.Bool
}

// Open creates the stream of leases if it is missing.
func Open(ctx context.Context, client *store.Client, log *zap.Logger) (*Keeper, error) {
	stream, err := client.Open(ctx, leaseStream)
	return &Keeper{nc: client.NATS, stream: stream, log: log, id: nuid.Next()}, err
}

// Start takes the worker's share of the free shards, and then keeps it fair. Stop releases them all.
func (k *Keeper) Start(owner Owner) (stop func(), err error) {
	changes := make(chan struct{}, 1)
	stopListening, err := store.Listen(k.nc, changeSubject, func([]byte) {
		select {
		case changes <- struct{}{}:
		default:
		}
	})
	if err != nil {
		return nil, err
	}
	k.owner = owner
	// No write is cut short by a stop: its lease could then not be released.
	ctx, stopping, stopped := context.Background(), make(chan struct{}), make(chan struct{})
	k.round(ctx)
	k.seasoned = true
	k.announce()
	go func() {
		defer close(stopped)
		tick := time.NewTicker(roundInterval)
		defer tick.Stop()
		for {
			select {
			case <-stopping:
				return
			case <-tick.C:
			case <-changes:
			}
			k.round(ctx)
		}
	}()
	return func() {
		stopListening()
		close(stopping)
		<-stopped
		k.leave(ctx)
	}, nil
}

func (k *Keeper) announce() { _ = k.nc.Publish(changeSubject, nil) }

func (k *Keeper) round(ctx context.Context) {
	workers, rollErr := k.callRoll(ctx)
	err := k.tendAll(ctx, func(shard int) bool {
		if rollErr != nil {
			return k.held[shard] != nil
		}
		return rightfulOwner(shard, workers) == k.id
	})
	if err = errors.Join(rollErr, err); err != nil {
		k.log.Warn("cannot renew the webhook leases", zap.Error(err))
	}
}

func (k *Keeper) leave(ctx context.Context) {
	err := k.tendAll(ctx, func(int) bool { return false })
	if err == nil {
		err = k.stream.Delete(ctx, k.heartbeat)
	}
	if k.announce(); err != nil {
		k.log.Warn("cannot release the webhook leases; they will lapse", zap.Error(err))
	}
}

// callRoll says that this worker is alive, and lists all that are.
func (k *Keeper) callRoll(ctx context.Context) (workers []string, err error) {
	ack, err := k.stream.Publish(ctx, workerPrefix+k.id, store.Encode(record{Owner: k.id}, nil))
	if err != nil {
		return nil, err
	}
	k.heartbeat = ack.Sequence
	info, err := k.stream.Info(ctx, workerPrefix+"*")
	if err != nil {
		return nil, err
	}
	for subject := range info.State.Subjects {
		workers = append(workers, strings.TrimPrefix(subject, workerPrefix))
	}
	return workers, nil
}

func (k *Keeper) tendAll(ctx context.Context, wanted func(shard int) bool) error {
	var all errgroup.Group
	for shard := range Shards {
		all.Go(func() error { return k.tend(ctx, shard, wanted(shard)) })
	}
	err := all.Wait()
	if k.released.Swap(false) {
		k.announce()
	}
	return err
}

func (k *Keeper) tend(ctx context.Context, shard int, wanted bool) error {
	tenure := k.held[shard]
	switch {
	case tenure == nil && !wanted:
		return nil
	case tenure == nil:
		return k.acquire(ctx, shard)
	case !wanted:
		return k.release(ctx, tenure)
	}
	err := k.rewrite(ctx, tenure, record{Owner: k.id})
	if !store.Conflict(err) {
		return err
	}
	k.held[shard] = nil
	k.owner.Yield(tenure)
	return k.acquire(ctx, shard)
}

func (k *Keeper) acquire(ctx context.Context, shard int) error {
	last, revision, err := k.read(ctx, shard)
	if err != nil || (last.Owner != "" && last.Owner != k.id) {
		return err
	}
	tenure := &Tenure{Shard: shard, nc: k.nc, unfinished: map[uint64]bool{}}
	if err := k.write(ctx, tenure, record{Owner: k.id}, revision); store.Conflict(err) {
		return nil
	} else if err != nil {
		return err
	}
	now := time.Now()
	tenure.QuietSince, tenure.unfinishedUntil = now, now.Add(time.Duration(last.UnfinishedMS)*time.Millisecond)
	if revision == 0 && !k.seasoned { // Nobody held it, or their lease lapsed: a first start need not wait.
		tenure.QuietSince = now.Add(-Margin)
	}
	for _, work := range last.Unfinished {
		tenure.unfinished[work] = true
	}
	k.held[shard] = tenure
	k.owner.Take(tenure)
	return nil
}

func (k *Keeper) release(ctx context.Context, tenure *Tenure) error {
	k.held[tenure.Shard] = nil
	unfinished, within := k.owner.Yield(tenure)
	if left := time.Until(tenure.unfinishedUntil); left > 0 && len(tenure.unfinished) > 0 {
		unfinished, within = slices.AppendSeq(unfinished, maps.Keys(tenure.unfinished)), max(within, left)
	}
	k.released.Store(true)
	return k.rewrite(ctx, tenure, record{Unfinished: unfinished, UnfinishedMS: within.Milliseconds()})
}

// rewrite replaces a lease that this worker holds, even if the reply to its last write was lost.
func (k *Keeper) rewrite(ctx context.Context, tenure *Tenure, next record) error {
	conflict := k.write(ctx, tenure, next, tenure.proof.Load().revision)
	if !store.Conflict(conflict) {
		return conflict
	}
	last, revision, err := k.read(ctx, tenure.Shard)
	switch {
	case err != nil:
		return err
	case last.Owner != k.id:
		return conflict
	default:
		return k.write(ctx, tenure, next, revision)
	}
}

func (k *Keeper) write(ctx context.Context, tenure *Tenure, next record, revision uint64) (err error) {
	p := &proof{sent: time.Now(), reconnects: k.nc.Stats().Reconnects}
	if p.revision, err = k.stream.Swap(ctx, subject(tenure.Shard), store.Encode(next, nil), revision); err == nil {
		tenure.proof.Store(p)
	}
	return err
}

// read returns revision 0 for a shard that has no lease.
func (k *Keeper) read(ctx context.Context, shard int) (last record, revision uint64, err error) {
	msg, err := k.stream.Last(ctx, subject(shard))
	if errors.Is(err, store.ErrNotFound) {
		return last, 0, nil
	} else if err != nil {
		return last, 0, err
	}
	last, _, err = store.Decode[record](msg.Data)
	return last, msg.Sequence, err
}

func subject(shard int) string { return fmt.Sprint(prefix, "shard.", shard) }
