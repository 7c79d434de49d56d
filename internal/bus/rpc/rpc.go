// Package rpc sends and answers JSON requests over NATS. A failure is answered with a
// [subjects.ErrorReply].
package rpc

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	strict "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/subjects"
)

// QueueGroup is the NATS queue group that all replicas join, so that only one answers each request.
const QueueGroup = "weir"

// Roles use these subjects to talk to each other. They are not for callers.
const (
	InternalPrefix = subjects.Prefix + "internal."
	// ChargeSubject takes a check, and remembers its id for at least an hour. The reply is a decision.
	ChargeSubject = InternalPrefix + "charge"
	// VoidSubject refunds a check sent to ChargeSubject and forgets its id. The reply is that of
	// a settlement.
	VoidSubject = InternalPrefix + "void"
)

// handlerTimeout bounds the work done for one request.
const handlerTimeout = 10 * time.Second

// Errorf makes an error that reaches the caller with its code.
func Errorf(code subjects.Code, format string, args ...any) error {
	return &subjects.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// BadRequest makes the error for a request that is wrong as it was written.
func BadRequest(format string, args ...any) error {
	return Errorf(subjects.BadRequest, format, args...)
}

// EncodeError returns the reply that reports err. An error without a code is a failure of Weir rather
// than of the request, so it gets the code "unavailable".
func EncodeError(err error) []byte {
	coded, ok := errors.AsType[*subjects.Error](err)
	if !ok {
		coded = &subjects.Error{Code: subjects.Unavailable, Message: err.Error()}
	}
	reply, _ := json.Marshal(subjects.ErrorReply{Error: coded}) // Two strings always encode.
	return reply
}

// Decode reads a request strictly: an unknown or repeated field is a bad_request. An empty
// message is an empty object.
func Decode[T any](data []byte, options ...strict.Options) (T, error) {
	var request T
	if len(bytes.TrimSpace(data)) == 0 {
		return request, nil
	}
	err := strict.Unmarshal(data, &request, strict.RejectUnknownMembers(true), strict.JoinOptions(options...))
	if err == nil {
		return request, nil
	}
	semantic, ok := errors.AsType[*strict.SemanticError](err)
	switch {
	case !ok:
		return request, BadRequest("not valid JSON: %.200v", err)
	case semantic.JSONPointer == "":
		return request, BadRequest("the request must be a JSON object")
	case errors.Is(err, strict.ErrUnknownName):
		return request, BadRequest("%.80s: unknown field", fieldAt(semantic.JSONPointer))
	case semantic.Err != nil:
		return request, BadRequest("%.80s: %.200v", fieldAt(semantic.JSONPointer), semantic.Err)
	default:
		return request, BadRequest("%.80s: has the wrong type", fieldAt(semantic.JSONPointer))
	}
}

// fieldAt turns a JSON pointer into the form that Weir's error messages use, such as check.user.
func fieldAt(pointer jsontext.Pointer) string {
	return strings.Join(slices.Collect(pointer.Tokens()), ".")
}

// integersAsText lets a string field be written as a JSON integer. A check accepts ids in that form,
// so admin requests do too.
var integersAsText = strict.WithUnmarshalers(strict.UnmarshalFromFunc(func(decoder *jsontext.Decoder, text *string) error {
	if decoder.PeekKind() != '0' { // The kind '0' stands for any number.
		return errors.ErrUnsupported // This tells the library to decode the value in its usual way.
	}
	number, err := decoder.ReadValue()
	*text = string(number)
	if err == nil && strings.ContainsAny(*text, ".eE") {
		err = errors.New("must be a string or an integer")
	}
	return err
}))

// Reply answers msg with the value, or with err if there is one.
func Reply(msg *nats.Msg, value any, err error) {
	var reply []byte
	if err == nil {
		reply, err = json.Marshal(value)
	}
	if err == nil {
		err = msg.Respond(reply)
		if !errors.Is(err, nats.ErrMaxPayload) {
			return
		}
		err = Errorf(subjects.TooLarge, "the reply of %d bytes is past the max_payload of NATS", len(reply))
	}
	_ = msg.Respond(EncodeError(err)) // If this cannot be sent, the caller times out.
}

// Handle answers requests on a subject, one at a time. It suits admin requests, not hot paths.
func Handle[In, Out any](nc *nats.Conn, subject string, handle func(context.Context, In) (Out, error)) (*nats.Subscription, error) {
	return nc.QueueSubscribe(subject, QueueGroup, func(msg *nats.Msg) { Answer(context.Background(), msg, handle) })
}

// Answer decodes one request, has it handled within a time limit, and replies.
func Answer[In, Out any](ctx context.Context, msg *nats.Msg, handle func(context.Context, In) (Out, error)) {
	request, err := Decode[In](msg.Data, integersAsText)
	if err != nil {
		Reply(msg, nil, err)
		return
	}
	ctx, cancel := context.WithTimeout(ctx, handlerTimeout)
	defer cancel()
	reply, err := handle(ctx, request)
	Reply(msg, reply, err)
}

// Call sends a request and decodes its reply. An error reply is returned as a [*subjects.Error].
func Call[Out any](ctx context.Context, nc *nats.Conn, subject string, request any) (Out, error) {
	var reply Out
	data, err := json.Marshal(request)
	if err != nil {
		return reply, fmt.Errorf("encode the request for %s: %w", subject, err)
	}
	msg, err := trace.Send(ctx, nc, subject, data, trace.Header(ctx))
	if err != nil {
		return reply, fmt.Errorf("%s: %w", subject, err)
	}
	var failure subjects.ErrorReply
	if json.Unmarshal(msg.Data, &failure) == nil && failure.Error != nil {
		return reply, failure.Error
	}
	if err := json.Unmarshal(msg.Data, &reply); err != nil {
		return reply, fmt.Errorf("decode the reply from %s: %w", subject, err)
	}
	return reply, nil
}

// Drain stops the subscriptions, and waits until their handlers have seen every message already
// received or until ctx ends.
func Drain(ctx context.Context, subs ...*nats.Subscription) {
	finished := make(chan struct{}, len(subs))
	draining := 0
	for _, sub := range subs {
		sub.SetClosedHandler(func(string) { finished <- struct{}{} })
		if sub.Drain() == nil {
			draining++
		}
	}
	for range draining {
		select {
		case <-finished:
		case <-ctx.Done():
			return
		}
	}
}

// Gather sends an empty request that every replica answers, and collects the replies until ctx ends.
// It returns at once, with none, if nobody is subscribed. The replies are in the order of their text,
// which begins with the replica's name.
func Gather[Out any](ctx context.Context, nc *nats.Conn, subject string) ([]Out, error) {
	return GatherFrom[Out](ctx, nc, subject, nil, math.MaxInt)
}

// GatherFrom is [Gather] for any request. It returns as soon as so many replicas have answered.
func GatherFrom[Out any](ctx context.Context, nc *nats.Conn, subject string, request []byte, replicas int) ([]Out, error) {
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return nil, err
	}
	defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if err := nc.PublishRequest(subject, inbox.Subject, request); err != nil {
		return nil, err
	}
	var texts [][]byte
	for len(texts) < replicas {
		msg, err := inbox.NextMsgWithContext(ctx)
		if ctx.Err() != nil || errors.Is(err, nats.ErrNoResponders) {
			break
		}
		if err != nil {
			return nil, err
		}
		texts = append(texts, msg.Data)
	}
	slices.SortFunc(texts, bytes.Compare)
	replies := make([]Out, len(texts))
	for i, text := range texts {
		var failure subjects.ErrorReply
		if json.Unmarshal(text, &failure) == nil && failure.Error != nil {
			return nil, failure.Error
		}
		if err := json.Unmarshal(text, &replies[i]); err != nil {
			return nil, err
		}
	}
	return replies, nil
}
