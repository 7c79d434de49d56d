package httplimit

import (
	"bytes"
	"io"
	"net/http"

	strict "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/subjects"
)

// maxMessageBytes is the MCP SDK's default bound on a request's body.
const maxMessageBytes = 4 << 20

// MCP is [Limiter.Handler] for the streamable HTTP handler of a server that uses mcplimit.
//
// A tool call is charged once, by mcplimit, which learns the client's address from here and gives
// back the response's headers. Other requests count as reads of the resource "mcp", and a stream that
// a client listens on holds a lease on the resource "sse".
//
// Messages that only keep a session working, such as a cancellation or the opening of that stream,
// must get through even when the caller's limits are spent. So each caller's first 600 in a minute
// are not charged, unless an operator has blocked it.
func (l *Limiter) MCP(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = r.Clone(r.Context())
		body := peekBody(r)
		method := rpcMethod(body)
		listening := r.Method == http.MethodGet || method == "subscriptions/listen"
		resource := "mcp"
		if listening {
			resource = streamResource
		}
		check := l.describe(r, resource, "read")
		if l.exempt(r) { // Its tool calls are still checked, and need the address.
			check.IP = l.addresses.Client(r)
		}
		var slot *httpcall.Handoff
		if method == "tools/call" || (method == "" && r.Method == http.MethodPost) { // A batch may hold tool calls.
			slot = httpcall.OpenHandoff(r.Header, check.IP)
			defer slot.Close()
		}

		// A tool call is never free, so its body is not parsed a second time.
		free := method != "tools/call" && l.sessionMessages.IsFree(r.Context(), l.weir, mcpcall.ErrandOf(r.Method, body), &check)
		switch {
		case listening && free:
			l.withLease(w, r, check, func(leased *http.Request, lease *subjects.Decision) {
				setHeaders(w, lease)
				next.ServeHTTP(w, leased)
			})
		case listening:
			l.serveStream(w, r, next, check)
		case free:
			setUncounted(w, check.Resource)
			next.ServeHTTP(w, r)
		case method == "tools/call":
			response := &toolResponse{ResponseWriter: w, limiter: l, request: r, check: check, slot: slot}
			next.ServeHTTP(response, r)
			response.chargeIfNobodyDid()
		default:
			if messages := otherMessages(body); messages > 1 {
				check.Cost = messages * max(1, check.Cost)
			}
			l.serve(w, r, next, check)
		}
	})
}

// peekBody returns the start of a POST's body, and leaves all of it to be read again. It returns nil
// if there is no body or it cannot be read.
func peekBody(r *http.Request) []byte {
	if r.Method != http.MethodPost || r.Body == nil {
		return nil
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, maxMessageBytes))
	r.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(body), r.Body), r.Body}
	if err != nil {
		return nil
	}
	return body
}

// rpcMethod is the method of a JSON-RPC message. It is empty for anything but one unambiguous
// message, so that a batch or a malformed body is charged as an ordinary request.
func rpcMethod(body []byte) string {
	var message struct {
		Method string `json:"method"`
	}
	if strict.Unmarshal(body, &message, mcpcall.AllowLoneSurrogates) != nil {
		return ""
	}
	return message.Method
}

// otherMessages counts what a batch holds beside tool calls, which mcplimit charges.
func otherMessages(body []byte) (count int64) {
	// This reader takes whatever the SDK's does, such as a repeated member.
	batch := jsontext.NewDecoder(bytes.NewBuffer(body), mcpcall.AllowLoneSurrogates, jsontext.AllowDuplicateNames(true))
	if opening, err := batch.ReadToken(); err != nil || opening.Kind() != '[' {
		return 0
	}
	for {
		message, err := batch.ReadValue()
		if err != nil {
			return count
		}
		if rpcMethod(message) != "tools/call" {
			count++
		}
	}
}

// toolResponse is the response to a tool call. It adds the headers of mcplimit's decision, which is
// made only after this request has been passed on.
type toolResponse struct {
	http.ResponseWriter
	limiter *Limiter
	request *http.Request
	check   subjects.Check
	slot    *httpcall.Handoff

	// begun says that the header has been written. replaced says that a refusal was written in place of
	// the server's response, whose body is then dropped.
	begun, replaced bool
	// begunUncharged says that the header went out before anybody had charged the call.
	begunUncharged bool
}

func (t *toolResponse) WriteHeader(status int) { t.begin(status, status >= http.StatusBadRequest) }

// begin writes the header. Answering says that the server is already giving its answer to the call.
// If mcplimit has made no decision by then, the SDK has rejected the call before mcplimit could see
// it. Such a call is charged here, so that malformed calls are not free.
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
		t.begunUncharged = true
		setUncounted(t.ResponseWriter, t.check.Resource)
	}
	if !t.replaced {
		t.ResponseWriter.WriteHeader(status)
	}
}

// chargeIfNobodyDid counts a call that the SDK rejected after a resumable stream had begun. It is too late to
// refuse it, but nothing has run.
func (t *toolResponse) chargeIfNobodyDid() {
	if t.begunUncharged && t.slot.Decision() == nil && !t.limiter.exempt(t.request) && t.request.Context().Err() == nil {
		_, _ = t.limiter.weir.Check(t.request.Context(), t.check) // There is no response left to show an error in.
	}
}

func (t *toolResponse) Write(data []byte) (int, error) {
	if !t.begun {
		// A resumable stream opens with an empty event before the SDK reads the call. Only a JSON-RPC
		// message is an answer.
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
