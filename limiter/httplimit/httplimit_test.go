package httplimit_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/rpc"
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
	cfg.Logger = slog.New(slog.DiscardHandler)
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

func TestAPathNeverBecomesTheResource(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.Handle("/people/{id}/", ok)
	api := newLimiter(t, limitertest.Start(t, "").Client, httplimit.Config{}).Handler(mux)
	for _, line := range []string{"GET /people/ada/", "GET /people/ada", "GET /x/../people/ada/", "CONNECT /people/ada"} {
		if resource := send(api, line).Header().Get("X-RateLimit-Resource"); resource == "" || strings.Contains(resource, "ada") {
			t.Errorf("%s is the resource %q", line, resource)
		}
	}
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

func TestOnlyThePlainSpellingOfAnExemptPathIsExempt(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: none, per: [], limit: 0/minute}]")
	api := newLimiter(t, weir.Client, httplimit.Config{Exempt: []string{"/health", "/static/"}}).Handler(ok)
	for target, status := range map[string]int{
		"/health": 200, "/health?full=1": 200, "/static/": 200, "/static/css/a%20b.css": 200,
		"/healthy": 429, "/health/x": 429, "/static": 429, "/static/../api": 429, "/static/%2e%2e/api": 429, "/static%2Fapi": 429,
	} {
		t.Run(target, func(t *testing.T) { expect(t, send(api, "GET "+target), status, "X-RateLimit-Resource", "http") })
	}
}

func TestTheMethodDecidesTheOperation(t *testing.T) {
	t.Parallel()
	api := newLimiter(t, limitertest.Start(t, "").Client, httplimit.Config{Service: "courier-mcp", Identify: func(r *http.Request) subjects.Check {
		return subjects.Check{User: r.Method}
	}}).Handler(ok)
	for method, limit := range map[string]string{"GET": "600", "POST": "100", "PATCH": "100", "DELETE": "60"} {
		expect(t, send(api, method+" /"), 200, "X-RateLimit-Limit", limit)
	}
}

func TestAForgedForwardedForFromAnUntrustedPeerChangesNothing(t *testing.T) {
	t.Parallel()
	for _, trusted := range [][]string{nil, {"10.0.0.0/8"}} {
		weir := limitertest.Start(t, twoPerAddress)
		server := httptest.NewServer(newLimiter(t, weir.Client, httplimit.Config{TrustedProxies: trusted}).Handler(ok))
		defer server.Close()
		for i, want := range []int{200, 200, 429, 429} {
			request, _ := http.NewRequest(http.MethodGet, server.URL, nil)
			request.Header.Set("X-Forwarded-For", fmt.Sprintf("203.0.113.%d, 10.0.0.1", i))
			request.Header.Set("CF-Connecting-IP", fmt.Sprintf("203.0.113.%d", i))
			response, err := server.Client().Do(request)
			testenv.Must(t, err)
			if response.Body.Close(); response.StatusCode != want {
				t.Errorf("request %d got %d, want %d", i+1, response.StatusCode, want)
			}
		}
		if d, err := weir.Client.Peek(t.Context(), subjects.Check{Resource: "r", IP: "203.0.113.0"}); err != nil || d.Remaining != 2 {
			t.Errorf("the forged address was charged: %+v, %v", d, err)
		}
	}
}

func TestTheAddressBehindTrustedProxies(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoPerAddress)
	for _, c := range []struct{ header, value, want string }{
		{"X-Forwarded-For", "203.0.113.7", "203.0.113.7"},
		{"x-forwarded-for", "198.51.100.1,203.0.113.7:4711 , 10.1.1.1", "203.0.113.7"},
		{"X-Forwarded-For", "2001:db8::1%" + strings.Repeat("z", 600), "2001:db8::1"},
		{"X-Forwarded-For", "198.51.100.1, unknown", "192.0.2.1"},
		{"X-Forwarded-For", "", "192.0.2.1"},
		{"Forwarded", `for=198.51.100.1, for="[2001:db8::1]:80"`, "2001:db8::1"},
		{"CF-Connecting-IP", "203.0.113.7", "203.0.113.7"},
	} {
		weir.Advance(time.Hour)
		limiter := newLimiter(t, weir.Client, httplimit.Config{TrustedProxies: []string{"192.0.2.1", " 10.0.0.0/8 "}, ProxyHeader: c.header})
		expect(t, send(limiter.Handler(ok), "GET /", c.header, c.value), 200)
		if d, err := weir.Client.Peek(t.Context(), subjects.Check{Resource: "r", IP: c.want}); err != nil || d.Remaining != 1 {
			t.Errorf("%s: %.40s was not charged to %s: %+v, %v", c.header, c.value, c.want, d, err)
		}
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

// startEvents serves a stream that sends one event and then stays open.
func startEvents(t *testing.T, wrap func(http.Handler) http.Handler) (open func() *http.Response) {
	server := httptest.NewServer(wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "data: hello")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})))
	t.Cleanup(server.Close)
	return func() *http.Response {
		response, err := server.Client().Get(server.URL)
		testenv.Must(t, err)
		t.Cleanup(func() { response.Body.Close() })
		return response
	}
}

//nolint:bodyclose // startEvents closes them.
func TestAStreamedResponseCountsOnceAndFlushes(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoPerAddress)
	response := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{}).Handler)()
	line, err := bufio.NewReader(response.Body).ReadString('\n')
	if err != nil || line != "data: hello\n" || response.Header.Get("X-RateLimit-Remaining") != "1" {
		t.Errorf("got %q, %v with %v", line, err, response.Header)
	}
}

//nolint:bodyclose // startEvents closes them.
func TestAStreamHoldsALeaseUntilItEnds(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, `
rules:
  - {name: opened, per: [ip], limit: 100000/minute}
  - {name: open, match: {resource: sse}, per: [node], limit: 2, algorithm: concurrency}`)
	open := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{}).Stream)
	first, second, third := open(), open(), open()
	if second.StatusCode != http.StatusOK || second.Header.Get("X-RateLimit-Remaining") != "99998" {
		t.Errorf("the second stream got %s with %v", second.Status, second.Header)
	}
	if third.StatusCode != http.StatusTooManyRequests || third.Header.Get("X-RateLimit-Limit") != "2" {
		t.Errorf("the third stream got %s with %v", third.Status, third.Header)
	}
	first.Body.Close()
	testenv.Eventually(t, "a free place", func() bool { return open().StatusCode == http.StatusOK })
}

//nolint:bodyclose // startEvents closes them.
func TestAStreamEndsWhenItsLeaseIsLost(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: open, per: [], limit: 1, algorithm: concurrency, ttl: 3s}]")
	response := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{}).Stream)()
	testenv.Eventually(t, "a rival to take the place", func() bool {
		weir.Advance(time.Minute)
		rival, err := weir.Client.Acquire(t.Context(), subjects.Check{Resource: "sse"})
		testenv.Must(t, err)
		t.Cleanup(rival.Release)
		return rival.Decision.Allowed
	})
	if body, err := io.ReadAll(response.Body); err != nil || string(body) != "data: hello\n" {
		t.Errorf("got %q, %v", body, err)
	}
}
