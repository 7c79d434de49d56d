package store

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// JetStream's error codes that the library does not name.
const (
	noStorageLeft      = 10023
	accountLimit       = 10002
	storeFailed        = 10077
	rollupRejected     = 10111
	duplicateInProcess = 10158
	subjectInProcess   = 10164
)

var errNoRoom = &jetstream.APIError{ErrorCode: storeFailed, Description: "maximum messages exceeded"}

// Publish stores a message.
func (s *Stream) Publish(ctx context.Context, subject string, data []byte, options ...jetstream.PublishOpt) (ack *jetstream.PubAck, err error) {
	err = s.call(ctx, func(ctx context.Context) (err error) {
		ack, err = s.client.JetStream.Publish(ctx, subject, data, append(options, jetstream.WithRetryAttempts(0))...)
		return err
	})
	return ack, err
}

// Write is a message on its way to a stream. Calling it waits for the acknowledgement.
type Write func(context.Context) (*jetstream.PubAck, error)

// Begin sends a message without waiting. Messages are stored in the order of these calls.
func (s *Stream) Begin(subject string, data []byte, options ...jetstream.PublishOpt) Write {
	var future jetstream.PubAckFuture
	err := nats.ErrDisconnected
	if s.client.NATS.IsConnected() {
		future, err = s.client.JetStream.PublishAsync(subject, data, append(options, jetstream.WithRetryAttempts(0))...)
	}
	return func(ctx context.Context) (*jetstream.PubAck, error) {
		if err == nil {
			select {
			case ack := <-future.Ok():
				return ack, nil
			case err = <-future.Err():
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		if missing(err) {
			return s.Publish(ctx, subject, data, options...)
		}
		return nil, fmt.Errorf("stream %s: %w", s.config.Name, err)
	}
}

// Swap stores a subject's next message only if its newest has this sequence number, or if it has
// none and the number is 0. Otherwise the error is a [Conflict].
func (s *Stream) Swap(ctx context.Context, subject string, data []byte, last uint64) (uint64, error) {
	ack, err := s.Publish(ctx, subject, data, jetstream.WithExpectLastSequencePerSubject(last))
	if err != nil {
		return 0, err
	}
	return ack.Sequence, nil
}

// Refuse answers as a stream without room would: with a duplicate's acknowledgement if it remembers
// the id, and otherwise with an error that is [Full]. It stores nothing.
func (s *Stream) Refuse(ctx context.Context, subject, id string) (ack *jetstream.PubAck, err error) {
	if id == "" {
		return nil, errNoRoom
	}
	// A rollup of no known kind is always rejected, but only after the search for a duplicate.
	probe := &nats.Msg{Subject: subject, Header: nats.Header{jetstream.MsgIDHeader: {id}, jetstream.MsgRollup: {"none"}}}
	err = s.call(ctx, func(ctx context.Context) (err error) {
		ack, err = s.client.JetStream.PublishMsg(ctx, probe, jetstream.WithRetryAttempts(0))
		return err
	})
	if api, ok := errors.AsType[*jetstream.APIError](err); ok && api.ErrorCode == rollupRejected {
		return nil, errNoRoom
	}
	return ack, err
}

// Conflict says whether a write expected a sequence number that was not the last.
func Conflict(err error) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (api.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence || api.ErrorCode == subjectInProcess)
}

// Full says whether a write was refused for want of room.
func Full(err error) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && (api.ErrorCode == noStorageLeft || api.ErrorCode == accountLimit ||
		api.ErrorCode == storeFailed && strings.HasPrefix(api.Description, "maximum "))
}

// Rejected says whether a failed write is certain not to be stored. After a time-out it may be.
func Rejected(err error) bool {
	if api, ok := errors.AsType[*jetstream.APIError](err); ok {
		return api.ErrorCode != duplicateInProcess
	}
	return missing(err) || errors.Is(err, nats.ErrMaxPayload)
}
