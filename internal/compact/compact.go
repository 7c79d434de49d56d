// Package compact is the binary form in which the Go client and the limiter exchange batches. It costs
// them about a third of what JSON does, as BenchmarkForms in package client shows.
//
// Every message starts with a byte that says what it is. A number is a varint, and a text or a part
// follows its length. A batch and its reply are each a list of parts, and any part may be JSON instead.
package compact

import (
	"encoding/binary"
	"unicode/utf8"
)

// kind is the first byte of a message. No JSON starts with one. A change of form takes new values, so that a
// program of another release is refused and not misread.
type kind = byte

const (
	list kind = iota + 2
	check
	group
	settlement
	decision
	settled
)

// MaxPartOverhead is the most bytes that a list adds to one of its parts.
const MaxPartOverhead = binary.MaxVarintLen32

// Is says whether a message is compact, and not JSON.
func Is(text []byte) bool { return len(text) > 0 && list <= text[0] && text[0] <= settled }

func is(k kind, text []byte) bool { return len(text) > 0 && text[0] == k }

// StartList appends an empty list.
func StartList(to []byte) []byte { return append(to, list) }

// AppendPart adds a part to the list that to ends in.
func AppendPart(to, part []byte) []byte { return appendSized(to, part) }

// Parts returns up to most of a list's parts. It reports false if the list is malformed before their end.
func Parts(text []byte, most int) (parts [][]byte, ok bool) {
	if !is(list, text) {
		return nil, false
	}
	const usualPartBytes = 48
	parts = make([][]byte, 0, min(most, 1+len(text)/usualPartBytes))
	for text = text[1:]; len(text) > 0 && len(parts) < most; {
		size, start := binary.Uvarint(text)
		if start <= 0 || size > uint64(len(text)-start) {
			return nil, false
		}
		end := start + int(size)
		parts, text = append(parts, text[start:end:end]), text[end:]
	}
	return parts, true
}

func appendSized[T string | []byte](to []byte, value T) []byte {
	return append(binary.AppendUvarint(to, uint64(len(value))), value...)
}

func appendNumbers(to []byte, numbers ...int64) []byte {
	for _, number := range numbers {
		to = binary.AppendUvarint(to, uint64(number))
	}
	return to
}

// appendFlags appends up to eight flags as one byte.
func appendFlags(to []byte, flags ...bool) []byte {
	var bits byte
	for i, set := range flags {
		if set {
			bits |= 1 << i
		}
	}
	return append(to, bits)
}

// reader takes values from the front of a message. Once it has failed, they are all empty.
type reader struct {
	// rest is what is left of one copy of the message, which all its texts share.
	rest   string
	failed bool
	// longest is the length of the longest text so far.
	longest int
}

func newReader(k kind, text []byte) reader {
	if !is(k, text) {
		return reader{failed: true}
	}
	return reader{rest: string(text[1:])}
}

func (r *reader) finished() bool { return !r.failed && r.rest == "" }

func (r *reader) byte() (b byte) {
	if r.rest == "" {
		r.failed = true
		return 0
	}
	b, r.rest = r.rest[0], r.rest[1:]
	return b
}

func (r *reader) flags(into ...*bool) {
	bits := r.byte()
	for i, flag := range into {
		*flag = bits&(1<<i) != 0
	}
}

func (r *reader) number() (number int64) {
	for shift := 0; ; shift += 7 {
		b := r.byte()
		if number |= int64(b&0x7f) << shift; b < 0x80 {
			return number
		}
	}
}

// count reads how many things follow. Each takes a byte at least, so it is never more than the bytes that are left.
func (r *reader) count() int {
	count := r.number()
	if uint64(count) > uint64(len(r.rest)) {
		r.rest, r.failed = "", true
		return 0
	}
	return int(count)
}

// text replaces each byte that is not UTF-8 by U+FFFD, as an encoder of JSON does.
func (r *reader) text() (text string) {
	size := r.count()
	if size == 0 {
		return ""
	}
	if text, r.rest = r.rest[:size], r.rest[size:]; !utf8.ValidString(text) {
		text = string([]rune(text))
	}
	r.longest = max(r.longest, len(text))
	return text
}
