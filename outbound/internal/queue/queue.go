// Package queue keeps webhooks in JetStream. Each queue has a stream of pending webhooks with a
// subject for each tenant; retries and dead letters have one stream each. Messages are read by
// subject and deleted when they are done with, so no tenant waits behind another.
package queue

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/webhookadmin"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	pendingStreamPrefix = "WEIR_WEBHOOKS_"
	// DuplicateWindow is how long a webhook's id is remembered.
	DuplicateWindow = time.Hour
	// moveWindow is how long a move from one lane to another is safe to repeat.
	moveWindow = 10 * time.Minute
)

var (
	retryStream = jetstream.StreamConfig{
		Name: "WEIR_WEBHOOK_RETRIES", Description: "Weir: webhooks that wait for a further attempt",
		Subjects: []string{Retrying.subject(Key{})},
		Discard:  jetstream.DiscardNew, MaxBytes: 1 << 30, Duplicates: moveWindow,
	}
	deadStream = jetstream.StreamConfig{
		Name: "WEIR_WEBHOOK_DEAD", Description: "Weir: webhooks that were given up",
		Subjects: []string{Dead.subject(Key{})},
		MaxAge:   30 * 24 * time.Hour, MaxBytes: 1 << 30, Duplicates: moveWindow,
	}
)

func pendingStream(queue policy.Queue) jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name: pendingStreamPrefix + queue.Name, Description: "Weir: webhooks that wait for a first attempt",
		Subjects: []string{Pending.subject(Key{Queue: queue.Name})},
		Discard:  jetstream.DiscardNew, DiscardNewPerSubject: true, MaxBytes: 1 << 30, Duplicates: DuplicateWindow,
		MaxMsgsPerSubject: queue.MaxPending, MaxMsgs: queue.MaxPending,
	}
	if queue.PerTenant {
		config.MaxMsgs = unlimited
	}
	return config
}

// Queues is every stored webhook.
type Queues struct {
	client        *store.Client
	retries, dead *store.Stream

	mu      sync.RWMutex
	pending map[string]*store.Stream
}

// Open creates the streams that are missing. It also finds the queues that the policy no longer
// has, so that their webhooks can be seen and purged.
func Open(ctx context.Context, client *store.Client, p *policy.Policy) (*Queues, error) {
	q := &Queues{client: client, pending: map[string]*store.Stream{}}
	var err error
	if q.retries, err = client.Open(ctx, retryStream); err != nil {
		return nil, err
	}
	if q.dead, err = client.Open(ctx, deadStream); err != nil {
		return nil, err
	}
	if err := q.Follow(ctx, p); err != nil {
		return nil, err
	}
	listing, cancel := context.WithTimeout(ctx, store.CallTimeout)
	defer cancel()
	names := client.JetStream.StreamNames(listing, jetstream.WithStreamListSubject(Pending.subject(Key{})))
	for stream := range names.Name() {
		if name, ours := strings.CutPrefix(stream, pendingStreamPrefix); ours && err == nil {
			_, err = q.open(ctx, policy.Queue{Name: name, PerTenant: true, MaxPending: 1})
		}
	}
	if err != nil {
		return nil, err
	}
	return q, names.Err()
}

// Follow makes sure that each of the policy's queues has its stream.
func (q *Queues) Follow(ctx context.Context, p *policy.Policy) error {
	for _, queue := range p.Outbound.Queues {
		if _, err := q.open(ctx, queue); err != nil {
			return err
		}
	}
	return nil
}

func (q *Queues) open(ctx context.Context, queue policy.Queue) (*store.Stream, error) {
	if stream := q.stream(Pending, queue.Name); stream != nil {
		return stream, nil
	}
	stream, err := q.client.Open(ctx, pendingStream(queue))
	if err != nil {
		return nil, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pending[queue.Name] = stream
	return stream, nil
}

// stream is nil for the pending lane of a queue that has not been opened.
func (q *Queues) stream(lane Lane, queue string) *store.Stream {
	switch lane {
	case Retrying:
		return q.retries
	case Dead:
		return q.dead
	default:
		q.mu.RLock()
		defer q.mu.RUnlock()
		return q.pending[queue]
	}
}

// Has says whether the queue is, or once was, in the policy.
func (q *Queues) Has(queue string) bool { return q.stream(Pending, queue) != nil }

// RetriesCrowded says whether the stream of retries was nearly full at the last census.
func (q *Queues) RetriesCrowded() bool { return crowded(q.retries.Known()) }

// streams lists where a lane keeps the webhooks of a key.
func (q *Queues) streams(lane Lane, key Key) []*store.Stream {
	if lane != Pending {
		return []*store.Stream{q.stream(lane, "")}
	}
	q.mu.RLock()
	defer q.mu.RUnlock()
	var found []*store.Stream
	for name, stream := range q.pending {
		if key.Queue == "" || key.Queue == name {
			found = append(found, stream)
		}
	}
	return found
}

// Next reads the key's first message past a sequence number, or returns [store.ErrNotFound]. With
// [store.ErrUnreadable] it returns the message's place.
func (q *Queues) Next(ctx context.Context, lane Lane, key Key, after uint64) (*Message, error) {
	stream := q.stream(lane, key.Queue)
	if stream == nil {
		return nil, store.ErrNotFound
	}
	raw, err := stream.Next(ctx, lane.subject(key), after)
	if err != nil {
		return nil, err
	}
	return decode(lane, raw)
}

// Get reads a message that Next once returned, or returns [store.ErrNotFound].
func (q *Queues) Get(ctx context.Context, lane Lane, queue string, seq uint64) (*Message, error) {
	raw, err := q.stream(lane, queue).Get(ctx, seq)
	if err != nil {
		return nil, err
	}
	return decode(lane, raw)
}

// Delete removes a message from where it was read.
func (q *Queues) Delete(ctx context.Context, m *Message) error {
	return q.stream(m.Lane, m.Queue).Delete(ctx, m.Seq)
}

// Move writes a message to the Retrying or Dead lane, and only then deletes it where it was read.
// Repeating a move that was cut short makes no second copy.
func (q *Queues) Move(ctx context.Context, m *Message, to Lane) error {
	if _, err := q.stream(to, m.Queue).Publish(ctx, to.subject(m.Key), m.encode(), jetstream.WithMsgID(m.place())); err != nil {
		return err
	}
	if to == Retrying {
		q.notify(Notice{Key: m.Key, Lane: Retrying})
	}
	return q.Delete(ctx, m)
}

func (m *Message) place() string { return fmt.Sprintf("%s/%s/%d", m.Lane, m.Queue, m.Seq) }

// Census counts the webhooks that the key covers, in the buckets that bucketOf puts them in. If a
// stream does not answer, it returns the error with the counts of the others.
func (q *Queues) Census(ctx context.Context, key Key, bucketOf func(Key) Key) (census map[Key]webhookadmin.Counts, failure error) {
	census = map[Key]webhookadmin.Counts{}
	for _, lane := range []Lane{Pending, Retrying, Dead} {
		for _, stream := range q.streams(lane, key) {
			info, err := stream.Info(ctx, lane.subject(key))
			if err != nil {
				failure = err
				continue
			}
			for subject, count := range info.State.Subjects {
				bucket := bucketOf(lane.key(subject))
				census[bucket] = lane.add(census[bucket], int64(count))
			}
		}
	}
	return census, failure
}

func (l Lane) add(counts webhookadmin.Counts, more int64) webhookadmin.Counts {
	switch l {
	case Pending:
		counts.Pending += more
	case Retrying:
		counts.Retrying += more
	case Dead:
		counts.Dead += more
	}
	return counts
}

// NewestDead is the sequence number of the newest dead letter, or 0 if the key has none.
func (q *Queues) NewestDead(ctx context.Context, key Key) (uint64, error) {
	info, err := q.dead.Info(ctx, Dead.subject(key))
	if err != nil || len(info.State.Subjects) == 0 {
		return 0, err
	}
	return info.State.LastSeq, nil
}

// Purge deletes a lane's webhooks that the key covers, and counts them.
func (q *Queues) Purge(ctx context.Context, lane Lane, key Key) (purged int64, err error) {
	if lane != Dead {
		defer q.notify(Notice{Key: key, Lane: lane, Purged: true})
	}
	for _, stream := range q.streams(lane, key) {
		count, err := stream.Purge(ctx, lane.subject(key))
		if err != nil {
			return purged, err
		}
		purged += count
	}
	return purged, nil
}
