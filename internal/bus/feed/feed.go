// Package feed reads a JetStream stream in batches, and keeps reading while NATS restarts, elects a
// leader or loses its store.
//
// There are two ways to read. With [Feed.Follow] one reader gets every message, and keeps its own
// position. With [Feed.Share] several processes divide the messages, and NATS keeps their position.
package feed

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	// callTimeout bounds one call to the JetStream API.
	callTimeout = 3 * time.Second
	// failurePause is the least time between two attempts to read.
	failurePause = 250 * time.Millisecond
	// toleratedFailures is how many attempts in a row may fail before Feed.Health is told, so that an
	// election or a lost message does not make a role unready.
	toleratedFailures = 2
)

// Feed is one reader of a stream. It creates the stream if that is missing.
type Feed struct {
	JS     jetstream.JetStream
	Stream jetstream.StreamConfig
	// Subjects, unless empty, are the only ones read.
	Subjects []string
	Logger   *zap.Logger
	Progress *Progress
	// Health, unless nil, is called with the cause when reading keeps failing, and with nil when it
	// works again.
	Health func(problem error)

	// failures counts the attempts to read that have failed since one last worked.
	failures int
}

// Position is a message's place in a stream. When NATS loses its store, sequences start again, so
// the time is needed to tell two messages with one sequence apart. A position with only a time lies
// just before the first message stored after that time.
type Position struct {
	Sequence uint64    `json:"sequence"`
	Stored   time.Time `json:"stored"`
}

// Message is one message of a batch.
type Message struct {
	jetstream.Msg
	Position Position

	// delivery is how many messages the consumer has delivered, including this one.
	delivery uint64
	// pending is how many messages follow this one, not counting those to be delivered again.
	pending     uint64
	redelivered bool
}

// Handler deals with a batch. If it fails, it is given those messages again.
type Handler func(context.Context, []Message) error

// keepReading calls read again each time that it fails, until ctx ends or NATS rejects a setting of
// the stream.
func (f *Feed) keepReading(ctx context.Context, read func(jetstream.Stream) error) error {
	for ctx.Err() == nil {
		var stream jetstream.Stream
		err := streams.Retry(ctx, f.Logger, func() (err error) {
			stream, err = streams.Ensure(ctx, f.JS, f.Stream)
			if err != nil {
				f.noteFailure(ctx, err)
			}
			return err
		})
		if err != nil {
			return role.UnlessStopped(ctx, err)
		}
		err = read(stream)
		if ctx.Err() == nil {
			f.noteFailure(ctx, err)
			f.Logger.Warn("reading was interrupted; resuming", zap.String("stream", f.Stream.Name), zap.Error(err))
			_ = retry.Sleep(ctx, failurePause) // The loop notices the end of ctx.
		}
	}
	return nil
}

func (f *Feed) noteFailure(ctx context.Context, err error) {
	f.Progress.Interrupt()
	f.failures++
	if f.Health != nil && f.failures > toleratedFailures && ctx.Err() == nil {
		f.Health(err)
	}
}

// noteSuccess records that a pull has worked, and how many messages are still to be read.
func (f *Feed) noteSuccess(pending uint64) {
	f.Progress.setPending(pending)
	if f.Health != nil && f.failures > toleratedFailures {
		f.Health(nil)
	}
	f.failures = 0
}
