package httplimit_test

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

const twoPerAddress = "rules: [{name: two, per: [ip], limit: 2/minute, algorithm: fixed_window}]"

var ok = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "served") })

func newLimiter(t *testing.T, weir *client.Client, cfg httplimit.Config) *httplimit.Limiter {
	t.Helper()
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	limiter, err := httplimit.New(weir, cfg)
	testenv.Must(t, err)
	return limiter
}

// send serves "METHOD /path" from the peer 192.0.2.1, with headers given as names and values.
func send(handler http.Handler, line string, headers ...string) *httptest.ResponseRecorder {
	method, target, _ := strings.Cut(line, " ")
	request, response := httptest.NewRequest(method, target, nil), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		request.Header.Add(headers[i], headers[i+1])
	}
	handler.ServeHTTP(response, request)
	return response
}

// expect compares a response's status, and headers given as names and values.
func expect(t *testing.T, response *httptest.ResponseRecorder, status int, headers ...string) {
	t.Helper()
	if response.Code != status {
		t.Errorf("got %d %s, want %d", response.Code, response.Body, status)
	}
	for i := 0; i < len(headers); i += 2 {
		if got := response.Header().Get(headers[i]); got != headers[i+1] {
			t.Errorf("%s is %q, want %q", headers[i], got, headers[i+1])
		}
	}
}

func TestAClientThatLeavesWithItsBodyUnreadReturnsItsTurn(t *testing.T) {
	t.Parallel()
	service := limitertest.Start(t, "rules: [{name: slow, per: [], limit: 1/hour, wait: 24h}]")
	handler := newLimiter(t, service.Client, httplimit.Config{}).Handler(ok)
	server := httptest.NewServer(handler)
	defer server.Close()
	expect(t, send(handler, "GET /"), http.StatusOK)
	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	testenv.Must(t, err)
	fmt.Fprint(conn, "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 10\r\n\r\namount=100")
	testenv.Eventually(t, "the request to be held", func() bool { return service.Sleeping() == 1 })
	conn.Close()
	testenv.Eventually(t, "the turn to be free", func() bool {
		next, err := service.Client.Peek(t.Context(), subjects.Check{Resource: "r"})
		return err == nil && next.DelayMS == 3_600_100
	})
}

func TestEveryResponseHasHeadersAndARefusalIs429(t *testing.T) {
	t.Parallel()
	weir, mux := limitertest.Start(t, twoPerAddress), http.NewServeMux()
	mux.Handle("GET /people/{id}", ok)
	api := newLimiter(t, weir.Client, httplimit.Config{}).Handler(mux)
	reset := fmt.Sprint(weir.Now().Unix() + 60)
	weir.Advance(20 * time.Second)

	expect(t, send(api, "GET /people/ada"), 200, "X-RateLimit-Limit", "2", "X-RateLimit-Remaining", "1",
		"X-RateLimit-Reset", reset, "X-RateLimit-Resource", "GET /people/{id}", "Retry-After", "")
	expect(t, send(api, "GET /nowhere"), 404, "X-RateLimit-Remaining", "0", "X-RateLimit-Resource", "http")
	refused := send(api, "GET /people/bo")
	expect(t, refused, 429, "Retry-After", "40", "X-RateLimit-Remaining", "0", "Content-Type", "application/json")
	if body := refused.Body.String(); body != `{"detail":"rate limit exceeded; slow down"}`+"\n" {
		t.Errorf("the body is %s", body)
	}
	weir.Advance(40 * time.Second)
	expect(t, send(api, "GET /people/bo"), 200)
}

func TestEachReasonHasItsStatus(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	_, err := nc.Subscribe(subjects.CheckSubject, func(msg *nats.Msg) {
		check, _ := rpc.Decode[subjects.Check](msg.Data)
		rpc.Reply(msg, subjects.Decision{Reason: subjects.Reason(check.User), Resource: check.Resource, RetryAfterMS: 1}, nil)
	})
	testenv.Must(t, err)
	weir, err := client.New(nc, client.Config{Timeout: time.Hour})
	testenv.Must(t, err)
	api := newLimiter(t, weir, httplimit.Config{Identify: byHeader}).Handler(ok)
	for reason, status := range map[string]int{
		"limited": 429, "blocked": 429, "over_capacity": 429, "forbidden": 403, "overloaded": 503, "store_unavailable": 503,
		"not_in_plan": 403, "invalid_key": 401,
	} {
		expect(t, send(api, "GET /", "User", reason), status, "X-RateLimit-Resource", "http", "Retry-After", "1")
	}
}

func byHeader(r *http.Request) subjects.Check { return subjects.Check{User: r.Header.Get("User")} }

func TestWithoutWeirRequestsPassUnlessTheClientFailsClosed(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	for closed, status := range map[bool]int{false: 200, true: 503} {
		weir, err := client.New(nc, client.Config{FailClosed: closed, OnUnreachable: func(error) {}})
		testenv.Must(t, err)
		expect(t, send(newLimiter(t, weir, httplimit.Config{}).Handler(ok), "GET /"), status, "X-RateLimit-Resource", "http", "X-RateLimit-Limit", "")
	}
}

func TestAMalformedCheckDoesNotPass(t *testing.T) {
	t.Parallel()
	api := newLimiter(t, limitertest.Start(t, "").Client, httplimit.Config{Identify: byHeader}).Handler(ok)
	expect(t, send(api, "GET /", "User", strings.Repeat("u", 600)), 400, "X-RateLimit-Resource", "http")
}

func expectLeft(t *testing.T, weir *limitertest.Weir, check subjects.Check, want int64) {
	t.Helper()
	check.Resource = "any"
	if d, err := weir.Client.Peek(t.Context(), check); err != nil || d.Remaining != want {
		t.Errorf("got %+v, %v; want %d left", d, err, want)
	}
}

func reserving(tokens int64) func(*http.Request) subjects.Check {
	return func(*http.Request) subjects.Check {
		return subjects.Check{User: "ada", Units: map[string]int64{"tokens": tokens}}
	}
}

func TestARequestThatEndsWhileHeldBackGetsItsUnitsBack(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, `
rules:
  - {name: paced, per: [ip], limit: 1/hour, algorithm: leaky_bucket, queue: 5}
  - {name: tokens, per: [user], limit: 1000/day, algorithm: fixed_window, unit: tokens}`)
	api := newLimiter(t, weir.Client, httplimit.Config{Identify: reserving(100)}).Handler(ok)
	expect(t, send(api, "GET /"), 200)
	ctx, cancel := context.WithCancel(t.Context())
	waiting := &cancelledInDelay{Context: ctx, cancel: cancel}
	api.ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(waiting, http.MethodGet, "/", nil))
	expectLeft(t, weir, reserving(1)(nil), 900)
}

// cancelledInDelay is a context that ends at the second wait on it. The first is the wait for Weir's
// decision, and the second is the leaky bucket's delay.
type cancelledInDelay struct {
	context.Context
	cancel context.CancelFunc
	waits  int
}

func (c *cancelledInDelay) Done() <-chan struct{} {
	if c.waits++; c.waits == 2 {
		c.cancel()
	}
	return c.Context.Done()
}

func TestThePolicyHeaderStatesItsUnit(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, `
rules:
  - {name: budget, per: [user], limit: 5000/day, algorithm: fixed_window, unit: tokens}
  - {name: open, per: [ip], limit: 2, algorithm: concurrency}`)
	asking := newLimiter(t, weir.Client, httplimit.Config{Identify: reserving(100)}).Handler(ok)
	expect(t, send(asking, "GET /"), 200, "RateLimit-Policy", `"budget";q=5000;qu="tokens";w=86400`)
	listening := newLimiter(t, weir.Client, httplimit.Config{}).Stream(ok)
	expect(t, send(listening, "GET /"), 200, "RateLimit-Policy", `"open";q=2;qu="concurrent-requests"`)
}

func TestSessionMessagesPastTheirGuardAreCharged(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoPerAddress)
	endpoint := newLimiter(t, weir.Client, httplimit.Config{}).MCP(ok)
	// The guard starts again each minute, so the test may see up to two minutes' worth.
	served := 0
	for served < 2000 && send(endpoint, "DELETE /mcp").Code == http.StatusOK {
		served++
	}
	if served < 602 || served > 1202 {
		t.Errorf("%d were served, want 600 free and 2 charged", served)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for field, cfg := range map[string]httplimit.Config{
		"TrustedProxies": {TrustedProxies: []string{"10.0.0/8"}},
		"ProxyHeader":    {ProxyHeader: "CF-Connecting-IP"},
		"Exempt":         {Exempt: []string{"/static/*"}},
	} {
		if _, err := httplimit.New(new(client.Client), cfg); err == nil || !strings.Contains(err.Error(), "Config."+field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
}

func TestOnlyFailedLoginsLeadToAChallenge(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	login := newLimiter(t, weir.Client, httplimit.Config{Identify: func(*http.Request) subjects.Check {
		return subjects.Check{Resource: "auth.login", Account: "ada", Units: map[string]int64{"failures": 1}}
	}}).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Password") != "right" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		testenv.Must(t, httplimit.Settle(r.Context(), client.Usage{Units: map[string]int64{"failures": 0}}))
	}))
	for range 5 {
		expect(t, send(login, "POST /login", "Password", "right"), 200)
		expect(t, send(login, "POST /login"), 401)
		weir.Advance(time.Minute)
	}
	if body := send(login, "POST /login").Body.String(); !strings.Contains(body, `"action":"challenge"`) {
		t.Errorf("the body is %s", body)
	}
}

func TestALeakyBucketHoldsTheRequestBack(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: paced, per: [], limit: 1/hour, algorithm: leaky_bucket, queue: 5}]")
	api := newLimiter(t, weir.Client, httplimit.Config{}).Handler(ok)
	expect(t, send(api, "GET /"), 200)
	expect(t, send(http.TimeoutHandler(api, 200*time.Millisecond, ""), "GET /"), 503)
}
