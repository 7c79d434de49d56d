package queue

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// unlimited is how JetStream writes a limit that is not set.
const unlimited = -1

const refusalEffect = "New webhooks of the tenant that has the most waiting are refused."

// PendingAdd is a webhook on its way to JetStream. Calling it waits until the webhook is stored, or is found to be
// a duplicate. If there was no room, its error has the code queue_full.
type PendingAdd func(context.Context) (duplicate bool, err error)

// Add begins to store a new webhook. Webhooks are stored in the order of these calls. With rememberID, another
// webhook of the tenant with the same id is a duplicate for an hour. That is of use only for an id that the sender
// chose.
func (q *Queues) Add(ctx context.Context, queue policy.Queue, hook *Webhook, rememberID bool) PendingAdd {
	if !rememberID {
		return q.add(ctx, queue, hook, "")
	}
	return q.add(ctx, queue, hook, subjects.Escape(hook.Tenant)+"."+subjects.Escape(hook.ID))
}

// Replay puts a stored webhook at the end of its queue, with its attempts and time to live renewed, and then
// deletes it where it was. It goes to the URL that it has now. Only the bucket that sends a pending or a
// retrying webhook may replay it, since only that one knows whether an attempt is running.
func (q *Queues) Replay(ctx context.Context, queue policy.Queue, old *Webhook) error {
	fresh := &Webhook{
		Key: old.Key, ID: old.ID, URL: old.URL, Headers: old.Headers, Body: old.Body, TTLMS: old.TTLMS, Priority: old.Priority,
		Accepted: q.Now().UTC().Truncate(time.Millisecond), FirstAccepted: old.Origin(), State: old.State, Seq: old.Place().Seq, Traceparent: old.Traceparent,
	}
	if _, err := q.add(ctx, queue, fresh, old.moveID())(ctx); err != nil {
		return err
	}
	return q.Delete(ctx, old)
}

// add stores the webhook under a JetStream message id, unless that is empty.
func (q *Queues) add(ctx context.Context, queue policy.Queue, hook *Webhook, messageID string) PendingAdd {
	stream, err := q.openPending(ctx, queue)
	if err == nil {
		err = raiseCaps(ctx, stream, pendingStream(queue))
	}
	if err != nil {
		return failed(err)
	}
	subject := Pending.subject(hook.Key)
	if stream.MustGiveWay(q.holder(Pending, hook.Key), refusalEffect) {
		return q.refuseUnlessStored(hook, messageID, rpc.Errorf(subjects.QueueFull,
			"queue: %s is nearly full, and this tenant has more than its share of it; the queue holds %d MiB", queue.Name, stream.CachedInfo().Config.MaxBytes>>20))
	}
	if !queue.PerTenant && stream.HasTooMany(ctx, q.holder(Pending, hook.Key), queue.MaxPending, refusalEffect) {
		return q.refuseUnlessStored(hook, messageID, rpc.Errorf(subjects.QueueFull,
			"queue: %s is nearly full, and this tenant has more than its share of it; the queue holds %d webhooks", queue.Name, queue.MaxPending))
	}
	var options []jetstream.PublishOpt
	if messageID != "" {
		options = append(options, jetstream.WithMsgID(messageID))
	}
	data := hook.encode()

	// The stream enforces max_pending itself where it can. But its cap is only ever raised, since
	// lowering it would delete messages. So a lower max_pending is enforced by counting first.
	bucket, streamCap := Key{Queue: queue.Name}, stream.CachedInfo().Config.MaxMsgs
	if queue.PerTenant {
		bucket, streamCap = hook.Key, stream.CachedInfo().Config.MaxMsgsPerSubject
	}
	var write store.PendingWrite
	if queue.MaxPending == streamCap {
		write = stream.PublishAsync(subject, data, options...)
	} else {
		info, err := stream.Info(ctx, Pending.subject(bucket))
		if err != nil {
			return failed(err)
		}
		if store.MessageCount(info) >= queue.MaxPending {
			return q.refuseUnlessStored(hook, messageID, noRoom(queue, stream))
		}
		// The next webhook's count must include this one, so the write is awaited here.
		ack, err := stream.Publish(ctx, subject, data, options...)
		write = func(context.Context) (*jetstream.PubAck, error) { return ack, err }
	}
	return func(ctx context.Context) (bool, error) {
		ack, err := write(ctx)
		switch {
		case store.AtStreamLimit(err):
			return false, noRoom(queue, stream)
		case store.IsFull(err):
			return false, rpc.Errorf(subjects.QueueFull, "queue: JetStream has no room, on its disk or in its account")
		case err != nil:
			return false, err
		}
		// A duplicate is marked too, since the worker that stored it may have died before it could.
		marked := hook.IsHigh() && q.markHigh(ctx, hook.Key, ack.Sequence)
		if marked || !ack.Duplicate {
			q.notify(Notice{Key: hook.Key, State: Pending, Seq: ack.Sequence, High: marked})
		}
		if !ack.Duplicate {
			stream.Stored(subject, len(data))
			q.record(ctx, hook, Pending.at(ack.Sequence))
		}
		return ack.Duplicate, nil
	}
}

func failed(err error) PendingAdd {
	return func(context.Context) (bool, error) { return false, err }
}

func noRoom(queue policy.Queue, stream *store.Shared) error {
	return rpc.Errorf(subjects.QueueFull, "queue: %s has no room; a bucket holds up to %d webhooks, and the queue %d MiB",
		queue.Name, queue.MaxPending, stream.CachedInfo().Config.MaxBytes>>20)
}

// refuseUnlessStored refuses a webhook, unless its history shows that it repeats one that was stored. It reads
// the history only when its result is called, so a tenant that is being refused holds up no other.
func (q *Queues) refuseUnlessStored(hook *Webhook, messageID string, refusal error) PendingAdd {
	if messageID == "" {
		return failed(refusal)
	}
	return func(ctx context.Context) (bool, error) {
		timeline, err := q.History.Read(ctx, hook.Tenant, hook.ID, hook.Queue)
		if err != nil {
			return false, err
		}
		repeats := hook.Accepted.Sub(timeline.Latest.Accepted) < duplicateWindow
		if replayedFrom := hook.Place(); replayedFrom != (Place{}) {
			repeats = timeline.Latest.From == replayedFrom && timeline.Latest.State == subjects.WebhookPending
		}
		if timeline.Records > 0 && repeats {
			return true, nil
		}
		return false, refusal
	}
}

// raiseCaps raises the stream's limits on its number of messages to the wanted ones. It never lowers them.
func raiseCaps(ctx context.Context, stream *store.Shared, want jetstream.StreamConfig) error {
	has := &stream.CachedInfo().Config
	if higherCap(has.MaxMsgs, want.MaxMsgs) == has.MaxMsgs && higherCap(has.MaxMsgsPerSubject, want.MaxMsgsPerSubject) == has.MaxMsgsPerSubject {
		return nil
	}
	return stream.Update(ctx, func(config *jetstream.StreamConfig) {
		config.MaxMsgs = higherCap(config.MaxMsgs, want.MaxMsgs)
		config.MaxMsgsPerSubject = higherCap(config.MaxMsgsPerSubject, want.MaxMsgsPerSubject)
	})
}

func higherCap(a, b int64) int64 {
	if a == unlimited || b == unlimited {
		return unlimited
	}
	return max(a, b)
}
