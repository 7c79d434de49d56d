package client

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	fast "github.com/go-json-experiment/json"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// encode uses the standard encoder, whose omitempty leaves out a cost of 0.
func encode[T subjects.Check | subjects.Settle](request *T) []byte {
	data, _ := json.Marshal(request) // Strings, numbers and collections of them always encode.
	return data
}

// validate applies Weir's own parser, so that an outage lets no malformed check through.
func validate(c *subjects.Check) error {
	_, err := check.Parse(encode(c))
	return err
}

func unreachable(cause error) error { return fmt.Errorf("%w: %w", ErrUnreachable, cause) }

// request sends one message and waits for its reply. A stalled socket blocks a publisher whatever
// its context says, so the sending is left to a goroutine.
func (c *Client) request(ctx context.Context, subject string, data []byte, timeout time.Duration) ([]byte, error) {
	limited, finish := context.WithTimeout(ctx, timeout)
	defer finish()
	var sent call
	go func() {
		sent.answer(exchange(limited, c.nc, subject, data))
		finish()
	}()
	<-limited.Done()
	reply, err := sent.outcome()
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

// replyError returns the error that a reply carries, if any.
func replyError(reply []byte) error {
	var failure subjects.ErrorReply
	if !bytes.Contains(reply, []byte(`"error"`)) || fast.Unmarshal(reply, &failure) != nil || failure.Error == nil {
		return nil
	}
	if failure.Error.Code == subjects.Unavailable {
		return unreachable(failure.Error)
	}
	return failure.Error
}

func hasCode(err error, code subjects.Code) bool {
	coded, ok := errors.AsType[*subjects.Error](err)
	return ok && coded.Code == code
}

// decode reads the outcome of a request.
func decode[T any](reply []byte, err error) (T, error) {
	var value, none T
	if err != nil {
		return none, err
	}
	if fast.Unmarshal(reply, &value) != nil {
		return none, foreignReply(reply)
	}
	return value, nil
}

func decodeDecision(reply []byte, err error) (subjects.Decision, error) {
	decision, err := decode[subjects.Decision](reply, err)
	if err == nil && !decision.Allowed && decision.Reason == "" {
		err = foreignReply(reply)
	}
	return decision, err
}

// foreignReply reports an answer from something else, such as a stream that covers Weir's subjects.
func foreignReply(reply []byte) error {
	return unreachable(fmt.Errorf("the reply is not Weir's: %.80q", reply))
}
