package client

import (
	"bytes"
	"errors"
	"time"

	fast "github.com/go-json-experiment/json"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// errNotFromWeir is the error for a reply that Weir cannot have sent. The usual cause is a JetStream
// stream whose subjects include Weir's, and which acknowledges each request as a stored message.
var errNotFromWeir = unreachable(errors.New("something else answered; does a stream cover Weir's subjects?"))

// checkReply is Weir's reply to one check: a decision or an error.
type checkReply struct {
	decisionFields
	Error *subjects.Error `json:"error"`
}

// decisionFields is a decision without its JSON methods, which embedding would pass on to [checkReply].
type decisionFields subjects.Decision

// decisionOf takes the results of a request for a decision, and returns that decision or an error.
func decisionOf(reply *checkReply, err error) (subjects.Decision, error) {
	switch {
	case err != nil:
		return subjects.Decision{}, err
	case reply != nil && reply.Error != nil:
		return subjects.Decision{}, markIfUnavailable(reply.Error)
	case reply == nil, !reply.Allowed && reply.Reason == "": // Every refusal of Weir's has a reason.
		return subjects.Decision{}, errNotFromWeir
	}
	return subjects.Decision(reply.decisionFields), nil
}

// readDecision reads the reply to one check, in either form, into an empty decision.
func readDecision(reply []byte, into *subjects.Decision) (err error) {
	if !compact.Is(reply) {
		*into, err = decisionOf(decode[*checkReply](reply, nil))
		return err
	}
	headers, ok := compact.ReadDecision(reply, into)
	if !ok {
		*into = subjects.Decision{}
		return errNotFromWeir
	}
	if headers.Wanted {
		into.Headers = advice.Headers(into, advice.Quota{Unit: headers.Unit, Window: headers.Window}, time.Unix(headers.Now, 0))
	}
	return nil
}

// decode takes the results of a request, and parses its reply. An error is passed on as it is.
func decode[T any](reply []byte, err error) (T, error) {
	var value T
	if err == nil && fast.Unmarshal(reply, &value) != nil {
		err = errNotFromWeir
	}
	return value, err
}

// replyError returns the error that a reply carries, if any.
func replyError(reply []byte) error {
	if compact.Is(reply) || !bytes.Contains(reply, []byte(`"error"`)) { // This spares most replies from being parsed twice.
		return nil
	}
	if failure, _ := decode[subjects.ErrorReply](reply, nil); failure.Error != nil {
		return markIfUnavailable(failure.Error)
	}
	return nil
}

// markIfUnavailable makes a Weir that cannot serve a request count as one that cannot be reached.
func markIfUnavailable(err *subjects.Error) error {
	if err.Code == subjects.Unavailable {
		return unreachable(err)
	}
	return err
}

func hasCode(err error, code subjects.Code) bool {
	coded, ok := errors.AsType[*subjects.Error](err)
	return ok && coded.Code == code
}
