package feed

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/streams"
)

var errLostInTransit = errors.New("messages were lost on their way from NATS")

// Follow hands over every message after a position, in order and once each, until ctx ends. NATS
// keeps nothing for the reader: whoever wants to resume stores the last position handled.
func (f *Feed) Follow(ctx context.Context, after Position, handle Handler) error {
	return f.persist(ctx, func(stream jetstream.Stream) error {
		return f.read(ctx, stream, &after, handle, false)
	})
}

// CatchUp is one attempt to read from a position, which it advances, to the end of the stream. It
// returns a sequence up to which nothing is unread.
func (f *Feed) CatchUp(ctx context.Context, after *Position, handle Handler) (uint64, error) {
	stream, err := streams.Ensure(ctx, f.JS, f.Stream)
	if err != nil {
		return 0, err
	}
	state := stream.CachedInfo().State
	if state.Msgs == 0 {
		return state.LastSeq, nil
	}
	return state.LastSeq, f.read(ctx, stream, after, handle, true)
}

func (f *Feed) read(ctx context.Context, stream jetstream.Stream, after *Position, handle Handler, stopAtEnd bool) error {
	consumer, err := f.open(ctx, stream, *after)
	if err != nil {
		return err
	}
	defer f.discard(ctx, stream, consumer.CachedInfo().Name)

	var received uint64
	var batch []Message
	for pending := consumer.CachedInfo().NumPending; ; {
		if f.Progress.reached(pending); pending == 0 && stopAtEnd {
			return nil
		}
		gather(ctx, batch, maxBatch)
		if batch, err = pull(ctx, consumer, maxBatch); err != nil {
			return err
		}
		if len(batch) == 0 {
			if pending, err = pendingAfter(ctx, consumer, received); err != nil {
				return err
			}
			continue
		}
		last := batch[len(batch)-1]
		if received += uint64(len(batch)); last.delivery != received {
			return errLostInTransit
		}
		f.Progress.took(batch)
		f.reportGaps(after.Sequence, batch)
		if err := handle(ctx, batch); err != nil {
			return err
		}
		*after, pending = last.Position, last.pending
	}
}

// reportGaps says when the stream has dropped messages unread. With a filter, gaps mean nothing.
func (f *Feed) reportGaps(after uint64, batch []Message) {
	unbroken := after + uint64(len(batch))
	if last := batch[len(batch)-1].Position.Sequence; len(f.Subjects) == 0 && after > 0 && last > unbroken {
		f.Logger.Error("messages left the stream before they were read", zap.String("stream", f.Stream.Name), zap.Uint64("messages", last-unbroken))
	}
}

// pendingAfter tells an idle stream from one whose last messages never arrived.
func pendingAfter(ctx context.Context, consumer jetstream.Consumer, received uint64) (uint64, error) {
	info, err := describe(ctx, consumer)
	if err != nil {
		return 0, err
	}
	if info.Delivered.Consumer != received {
		return 0, errLostInTransit
	}
	return info.NumPending, nil
}

// open resumes by sequence if the stream still holds the position's message, and otherwise by time.
func (f *Feed) open(ctx context.Context, stream jetstream.Stream, after Position) (jetstream.Consumer, error) {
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
			config.DeliverPolicy, config.OptStartTime, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, nil, after.Sequence+1
		}
	}
	return stream.CreateConsumer(ctx, config)
}

func (f *Feed) discard(ctx context.Context, stream jetstream.Stream, consumer string) {
	if !f.JS.Conn().IsConnected() {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), failurePause)
	defer cancel()
	_ = stream.DeleteConsumer(ctx, consumer) // Otherwise it expires.
}
