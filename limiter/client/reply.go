package client

import (
	"bytes"
	"errors"

	fast "github.com/go-json-experiment/json"

	"github.com/weir/weir/subjects"
)

var errForeignReply = unreachable(errors.New("something else answered; does a stream cover Weir's subjects?"))

// verdict is Weir's reply to one check: a decision or an error.
type verdict struct {
	plainDecision
	Error *subjects.Error `json:"error"`
}

// plainDecision has no methods, so that it can be embedded.
type plainDecision subjects.Decision

// decisionOf reads the outcome of a check.
func decisionOf(v *verdict, err error) (subjects.Decision, error) {
	switch {
	case err != nil:
		return subjects.Decision{}, err
	case v != nil && v.Error != nil:
		return subjects.Decision{}, classify(v.Error)
	case v == nil, !v.Allowed && v.Reason == "":
		return subjects.Decision{}, errForeignReply
	}
	return subjects.Decision(v.plainDecision), nil
}

// decode reads the outcome of a request.
func decode[T any](reply []byte, err error) (T, error) {
	var empty T
	return decodeInto(empty, reply, err)
}

func decodeInto[T any](value T, reply []byte, err error) (T, error) {
	if err == nil && fast.Unmarshal(reply, &value) != nil {
		err = errForeignReply
	}
	return value, err
}

// replyError returns the error that a reply carries, if any.
func replyError(reply []byte) error {
	if !bytes.Contains(reply, []byte(`"error"`)) {
		return nil
	}
	if failure, _ := decode[subjects.ErrorReply](reply, nil); failure.Error != nil {
		return classify(failure.Error)
	}
	return nil
}

func classify(err *subjects.Error) error {
	if err.Code == subjects.Unavailable {
		return unreachable(err)
	}
	return err
}

func hasCode(err error, code subjects.Code) bool {
	coded, ok := errors.AsType[*subjects.Error](err)
	return ok && coded.Code == code
}
