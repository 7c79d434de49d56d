// Package webhook hands webhooks to Weir, which signs them, paces them and retries them.
package webhook

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/subjects"
)

const (
	defaultPatience = 30 * time.Second
	// replyTimeout is a little longer than Weir waits for JetStream.
	replyTimeout = 6 * time.Second
)

// Publisher hands over webhooks, and follows or cancels them. It is safe for concurrent use.
type Publisher struct {
	NATS *nats.Conn
	// Patience is how long a call goes on trying while Weir is unavailable. Zero means 30 seconds, which
	// outlasts a NATS election. A negative value means one try.
	Patience time.Duration
}

// Send returns once Weir has stored the webhook. It gives the webhook an id if it has none, so that
// its own resends are never delivered twice. The payload keeps its bytes.
//
// An answer from Weir is a [*subjects.Error]. After [subjects.Unavailable], or an error of any other
// type, the webhook may or may not be stored: send it again with the id that Send returns even then.
func (p Publisher) Send(ctx context.Context, hook subjects.Webhook) (subjects.Queued, error) {
	if hook.ID == "" {
		hook.ID = "msg_" + nuid.Next()
	}
	queued := subjects.Queued{ID: hook.ID}
	data, err := encode(hook)
	if err != nil {
		return queued, err
	}
	err = p.whileUnavailable(ctx, func() error { return p.request(ctx, subjects.WebhookSendSubject, data, &queued) })
	return queued, err
}

// whileUnavailable repeats a request until Weir gives a definite answer, or the publisher's patience ends.
func (p Publisher) whileUnavailable(ctx context.Context, request func() error) error {
	resend := retry.Policy{First: 100 * time.Millisecond, Longest: 2 * time.Second, GiveUpAfter: cmp.Or(p.Patience, defaultPatience)}
	return resend.Do(ctx, func() error {
		err := request()
		answer, answered := errors.AsType[*subjects.Error](err)
		if (answered && answer.Code != subjects.Unavailable) || errors.Is(err, nats.ErrConnectionClosed) {
			return retry.Permanent(err)
		}
		return err
	}, nil)
}

func encode(hook subjects.Webhook) ([]byte, error) {
	payload := hook.Payload
	switch {
	case !utf8.ValidString(hook.Body):
		return nil, &subjects.Error{Code: subjects.BadRequest, Message: "body: must be UTF-8, since it travels in JSON"}
	case len(payload) > 0 && !json.Valid(payload):
		return nil, &subjects.Error{Code: subjects.BadRequest, Message: "payload: is not valid JSON"}
	case hook.Body == "" && utf8.Valid(payload) && !embeddable(payload):
		hook.Body, payload = string(payload), nil
	}
	hook.Payload = nil
	data, err := json.Marshal(hook)
	if err != nil || len(payload) == 0 {
		return data, err
	}
	return rpc.WithPayload(data, payload), nil
}

// embeddable says whether JSON can travel as the member "payload" of a request and arrive unchanged. Space around
// it, such as the line end that an encoder adds, would be lost. And Weir refuses a payload that is null, repeats a
// name or holds half a surrogate pair. Such JSON travels as "body" instead.
func embeddable(payload []byte) bool {
	return len(bytes.TrimSpace(payload)) == len(payload) && !rpc.Absent(payload) && jsontext.Value(payload).IsValid()
}

func (p Publisher) request(ctx context.Context, subject string, data []byte, reply any) error {
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	msg, err := trace.Send(ctx, p.NATS, subject, data, trace.Header(ctx))
	if errors.Is(err, nats.ErrMaxPayload) {
		return &subjects.Error{Code: subjects.TooLarge, Message: fmt.Sprintf("the request of %d bytes is past the max_payload of NATS", len(data))}
	} else if err != nil {
		return fmt.Errorf("%s: %w", subject, err)
	}
	var failure subjects.ErrorReply
	if json.Unmarshal(msg.Data, &failure) == nil && failure.Error != nil {
		return failure.Error
	}
	if err := json.Unmarshal(msg.Data, reply); err != nil {
		return fmt.Errorf("decode the reply from %s: %w", subject, err)
	}
	return nil
}

var errInFlight = errors.New("an attempt is running")

// Status says what has happened to a webhook. If Weir knows none by that id, the error is a
// [*subjects.Error] with the code [subjects.UnknownID].
func (p Publisher) Status(ctx context.Context, ref subjects.WebhookRef) (status subjects.WebhookStatus, err error) {
	data, _ := json.Marshal(ref) // Strings always encode.
	err = p.whileUnavailable(ctx, func() error { return p.request(ctx, subjects.WebhookStatusSubject, data, &status) })
	return status, err
}

// Cancel withdraws a webhook that is pending or retrying. If an attempt at it is running, Cancel waits for
// that to end, within the publisher's patience, and cancels the webhook if it failed. A webhook that could
// not be cancelled is no error: the reply gives its state.
func (p Publisher) Cancel(ctx context.Context, ref subjects.WebhookRef) (reply subjects.Cancelled, err error) {
	data, _ := json.Marshal(ref) // Strings always encode.
	err = p.whileUnavailable(ctx, func() error {
		reply = subjects.Cancelled{}
		if err := p.request(ctx, subjects.WebhookCancelSubject, data, &reply); err != nil || !reply.InFlight {
			return err
		}
		return errInFlight
	})
	if errors.Is(err, errInFlight) {
		err = nil
	}
	return reply, err
}
