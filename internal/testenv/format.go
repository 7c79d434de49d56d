package testenv

import (
	"reflect"
	"testing"
)

// ExpectStoredForm fixes the exact bytes of a stored format, which every later release must read. It fails unless
// the record and its body are encoded as the text, and decoded from it.
func ExpectStoredForm[Record any](t *testing.T, encode func(Record, []byte) []byte, decode func([]byte) (Record, []byte, error), record Record, body, text string) {
	t.Helper()
	if got := string(encode(record, []byte(body))); got != text {
		t.Errorf("stored as\n%s\nwant\n%s", got, text)
	}
	read, readBody, err := decode([]byte(text))
	if err != nil || !reflect.DeepEqual(read, record) || string(readBody) != body {
		t.Errorf("read as %+v and %q, %v\nwant %+v and %q", read, readBody, err, record, body)
	}
}
