package feed

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
)

var errLostInTransit = errors.New("messages were lost on their way from NATS")

// Follow hands over every message after a position, in order and once each, until ctx ends. NATS
// keeps nothing for the reader: whoever wants to resume stores the last position handled.
func (f *Feed) Follow(ctx context.Context, after Position, handle Handler) error {
	return f.keepReading(ctx, func(stream jetstream.Stream) error {
		return f.readFrom(ctx, stream, &after, handle, false)
	})
}

// CatchUp reads from a position to the end of the stream, advancing the position as it goes. It does
// not try again after a failure. Once it succeeds, every message up to the returned sequence is handled.
func (f *Feed) CatchUp(ctx context.Context, after *Position, handle Handler) (uint64, error) {
	stream, err := streams.Ensure(ctx, f.JS, f.Stream)
	if err != nil {
		return 0, err
	}
	state := stream.CachedInfo().State
	if state.Msgs == 0 {
		return state.LastSeq, nil
	}
	return state.LastSeq, f.readFrom(ctx, stream, after, handle, true)
}

// readFrom reads through a temporary consumer that needs no acknowledgements. NATS numbers its
// deliveries, so a message lost on the way shows as a gap, and reading starts again from the position.
func (f *Feed) readFrom(ctx context.Context, stream jetstream.Stream, after *Position, handle Handler, stopAtEnd bool) error {
	consumer, err := f.createConsumer(ctx, stream, *after)
	if err != nil {
		return err
	}
	defer f.deleteConsumer(ctx, stream, consumer.CachedInfo().Name)

	var received uint64
	var batch []Message
	pending := consumer.CachedInfo().NumPending
	f.Progress.setPending(pending)
	for pending > 0 || !stopAtEnd {
		awaitRestOfBurst(ctx, batch, maxBatch)
		batch, err = pull(ctx, consumer, maxBatch)
		if err != nil {
			return err
		}
		if len(batch) == 0 {
			pending, err = pendingAfter(ctx, consumer, received)
			if err != nil {
				return err
			}
			f.noteSuccess(pending)
			continue
		}
		last := batch[len(batch)-1]
		received += uint64(len(batch))
		if last.delivery != received {
			return errLostInTransit
		}
		f.Progress.startBatch(batch)
		f.reportGaps(after.Sequence, batch)
		if err := handle(ctx, batch); err != nil {
			return err
		}
		*after, pending = last.Position, last.pending
		f.noteSuccess(pending)
	}
	return nil
}

// reportGaps logs the messages that the stream dropped before they were read. A reader of only some
// subjects cannot tell, since it always sees gaps in the sequence.
func (f *Feed) reportGaps(after uint64, batch []Message) {
	lastWithoutGaps := after + uint64(len(batch))
	if last := batch[len(batch)-1].Position.Sequence; len(f.Subjects) == 0 && after > 0 && last > lastWithoutGaps {
		f.Logger.Error("messages left the stream before they were read", zap.String("stream", f.Stream.Name), zap.Uint64("messages", last-lastWithoutGaps))
	}
}

// pendingAfter is called when a pull brings nothing. It returns how many messages are waiting, or an
// error if NATS has sent more than were received.
func pendingAfter(ctx context.Context, consumer jetstream.Consumer, received uint64) (uint64, error) {
	info, err := consumerInfo(ctx, consumer)
	if err != nil {
		return 0, err
	}
	if info.Delivered.Consumer != received {
		return 0, errLostInTransit
	}
	return info.NumPending, nil
}

// createConsumer starts after a position. It goes by the sequence if the stream still holds that
// very message, and otherwise by the time.
func (f *Feed) createConsumer(ctx context.Context, stream jetstream.Stream, after Position) (jetstream.Consumer, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	config := jetstream.ConsumerConfig{
		FilterSubjects: f.Subjects, AckPolicy: jetstream.AckNonePolicy,
		MemoryStorage: true, Replicas: 1, InactiveThreshold: 30 * time.Second,
	}
	if !after.Stored.IsZero() {
		config.DeliverPolicy, config.OptStartTime = jetstream.DeliverByStartTimePolicy, new(after.Stored.Add(time.Nanosecond))
	}
	if after.Sequence > 0 {
		msg, err := stream.GetMsg(ctx, after.Sequence)
		if err != nil && !errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil, err
		}
		if err == nil && msg.Time.Equal(after.Stored) {
			config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, after.Sequence+1
			config.OptStartTime = nil
		}
	}
	return stream.CreateConsumer(ctx, config)
}

func (f *Feed) deleteConsumer(ctx context.Context, stream jetstream.Stream, consumer string) {
	if !f.JS.Conn().IsConnected() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), failurePause)
	defer cancel()
	_ = stream.DeleteConsumer(ctx, consumer) // If this fails, the consumer expires by itself.
}
