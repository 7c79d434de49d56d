package queue

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	unlimited = -1
	// crowdedPending is a tenant's cap once its queue's stream is crowded.
	crowdedPending = 100
)

// Added waits until JetStream has a webhook. Its error is a queue_full if there was no room.
type Added func(context.Context) (duplicate bool, err error)

// Add begins to store a new webhook. Webhooks are stored in the order of these calls. Only an id that
// the sender chose is worth remembering.
func (q *Queues) Add(ctx context.Context, queue policy.Queue, m *Message, rememberID bool) Added {
	if !rememberID {
		return q.add(ctx, queue, m, "")
	}
	return q.add(ctx, queue, m, subjects.Escape(m.Tenant)+"."+subjects.Escape(m.ID))
}

// Replay puts a dead letter at the end of its queue, with its attempts and time to live renewed.
func (q *Queues) Replay(ctx context.Context, queue policy.Queue, dead *Message, now time.Time) error {
	fresh := &Message{Key: dead.Key, ID: dead.ID, URL: dead.URL, Headers: dead.Headers, Body: dead.Body, Accepted: now, TTLMS: dead.TTLMS}
	if _, err := q.add(ctx, queue, fresh, dead.place())(ctx); err != nil {
		return err
	}
	return q.Delete(ctx, dead)
}

func (q *Queues) add(ctx context.Context, queue policy.Queue, m *Message, id string) Added {
	write, limit := q.begin(ctx, queue, m, id)
	return func(ctx context.Context) (bool, error) {
		ack, err := write(ctx)
		switch {
		case store.Full(err):
			return false, rpc.Errorf(subjects.QueueFull, "queue: %s has no room; a bucket holds up to %d webhooks, and the queue %d MiB",
				queue.Name, limit, q.stream(Pending, queue.Name).Known().Config.MaxBytes>>20)
		case err != nil:
			return false, err
		case !ack.Duplicate:
			q.notify(Notice{Key: m.Key, Lane: Pending})
		}
		return ack.Duplicate, nil
	}
}

// begin leaves it to the stream to enforce the bucket's cap, where it can. But a stream's cap is only
// ever raised, since lowering it deletes messages; a lower one is enforced by counting first.
func (q *Queues) begin(ctx context.Context, queue policy.Queue, m *Message, id string) (write store.Write, limit int64) {
	stream, err := q.open(ctx, queue)
	if err == nil {
		err = raiseCaps(ctx, stream, pendingStream(queue))
	}
	if err != nil {
		return finished(nil, err), 0
	}
	var options []jetstream.PublishOpt
	if id != "" {
		options = append(options, jetstream.WithMsgID(id))
	}
	known, bucket := stream.Known(), Key{Queue: queue.Name}
	limit, enforced := queue.MaxPending, known.Config.MaxMsgs
	if queue.PerTenant {
		bucket, enforced = m.Key, known.Config.MaxMsgsPerSubject
		if crowded(known) {
			limit = min(limit, crowdedPending)
		}
	}
	if limit == enforced {
		return stream.Begin(Pending.subject(m.Key), m.encode(), options...), limit
	}
	info, err := stream.Info(ctx, Pending.subject(bucket))
	if err != nil {
		return finished(nil, err), limit
	}
	if store.Total(info) >= limit {
		return finished(stream.Refuse(ctx, Pending.subject(m.Key), id)), limit
	}
	return finished(stream.Publish(ctx, Pending.subject(m.Key), m.encode(), options...)), limit
}

// crowded says whether a stream is three quarters full. The last quarter is kept for the tenants that
// did not fill it.
func crowded(stream *jetstream.StreamInfo) bool {
	room := stream.Config.MaxBytes
	return room > 0 && int64(stream.State.Bytes) > room/4*3
}

func finished(ack *jetstream.PubAck, err error) store.Write {
	return func(context.Context) (*jetstream.PubAck, error) { return ack, err }
}

func raiseCaps(ctx context.Context, stream *store.Stream, want jetstream.StreamConfig) error {
	has := &stream.Known().Config
	if larger(has.MaxMsgs, want.MaxMsgs) == has.MaxMsgs && larger(has.MaxMsgsPerSubject, want.MaxMsgsPerSubject) == has.MaxMsgsPerSubject {
		return nil
	}
	return stream.Update(ctx, func(config *jetstream.StreamConfig) {
		config.MaxMsgs = larger(config.MaxMsgs, want.MaxMsgs)
		config.MaxMsgsPerSubject = larger(config.MaxMsgsPerSubject, want.MaxMsgsPerSubject)
	})
}

func larger(a, b int64) int64 {
	if a == unlimited || b == unlimited {
		return unlimited
	}
	return max(a, b)
}
