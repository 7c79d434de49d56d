package queue

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/outbound/internal/history"
	"github.com/weir/weir/subjects"
)

// This file changes a stored webhook's state. The history is written before the webhook is deleted from
// its old place, so whoever follows the history there and finds nothing can read on to its new one.

// Move stores a webhook as Retrying or Dead, and only then deletes it where it was read, so a crash cannot lose
// it. Repeating a move that was cut short makes no second copy.
func (q *Queues) Move(ctx context.Context, hook *Webhook, to State) error {
	stream, subject, data := q.stream(to, hook.Queue), to.subject(hook.Key), hook.encode()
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

// moveID is a JetStream message id that is the same each time the same stored webhook is moved.
func (w *Webhook) moveID() string { return fmt.Sprintf("%s/%s/%d", w.State, w.Queue, w.Place().Seq) }

// RecordDelivery writes the history of a delivered webhook, and keeps a copy if its queue asks for that.
// Neither is worth sending the webhook twice for, so the caller deletes it whether or not they succeed.
func (q *Queues) RecordDelivery(ctx context.Context, hook *Webhook) {
	var keptAt uint64
	if q.Policy.Current().Outbound.Queues[hook.Queue].KeepDelivered > 0 {
		keptAt = q.storeOptional(ctx, q.stream(Delivered, hook.Queue), Delivered.subject(hook.Key), hook.encode(),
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
	q.record(ctx, hook, history.Place{State: subjects.WebhookCancelled})
	return nil
}

func (q *Queues) record(ctx context.Context, hook *Webhook, to history.Place) {
	q.History.Append(ctx, hook.Tenant, hook.ID, history.Record{
		Queue: hook.Queue, Accepted: hook.Origin(), Place: to, From: hook.Place(),
		Attempt: hook.Attempt, Reason: hook.Reason, Host: hook.Host(), Priority: hook.Priority,
	})
}
