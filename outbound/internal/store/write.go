package store

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
)

// These are JetStream's error codes that the library does not name.
const (
	accountLimit       = 10002
	noStorageLeft      = 10023
	messageTooLarge    = 10054
	storeFailed        = 10077
	maxBytesRequired   = 10113
	duplicateInProcess = 10158
)

// errIDReserved means that JetStream knows a message's id, but has no stored message for it.
var errIDReserved = errors.New("NATS holds this id for a message that it has not stored; send it again. " +
	"A cluster older than 2.12.15 holds the id of a refused message for up to an hour")

// Publish stores a message. An acknowledgement that says "duplicate" always means that a message
// with the same id was stored.
func (s *Stream) Publish(ctx context.Context, subject string, data []byte, options ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	return s.write(ctx, subject, data, func(uint64) []jetstream.PublishOpt { return options })
}

// Replace stores a message only if its subject's newest has the given sequence number, which is 0 for none.
func (s *Stream) Replace(ctx context.Context, subject string, data []byte, newest uint64) (*jetstream.PubAck, error) {
	return s.write(ctx, subject, data, func(base uint64) []jetstream.PublishOpt {
		expected := newest // A number from a stream that was lost is far too high for this one, and so conflicts.
		if newest > base {
			expected -= base
		}
		return []jetstream.PublishOpt{jetstream.WithExpectLastSequencePerSubject(expected)}
	})
}

func (s *Stream) write(ctx context.Context, subject string, data []byte, options func(base uint64) []jetstream.PublishOpt) (*jetstream.PubAck, error) {
	var ack *jetstream.PubAck
	var base uint64
	err := s.call(ctx, func(ctx context.Context) (err error) {
		if base, err = s.base(ctx); err == nil {
			ack, err = s.client.JetStream.Publish(ctx, subject, data, append(options(base), jetstream.WithRetryAttempts(0))...)
		}
		return err
	})
	return s.finishWrite(ack, base, err)
}

// PendingWrite is a message on its way to a stream. Calling it waits for the acknowledgement.
type PendingWrite func(context.Context) (*jetstream.PubAck, error)

// PublishAsync is [Stream.Publish] without the wait. Messages are stored in the order of these calls.
func (s *Stream) PublishAsync(subject string, data []byte, options ...jetstream.PublishOpt) PendingWrite {
	var future jetstream.PubAckFuture
	err := nats.ErrDisconnected
	if s.client.NATS.IsConnected() {
		future, err = s.client.JetStream.PublishAsync(subject, data, append(options, jetstream.WithRetryAttempts(0))...)
	}
	return func(ctx context.Context) (*jetstream.PubAck, error) {
		if err == nil {
			select {
			case ack := <-future.Ok():
				limited, cancel := context.WithTimeout(ctx, CallTimeout)
				defer cancel()
				base, _ := s.base(limited) // The message is stored, even if its number turns out to be wrong.
				return s.finishWrite(ack, base, nil)
			case err = <-future.Err():
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		if isMissing(err) {
			return s.Publish(ctx, subject, data, options...)
		}
		return s.finishWrite(nil, 0, fmt.Errorf("stream %s: %w", s.config.Name, err))
	}
}

// finishWrite checks the outcome of every write, and records what it shows about the stream.
func (s *Stream) finishWrite(ack *jetstream.PubAck, base uint64, err error) (*jetstream.PubAck, error) {
	// A cluster reserves a message's id before it stores the message. Some versions answer a second
	// message with that id as a duplicate with no sequence number, even if the first was then refused.
	if errorCode(err) == duplicateInProcess || (err == nil && ack.Duplicate && ack.Sequence == 0) {
		return nil, fmt.Errorf("stream %s: %w", s.config.Name, errIDReserved)
	}
	if IsFull(err) && !strings.Contains(err.Error(), "per subject") {
		s.ReportFull("", "New messages are refused, whoever they belong to.")
	}
	s.recordWrite(err)
	if err == nil {
		ack.Sequence += base
	}
	return ack, err
}

// IsFull says whether a write was refused for want of room, in the stream or in all of JetStream.
func IsFull(err error) bool {
	return AtStreamLimit(err) || errorCode(err) == noStorageLeft || errorCode(err) == accountLimit
}

// AtStreamLimit says whether a write was refused by one of its own stream's limits.
func AtStreamLimit(err error) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && api.ErrorCode == storeFailed && strings.HasPrefix(api.Description, "maximum ")
}

// IsRejected says whether a failed write is certain not to be stored. After a time-out it may be.
func IsRejected(err error) bool {
	return errorCode(err) != 0 || isMissing(err) || errors.Is(err, nats.ErrMaxPayload)
}

// errorCode is 0 for an error that is not an answer from JetStream.
func errorCode(err error) jetstream.ErrorCode {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		return api.ErrorCode
	}
	return 0
}

// failureMemory is how long a failed write counts against a stream that is not written again. A role
// that is not ready may get no requests, so it cannot wait for a write to show that it has recovered.
const failureMemory = 10 * time.Second

type failedWrite struct {
	err error
	at  time.Time
}

// recordWrite remembers whether the latest write found the stream working. A refusal that is caused
// by the message, or by the stream's own limits, says nothing either way.
func (s *Stream) recordWrite(err error) {
	switch {
	case err == nil:
		s.client.failedWrites.Delete(s.config.Name)
	case AtStreamLimit(err), streams.IsWriteConflict(err), errorCode(err) == messageTooLarge:
	case errors.Is(err, nats.ErrMaxPayload), errors.Is(err, context.Canceled), errors.Is(err, errBusy):
	default:
		s.client.failedWrites.Store(s.config.Name, failedWrite{err, time.Now()})
	}
}

// WriteProblem returns why one of the client's streams cannot be written, or nil if all can.
func (c *Client) WriteProblem() error {
	for _, value := range c.failedWrites.Range {
		if failed := value.(failedWrite); time.Since(failed.at) < failureMemory {
			return failed.err
		}
	}
	return nil
}

// ReportFull tells on-call that the stream is out of room, who holds the most of it if that is known,
// and what Weir does about it.
func (s *Stream) ReportFull(holder, effect string) {
	s.client.Heartbeat.ReportFull(role.Full{What: s.config.Name, Holder: holder, Effect: effect})
}
