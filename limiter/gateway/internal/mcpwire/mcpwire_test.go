package mcpwire_test

import (
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/weir/weir/limiter/gateway/internal/mcpwire"
)

var ambiguous = map[string]string{
	`{"method":"ping","method":"tools/call"}`:                      "repeated member",
	`[{"method":"ping","m\u0065thod":"tools/call"}]`:               "repeated member",
	`{"method":"ping","Method":"tools/call"}`:                      `could be read as "method"`,
	`{"method":"ping","method\u0000x":"tools/call"}`:               `could be read as "method"`,
	`{"method":"Tools/Call","params":{"name":"a"}}`:                `could be read as "tools/call"`,
	`{"method":["tools/call"]}`:                                    "must be a string",
	`{"method":"tools/call","params":{"name":"a"},"paramſ":{}}`:    `could be read as "params"`,
	`{"method":"tools/call","params":{"name":"a","name":"b"}}`:     "repeated member",
	`{"method":"tools/call","params":{"name":"a","Arguments":{}}}`: `could be read as "arguments"`,
	`{"method":"tools/call","params":{"name":["a"]}}`:              "name of a tool",
	`{"method":"tools/call","params":{"name":"a\u0000b"}}`:         "name of a tool",
	`{"method":"tools/call","params":["a"]}`:                       "params must be a JSON object",
	`{"method":"tools/call"}`:                                      "params must be a JSON object",
	`{"method":"ping"} {"method":"tools/call"}`:                    "must be a JSON object",
	`[{"method":"ping"}] [{"method":"tools/call"}]`:                "not valid JSON",
	`[[{"method":"tools/call"}]]`:                                  "must be a JSON object",
	`[null,{"method":"tools/call"}]`:                               "must be a JSON object",
	"\ufeff{}":                                                     "must be a JSON object",
	"{\"method\":\"tools/\xffcall\"}":                              "UTF-8",
	"[]":                                                           "from 1 to 100",
	"[" + strings.Repeat("{},", mcpwire.MaxBatch) + "{}]":          "from 1 to 100",
}

func TestABodyThatCanBeReadInTwoWaysIsRefused(t *testing.T) {
	for body, want := range ambiguous {
		if _, _, err := mcpwire.Parse([]byte(body)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %q", body, err, want)
		}
	}
}

func TestOnlyJSONInUTF8IsAccepted(t *testing.T) {
	for contentType, accepted := range map[string]bool{
		"application/json": true, `Application/JSON; charset="UTF-8"`: true,
		"application/json; charset=utf-7": false, "application/json; charset*=utf-8''utf-8; charset=utf-7": false,
		"application/x-www-form-urlencoded": false,
	} {
		if err := mcpwire.CheckEncoding(http.Header{"Content-Type": {contentType}}); (err == nil) != accepted {
			t.Errorf("%s: %v", contentType, err)
		}
	}
}

// encoding/json stands for a lenient server: it ignores case, and takes the last of repeated members.
func FuzzALenientServerSeesTheSameToolCall(f *testing.F) {
	f.Add(`{"id":1,"method":"tools/call","params":{"name":"a","arguments":{}}}`)
	f.Add(` [{"a":"\"]\\"},{"params":{"name":"a","arguments":{"b":"\ud83d"}},"me\u0074hod":"tools\/call"}]`)
	for body := range ambiguous {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body string) {
		messages, _, _ := mcpwire.Parse([]byte(body))
		var detector mcpwire.Detector
		for i := range len(body) {
			detector.Scan([]byte(body[i : i+1]))
		}
		if slices.ContainsFunc(messages, func(m *mcpwire.Message) bool { return m.Call != nil }) && !detector.Found {
			t.Errorf("the call in %s was not detected", body)
		}
		for _, message := range messages {
			var lenient struct {
				Method string
				Params struct{ Name string }
			}
			_ = json.Unmarshal(message.Raw, &lenient)
			if (lenient.Method == mcpwire.CallTool) != (message.Call != nil) || (message.Call != nil && message.Call.Tool != lenient.Params.Name) {
				t.Errorf("%s is read as %+v and as %+v", body, lenient, message.Call)
			}
		}
	})
}

func TestAResponseIsEditedWithoutLosingAnything(t *testing.T) {
	const asks = `{"id":1,"result":{"resultType":"input_required","requestState":"s"}}`
	huge := `{"id":2,"result":"` + strings.Repeat("x", 4<<20) + `"}`
	answers := []json.RawMessage{json.RawMessage(`{"id":9}`)}
	for _, c := range []struct {
		contentType, body, want string
		paused                  int
	}{
		{"application/json", asks, `[{"id":9},` + asks + `]`, 1},
		{"application/json", " [" + asks + "]\n", `[{"id":9},` + asks + `]`, 1},
		{"application/json", "[]", `[{"id":9}]`, 0},
		{"application/json", "[" + huge + "]", `[{"id":9},` + huge + `]`, 0},
		{"text/event-stream", "data: " + huge + "\n\nid: 1\r\ndata:" + asks + "\r\n\r\n: end", "event: message\ndata: {\"id\":9}\n\ndata: " + huge + "\n\nid: 1\r\ndata:" + asks + "\r\n\r\n: end", 1},
	} {
		paused := 0
		editor := mcpwire.Editor{Answers: answers, InputRequired: func(json.RawMessage, string) { paused++ }}
		response := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {c.contentType}}, Body: io.NopCloser(iotest.HalfReader(strings.NewReader(c.body)))}
		if err := editor.Edit(response); err != nil {
			t.Fatal(err)
		}
		if got, err := io.ReadAll(response.Body); err != nil || string(got) != c.want || paused != c.paused {
			t.Errorf("%.100s: got %.100s, %v, with %d paused", c.body, got, err, paused)
		}
	}
}
