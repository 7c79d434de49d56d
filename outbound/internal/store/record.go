package store

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// version begins everything that the outbound roles store.
const version = "1 "

// ErrUnreadable marks a stored message that this release cannot decode.
var ErrUnreadable = errors.New("unreadable stored message")

// Encode is the stored form of a record and the bytes that go with it: the format's version, a space,
// one line of JSON, and then the bytes as they are.
func Encode[Record any](record Record, body []byte) []byte {
	data := bytes.NewBuffer(append(make([]byte, 0, 384+len(body)), version...))
	encoder := json.NewEncoder(data)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(record) // Records hold only plain fields, which always encode.
	return append(data.Bytes(), body...)
}

// Decode undoes [Encode].
func Decode[Record any](data []byte) (record Record, body []byte, err error) {
	data, known := bytes.CutPrefix(data, []byte(version))
	if !known {
		return record, nil, fmt.Errorf("%w: its version is unknown", ErrUnreadable)
	}
	line, body, _ := bytes.Cut(data, []byte("\n"))
	if err := json.Unmarshal(line, &record); err != nil {
		return record, nil, fmt.Errorf("%w: %w", ErrUnreadable, err)
	}
	return record, body, nil
}
