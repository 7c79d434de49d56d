package queue

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/store"
)

// This file looks after what is done on a best-effort basis: the marks of high-priority webhooks, the history,
// the delivered webhooks that are kept, and notices. No webhook is refused or sent twice for their sake.

const maintainInterval = 2 * time.Second

func keptStream(queue policy.Queue) jetstream.StreamConfig {
	return streams.Kept(queue.Name).With(jetstream.StreamConfig{
		Description: "Weir: delivered webhooks, kept so that they can be sent again",
		Subjects:    []string{Delivered.subject(Key{Queue: queue.Name})}, MaxAge: queue.KeepDelivered,
	})
}

func (q *Queues) openKept(ctx context.Context, queue policy.Queue) error {
	if queue.KeepDelivered == 0 || q.stream(Delivered, queue.Name) != nil {
		return nil
	}
	stream, err := q.openStream(ctx, q.BestEffort, Delivered, keptStream(queue))
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.kept[queue.Name] = stream
	return nil
}

// Maintain follows changes of keep_delivered, and keeps the history fairly shared, until the returned function is called.
func (q *Queues) Maintain() (stop func(), err error) {
	ctx, cancel := context.WithCancel(context.Background())
	q.maintainOnce(ctx)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for retry.Sleep(ctx, maintainInterval) == nil {
			q.maintainOnce(ctx)
		}
	}()
	return func() {
		cancel()
		<-stopped
	}, nil
}

func (q *Queues) maintainOnce(ctx context.Context) {
	var err error
	for _, queue := range q.Policy.Current().Outbound.Queues {
		if queue.KeepDelivered > 0 {
			err = errors.Join(err, q.maintainKept(ctx, queue))
		}
	}
	q.logBestEffort(ctx, errors.Join(err, q.History.Trim(ctx)))
}

func (q *Queues) maintainKept(ctx context.Context, queue policy.Queue) error {
	stream := q.stream(Delivered, queue.Name)
	if stream == nil {
		return nil
	}
	if info, err := stream.Count(ctx); err != nil || info.Config.MaxAge == queue.KeepDelivered {
		return err
	}
	return stream.Update(ctx, func(config *jetstream.StreamConfig) {
		config.MaxAge, config.Duplicates = queue.KeepDelivered, min(config.Duplicates, queue.KeepDelivered)
	})
}

// storeIfAble returns the stored message's sequence number, or 0 if the stream is nil or the write failed.
// If the stream is nearly full, on-call is told the effect.
func (q *Queues) storeIfAble(ctx context.Context, stream *store.Shared, subject string, data []byte, effect string) uint64 {
	if stream == nil {
		return 0
	}
	q.logBestEffort(ctx, stream.MakeRoom(ctx, len(data), effect))
	ack, err := stream.Publish(ctx, subject, data)
	if err != nil {
		q.logBestEffort(ctx, err)
		return 0
	}
	stream.Stored(subject, len(data))
	return ack.Sequence
}

func (q *Queues) logBestEffort(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		q.failureLog.Do(func() {
			q.Logger.Warn("the history, a priority or a delivered webhook could not be kept; webhooks are still sent", zap.Error(err))
		})
	}
}

const noticeSubject = prefix + "notice"

// Notice tells every worker that a webhook was stored, or that webhooks were purged, so that the one which sends
// them can act at once. A notice can be lost. The worker then finds out at its next [Queues.Count].
type Notice struct {
	Key
	State  State `json:"lane"`
	Purged bool  `json:"purged,omitempty"`
	// Seq is the sequence number of a pending webhook that was stored.
	Seq uint64 `json:"seq,omitempty"`
	// High says that the webhook has a [HighMark].
	High bool `json:"high,omitempty"`
}

func (q *Queues) notify(notice Notice) {
	data, _ := json.Marshal(notice) // Plain fields always encode.
	_ = q.Client.NATS.Publish(noticeSubject, data)
}

// Watch calls receive with the notices of every worker, this one included.
func (q *Queues) Watch(receive func(Notice)) (stop func(), err error) {
	return store.Listen(q.Client.NATS, noticeSubject, func(data []byte) {
		var notice Notice
		if json.Unmarshal(data, &notice) == nil {
			receive(notice)
		}
	})
}
