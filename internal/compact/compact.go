// Package compact is the binary form in which the Go client and the limiter exchange batches. It costs
// both far less than JSON does.
//
// A batch and its reply are each a list: the marker, and then every part after its length as a varint.
// A part is one check or one decision. The usual ones are compact, and start with the marker too. Any
// other part is JSON, so a field that is added to the messages needs no compact form.
package compact

import "encoding/binary"

// marker is a byte with which no JSON can start.
const marker = 0x01

// MaxPartOverhead is the most bytes that a list adds to one of its parts.
const MaxPartOverhead = binary.MaxVarintLen32

// Is says whether a list or a part is compact, and not JSON.
func Is(text []byte) bool { return len(text) > 0 && text[0] == marker }

// StartList appends an empty list.
func StartList(to []byte) []byte { return append(to, marker) }

// AppendPart adds a part to the list that to ends in.
func AppendPart(to, part []byte) []byte { return appendSized(to, part) }

// Parts returns up to most of a list's parts. It reports false if the list is malformed before their end.
func Parts(list []byte, most int) (parts [][]byte, ok bool) {
	const usualPartBytes = 32
	r := newReader(list)
	parts = make([][]byte, 0, min(most, 1+len(list)/usualPartBytes))
	for len(r.rest) > 0 && len(parts) < most {
		parts = append(parts, r.sized())
	}
	return parts, !r.failed
}

func appendSized[T string | []byte](to []byte, value T) []byte {
	return append(binary.AppendUvarint(to, uint64(len(value))), value...)
}

// reader takes values from the front of a list or a part. Once it has failed, they are all empty.
type reader struct {
	rest   []byte
	failed bool
}

func newReader(text []byte) reader {
	if !Is(text) {
		return reader{failed: true}
	}
	return reader{rest: text[1:]}
}

func (r *reader) number() uint64 {
	number, size := binary.Uvarint(r.rest)
	if size <= 0 {
		*r = reader{failed: true}
		return 0
	}
	r.rest = r.rest[size:]
	return number
}

func (r *reader) sized() (value []byte) {
	size := r.number()
	if size > uint64(len(r.rest)) {
		*r = reader{failed: true}
		return nil
	}
	value, r.rest = r.rest[:size], r.rest[size:]
	return value
}

func (r *reader) finished() bool { return !r.failed && len(r.rest) == 0 }
