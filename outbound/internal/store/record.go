package store

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// version is the start of every record that the outbound roles store.
const version = "1 "

// ErrUnreadable marks a stored message that this release cannot decode.
var ErrUnreadable = errors.New("unreadable stored message")

// Encode returns the stored form of a record and its body: the format's version, a space, the record as one line
// of JSON, and then the body unchanged.
func Encode[Record any](record Record, body []byte) []byte {
	data := bytes.NewBuffer(append(make([]byte, 0, 384+len(body)), version...))
	encoder := json.NewEncoder(data)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(record) // Records hold only plain fields, which always encode.
	return append(data.Bytes(), body...)
}

// Unescape returns the id that subjects.Escape turned into this token of a subject.
func Unescape(token string) string {
	id, _ := url.PathUnescape(strings.ReplaceAll(token, "=", "%")) // Escape writes only valid escapes.
	return id
}

// Decode reads what [Encode] wrote. Its error is an [ErrUnreadable].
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

// ReadLast reads the newest record of a subject and its sequence number. If the subject has none, it
// returns an empty record and 0.
func ReadLast[Record any](ctx context.Context, s *Stream, subject string) (record Record, seq uint64, err error) {
	msg, err := s.Last(ctx, subject)
	if errors.Is(err, ErrNotFound) {
		return record, 0, nil
	} else if err != nil {
		return record, 0, err
	}
	record, _, err = Decode[Record](msg.Data)
	return record, msg.Sequence, err
}
