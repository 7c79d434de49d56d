// Package formattest lets tests fix the exact bytes that the outbound roles store, which every later release must read.
package formattest

import (
	"reflect"
	"testing"

	"github.com/weir/weir/outbound/internal/store"
)

// Expect fails unless the record and its body are stored as the text, and read back from it.
func Expect[Record any](t *testing.T, record Record, body, text string) {
	t.Helper()
	if got := string(store.Encode(record, []byte(body))); got != text {
		t.Errorf("stored as\n%s\nwant\n%s", got, text)
	}
	read, readBody, err := store.Decode[Record]([]byte(text))
	if err != nil || !reflect.DeepEqual(read, record) || string(readBody) != body {
		t.Errorf("read as %+v and %q, %v\nwant %+v and %q", read, readBody, err, record, body)
	}
}
