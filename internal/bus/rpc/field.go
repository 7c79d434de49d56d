package rpc

import (
	"encoding/json"
	"errors"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// This file reads and checks the kinds of field that webhook, broadcast and admin requests have in common.

// ID is a tenant, a recipient or a message's id: a JSON string, or an integer as its digits.
type ID string

// UnmarshalJSON reads a string or an integer. It leaves the id empty for null.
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

// Required returns an error that names the field if the id is empty or too long.
func (id ID) Required(name string) error {
	if id == "" {
		return BadRequest("%s: is required", name)
	}
	return id.Optional(name)
}

// Optional returns an error that names the field if the id is too long.
func (id ID) Optional(name string) error { return CheckSize(name, len(id), check.MaxIDBytes) }

// CheckSize returns an error that names the field if its size is more than maxBytes.
func CheckSize(name string, size, maxBytes int) error {
	if size > maxBytes {
		return Errorf(subjects.TooLarge, "%s: %d bytes is more than the %d allowed", name, size, maxBytes)
	}
	return nil
}

// Absent says whether a JSON field was left out or is null.
func Absent(value json.RawMessage) bool { return len(value) == 0 || string(value) == "null" }

// WithPayload adds a last member, "payload", to an encoded JSON object that has at least one member. It keeps the
// payload's exact bytes, whose spacing and escapes an encoder would change.
func WithPayload(object []byte, payload json.RawMessage) []byte {
	object = append(object[:len(object)-1], `,"payload":`...)
	return append(append(object, payload...), '}')
}
