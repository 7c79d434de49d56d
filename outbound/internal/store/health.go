package store

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
)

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
