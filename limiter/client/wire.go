package client

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// validate applies Weir's own parser, so that an outage lets no malformed check through.
func validate(c *subjects.Check) error {
	_, err := check.Parse(encode(c))
	return err
}

func unreachable(cause error) error { return fmt.Errorf("%w: %w", ErrUnreachable, cause) }

// outcome is set by the goroutine that sent a request, and read by one that may have stopped waiting.
type outcome[T any] struct {
	value T
	err   error
	known atomic.Bool
}

func (o *outcome[T]) set(value T, err error) {
	o.value, o.err = value, err
	o.known.Store(true)
}

func (o *outcome[T]) get() (value T, err error) {
	if !o.known.Load() {
		return value, unreachable(nats.ErrTimeout)
	}
	return o.value, o.err
}

// request sends one message and waits for its reply. A stalled socket blocks a publisher whatever
// its context says, so the sending is left to a goroutine.
func (c *Client) request(ctx context.Context, subject string, data []byte, timeout time.Duration) ([]byte, error) {
	limited, finish := context.WithTimeout(ctx, timeout)
	defer finish()
	var sent outcome[[]byte]
	go func() {
		sent.set(exchange(limited, c.nc, subject, data))
		finish()
	}()
	<-limited.Done()
	reply, err := sent.get()
	if err != nil && ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return reply, err
}

// exchange is one request and its reply. Its error is a [*subjects.Error] or wraps [ErrUnreachable].
func exchange(ctx context.Context, nc *nats.Conn, subject string, data []byte) ([]byte, error) {
	// NATS would keep the message until it reconnects, and then charge a call that is long over.
	// Only what gives something back is worth delivering late.
	if status := nc.Status(); status != nats.CONNECTED && subject != subjects.SettleSubject && subject != subjects.LeaseReleaseSubject {
		return nil, unreachable(fmt.Errorf("the NATS connection is %v", status))
	}
	msg, err := nc.RequestWithContext(ctx, subject, data)
	switch {
	case errors.Is(err, nats.ErrMaxPayload):
		message := fmt.Sprintf("the request of %d bytes is past the max_payload of NATS", len(data))
		return nil, &subjects.Error{Code: subjects.TooLarge, Message: message}
	case ctx.Err() != nil && err != nil:
		return nil, unreachable(nats.ErrTimeout)
	case err != nil:
		return nil, unreachable(err)
	}
	return msg.Data, replyError(msg.Data)
}
