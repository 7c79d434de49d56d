package check

import (
	"reflect"
	"testing"
)

func FuzzAScannedCheckEqualsTheDecodedOne(f *testing.F) {
	for _, fields := range []string{
		`"user":7,"ip":"192.0.2.7","scopes":["b","a"],"attrs":{"A":"x"},"units":{"tokens":0},"cost":2,"detail":true`,
		` "user" : "a\"b\\" `, `"user":"\u0061"`, `"user":"a","user":"b"`, `"us\u0065r":"a"`, `"cost":1e3`, `"cost":01`, `"cost":1.0`,
		`"scopes":["a",]`, `"scopes":null`, `"attrs":{"a":"1","a":""}`, `"user":nullx`, `"user":"a"}{`, "\"user\":\"\x00\"",
	} {
		f.Add(checkWith(fields))
	}
	f.Fuzz(func(t *testing.T, text string) {
		var scanned, decoded Request
		r := &reader{source: text}
		if !r.scan(func(r *reader) { r.readCheck(&scanned) }) {
			return
		}
		err := r.decode([]byte(text), func(r *reader) { r.readCheck(&decoded) }, nil)
		if err != nil || !reflect.DeepEqual(scanned, decoded) {
			t.Errorf("scanned %+v, but decoded %+v, %v", scanned, decoded, err)
		}
	})
}

func TestAUsualCheckNeedsNoDecoder(t *testing.T) {
	r := &reader{source: `{"resource": "r", "user": 7, "scopes": ["a"], "units": {"tokens": 10}, "headers": true}` + "\n"}
	if !r.scan(func(r *reader) { r.readCheck(new(Request)) }) {
		t.Errorf("the scanner gave up: %v", r.err)
	}
}
