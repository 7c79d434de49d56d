// Package feed reads a JetStream stream in batches, and keeps reading while NATS restarts, elects a
// leader or loses its store.
package feed

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/streams"
)

const (
	// maxBatch is the most messages handled at once.
	maxBatch = 2048
	// idleWait is how long a pull waits. A pull that NATS has lost goes unnoticed for as long.
	idleWait    = 3 * time.Second
	gatherTime  = 100 * time.Millisecond
	callTimeout = 3 * time.Second
	// failurePause is the least time between two attempts to read.
	failurePause = 250 * time.Millisecond
)

// Feed is a stream to read. It is created if it is missing.
type Feed struct {
	JS     jetstream.JetStream
	Stream jetstream.StreamConfig
	// Subjects, unless empty, are the only ones read.
	Subjects []string
	Logger   *zap.Logger
	Progress *Progress
}

// Position is a message's place in a stream. The time tells it from another message that has the
// same sequence because NATS lost the first. With only a time, it is the place before all later ones.
type Position struct {
	Sequence uint64    `json:"sequence"`
	Stored   time.Time `json:"stored"`
}

// Message is one message of a batch.
type Message struct {
	jetstream.Msg
	Position Position

	delivery uint64 // counts the consumer's deliveries
	pending  uint64 // messages after this one, apart from those to be delivered again
	repeated bool
}

// Handler deals with a batch. If it fails, it is given those messages again.
type Handler func(context.Context, []Message) error

// persist repeats read until ctx ends, or NATS rejects a setting.
func (f *Feed) persist(ctx context.Context, read func(jetstream.Stream) error) error {
	for ctx.Err() == nil {
		var stream jetstream.Stream
		err := streams.Retry(ctx, f.Logger, func() (err error) {
			if stream, err = streams.Ensure(ctx, f.JS, f.Stream); err != nil {
				f.Progress.interrupted()
			}
			return err
		})
		if err != nil && ctx.Err() == nil {
			return err
		}
		if err == nil {
			err = read(stream)
		}
		if ctx.Err() == nil {
			f.Progress.interrupted()
			f.Logger.Warn("reading was interrupted; resuming", zap.String("stream", f.Stream.Name), zap.Error(err))
			Sleep(ctx, failurePause)
		}
	}
	return nil
}

// Sleep waits for a time, and says whether ctx let it.
func Sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

// pull waits for one message, and takes with it those that are already there. It asks for those by
// number where it can, since FetchNoWait drops whatever has not arrived within a second.
func pull(ctx context.Context, consumer jetstream.Consumer, most int) ([]Message, error) {
	batch, err := fetch(ctx, consumer, 1, nil)
	if err != nil || len(batch) == 0 {
		return nil, err
	}
	if batch[0].repeated && most > 1 {
		// Others may be due again too, and NATS does not count those. Any that are dropped come back.
		fetched, err := consumer.FetchNoWait(most - 1)
		if err != nil {
			return nil, err
		}
		return collect(fetched, batch)
	}
	if more := min(batch[0].pending, uint64(most-1)); more > 0 {
		return fetch(ctx, consumer, int(more), batch)
	}
	return batch, nil
}

// gather follows a batch that had room for more. It lets the rest of a burst arrive, so that its
// messages share one pull and one write to disk.
func gather(ctx context.Context, batch []Message, most int) {
	if len(batch) > 0 && len(batch) < most {
		Sleep(ctx, gatherTime)
	}
}

func fetch(ctx context.Context, consumer jetstream.Consumer, count int, batch []Message) ([]Message, error) {
	ctx, cancel := context.WithTimeout(ctx, idleWait)
	defer cancel()
	fetched, err := consumer.Fetch(count, jetstream.FetchContext(ctx))
	if err != nil {
		return nil, err
	}
	return collect(fetched, batch)
}

func collect(fetched jetstream.MessageBatch, batch []Message) ([]Message, error) {
	for msg := range fetched.Messages() {
		meta, err := msg.Metadata()
		if err != nil {
			return nil, err
		}
		batch = append(batch, Message{
			Msg: msg, Position: Position{meta.Sequence.Stream, meta.Timestamp.UTC()},
			delivery: meta.Sequence.Consumer, pending: meta.NumPending, repeated: meta.NumDelivered > 1,
		})
	}
	if err := fetched.Error(); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return nil, err
	}
	return batch, nil
}

func describe(ctx context.Context, consumer jetstream.Consumer) (*jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return consumer.Info(ctx)
}
