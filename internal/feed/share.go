package feed

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// ackWait is how long a dead process keeps its messages. A live one renews them as it works.
const ackWait = 10 * time.Second

// Durable is a place in a stream that NATS keeps, and that any number of processes share.
type Durable struct {
	Name string
	// InOrder hands out one message at a time, over all the processes.
	InOrder bool
	// Backfill, unless zero, is how far back it starts when it is new. Otherwise it reads everything.
	Backfill time.Duration
}

// Share hands each message to one of the processes that share the durable, until ctx ends. A batch
// is acknowledged once it has been handled, so after a crash it may be handled twice.
func (f *Feed) Share(ctx context.Context, durable Durable, handle Handler) error {
	most := maxBatch
	if durable.InOrder {
		most = 1
	}
	return f.persist(ctx, func(stream jetstream.Stream) error {
		consumer, err := f.join(ctx, stream, durable)
		for err == nil {
			var batch []Message
			if batch, err = pull(ctx, consumer, most); len(batch) > 0 {
				err = f.work(ctx, batch, handle)
				gather(ctx, batch, most)
			} else if err == nil {
				err = f.rest(ctx, consumer)
			}
		}
		return err
	})
}

func (f *Feed) join(ctx context.Context, stream jetstream.Stream, durable Durable) (jetstream.Consumer, error) {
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

// rest makes sure that a consumer which gave nothing is still there.
func (f *Feed) rest(ctx context.Context, consumer jetstream.Consumer) error {
	_, err := describe(ctx, consumer)
	if err == nil {
		f.Progress.reached(0) // Whatever is pending waits for another process, which reports it.
	}
	return err
}

// work ignores the errors of acknowledgements, since one that is lost only brings a redelivery.
func (f *Feed) work(ctx context.Context, batch []Message, handle Handler) error {
	f.Progress.took(batch)
	handled := make(chan error, 1)
	go func() { handled <- handle(ctx, batch) }()
	for renew := time.Tick(ackWait / 4); ; {
		select {
		case <-renew:
			if f.JS.Conn().IsConnected() {
				tell(batch, Message.InProgress)
			}
		case err := <-handled:
			if err != nil {
				tell(batch, Message.Nak)
				return err
			}
			tell(batch, Message.Ack)
			f.Progress.reached(batch[len(batch)-1].pending)
			return nil
		}
	}
}

func tell(batch []Message, signal func(Message) error) {
	for _, msg := range batch {
		_ = signal(msg)
	}
}
