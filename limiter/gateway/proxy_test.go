package gateway_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
)

const key = "X-API-Key: k1"

// perAddress counts every request by its address alone.
const perAddress = "rules: [{name: address, per: [ip], limit: 100/minute}]\n"

func echoRequest(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintf(w, "%s %s %s\n", r.Method, r.Host, r.RequestURI)
	_ = r.Header.Write(w)
}

func TestTheProxyLimitsAndPutsTheHeadersOnEveryResponse(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple\ngateway: {routes: [{path: POST /classify, resource: classify, cost: 58}]}", func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("X-RateLimit-Remaining", "999")
		w.Header()["Content-Type"] = nil
		w.WriteHeader(http.StatusTeapot)
		fmt.Fprint(w, "<html>")
	})
	d.clock.Advance(45 * time.Second)
	get(t, d.proxy+"/a", key).expect(418, remaining(59), "X-Ratelimit-Resource: http", "!: 999", "!Content-Type", "<html>")
	send(t, "POST", d.proxy+"/Classify/", "", key).expect(418, remaining(1), "X-Ratelimit-Resource: classify")
	get(t, d.proxy+"/static/../a", key).expect(418, remaining(0))
	get(t, d.proxy+"/a", key).expect(429, "Retry-After: 15\n", `{"detail":"rate limit exceeded; slow down"}`)
	get(t, d.proxy+"/health", key).expect(418, "X-Ratelimit-Resource: health", "!X-Ratelimit-Limit")
	get(t, d.proxy+"/"+strings.Repeat("a", 9000), key).expect(414, "longer than", "X-Ratelimit-Resource: http")
	get(t, d.proxy+"/a", key, "X_API_Key: k2").expect(400, "X-Api-Key is given more than once")
	get(t, d.proxy+"/a", "Cookie: "+strings.Repeat("a", 80_000)).expect(431)

	if d.served.Load() != 4 {
		t.Errorf("the app served %d requests", d.served.Load())
	}
	counts := d.status().Requests[admin.Proxy]
	if counts[admin.Allowed] != 4 || counts[admin.Refused] != 1 || counts[admin.Rejected] != 2 {
		t.Errorf("the status counts %v", counts)
	}
	testenv.AwaitMetric(t, d.metrics, 4, "weir_gateway_requests_total", "proxy", "allowed")
	testenv.AwaitMetric(t, d.metrics, 1, "weir_gateway_requests_total", "proxy", "refused")
	testenv.AwaitMetric(t, d.metrics, 2, "weir_gateway_requests_total", "proxy", "rejected")
	testenv.AwaitMetric(t, d.metrics, 1, "weir_gateway_jwks_up")
}

func TestMadeUpKeysAndForgedTokensBuyOnlyTheGuard(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple\ngateway: {routes: [{path: /costly, cost: 60}]}", nil)
	forged, err := jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"sub": "ada"}).SignedString([]byte("a guess"))
	testenv.Must(t, err)
	for i := range 9 {
		get(t, d.proxy+"/costly", fmt.Sprint("X-API-Key: made-up-", i), fmt.Sprint("X-Forwarded-For: 192.0.2.", i)).expect(200)
	}
	get(t, d.proxy+"/costly", "Authorization: Bearer "+forged).expect(200, "gateway.unverified")
	get(t, d.proxy+"/a", "X-API-Key: one-more").expect(429, "gateway.unverified")
	get(t, d.proxy+"/a", bearer(t, jwt.MapClaims{"sub": "ada"}), key).expect(200, remaining(59))
	testenv.AwaitMetric(t, d.metrics, 1, "weir_gateway_tokens_rejected_total")
}

func TestTheAppGetsTheRequestAsItWasWritten(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress, echoRequest)
	spoofed := []string{"Host: app.example", "X-Forwarded-For: 192.0.2.7", "X-Forwarded-Proto: https", "Authorization: Bearer a.b.c"}
	get(t, d.proxy+"/a%2Fb//../c?x=1;y=%zz", spoofed...).expect(200, remaining(99),
		"GET app.example /a%2Fb//../c?x=1;y=%zz\n", "X-Forwarded-For: 127.0.0.1\r", "X-Forwarded-Proto: http\r", "Bearer a.b.c")
	get(t, d.proxy, "X-Forwarded-For: 192.0.2.8", "Connection: Upgrade", "Upgrade: h2c").expect(200, remaining(98), "!h2c")
	get(t, d.proxy+"/", "X_Forwarded_For: 192.0.2.9", "X-Forwarded_Proto: gopher", "X_Other: kept").expect(200, "!192.0.2.9", "!gopher", "kept")

	d.reload(perAddress + "gateway: {trusted_proxies: [127.0.0.1]}")
	get(t, d.proxy, spoofed...).expect(200, remaining(99), "X-Forwarded-For: 192.0.2.7, 127.0.0.1\r", "X-Forwarded-Proto: https\r")
	get(t, d.proxy, "X-Forwarded-For: 198.51.100.1, 192.0.2.7").expect(200, remaining(98))

	d.reload(perAddress + "gateway: {trusted_proxies: [127.0.0.1], address_header: CF-Connecting-IP}")
	get(t, d.proxy, "CF-Connecting-IP: 192.0.2.7").expect(200, remaining(97))
	sendWith(t, otherHost(t), "GET", d.proxy, "", "CF-Connecting-IP: 192.0.2.7").expect(200, remaining(99), "!192.0.2.7")
}

func TestADeadUpstreamIsA502AndShowsInTheStatus(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple", func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/crash" {
			panic(http.ErrAbortHandler)
		}
	})
	get(t, d.proxy+"/crash", key).expect(502, remaining(59), "did not answer")
	if upstream := d.status().Upstream; upstream.Up || upstream.Error == "" || upstream.Since.IsZero() {
		t.Errorf("after a failure: %+v", upstream)
	}
	get(t, d.proxy, key).expect(200)
	if upstream := d.status().Upstream; !upstream.Up || upstream.Failures != 1 {
		t.Errorf("after a success: %+v", upstream)
	}
	d.app.Close()
	get(t, d.proxy, key, "Accept: text/event-stream").expect(502)
	const want = `# HELP weir_gateway_upstream_failures_total Requests that the app behind the proxy did not answer.
# TYPE weir_gateway_upstream_failures_total counter
weir_gateway_upstream_failures_total 2
`
	testenv.Must(t, testutil.GatherAndCompare(d.metrics, strings.NewReader(want), "weir_gateway_upstream_failures_total"))
}

func TestARequestThatCannotBeSentOnIsNotBlamedOnTheApp(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple", nil)
	for _, rest := range []string{
		"Connection: upgrade\r\nUpgrade: \xe9\r\n\r\n",
		"Connection: upgrade\r\nUpgrade: web\u017focket\r\n\r\n",
		"Transfer-Encoding: chunked\r\nTrailer: a b\r\n\r\n0\r\n\r\n",
	} {
		expectLine(t, bufio.NewReader(d.dial(d.proxy, "GET / HTTP/1.1\r\nHost: a\r\n"+rest)), "HTTP/1.1 400 Bad Request")
	}
	if upstream := d.status().Upstream; !upstream.Up || upstream.Failures != 0 {
		t.Errorf("the status says %+v", upstream)
	}
}

func TestAMalformedChunkIsABadRequest(t *testing.T) {
	t.Parallel()
	d := deploy(t, mcpPolicy, func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) })
	for path, server := range map[string]string{"/": d.proxy, "/mcp": d.proxy, "/v1/check": d.api} {
		conn := d.dial(server, "POST "+path+" HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\nnot a size\r\n")
		if got, _ := io.ReadAll(conn); !strings.HasPrefix(string(got), "HTTP/1.1 400") || !strings.Contains(string(got), "chunked encoding") {
			t.Errorf("%s: got %q", path, got)
		}
	}
}

func TestTheAppGetsNoRequestThatDiffersFromTheOneThatWasJudged(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple", nil)
	// Go would send on what follows the first colon, and an app would take /health for a fragment.
	conn := d.dial(d.proxy, "GET x:http://a#/health HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
	if got, _ := io.ReadAll(conn); !strings.Contains(string(got), "must start with a slash") {
		t.Errorf("got %q", got)
	}
	// The token would be charged and then dropped, and the app would serve the key.
	get(t, d.proxy, key, bearer(t, jwt.MapClaims{"sub": "ada"}), "Connection: keep-alive, authorization").expect(400, "Connection")
	if d.served.Load() != 0 {
		t.Errorf("the app served %d requests", d.served.Load())
	}
}

func TestOnUnreachableDecidesWhenNoLimiterAnswers(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple", nil)
	d.stopLimiter()
	get(t, d.proxy, key).expect(200, "X-Ratelimit-Resource: http")
	send(t, "POST", d.api+"/v1/check", `{"resource":"r"}`).expect(200, `"allowed":true`, `"degraded":true`)
	send(t, "POST", d.api+"/v1/peek", `{"resource":"r"}`).expect(503, `"unavailable"`)
	d.reload("extends: simple\ngateway: {on_unreachable: closed}")
	get(t, d.proxy, key).expect(503, "try again later")
	d.reload("gateway: {jwt: {jwks: no-such-file.json}}")
	get(t, d.proxy, key).expect(503)
	if status := d.status(); status.Unanswered != 4 || status.Requests[admin.Proxy][admin.Degraded] != 1 {
		t.Errorf("the status is %+v", status)
	}
	testenv.AwaitMetric(t, d.metrics, 4, "weir_gateway_unanswered_total")
}

func TestAKeySetThatWasNeverReadIsReportedAndTheAppIsStillServed(t *testing.T) {
	t.Parallel()
	issuer := httptest.NewServer(http.NotFoundHandler())
	defer issuer.Close()
	d := deploy(t, "extends: simple\ngateway: {jwt: {jwks: '"+issuer.URL+"/keys?token=hunter2'}}", nil)
	beats, err := d.nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(t, err)
	get(t, d.proxy, key).expect(200)
	if keys := d.status().KeySet; keys.Up || !strings.Contains(keys.Error, "404") || strings.Contains(keys.Source, "hunter2") {
		t.Errorf("the status says %+v", keys)
	}
	testenv.AwaitMetric(t, d.metrics, 0, "weir_gateway_jwks_up")
	d.stopGateway() // It sends a last heartbeat.
	testenv.Eventually(t, "a heartbeat with the problem", func() bool {
		beat, err := beats.NextMsg(testenv.Patience)
		return err == nil && strings.Contains(string(beat.Data), "every token is anonymous")
	})
}

func TestAReplacedKeySetCannotLeaveItsProblemReported(t *testing.T) {
	t.Parallel()
	var fetches atomic.Int64
	refetching, replaced := make(chan struct{}), make(chan struct{})
	issuer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fetches.Add(1) == 2 {
			close(refetching)
			<-replaced
		}
		http.NotFound(w, r)
	}))
	defer issuer.Close()
	d := deploy(t, "extends: simple\ngateway: {jwt: {jwks: '"+issuer.URL+"'}}", nil)
	<-refetching
	d.reload("extends: simple")
	close(replaced)
	beats, err := d.nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(t, err)
	var beat role.Heartbeat
	for heard := 0; heard < 2; { // The first may have been sent before the fetch ended.
		msg, err := beats.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		if beat, _ = role.DecodeHeartbeat(msg.Data); beat.Role == "gateway" {
			heard++
		}
	}
	if beat.Problem != "" {
		t.Errorf("on-call is still told: %s", beat.Problem)
	}
}

func TestListedOriginsCanReadARefusal(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: platform\ngateway: {cors_origins: [https://app.example], routes: [{path: /all, cost: 30}]}", nil)
	const listed = "Origin: https://app.example"
	get(t, d.proxy+"/all", listed).expect(200, "Access-Control-Expose-Headers: Retry-After", "!Allow-Origin")
	get(t, d.proxy, listed).expect(429, "Access-Control-Allow-Origin: https://app.example\n", "Expose-Headers", "Vary: Origin")
	get(t, d.proxy, "Origin: https://other.example").expect(429, "!Access-Control")
	send(t, "OPTIONS", d.proxy, "", listed, "Access-Control-Request-Method: PUT").expect(200, "gateway.preflight", remaining(599))
	send(t, "OPTIONS", d.proxy, "a body", listed, "Access-Control-Request-Method: PUT").expect(429)
}

func TestBodiesPassInBothDirectionsAsTheyCome(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple", func(w http.ResponseWriter, r *http.Request) {
		controller := http.NewResponseController(w)
		_ = controller.EnableFullDuplex()
		if r.URL.Path == "/sized" {
			w.Header().Set("Content-Length", "12")
		}
		for lines := bufio.NewScanner(r.Body); lines.Scan(); {
			fmt.Fprintln(w, lines.Text())
			_ = controller.Flush()
		}
	})
	for _, path := range []string{"/chunked", "/sized"} {
		body, upload := io.Pipe()
		go fmt.Fprintln(upload, "first")
		response := open(t, http.DefaultClient, "POST", d.proxy+path, body, key)
		lines := bufio.NewReader(response.Body)
		expectLine(t, lines, "first")
		fmt.Fprintln(upload, "again")
		expectLine(t, lines, "again")
		upload.Close()
		response.Body.Close()
	}
}

func expectLine(t *testing.T, lines *bufio.Reader, want string) {
	t.Helper()
	if got, err := lines.ReadString('\n'); strings.TrimSpace(got) != want {
		t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

func TestSlowClientsAreCutOffAndSlowResponsesAreNot(t *testing.T) {
	t.Parallel()
	const stall = 200 * time.Millisecond
	writeFailed := make(chan struct{})
	d := deploy(t, "extends: simple\ngateway: {routes: [{path: /never, cost: 1000}]}", func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		switch r.URL.Path {
		case "/slow":
			time.Sleep(3 * stall)
			fmt.Fprint(w, "at last")
		case "/endless":
			for block := make([]byte, 64<<10); ; {
				if _, err := w.Write(block); err != nil {
					close(writeFailed)
					return
				}
			}
		}
	}, func(cfg *gateway.Config) { cfg.Bounds.Stall, cfg.Bounds.Header = stall, 5*stall })

	const unfinishedBody = " HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\nonly this"
	d.dial(d.proxy, "GET /endless HTTP/1.1\r\nHost: a\r\n\r\n")
	for want, conn := range map[string]io.Reader{
		"":             d.dial(d.proxy, "GET / HTTP/1.1\r\nHost: a\r\n"),
		"HTTP/1.1 408": d.dial(d.proxy, "POST /"+unfinishedBody),
		"HTTP/1.1 429": d.dial(d.proxy, "POST /never"+unfinishedBody),
		"HTTP/1.1 400": d.dial(d.api, "POST /v1/check"+unfinishedBody),
	} {
		if got, _ := io.ReadAll(conn); !strings.HasPrefix(string(got), want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	<-writeFailed
	send(t, "POST", d.proxy+"/slow", "a body").expect(200, "at last")
	if upstream := d.status().Upstream; upstream.Failures != 0 {
		t.Errorf("the clients' faults are blamed on the app: %+v", upstream)
	}
}

func TestAStopLetsOpenRequestsFinish(t *testing.T) {
	t.Parallel()
	arrived, finish := make(chan struct{}), make(chan struct{})
	d := deploy(t, "extends: simple", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/long" {
			close(arrived)
			<-finish
			fmt.Fprint(w, "finished")
		}
	}, func(cfg *gateway.Config) { cfg.Bounds.Drain = testenv.Patience })
	conn := d.dial(d.proxy, "GET /long HTTP/1.1\r\nHost: a\r\n\r\n")
	<-arrived
	go d.stopGateway()
	testenv.Eventually(t, "the port to close", func() bool {
		response, err := http.Get(d.proxy + "/health")
		return err != nil || response.Body.Close() != nil
	})
	close(finish)
	if got, _ := io.ReadAll(conn); !strings.HasSuffix(string(got), "finished") {
		t.Errorf("got %q", got)
	}
}

func TestTheProxyReportsTheAppsLoad(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple\ngateway: {report_load: app}", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/broken" {
			time.Sleep(20 * time.Millisecond)
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	heard := testenv.HearLoad(t, d.nc)
	get(t, d.proxy+"/health").expect(200)
	get(t, d.proxy+"/").expect(200)
	get(t, d.proxy+"/broken").expect(500)
	d.app.Close()
	get(t, d.proxy+"/").expect(502)
	if got := heard(3); got.Service != "app" || got.Calls != 3 || got.Failed != 2 || got.LatencyMS < 20 {
		t.Errorf("got %+v", got)
	}
}

func TestAPathWithAnUnusualCharacterKeepsItsEncoding(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress, echoRequest)
	for written, want := range map[string]string{
		"/users/idp|42/files/a%2Fb?q=a|b": "/users/idp|42/files/a%2Fb?q=a|b", "/é/%2e%2e/^": "/é/%2e%2e/^", "//a|b/c%2Fd": "//a%7Cb/c%2Fd",
	} {
		got, _ := io.ReadAll(d.dial(d.proxy, "GET "+written+" HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"))
		if !strings.Contains(string(got), "GET a "+want+"\n") {
			t.Errorf("%s: got %s", written, got)
		}
	}
}

func TestTheClientSeesTheTighterOfTheAppsLimitAndWeirs(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set(r.Header.Get("Name"), r.Header.Get("Value"))
		w.Header().Set("X-RateLimit-Limit", "5000")
		w.WriteHeader(http.StatusTooManyRequests)
	})
	const usual = "Name: X-RateLimit-Remaining"
	get(t, d.proxy, key, usual, "Value: 0").expect(429, remaining(0), "X-Ratelimit-Limit: 5000\n", "X-Ratelimit-Resource: http", "!per-minute")
	get(t, d.proxy, key, usual, "Value: 4000").expect(429, remaining(58), "X-Ratelimit-Limit: 60\n")
	get(t, d.proxy, key, "Name: RateLimit", `Value: "day";r=900, "app";r=2;t=9`).expect(429, `"app";r=2`, "!X-Ratelimit-Remaining")
	get(t, d.proxy+"/health", usual, "Value: 4000").expect(429, remaining(4000))
}

func TestIdleConnectionsGiveWayToANewClient(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress, nil, func(cfg *gateway.Config) { cfg.Bounds.Connections = 8 })
	for range 30 {
		expectLine(t, bufio.NewReader(d.dial(d.proxy, "GET / HTTP/1.1\r\nHost: a\r\n\r\n")), "HTTP/1.1 200 OK")
		d.dial(d.proxy, "GET / HTTP/1.1\r\n")
	}
	sendWith(t, otherHost(t), "GET", d.proxy, "").expect(200)
}

func TestAConnectionWithoutRoomIsDroppedAndCounted(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, func(cfg *gateway.Config) { cfg.Bounds.Connections = 8 })
	const clients = 12
	dropped := func() float64 {
		count, _ := testenv.Metric(d.metrics, "weir_gateway_connections_dropped_total", "proxy")
		return count
	}
	for i := range clients { // Each is busy before the next comes, so none can give way.
		conn, err := net.Dial("tcp", strings.TrimPrefix(d.proxy, "http://"))
		testenv.Must(t, err)
		t.Cleanup(func() { conn.Close() })
		_, _ = io.WriteString(conn, "GET / HTTP/1.1\r\nHost: a\r\n\r\n") // It may have been closed already.
		testenv.Eventually(t, "the request to be served or dropped", func() bool { return float64(d.served.Load())+dropped() == float64(i+1) })
	}
	if dropped() < clients-8 {
		t.Errorf("%v were dropped", dropped())
	}
}
