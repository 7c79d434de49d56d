package plainjson

import (
	"encoding/json"
	"strings"
	"testing"
)

var samples = map[string]bool{
	`{}`: true, `[ ]`: true, `0`: true, ` {"a" : [1, true, false, null, "\"\\"], "b": {"a": 10}}` + "\r\n": true,
	``: false, `-1`: false, `1.5`: false, `1e3`: false, `01`: false, `"é"`: false, `"\n"`: false, `"a`: false, `"a\`: false,
	`[1,]`: false, `[,1]`: false, `[1 2]`: false, `[1}`: false, `{"a"}`: false, `{"a":1,}`: false, `{a:1}`: false, `tru`: false,
	`{"a":1,"a":2}`: false, `{"\"":1}`: false, `{} {}`: false, "{}\x00": false, `[[[[[1]]]]]`: false,
}

func TestOnlyPlainTextIsFinished(t *testing.T) {
	for text, plain := range samples {
		s := NewScanner(text)
		if s.Value(); s.Finished() != plain {
			t.Errorf("%q: finished is %v", text, !plain)
		}
	}
}

func FuzzWhatIsFinishedIsValid(f *testing.F) {
	for text := range samples {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s := NewScanner(text)
		if value := s.Value(); s.Finished() && (!json.Valid([]byte(text)) || value != strings.TrimSpace(text)) {
			t.Errorf("read %q", value)
		}
	})
}
