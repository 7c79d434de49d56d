package check_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

func FuzzACompactCheckParsesAsItsJSONDoes(f *testing.F) {
	for _, text := range []string{"", " ", "ada", " Ada@Example.COM ", "ﬁ\x00", "[2001:db8::1]:80", "10.0.0.1", strings.Repeat("x", 65), strings.Repeat("x", 127)} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for field := range reflect.TypeFor[subjects.Check]().Fields() {
			sent := subjects.Check{Resource: "r", Headers: true}
			if field.Type.Kind() == reflect.String {
				reflect.ValueOf(&sent).Elem().FieldByIndex(field.Index).SetString(text)
			}
			part, ok := compact.AppendCheck(nil, &sent)
			if !ok {
				continue
			}
			asJSON, _ := json.Marshal(sent)
			got, err := check.ParseAnyForm(part)
			if want, wantErr := check.Parse(asJSON); !reflect.DeepEqual(got, want) || !reflect.DeepEqual(err, wantErr) {
				t.Errorf("%s: got %+v, %v; want %+v, %v", field.Name, got, err, want, wantErr)
			}
		}
	})
}

func TestACompactBatchIsBoundedAndMustBeWhole(t *testing.T) {
	for text, want := range map[string]string{
		"\x01" + strings.Repeat("\x02{}", 1000): "",
		"\x01" + strings.Repeat("\x02{}", 1001): "more than 1000 checks",
		"\x01\x02{}\x03{}":                      "neither JSON nor in the compact form",
	} {
		checks, err := check.SplitAnyForm([]byte(text))
		if (want == "" && len(checks) != 1000) || (want != "" && (err == nil || !strings.Contains(err.Error(), want))) {
			t.Errorf("%.20q: got %d checks and %v, want %q", text, len(checks), err, want)
		}
	}
}
