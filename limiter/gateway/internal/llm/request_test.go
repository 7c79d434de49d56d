package llm

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"
)

func TestOnlyWhatCanBeCountedOrSpendsNothingPasses(t *testing.T) {
	for request, want := range map[string]Endpoint{
		"POST /v1/chat/completions": Chat, "POST /openai/deployments/d/chat/completions?api-version=1": Chat,
		"POST /v1/responses/": Responses, "POST /v1/embeddings": Embeddings, "POST /v1/messages?beta=true": Messages,
		"GET /v1/models": Free, "DELETE /v1/files/f": Free, "POST /v1/messages/count_tokens": Free, "POST /v1/responses/input_tokens": Free,
		"POST /v1/completions": Uncountable, "POST /v1/messages/batches": Uncountable, "POST /v1/responses/compact": Uncountable,
		"POST /v1/images/generations": Uncountable, "PUT /v1/chat/completions": Uncountable, "POST /v1/Chat/Completions": Uncountable,
		"POST /v1/completions;/cancel": Uncountable, "POST /v1/completions%3F/cancel": Uncountable, "POST /v1/x/../cancel": Uncountable,
	} {
		method, target, _ := strings.Cut(request, " ")
		if got := EndpointOf(httptest.NewRequest(method, target, nil)); got != want {
			t.Errorf("%s is endpoint %d, want %d", request, got, want)
		}
	}
	realtime := httptest.NewRequest(http.MethodGet, "/v1/realtime", nil)
	realtime.Header.Set("Upgrade", "websocket")
	if EndpointOf(realtime) != Uncountable || EndpointOf(httptest.NewRequest(http.MethodGet, "/v1/responses", strings.NewReader("{}"))) != Uncountable {
		t.Error("a WebSocket, or a GET with a body, passes as a read")
	}
}

func TestWhatAServerMightReadDifferentlyIsRefused(t *testing.T) {
	for body, want := range map[string]string{
		`{"model": "m", "max_tokens": 1, "max_tokens": 9}`:      "same name twice",
		`{"model": "m", "max_tokens": 1, "max\u005ftokens": 9}`: "same name twice",
		`{"model": "m", "Max_Tokens": 9}`:                       "max_tokens: must be written in lower case",
		`{"model": "m", "n": "5"}`:                              "n: must be a number",
		`{"model": "m", "n": 129}`:                              "n: must be at most 128",
		`{"model": "m", "stream": 1}`:                           "stream: must be true or false",
		`{"model": "m", "stream_options": "x"}`:                 "stream_options: must be an object",
		`{"model": "m", "background": true}`:                    "background: ",
		`{"messages": []}`:                                      "model: is required",
		`{"model": "m"} {"model": "n"}`:                         "one JSON object",
		`["secret"]`:                                            "one JSON object",
		``:                                                      "one JSON object",
	} {
		if _, err := Parse(Chat, []byte(body)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", body, err, want)
		}
	}
}

func TestARewriteChangesOnlyTheLimitAndTheUsage(t *testing.T) {
	for _, c := range []struct {
		endpoint   Endpoint
		limit      int64
		body, want string
	}{
		{Chat, 0, `{ "model":"m", "seed":12345678901234567890 }`, `{ "model":"m", "seed":12345678901234567890 }`},
		{Chat, 50, `{"model":"m", "x":1.0 }`, `{"model":"m", "x":1.0 ,"max_completion_tokens":50}`},
		{Chat, 50, `{"max_tokens": 9e3,"model":"m"}`, `{"max_tokens": 50,"model":"m"}`},
		{Chat, 50, `{"max_tokens":-1,"model":"m"}`, `{"max_tokens":50,"model":"m"}`},
		{Chat, 50, `{"max_tokens":null,"model":"m"}`, `{"max_tokens":50,"model":"m"}`},
		{Chat, 50, `{"max_tokens":null,"max_completion_tokens":99,"model":"m"}`, `{"max_tokens":null,"max_completion_tokens":50,"model":"m"}`},
		{Chat, 50, `{"max_tokens":99,"max_completion_tokens":5,"model":"m"}`, `{"max_tokens":50,"max_completion_tokens":5,"model":"m"}`},
		{Chat, 0, `{"model":"m","stream":true}`, `{"model":"m","stream":true,"stream_options":{"include_usage":true}}`},
		{
			Chat, 0, `{"stream_options":{"include_usage":false,"x":1},"model":"m","stream":true}`,
			`{"stream_options":{"include_usage":true,"x":1},"model":"m","stream":true}`,
		},
		{Responses, 50, `{"model":"m","stream":true}`, `{"model":"m","stream":true,"max_output_tokens":50}`},
		{Embeddings, 50, `{"model":"m"}`, `{"model":"m"}`},
		{
			Messages, 4000, `{"model":"m","max_tokens":9000,"thinking":{"type":"enabled","budget_tokens":8000}}`,
			`{"model":"m","max_tokens":4000,"thinking":{"budget_tokens":2000,"type":"enabled"}}`,
		},
	} {
		request, err := Parse(c.endpoint, []byte(c.body))
		if err != nil {
			t.Fatal(err)
		}
		if got := string(request.Rewrite(c.limit)); got != c.want {
			t.Errorf("%s became\n%s, want\n%s", c.body, got, c.want)
		}
	}
}

func TestAPromptIsEstimatedByWhatTheModelReads(t *testing.T) {
	image := strings.Repeat("aB3/", 100_000)
	for _, c := range []struct {
		members string
		want    Usage
	}{
		{`"temperature": 1, "messages": [{"role": "user", "content": "I am a cat, too"}]`, Usage{Input: 10}},
		{`"input": "` + strings.Repeat("abcdefg ", 100) + `"`, Usage{Input: 200}},
		{`"input": "` + strings.Repeat("1 2 ", 100) + `"`, Usage{Input: 200}},
		{`"input": "` + strings.Repeat("猫", 100) + `"`, Usage{Input: 100}},
		{`"input": "` + strings.Repeat(`\u732b`, 100) + `"`, Usage{Input: 100}},
		{`"input": [[1, 2, 3], [4]]`, Usage{Input: 4}},
		{`"input": [{"image_url": {"url": "data:image/png;base64,` + image + `"}}]`, Usage{Input: attachmentTokens}},
		{`"input": [{"source": {"data": "` + image + `"}}]`, Usage{Input: attachmentTokens}},
		{`"input": [{"source": {"data": "` + strings.Repeat("cat ", 5000) + `"}}]`, Usage{Input: 5000}},
		{`"system": [{"text": "cat", "cache_control": {"type": "ephemeral"}}]`, Usage{CacheWrite: 1}},
	} {
		request, err := Parse(Chat, []byte(`{"model": "m", `+c.members+`}`))
		if err != nil || request.Prompt != c.want {
			t.Errorf("%.80s: got %+v (%v), want %+v", c.members, request.Prompt, err, c.want)
		}
	}
}

// A rewritten request must keep the limit that it was given, report its usage, and lose nothing else.
func FuzzRewrite(f *testing.F) {
	f.Add(`{"model":"m","stream":true,"stream_options":null,"max_tokens":null,"messages":[{"role":"user","content":"\u00e9\\"}]}`, uint8(0))
	f.Add(`{"model":"m","max_tokens":9000,"thinking":{"budget_tokens":8000},"n":2.5}`, uint8(3))
	f.Add(` {"model":"m","max_output_tokens":1e99,"reasoning":{"effort":"low"}} `, uint8(1))
	f.Fuzz(func(t *testing.T, body string, choice uint8) {
		const limit = 2000
		endpoint := Chat + Endpoint(choice%4)
		request, err := Parse(endpoint, []byte(body))
		if err != nil {
			return
		}
		rewritten := request.Rewrite(limit)
		again, err := Parse(endpoint, rewritten)
		if err != nil {
			t.Fatalf("%s: %v", rewritten, err)
		}
		if (endpoint != Embeddings && (again.MaxOutput < 1 || again.MaxOutput > limit)) || (endpoint == Chat && again.Stream && !again.wantsUsage) {
			t.Fatalf("%s reads as %+v", rewritten, again.Call)
		}
		var before, after map[string]json.RawMessage
		_, _ = json.Unmarshal([]byte(body), &before), json.Unmarshal(rewritten, &after)
		for _, name := range append(limitNames[endpoint], "stream_options", "thinking") {
			delete(before, name)
			delete(after, name)
		}
		if !reflect.DeepEqual(before, after) {
			t.Fatalf("%s became %s", body, rewritten)
		}
	})
}

func BenchmarkParseAMegabyte(b *testing.B) {
	body := []byte(`{"model":"m","messages":[{"role":"user","content":"` + strings.Repeat(`The quick fox, 42 times.\n`, 40_000) + `"}]}`)
	for b.Loop() {
		request, _ := Parse(Chat, body)
		request.Rewrite(100)
	}
}
