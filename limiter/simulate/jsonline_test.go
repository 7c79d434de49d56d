package simulate

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
)

// FuzzJSONLine holds the reader to a full decoder, on what is one object and on what its strings say.
func FuzzJSONLine(f *testing.F) {
	for _, lines := range samples {
		for _, sample := range lines {
			f.Add(sample[0])
		}
	}
	for _, value := range []string{
		`"\u00e9\ud83d\ude00\n\/"`, "\"é\xff\"", `"\x"`, `"\u12"`, "\"\t\"", `"a`, `-1.5e3`, `01`, `1.`, `tru`, `1"a"`, ``,
		`[1, {"b": [null, true]}, []]`, `[1,]`, `{"b"}`, `{1:2}`, `{null:2}`, `1,`, `1}}`, "1}\x00",
	} {
		f.Add(`{"a":` + value + `}`)
	}
	f.Fuzz(func(t *testing.T, text string) {
		line, got := jsonLine{}, map[string]string{}
		err := line.read([]byte(text), func(name string, value gjson.Result) {
			if delete(got, name); value.Type == gjson.String {
				got[string([]rune(name))] = line.string(name, value)
			}
		})
		var members map[string]json.RawMessage
		valid := json.Unmarshal([]byte(text), &members) == nil && members != nil
		if valid != (err == nil) && strings.Count(text, "[")+strings.Count(text, "{") < 10_000 {
			t.Fatalf("valid is %v, and the error %v", valid, err)
		}
		for name, value := range members {
			if want, _ := jsontext.AppendUnquote(nil, value); err == nil && value[0] == '"' && got[name] != string(want) {
				t.Fatalf("%q is %q, want %q", name, got[name], want)
			}
		}
	})
}
