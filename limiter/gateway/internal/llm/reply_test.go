package llm

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/klauspost/compress/zstd"

	"github.com/weir/weir/internal/testenv"
)

// purse covers so much output, and notes its settlements.
type purse struct {
	output  int64
	settled []Usage
}

func (p *purse) Cover(output int64) bool   { return output <= p.output }
func (p *purse) Settle(used Usage, _ bool) { p.settled = append(p.settled, used) }

func follow(t *testing.T, call Call, header http.Header, body io.Reader, budget int64) (passed string, used Usage) {
	t.Helper()
	call.Prompt = Usage{Input: 7}
	response, p := &http.Response{Header: header, Body: io.NopCloser(body)}, &purse{output: budget}
	testenv.Must(t, Follow(call, response, p))
	text, err := io.ReadAll(response.Body)
	testenv.Must(t, err)
	if response.Body.Close(); len(p.settled) != 1 {
		t.Fatalf("settled %d times", len(p.settled))
	}
	return string(text), p.settled[0]
}

func events(data ...string) string { return "data: " + strings.Join(data, "\n\ndata: ") + "\n\n" }

const (
	chatWord   = `{"id":"c","choices":[{"index":0,"delta":{"content":" cat"},"finish_reason":null}],"usage":null}`
	chatFinish = `{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}`
	chatUsage  = `{"choices":[],"usage":{"prompt_tokens":100,"completion_tokens":50,"prompt_tokens_details":{"cached_tokens":60,"cache_write_tokens":10}}}`
	claudeOpen = `{"type":"message_start","message":{"usage":{"input_tokens":30,"cache_read_input_tokens":60,"cache_creation_input_tokens":10,"output_tokens":1}}}`
	claudeWord = `{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":" cat"}}`
)

var stated = Usage{Input: 30, CachedInput: 60, CacheWrite: 10, Output: 50}

var replies = map[string]struct {
	call Call
	body string
	want Usage
}{
	"a chat":           {Call{Endpoint: Chat}, chatUsage, stated},
	"a streamed chat":  {Call{Endpoint: Chat, Stream: true, wantsUsage: true}, ": ping\n\n" + events(chatWord, chatFinish, chatUsage, "[DONE]"), stated},
	"a chat cut short": {Call{Endpoint: Chat, Stream: true}, events(chatWord, chatWord) + `data: {"choices":[{"delta":{"content":" ca`, Usage{Input: 7, Output: 3}},
	"a chat with no usage": {
		Call{Endpoint: Chat}, `{"usage":{"prompt_tokens":0,"completion_tokens":0},"choices":[{"message":{"content":"a b c"}}]}`, Usage{Input: 7, Output: 3},
	},
	"events that begin alike": {
		Call{Endpoint: Chat, Stream: true}, events(chatWord, strings.Replace(chatWord, "cat", "cat a b", 1), chatFinish, chatWord, chatWord), Usage{Input: 7, Output: 6},
	},
	"named events that begin alike": {
		Call{Endpoint: Messages, Stream: true}, strings.Repeat("event: content_block_delta\n"+events(claudeWord), 3), Usage{Input: 7, Output: 3},
	},
	"a call of a tool": {
		Call{Endpoint: Chat, Stream: true}, events(`{"choices":[{"delta":{"tool_calls":[{"id":"x","function":{"arguments":"cat"}}]}}]}`), Usage{Input: 7, Output: 1},
	},
	"reasoning only in the total": {Call{Endpoint: Chat}, `{"usage":{"prompt_tokens":5,"completion_tokens":2,"total_tokens":45}}`, Usage{Input: 5, Output: 40}},
	"embeddings":                  {Call{Endpoint: Embeddings}, `{"data":[{"embedding":[0.1,2]}],"usage":{"prompt_tokens":5,"total_tokens":5}}`, Usage{Input: 5}},
	"a response with a long last event": {
		Call{Endpoint: Responses, Stream: true},
		events(`{"type":"response.output_text.delta","delta":"cat"}`, `{"type":"response.completed","response":{"instructions":"`+strings.Repeat(`\"usage\":`, 3000)+
			`","usage":{"input_tokens":100,"output_tokens":50,"input_tokens_details":{"cached_tokens":60,"cache_write_tokens":10}},"metadata":{"usage":{"input_tokens":999}}}}`),
		stated,
	},
	"a message": {
		Call{Endpoint: Messages}, `{"content":[{"input":{"usage":{"output_tokens":999}}}],
		"usage":{"input_tokens":30,"cache_read_input_tokens":60,"cache_creation_input_tokens":10,"output_tokens":50}}`, stated,
	},
	"a streamed message": {
		Call{Endpoint: Messages, Stream: true},
		events(claudeOpen, claudeWord, `{"type":"message_delta","usage":{"input_tokens":null,"output_tokens":50}}`, `{"type":"message_stop"}`), stated,
	},
	"an error before any output": {Call{Endpoint: Messages, Stream: true}, events(claudeOpen, `{"type":"error","error":{"message":"busy"}}`), Usage{}},
	"an error after some output": {
		Call{Endpoint: Messages, Stream: true}, events(claudeOpen, claudeWord, `{"type":"error"}`), Usage{Input: 30, CachedInput: 60, CacheWrite: 10, Output: 1},
	},
}

func TestAReplyPassesUnchangedAndIsChargedWhatItUsed(t *testing.T) {
	for name, c := range replies {
		for _, lineEnd := range []string{"\n", "\r\n", "\r"} {
			body := strings.ReplaceAll(c.body, "\n", lineEnd)
			for _, source := range []io.Reader{strings.NewReader(body), iotest.OneByteReader(strings.NewReader(body))} {
				if passed, used := follow(t, c.call, http.Header{}, source, maxCount); passed != body || used != c.want {
					t.Errorf("%s, with lines that end in %q: got %+v and %.300q, want %+v", name, lineEnd, used, passed, c.want)
				}
			}
		}
	}
}

func TestACompressedReplyIsReadToo(t *testing.T) {
	c := replies["a streamed message"]
	for encoding, compress := range map[string]func(io.Writer) io.WriteCloser{
		"gzip":    func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) },
		"deflate": func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) },
		"zstd":    func(w io.Writer) io.WriteCloser { z, _ := zstd.NewWriter(w); return z },
	} {
		var body bytes.Buffer
		writer, header := compress(&body), http.Header{"Content-Encoding": {encoding}}
		_, _ = io.WriteString(writer, c.body)
		writer.Close()
		if passed, used := follow(t, c.call, header, &body, maxCount); passed != c.body || used != c.want || len(header) > 0 {
			t.Errorf("%s: got %+v, %v and %q", encoding, used, header, passed)
		}
	}
}

func TestTheUsageChunkIsHiddenFromAClientThatDidNotAsk(t *testing.T) {
	body := strings.NewReader(events(chatWord, chatFinish, chatUsage, "[DONE]"))
	if passed, used := follow(t, Call{Endpoint: Chat, Stream: true}, http.Header{}, body, maxCount); passed != events(chatWord, chatFinish, "[DONE]") || used != stated {
		t.Errorf("got %+v and %s", used, passed)
	}
}

func TestOutputThatArrivedPastTheCutIsChargedButNotPassed(t *testing.T) {
	body := strings.NewReader(events(chatWord, chatWord, chatWord, chatWord))
	passed, used := follow(t, Call{Endpoint: Chat, Stream: true}, http.Header{}, body, 2)
	end := `{"choices":[{"delta":{},"finish_reason":"length","index":0,"logprobs":null}],"created":0,"id":"c","model":"","object":"chat.completion.chunk"}`
	if passed != events(chatWord, chatWord, end, "[DONE]") || used.Output != 4 {
		t.Errorf("got %+v and %s", used, passed)
	}
}

func TestACutEndsTheChoicesThatAreOpenAmongEventsThatBeginAlike(t *testing.T) {
	word := strings.Replace(chatWord, `"index":0`, `"index":1`, 1)
	start := events(chatWord, chatWord, word, strings.Replace(word, "null", `"stop"`, 1), chatWord)
	passed, _ := follow(t, Call{Endpoint: Chat, Stream: true}, http.Header{}, strings.NewReader(start+events(chatWord)), 5)
	end := `{"choices":[{"delta":{},"finish_reason":"length","index":0,"logprobs":null}],"created":0,"id":"c","model":"","object":"chat.completion.chunk"}`
	if passed != start+events(end, "[DONE]") {
		t.Errorf("got %s", passed)
	}
}

type endless struct {
	text string
	at   int
}

func (e *endless) Read(into []byte) (int, error) {
	n := copy(into, e.text[e.at:])
	e.at = (e.at + n) % len(e.text)
	return n, nil
}

func TestALongStreamTakesNoMoreMemory(t *testing.T) {
	for _, text := range []string{events(`{"type":"response.output_text.delta","delta":"cat"}`), `data: [{"delta":"` + strings.Repeat("a", 999)} {
		response := &http.Response{Body: io.NopCloser(&endless{text: text})}
		testenv.Must(t, Follow(Call{Endpoint: Responses, Stream: true}, response, &purse{output: maxCount}))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _ = io.CopyN(io.Discard, response.Body, 4<<20)
		if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 256<<10 {
			t.Errorf("4 MB of %.20q took %d bytes", text, after.TotalAlloc-before.TotalAlloc)
		}
	}
}

// Whatever a provider sends passes unchanged while there is budget, and costs the same however it is split.
func FuzzReply(f *testing.F) {
	for _, c := range replies {
		f.Add(c.body[:min(len(c.body), 600)], uint8(c.call.Endpoint-Chat), c.call.Stream)
	}
	f.Fuzz(func(t *testing.T, body string, choice uint8, stream bool) {
		call := Call{Endpoint: Chat + Endpoint(choice%4), Stream: stream, wantsUsage: true}
		passed, used := follow(t, call, http.Header{}, strings.NewReader(body), 1<<62)
		bytewise, usedBytewise := follow(t, call, http.Header{}, iotest.OneByteReader(strings.NewReader(body)), 1<<62)
		if passed != body || bytewise != body || (stream && used != usedBytewise) || min(used.Input, used.CachedInput, used.CacheWrite, used.Output) < 0 {
			t.Fatalf("got %q with %+v, and %q with %+v", passed, used, bytewise, usedBytewise)
		}
		follow(t, call, http.Header{}, strings.NewReader(body), 1)
	})
}

func BenchmarkAnEvent(b *testing.B) {
	event := events(`{"id":"chatcmpl-123","object":"chat.completion.chunk","created":1800000000,"model":"m",` + chatWord[1:])
	response, buffer := &http.Response{Body: io.NopCloser(&endless{text: event})}, make([]byte, 16<<10)
	_ = Follow(Call{Endpoint: Chat, Stream: true}, response, &purse{output: maxCount})
	for b.Loop() {
		_, _ = response.Body.Read(buffer)
	}
}
