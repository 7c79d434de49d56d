package feed

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/retry"
)

const (
	// maxBatch is the most messages handled at once.
	maxBatch = 2048
	// pullWait is how long a pull waits for a message. A pull that NATS has lost goes unnoticed for as long.
	pullWait = 3 * time.Second
	// burstWait is the pause after a batch that was not full.
	burstWait = 100 * time.Millisecond
)

// pull waits for one message, and returns it with those that are already waiting. It asks for an
// exact number where it knows one, because FetchNoWait drops whatever has not arrived within a second.
func pull(ctx context.Context, consumer jetstream.Consumer, most int) ([]Message, error) {
	batch, err := fetch(ctx, consumer, 1, nil)
	if err != nil || len(batch) == 0 {
		return nil, err
	}
	if batch[0].redelivered && most > 1 {
		// More redeliveries may be due, but NATS does not say how many. If FetchNoWait drops some,
		// they stay unacknowledged and are delivered once more.
		fetched, err := consumer.FetchNoWait(most - 1)
		if err != nil {
			return nil, err
		}
		return appendFetched(fetched, batch)
	}
	if more := min(batch[0].pending, uint64(most-1)); more > 0 {
		return fetch(ctx, consumer, int(more), batch)
	}
	return batch, nil
}

// awaitRestOfBurst pauses after a batch that had room for more, so that the messages which are still
// arriving share one pull and one write to disk.
func awaitRestOfBurst(ctx context.Context, batch []Message, most int) {
	if len(batch) > 0 && len(batch) < most {
		_ = retry.Sleep(ctx, burstWait) // The next pull notices the end of ctx.
	}
}

// fetch waits for so many messages, and appends those that come to the batch.
func fetch(ctx context.Context, consumer jetstream.Consumer, count int, batch []Message) ([]Message, error) {
	ctx, cancel := context.WithTimeout(ctx, pullWait)
	defer cancel()
	fetched, err := consumer.Fetch(count, jetstream.FetchContext(ctx))
	if err != nil {
		return nil, err
	}
	return appendFetched(fetched, batch)
}

func appendFetched(fetched jetstream.MessageBatch, batch []Message) ([]Message, error) {
	for msg := range fetched.Messages() {
		meta, err := msg.Metadata()
		if err != nil {
			return nil, err
		}
		batch = append(batch, Message{
			Msg: msg, Position: Position{meta.Sequence.Stream, meta.Timestamp.UTC()},
			delivery: meta.Sequence.Consumer, pending: meta.NumPending, redelivered: meta.NumDelivered > 1,
		})
	}
	if err := fetched.Error(); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return nil, err
	}
	return batch, nil
}

func consumerInfo(ctx context.Context, consumer jetstream.Consumer) (*jetstream.ConsumerInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return consumer.Info(ctx)
}
