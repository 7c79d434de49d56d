package httplimit

import (
	"bytes"
	"io"
	"net/http"

	strict "github.com/go-json-experiment/json"

	"github.com/weir/weir/limiter/internal/handoff"
	"github.com/weir/weir/subjects"
)

// maxMessageBytes is the MCP SDK's default bound on a request's body.
const maxMessageBytes = 4 << 20

// MCP is [Limiter.Handler] for the streamable HTTP handler of a server that uses mcplimit.
//
// A tool call is charged once, by mcplimit, which learns the client's address from here and gives
// back the response's headers. Other messages count as reads of the resource "mcp", and the streams
// that clients listen on are a [Limiter.Stream].
func (l *Limiter) MCP(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = r.Clone(r.Context())
		method, resource := peekMethod(r), "mcp"
		listening := r.Method == http.MethodGet || method == "subscriptions/listen"
		if listening {
			resource = streamResource
		}
		check := l.describe(r, resource, "read")
		slot := handoff.Open(r.Header, check.IP)
		defer slot.Close()
		switch {
		case listening:
			l.stream(w, r, next, check)
		case method == "tools/call":
			next.ServeHTTP(&toolResponse{ResponseWriter: w, limiter: l, request: r, check: check, slot: slot}, r)
		default:
			l.serve(w, r, next, check)
		}
	})
}

// peekMethod returns the JSON-RPC method of a request, and leaves its body to be read again. It is
// empty for anything but one unambiguous message, so such a request is charged here.
func peekMethod(r *http.Request) string {
	if r.Method != http.MethodPost || r.Body == nil {
		return ""
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, maxMessageBytes))
	r.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(body), r.Body), r.Body}
	var message struct {
		Method string `json:"method"`
	}
	if err != nil || strict.Unmarshal(body, &message) != nil {
		return ""
	}
	return message.Method
}

// toolResponse adds the headers of mcplimit's decision as the response begins.
type toolResponse struct {
	http.ResponseWriter
	limiter *Limiter
	request *http.Request
	check   subjects.Check
	slot    *handoff.Slot

	begun, replaced bool
}

func (t *toolResponse) WriteHeader(status int) { t.begin(status, status >= http.StatusBadRequest) }

// begin writes the header. If the call is being answered and mcplimit has not judged it, it was
// turned away on the way there, and is charged here so that it is not free.
func (t *toolResponse) begin(status int, answering bool) {
	if t.begun {
		return
	}
	t.begun = true
	switch decision := t.slot.Decision(); {
	case decision != nil:
		setHeaders(t.ResponseWriter, decision)
	case answering:
		t.replaced = t.limiter.admit(t.ResponseWriter, t.request, t.check) == nil
	default:
		setUncounted(t.ResponseWriter, t.check.Resource)
	}
	if !t.replaced {
		t.ResponseWriter.WriteHeader(status)
	}
}

func (t *toolResponse) Write(data []byte) (int, error) {
	if !t.begun {
		// A resumable stream opens with an empty event, before the call is looked at.
		t.begin(http.StatusOK, bytes.Contains(data, []byte(`"jsonrpc"`)))
	}
	if t.replaced {
		return len(data), nil
	}
	return t.ResponseWriter.Write(data)
}

func (t *toolResponse) Flush() {
	t.WriteHeader(http.StatusOK)
	_ = http.NewResponseController(t.ResponseWriter).Flush() // The next write reports a broken connection.
}

func (t *toolResponse) Unwrap() http.ResponseWriter { return t.ResponseWriter }
