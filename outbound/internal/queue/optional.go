package queue

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/fairshare"
	"github.com/weir/weir/outbound/internal/store"
)

// This file looks after the streams that webhooks can be sent without: the marks of high-priority
// webhooks, the history, and the delivered webhooks that are kept. NATS may refuse any of them.

const (
	maintainInterval = 2 * time.Second
)

func keptStream(queue policy.Queue) jetstream.StreamConfig {
	return streams.Kept(queue.Name).With(jetstream.StreamConfig{
		Description: "Weir: delivered webhooks, kept so that they can be sent again",
		Subjects:    []string{Delivered.subject(Key{Queue: queue.Name})}, MaxAge: queue.KeepDelivered,
	})
}

// Maintain opens the optional streams that NATS allows. Until the returned function is called, it keeps asking for
// the others, follows changes of keep_delivered, and keeps the history fairly shared. Call it once every
// other stream is open, so that these get only the storage that is left.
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
	q.openOptional(ctx, highMark, markStream, "high-priority webhooks wait behind ordinary ones, until NATS allows their stream")
	var err error
	for _, queue := range q.Policy.Current().Outbound.Queues {
		if queue.KeepDelivered > 0 {
			err = errors.Join(err, q.maintainKept(ctx, queue))
		}
	}
	q.logOptionalFailure(ctx, errors.Join(err, q.History.Maintain(ctx)))
}

func (q *Queues) maintainKept(ctx context.Context, queue policy.Queue) error {
	stream := q.openOptional(ctx, Delivered, keptStream(queue), "keep_delivered has no effect, until NATS allows its stream")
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

// openOptional returns the stream, or nil while it is refused. The warning says what then does not work.
func (q *Queues) openOptional(ctx context.Context, state State, config jetstream.StreamConfig, warning string) *fairshare.Stream {
	if open := q.optionalStream(config.Name); open != nil {
		return open
	}
	if q.refused[config.Name] == nil {
		q.refused[config.Name] = &store.Optional{Client: q.OptionalClient, Logger: q.Logger, Config: config, Without: warning}
	}
	stream := q.refused[config.Name].Open(ctx)
	if stream == nil {
		return nil
	}
	delete(q.refused, config.Name)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.optional[config.Name] = q.shareFairly(stream, state, config.Subjects[0])
	return q.optional[config.Name]
}

func (q *Queues) optionalStream(name string) *fairshare.Stream {
	q.mu.RLock()
	defer q.mu.RUnlock()
	return q.optional[name]
}

// storeOptional returns the stored message's sequence number, or 0 if the stream is nil or the write failed.
// If the stream is nearly full, on-call is told the effect.
func (q *Queues) storeOptional(ctx context.Context, stream *fairshare.Stream, subject string, data []byte, effect string) uint64 {
	if stream == nil {
		return 0
	}
	q.logOptionalFailure(ctx, stream.MakeRoom(ctx, len(data), effect))
	ack, err := stream.Publish(ctx, subject, data)
	if err != nil {
		q.logOptionalFailure(ctx, err)
		return 0
	}
	stream.Stored(subject, len(data))
	return ack.Sequence
}

func (q *Queues) logOptionalFailure(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		q.failureLog.Do(func() { q.Logger.Warn("an optional stream failed; webhooks are still sent", zap.Error(err)) })
	}
}
