package queue

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// This file changes a stored webhook's state. The history is written before the webhook is deleted from
// its old place, so whoever follows the history there and finds nothing can read on to its new one.

// Move stores a webhook as Retrying or Dead, and only then deletes it where it was read, so a crash cannot lose
// it. Repeating a move that was cut short makes no second copy. A webhook that has been purged since it was read
// stays purged, and the error is [store.ErrNotFound].
func (q *Queues) Move(ctx context.Context, hook *Webhook, to State) error {
	if _, err := q.Get(ctx, hook.State, hook.Queue, hook.Seq); err != nil {
		return err
	}
	moved := *hook
	if moved.From = (Place{}); to == Retrying {
		moved.From = hook.Place()
	}
	stream, subject, data := q.stream(to, hook.Queue), to.subject(hook.Key), moved.encode()
	if to == Dead {
		if err := stream.MakeRoom(ctx, len(data), "The oldest dead letters of the tenant that has the most are deleted."); err != nil {
			return err
		}
	}
	ack, err := stream.Publish(ctx, subject, data, jetstream.WithMsgID(hook.moveID()))
	if err != nil {
		return err
	}
	stream.Stored(subject, len(data))
	if to == Retrying {
		q.notify(Notice{Key: hook.Key, State: Retrying})
	}
	q.record(ctx, hook, to.at(ack.Sequence))
	return q.Delete(ctx, hook)
}

// FinishMove deletes the copy that a killed worker left in the place that a retry came from, and returns it. If
// there is none, as is usual, it returns nil.
func (q *Queues) FinishMove(ctx context.Context, retry *Webhook) (*Webhook, error) {
	if retry.From.Seq == 0 {
		return nil, nil
	}
	left, err := q.Get(ctx, State(retry.From.State), retry.Queue, retry.From.Seq)
	if errors.Is(err, store.ErrNotFound) || (err == nil && (left.Key != retry.Key || left.ID != retry.ID)) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	q.record(ctx, left, retry.Place())
	return left, q.Delete(ctx, left)
}

// moveID is a JetStream message id that is the same each time the same stored webhook is moved.
func (w *Webhook) moveID() string { return fmt.Sprintf("%s/%s/%d", w.State, w.Queue, w.Place().Seq) }

// RecordDelivery writes the history of a delivered webhook, and keeps a copy if its queue asks for that.
// Neither is worth sending the webhook twice for, so the caller deletes it whether or not they succeed.
func (q *Queues) RecordDelivery(ctx context.Context, hook *Webhook) {
	var keptAt uint64
	if q.Policy.Current().Outbound.Queues[hook.Queue].KeepDelivered > 0 {
		keptAt = q.storeIfAble(ctx, q.stream(Delivered, hook.Queue), Delivered.subject(hook.Key), hook.encode(),
			"The oldest delivered webhooks of the tenant that has the most can no longer be redelivered.")
	}
	q.record(ctx, hook, Delivered.at(keptAt))
}

// Cancel deletes a pending or retrying webhook. Only the bucket that sends the webhook may call it. Here the
// history comes last, since it must never call a webhook cancelled that can still be sent.
func (q *Queues) Cancel(ctx context.Context, hook *Webhook) error {
	if err := q.Delete(ctx, hook); err != nil {
		return err
	}
	q.record(ctx, hook, Place{State: subjects.WebhookCancelled})
	return nil
}

func (q *Queues) record(ctx context.Context, hook *Webhook, to Place) {
	q.History.Append(ctx, hook.Tenant, hook.ID, HistoryRecord{
		Queue: hook.Queue, Accepted: hook.Origin(), Place: to, From: hook.Place(),
		Attempt: hook.Attempt, Reason: hook.Reason, Host: hook.Host(), Priority: hook.Priority,
	})
}
