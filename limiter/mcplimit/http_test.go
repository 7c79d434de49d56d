package mcplimit_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

const perAddress = `
rules:
  - {name: address, per: [ip], limit: 20/minute, algorithm: fixed_window}
  - {name: edits, match: {resource: mcp.tool.edit}, per: [principal], limit: 2/minute, algorithm: fixed_window}
  - {name: listening, match: {resource: sse}, per: [ip], limit: 1, algorithm: concurrency}
`

var loopback = subjects.Check{IP: "127.0.0.1"}

func streamable(weir *limitertest.Weir, options *mcp.StreamableHTTPOptions) http.Handler {
	server := newServer(weir, nil)
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, options)
}

func limited(t *testing.T, weir *limitertest.Weir, handler http.Handler) http.Handler {
	limiter, err := httplimit.New(weir.Client, httplimit.Config{})
	testenv.Must(t, err)
	return limiter.MCP(handler)
}

// verified accepts any token, as that of the user whom it names before a dot.
var verified = auth.RequireBearerToken(func(_ context.Context, token string, _ *http.Request) (*auth.TokenInfo, error) {
	user, _, _ := strings.Cut(token, ".")
	return &auth.TokenInfo{UserID: user}, nil
}, &auth.RequireBearerTokenOptions{AllowMissingExpiration: true})

// headerTransport adds its headers to each request, and keeps those of the last response.
type headerTransport struct {
	sends    http.Header
	received atomic.Pointer[http.Header]
}

func (v *headerTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	maps.Copy(r.Header, v.sends)
	response, err := http.DefaultTransport.RoundTrip(r)
	if err == nil {
		v.received.Store(&response.Header)
	}
	return response, err
}

func (v *headerTransport) dial(t *testing.T, url string) *caller {
	return dial(t, &mcp.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: v}, DisableStandaloneSSE: true})
}

func listen(t *testing.T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func TestWithHTTPLimitACallIsChargedOnceAddressIncluded(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]*mcp.StreamableHTTPOptions{
		"sessions": nil, "stateless": {Stateless: true}, "JSON": {JSONResponse: true}, "resumable": {EventStore: mcp.NewMemoryEventStore(nil)},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			weir := limitertest.Start(t, perAddress)
			v := &headerTransport{sends: http.Header{"Authorization": {"Bearer ada"}, "X-Forwarded-For": {"203.0.113.7"}}}
			ada := v.dial(t, listen(t, verified(limited(t, weir, streamable(weir, options)))))
			weir.Advance(time.Hour)

			ada.expect("edit", instructions{}, "done")
			ada.expect("edit", instructions{}, "done")
			expectLeft(t, weir, loopback, 18)
			ada.expect("edit", instructions{}, "Try again in 60 seconds")
			if h := v.received.Load(); name != "resumable" && (h.Get("X-RateLimit-Resource") != "mcp.tool.edit" || h.Get("X-RateLimit-Limit") != "2") {
				t.Errorf("the headers are %v", h)
			}
			_, err := ada.session.ListTools(t.Context(), nil)
			testenv.Must(t, err)
			expectLeft(t, weir, loopback, 17)
			expectLeft(t, weir, subjects.Check{IP: "203.0.113.7"}, 20)
		})
	}
}

func TestAUsersTokensShareALimitAndNamelessTokensHaveTheirOwn(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, perAddress)
	url := listen(t, verified(streamable(weir, nil)))
	for _, c := range []struct {
		token string
		left  int64
	}{{"ada.1", 1}, {"ada.2", 0}, {".1", 1}, {".2", 1}, {".1", 0}} {
		v := &headerTransport{sends: http.Header{"Authorization": {"Bearer " + c.token}}}
		if d := v.dial(t, url).expect("edit", instructions{}, "done"); d.Rule != "edits" || d.Remaining != c.left {
			t.Errorf("%s: got %+v, want %d left", c.token, d, c.left)
		}
	}
}

func TestAClientCannotPassItsOwnAddressToTheMiddleware(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, perAddress)
	for _, handler := range []http.Handler{streamable(weir, nil), limited(t, weir, streamable(weir, nil))} {
		v := &headerTransport{sends: http.Header{"Weir-Handoff": {"00,id,203.0.113.7"}}}
		v.dial(t, listen(t, handler)).expect("view", instructions{}, "done")
		expectLeft(t, weir, subjects.Check{IP: "203.0.113.7"}, 20)
	}
}

func TestWhatOnlyLooksLikeAToolCallIsChargedAndRefusedOverHTTP(t *testing.T) {
	t.Parallel()
	const toolCall = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"view"}}`
	weir := limitertest.Start(t, perAddress)
	open := streamable(weir, &mcp.StreamableHTTPOptions{Stateless: true})
	for name, c := range map[string]struct {
		handler http.Handler
		body    string
	}{
		"no token":       {verified(open), toolCall},
		"no id":          {open, `{"jsonrpc":"2.0","method":"tools/call","params":{"name":"view"}}`},
		"no params":      {open, `{"jsonrpc":"2.0","id":1,"method":"tools/call"}`},
		"bad params":     {open, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":7}}`},
		"a bad intent":   {open, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"view","_meta":{"intent":"?"}}}`},
		"two methods":    {open, `{"jsonrpc":"2.0","id":1,"method":"tools/call","method":"ping"}`},
		"another's case": {open, `{"jsonrpc":"2.0","id":1,"method":"ping","METHOD":"tools/call"}`},
	} {
		weir.Advance(time.Hour)
		url := listen(t, limited(t, weir, c.handler))
		for i := 1; i <= 21; i++ {
			request, _ := http.NewRequest(http.MethodPost, url, strings.NewReader(c.body))
			request.Header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
			response, err := http.DefaultClient.Do(request)
			testenv.Must(t, err)
			body, _ := io.ReadAll(response.Body)
			response.Body.Close()
			refused := response.StatusCode == http.StatusTooManyRequests && string(body) == `{"detail":"rate limit exceeded; slow down"}`+"\n"
			if refused != (i == 21) || response.Header.Get("X-RateLimit-Remaining") != fmt.Sprint(max(0, 20-i)) {
				t.Errorf("%s, request %d: got %s %s with %v", name, i, response.Status, body, response.Header)
				break
			}
		}
	}
}

func TestNeitherABatchNorAResumableStreamMakesRequestsFree(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, perAddress)
	url := listen(t, limited(t, weir, streamable(weir, &mcp.StreamableHTTPOptions{EventStore: mcp.NewMemoryEventStore(nil)})))
	session := new(headerTransport).dial(t, url).session
	weir.Advance(time.Hour)
	const list = `{"jsonrpc":"2.0","id":%d,"method":"tools/list"}`
	for _, c := range []struct {
		version, body string
		left          int64
	}{
		{"2025-11-25", `{"jsonrpc":"2.0","id":70,"method":"tools/call","params":{"name":7}}`, 19},
		{"2025-03-26", fmt.Sprintf("["+list+","+list+","+list+"]", 71, 72, 73), 16},
	} {
		request, _ := http.NewRequest(http.MethodPost, url, strings.NewReader(c.body))
		request.Header = http.Header{
			"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"},
			"Mcp-Session-Id": {session.ID()}, "Mcp-Protocol-Version": {c.version},
		}
		response, err := http.DefaultClient.Do(request)
		testenv.Must(t, err)
		_, _ = io.Copy(io.Discard, response.Body)
		response.Body.Close()
		expectLeft(t, weir, loopback, c.left)
	}
}

func TestAListeningClientHoldsALease(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, perAddress)
	hasRoom := func() bool {
		lease, err := weir.Client.Acquire(t.Context(), subjects.Check{Resource: "sse", IP: loopback.IP})
		testenv.Must(t, err)
		lease.Release()
		return lease.Decision.Allowed
	}
	listener := dial(t, &mcp.StreamableClientTransport{Endpoint: listen(t, limited(t, weir, streamable(weir, nil)))})
	listener.expect("view", instructions{}, "done")
	if hasRoom() {
		t.Error("the stream holds no lease")
	}
	listener.session.Close()
	testenv.Eventually(t, "the release", hasRoom)
}

func TestASpentClientCanStillCancelAndReconnect(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, perAddress)
	server, started, cancelled := newServer(weir, nil), make(chan struct{}), make(chan struct{})
	mcp.AddTool(server, &mcp.Tool{Name: "slow"}, func(ctx context.Context, _ *mcp.CallToolRequest, _ instructions) (*mcp.CallToolResult, any, error) {
		close(started)
		select {
		case <-ctx.Done():
			close(cancelled)
		case <-t.Context().Done():
		}
		return nil, nil, ctx.Err()
	})
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)
	url := listen(t, limited(t, weir, handler))
	ada := new(headerTransport).dial(t, url)
	ctx, cancel := context.WithCancel(t.Context())
	go func() { _, _ = ada.session.CallTool(ctx, &mcp.CallToolParams{Name: "slow"}) }()
	<-started
	for range 20 {
		_, _ = ada.session.ListTools(t.Context(), nil)
	}
	expectLeft(t, weir, loopback, 0)

	cancel()
	select {
	case <-cancelled:
	case <-time.After(testenv.Patience):
		t.Error("the tool was not cancelled")
	}
	testenv.Must(t, ada.session.Ping(t.Context(), nil))
	request, _ := http.NewRequest(http.MethodGet, url, nil)
	request.Header = http.Header{"Accept": {"text/event-stream"}, "Mcp-Session-Id": {ada.session.ID()}}
	stream, err := http.DefaultClient.Do(request)
	testenv.Must(t, err)
	defer stream.Body.Close()
	if stream.StatusCode != http.StatusOK {
		t.Errorf("the listening stream got %s", stream.Status)
	}
}
