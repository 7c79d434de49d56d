package client

import (
	"reflect"
	"testing"
)

func FuzzScannedRepliesEqualDecodedOnes(f *testing.F) {
	for _, reply := range []string{
		`{"allowed":true,"rule":"ip","resource":"r","limit":10,"remaining":0,"reset":1700000000}`,
		`{"allowed":false,"reason":"limited","retry_after_ms":5,"headers":{"RateLimit":"\"ip\";r=0"}}`,
		`{"allowed":true,"duplicate":true}`, `{"allowed":1}`, `{"limit":1.5}`, `{"limit":01}`, `{"limit":"1"}`, `{"rule":7}`,
		`{"rule":"\u00e9"}`, `{"rule":"a","rule":"b"}`, `{"headers":{}}`, `{"error":{"code":"bad_request"}}`, `null`, `{}`, ``,
		`{"rule":"a\\"}`,
	} {
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		var got checkReply
		err := decodeReply([]byte(reply), &got)
		if want, wantErr := decode[checkReply]([]byte(reply), nil); (err == nil) != (wantErr == nil) || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v; want %+v, %v", got, err, want, wantErr)
		}
	})
}

func BenchmarkDecodeReply(b *testing.B) {
	reply := []byte(`{"allowed":true,"rule":"ip","resource":"bench.call","limit":1000000000,"remaining":999999999,"reset":1700000000}`)
	decoded := func(data []byte, into *checkReply) (err error) {
		*into, err = decode[checkReply](data, nil)
		return err
	}
	for name, read := range map[string]func([]byte, *checkReply) error{"scanned": decodeReply, "decoded": decoded} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := read(reply, new(checkReply)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
