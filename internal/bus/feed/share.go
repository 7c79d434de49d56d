package feed

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// ackWait is how long NATS waits before it gives a dead process's messages to another. A live process
// keeps saying that it is still working on them.
const ackWait = 10 * time.Second

// Durable is a place in a stream that NATS keeps, and that any number of processes share.
type Durable struct {
	Name string
	// InOrder hands out one message at a time, over all the processes.
	InOrder bool
	// Backfill is how far back a new durable starts to read. Zero means from the start of the stream.
	Backfill time.Duration
}

// Share hands each message to one of the processes that share the durable, until ctx ends. A batch
// is acknowledged once it has been handled, so after a crash it may be handled twice.
func (f *Feed) Share(ctx context.Context, durable Durable, handle Handler) error {
	most := maxBatch
	if durable.InOrder {
		most = 1
	}
	return f.keepReading(ctx, func(stream jetstream.Stream) error {
		consumer, err := f.openDurable(ctx, stream, durable)
		for err == nil {
			err = f.shareBatch(ctx, consumer, most, handle)
		}
		return err
	})
}

// shareBatch pulls one batch and handles it.
func (f *Feed) shareBatch(ctx context.Context, consumer jetstream.Consumer, most int, handle Handler) error {
	batch, err := pull(ctx, consumer, most)
	if err != nil {
		return err
	}
	if len(batch) > 0 {
		defer awaitRestOfBurst(ctx, batch, most)
		return f.handleAndAck(ctx, batch, handle)
	}
	// A consumer that has been deleted also gives nothing, so make sure that it is still there.
	if _, err := consumerInfo(ctx, consumer); err != nil {
		return err
	}
	f.noteSuccess(0) // Any message still pending is held by another process, which reports its own lag.
	return nil
}

// openDurable returns the durable's consumer, creating it if it is missing.
func (f *Feed) openDurable(ctx context.Context, stream jetstream.Stream, durable Durable) (jetstream.Consumer, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	consumer, err := stream.Consumer(ctx, durable.Name)
	if !errors.Is(err, jetstream.ErrConsumerNotFound) {
		return consumer, err
	}
	config := jetstream.ConsumerConfig{
		Durable: durable.Name, FilterSubjects: f.Subjects, InactiveThreshold: f.Stream.MaxAge,
		AckPolicy: jetstream.AckExplicitPolicy, AckWait: ackWait, MaxAckPending: 8 * maxBatch,
	}
	if durable.InOrder {
		config.MaxAckPending = 1
	}
	if durable.Backfill > 0 {
		config.DeliverPolicy, config.OptStartTime = jetstream.DeliverByStartTimePolicy, new(time.Now().Add(-durable.Backfill))
	}
	return stream.CreateConsumer(ctx, config)
}

// handleAndAck runs the handler, and acknowledges the batch if it succeeds.
func (f *Feed) handleAndAck(ctx context.Context, batch []Message, handle Handler) error {
	f.Progress.startBatch(batch)
	handled := make(chan error, 1)
	go func() { handled <- handle(ctx, batch) }()
	for renew := time.Tick(ackWait / 4); ; {
		select {
		case <-renew:
			if f.JS.Conn().IsConnected() {
				signalAll(batch, Message.InProgress)
			}
		case err := <-handled:
			if err != nil {
				signalAll(batch, Message.Nak)
				return err
			}
			signalAll(batch, Message.Ack)
			f.noteSuccess(batch[len(batch)-1].pending)
			return nil
		}
	}
}

// signalAll ignores errors, because an acknowledgement that is lost only causes a redelivery.
func signalAll(batch []Message, signal func(Message) error) {
	for _, msg := range batch {
		_ = signal(msg)
	}
}
