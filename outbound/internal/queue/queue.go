// Package queue keeps webhooks in JetStream. Each queue of the policy has a stream for its pending webhooks. All
// queues share one stream for retries and one for dead letters.
//
// In every stream each tenant has a subject of its own. Webhooks are read by subject and deleted one by one, with
// no JetStream consumer, so no tenant waits behind another. A history of each webhook finds it by its id.
package queue

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// duplicateWindow is how long a webhook's id is remembered.
	duplicateWindow = time.Hour
	// moveWindow is how long a move from one stream to another can be repeated without making a second copy.
	moveWindow = 10 * time.Minute
)

var (
	retryStream = streams.WebhookRetries.With(jetstream.StreamConfig{
		Description: "Weir: webhooks that wait for a further attempt",
		Subjects:    []string{Retrying.subject(Key{})},
		Discard:     jetstream.DiscardNew, Duplicates: moveWindow,
	})
	deadStream = streams.DeadLetters.With(jetstream.StreamConfig{
		Description: "Weir: webhooks that were given up",
		Subjects:    []string{Dead.subject(Key{})},
		MaxAge:      30 * 24 * time.Hour, Duplicates: moveWindow,
	})
)

func pendingStream(queue policy.Queue) jetstream.StreamConfig {
	config := streams.Pending(queue.Name).With(jetstream.StreamConfig{
		Description: "Weir: webhooks that wait for a first attempt",
		Subjects:    []string{Pending.subject(Key{Queue: queue.Name})},
		Discard:     jetstream.DiscardNew, DiscardNewPerSubject: true, Duplicates: duplicateWindow,
		MaxMsgsPerSubject: queue.MaxPending, MaxMsgs: queue.MaxPending,
	})
	if queue.PerTenant {
		config.MaxMsgs = unlimited
	}
	return config
}

// Config is what [Queues] needs. Every field is required.
type Config struct {
	Client *store.Client
	// BestEffort is for the history, the marks of priority and the delivered webhooks. It is a client of its own so that
	// their failures neither hold up other writes nor make the role unready.
	BestEffort *store.Client
	Policy     *policy.Source
	Live       *overrides.Live
	Logger     *zap.Logger
	Now        func() time.Time
}

// Queues stores, reads, moves and counts the webhooks of all queues. It is safe for concurrent use.
type Queues struct {
	Config
	History              *History
	retries, dead, marks *store.Shared
	failureLog           rate.Sometimes

	// pending and kept have each queue's streams, by its name.
	mu            sync.RWMutex
	pending, kept map[string]*store.Shared
}

// Open creates the streams that are missing. It also opens those of queues that are no longer in the policy, so
// that their webhooks can be seen and purged.
func Open(ctx context.Context, cfg Config) (*Queues, error) {
	q := &Queues{Config: cfg, pending: map[string]*store.Shared{}, kept: map[string]*store.Shared{}}
	q.failureLog.Interval = time.Minute
	var err error
	if q.retries, err = q.openStream(ctx, q.Client, Retrying, retryStream); err != nil {
		return nil, err
	}
	if q.dead, err = q.openStream(ctx, q.Client, Dead, deadStream); err != nil {
		return nil, err
	}
	if q.History, err = openHistory(ctx, q.BestEffort, q.Logger); err != nil {
		return nil, err
	}
	if err := q.openMarks(ctx); err != nil {
		return nil, err
	}
	if err := q.EnsureStreams(ctx); err != nil {
		return nil, err
	}
	listing, cancel := context.WithTimeout(ctx, store.CallTimeout)
	defer cancel()
	names := q.Client.JetStream.StreamNames(listing)
	for stream := range names.Name() {
		if name, ours := strings.CutPrefix(strings.TrimSuffix(stream, store.SpareSuffix), streams.Pending("").Name); ours && err == nil {
			// The stream exists and keeps its own limits, so these are only placeholders.
			_, err = q.openPending(ctx, policy.Queue{Name: name, PerTenant: true, MaxPending: 1})
		}
	}
	return q, errors.Join(err, names.Err())
}

// EnsureStreams creates the streams of each queue that has been added to the policy.
func (q *Queues) EnsureStreams(ctx context.Context) error {
	for _, queue := range q.Policy.Current().Outbound.Queues {
		if _, err := q.openPending(ctx, queue); err != nil {
			return err
		}
		if err := q.openKept(ctx, queue); err != nil {
			return err
		}
	}
	return nil
}

func (q *Queues) openPending(ctx context.Context, queue policy.Queue) (*store.Shared, error) {
	if stream := q.stream(Pending, queue.Name); stream != nil {
		return stream, nil
	}
	stream, err := q.openStream(ctx, q.Client, Pending, pendingStream(queue))
	if err != nil {
		return nil, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pending[queue.Name] = stream
	return stream, nil
}

func (q *Queues) openStream(ctx context.Context, client *store.Client, state State, config jetstream.StreamConfig) (*store.Shared, error) {
	stream, err := client.Open(ctx, config)
	holderOf := func(subject string) store.Holder { return q.holder(state, keyOf(subject)) }
	return store.Share(stream, store.Layout{Filter: config.Subjects[0], HolderOf: holderOf, Sample: true}), err
}

// holder says who is charged for the room that a key's webhooks take. Retries are charged to their
// bucket, because it is the bucket that slows down when they take too much. Dead letters are charged
// to their tenant, whichever queue they came from.
func (q *Queues) holder(state State, key Key) store.Holder {
	switch state {
	case Retrying:
		key = BucketOf(q.Policy.Current(), key)
	case Dead:
		key.Queue = ""
	}
	return store.Holder{Tenant: key.Tenant, Filter: state.subject(key)}
}

// stream returns the stream for a queue's webhooks in a state. It returns nil for the pending webhooks of an
// unknown queue, and for delivered ones that are not kept.
func (q *Queues) stream(state State, queue string) *store.Shared {
	switch state {
	case Retrying:
		return q.retries
	case Dead:
		return q.dead
	case Delivered:
		q.mu.RLock()
		defer q.mu.RUnlock()
		return q.kept[queue]
	default:
		q.mu.RLock()
		defer q.mu.RUnlock()
		return q.pending[queue]
	}
}

// Has says whether the queue is, or once was, in the policy.
func (q *Queues) Has(queue string) bool { return q.stream(Pending, queue) != nil }

// Names lists the queues that are, or once were, in the policy.
func (q *Queues) Names() []string {
	q.mu.RLock()
	defer q.mu.RUnlock()
	return slices.Sorted(maps.Keys(q.pending))
}

// Rate returns the rate at which a bucket sends, with the tenant's tier and live changes applied. Its
// count is zero if the bucket is paused, or if its queue is no longer in the policy.
func (q *Queues) Rate(p *policy.Policy, bucket Key) policy.Limit {
	settings, known := p.Outbound.Queues[bucket.Queue]
	if !known {
		return policy.Limit{}
	}
	return q.Live.Rate(p, settings, bucket.Tenant, q.Now())
}

// TooManyRetries says whether the bucket has more than its share of the stream of retries.
func (q *Queues) TooManyRetries(bucket Key) bool {
	return q.retries.MustGiveWay(q.holder(Retrying, bucket), "The bucket with the most retries makes no first attempts until it has fewer.")
}

// streams lists the streams that may hold the key's webhooks in a state.
func (q *Queues) streams(state State, key Key) []*store.Shared {
	if state != Pending {
		return []*store.Shared{q.stream(state, "")}
	}
	q.mu.RLock()
	defer q.mu.RUnlock()
	var found []*store.Shared
	for name, stream := range q.pending {
		if key.Queue == "" || key.Queue == name {
			found = append(found, stream)
		}
	}
	return found
}

// Next reads the key's first webhook after a sequence number, or returns [store.ErrNotFound]. With
// [store.ErrUnreadable] it also returns a webhook that has only its key, state and sequence number.
func (q *Queues) Next(ctx context.Context, state State, key Key, after uint64) (*Webhook, error) {
	stream := q.stream(state, key.Queue)
	if stream == nil {
		return nil, store.ErrNotFound
	}
	raw, err := stream.Next(ctx, state.subject(key), after)
	if err != nil {
		return nil, err
	}
	return decode(state, raw)
}

// Get reads a webhook that Next once returned, or returns [store.ErrNotFound].
func (q *Queues) Get(ctx context.Context, state State, queue string, seq uint64) (*Webhook, error) {
	stream := q.stream(state, queue)
	if stream == nil {
		return nil, store.ErrNotFound
	}
	raw, err := stream.Get(ctx, seq)
	if err != nil {
		return nil, err
	}
	return decode(state, raw)
}

// Delete removes a webhook from the stream where it was read.
func (q *Queues) Delete(ctx context.Context, hook *Webhook) error {
	return q.stream(hook.State, hook.Queue).Delete(ctx, hook.Seq)
}

// Count counts the webhooks that the key selects, by bucket. If a stream does not answer, it returns the error
// together with the counts of the other streams.
func (q *Queues) Count(ctx context.Context, key Key) (byBucket map[Key]admin.Counts, failure error) {
	byBucket = map[Key]admin.Counts{}
	p := q.Policy.Current()
	for _, state := range []State{Pending, Retrying, Dead} {
		for _, stream := range q.streams(state, key) {
			info, err := countSubjects(ctx, stream, state, key)
			if err != nil {
				failure = err
				continue
			}
			for subject, count := range info.State.Subjects {
				bucket := BucketOf(p, keyOf(subject))
				byBucket[bucket] = byBucket[bucket].Plus(state.counts(int64(count)))
			}
		}
	}
	return byBucket, failure
}

// countSubjects also lets the stream correct its estimate of each tenant's share, when all are counted.
func countSubjects(ctx context.Context, stream *store.Shared, state State, key Key) (*jetstream.StreamInfo, error) {
	if key == (Key{}) {
		return stream.Count(ctx)
	}
	return stream.Info(ctx, state.subject(key))
}

// counts returns n webhooks in this state.
func (s State) counts(n int64) admin.Counts {
	switch s {
	case Pending:
		return admin.Counts{Pending: n}
	case Retrying:
		return admin.Counts{Retrying: n}
	case Dead:
		return admin.Counts{Dead: n}
	default:
		return admin.Counts{}
	}
}

// LocateDead returns a sequence number that none of the key's present dead letters is above, or 0 if it has none.
// If a tenant's are all in one queue, the key that it returns names that queue. Reading by such a key spares NATS
// a pass over all other tenants for each letter.
func (q *Queues) LocateDead(ctx context.Context, key Key) (_ Key, lastSeq uint64, _ error) {
	filter := ""
	if key.Tenant != "" {
		filter = Dead.subject(key)
	}
	info, err := q.dead.Info(ctx, filter)
	if err != nil || (filter != "" && len(info.State.Subjects) == 0) {
		return key, 0, err
	}
	if found := slices.Collect(maps.Keys(info.State.Subjects)); len(found) == 1 {
		key = keyOf(found[0])
	}
	return key, info.State.LastSeq, nil
}

// Purge deletes the key's webhooks in one state, and returns how many there were.
func (q *Queues) Purge(ctx context.Context, state State, key Key) (purged int64, err error) {
	if state != Dead {
		defer q.notify(Notice{Key: key, State: state, Purged: true})
	}
	if state == Pending {
		_, err := q.marks.Purge(ctx, markSubject(key))
		q.logBestEffort(ctx, err)
	}
	for _, stream := range q.streams(state, key) {
		count, err := stream.Purge(ctx, state.subject(key))
		if err != nil {
			return purged, err
		}
		purged += count
	}
	return purged, nil
}
