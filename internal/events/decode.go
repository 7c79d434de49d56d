package events

import (
	"errors"
	"fmt"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/weir/weir/subjects"
)

const (
	// maxCount keeps sums of counts far from overflow.
	maxCount = 1e15
	// maxBytes is twice the size of an event in which every value is as long as it may be, and escaped.
	maxBytes = 32 << 10
)

// TypeOf is the type of the events on a subject.
func TypeOf(subject string) Type { return Type(strings.TrimPrefix(subject, subjects.EventPrefix)) }

// Decode reads an event from the stream. It ignores fields that a later release may add.
func Decode(subject string, data []byte) (Event, error) {
	var event Event
	if len(data) > maxBytes {
		return event, fmt.Errorf("is larger than %d bytes", maxBytes)
	}
	if err := json.Unmarshal(data, &event); err != nil {
		return event, errors.New("not the JSON of an event") // The parser's error might quote an address.
	}
	switch year := event.Time.UTC().Year(); {
	case event.ID == "":
		return event, errors.New("id: is required")
	case event.Type != TypeOf(subject):
		return event, fmt.Errorf("type: %.40q does not match the subject", event.Type)
	case year < 1970 || year > 2200:
		return event, errors.New("time: is missing or out of range")
	case event.Count < 0 || event.Count > maxCount || (event.Count == 0 && event.Type != Budget):
		return event, errors.New("count: is missing or out of range")
	case event.Refunded < 0 || event.Refunded > maxCount:
		return event, errors.New("refunded: is out of range")
	}
	return event, nil
}
