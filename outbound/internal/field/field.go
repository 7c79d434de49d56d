// Package field reads the fields that webhooks and broadcasts share.
package field

import (
	"encoding/json"
	"errors"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/subjects"
)

// ID is a tenant, a recipient or a message's id: a JSON string, or an integer as its digits.
type ID string

// UnmarshalJSON takes null as no id.
func (id *ID) UnmarshalJSON(data []byte) error {
	switch text := string(data); {
	case text == "null" || text[0] == '"':
		return json.Unmarshal(data, (*string)(id))
	case strings.Trim(text, "-0123456789") == "":
		*id = ID(text)
		return nil
	default:
		return errors.New("must be a string or an integer")
	}
}

// Require returns the error for an id that is empty or too long.
func (id ID) Require(name string) error {
	if id == "" {
		return rpc.Errorf(subjects.BadRequest, "%s: is required", name)
	}
	return id.Bound(name)
}

// Bound returns the error for an id that is too long.
func (id ID) Bound(name string) error { return Bound(name, len(id), check.MaxIDBytes) }

// Bound returns the error for a field of more than maxBytes.
func Bound(name string, size, maxBytes int) error {
	if size > maxBytes {
		return rpc.Errorf(subjects.TooLarge, "%s: %d bytes is more than the %d allowed", name, size, maxBytes)
	}
	return nil
}

// Absent says whether a JSON field was left out or is null.
func Absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

// WithPayload adds a last member, "payload", to an encoded object that has others. An encoder would
// respace and escape it; this keeps its bytes.
func WithPayload(object []byte, payload json.RawMessage) []byte {
	object = append(object[:len(object)-1], `,"payload":`...)
	return append(append(object, payload...), '}')
}
