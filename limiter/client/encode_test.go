package client

import (
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/subjects"
)

// FuzzEncode sets each field in turn, so it also notices a new field that encode leaves out.
func FuzzEncode(f *testing.F) {
	for _, text := range []string{"", "ada", `"},{\`, "é\n\x00<", "\xff\xe2\x82"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		samples := []any{text, []string{text, "b"}, map[string]string{"a": text, "b": "c"}, map[string]int64{"a": 0, "b": -1}, int64(2), true}
		for field := range reflect.TypeFor[subjects.Check]().Fields() {
			check := subjects.Check{Resource: "r"}
			sample := slices.IndexFunc(samples, func(sample any) bool { return reflect.TypeOf(sample) == field.Type })
			reflect.ValueOf(&check).Elem().FieldByIndex(field.Index).Set(reflect.ValueOf(samples[sample]))
			var got, want any
			if err := errors.Join(json.Unmarshal(encode(&check), &got), json.Unmarshal(marshal(check), &want)); err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("%s: %s", field.Name, diff)
			}
		}
	})
}
