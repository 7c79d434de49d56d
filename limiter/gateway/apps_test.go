package gateway_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
)

func listenOn(t *testing.T, network string) net.Listener {
	address := "127.0.0.1:0"
	if network == "unix" {
		dir, err := os.MkdirTemp("", "weir") // The path of a test's own folder can be too long for a socket.
		testenv.Must(t, err)
		t.Cleanup(func() { os.RemoveAll(dir) })
		address = filepath.Join(dir, "app.sock")
	}
	listener, err := net.Listen(network, address)
	testenv.Must(t, err)
	return listener
}

// namedApp starts an app that says who it is and what it got, and returns its address.
func namedApp(t *testing.T, network, name string) string {
	server := &http.Server{Protocols: new(http.Protocols), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, name, " ", r.Proto, " ", r.RequestURI, ".")
	})}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	listener := listenOn(t, network)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return listener.Addr().String()
}

func withoutUpstream(cfg *gateway.Config) { cfg.Upstream = "" }

func TestEachRequestGoesToTheAppOfItsRoute(t *testing.T) {
	t.Parallel()
	d := deploy(t, fmt.Sprintf(`
extends: simple
gateway:
  routes:
    - {path: "shop.example/", upstream: "unix://%s"}
    - {path: /api/, upstream: "h2c://%s/v%%202/"}
    - {path: /api/export, cost: 5}
    - {path: "POST /form", upstream: "%s"}`, namedApp(t, "unix", "shop"), namedApp(t, "tcp", "api"), namedApp(t, "tcp", "form")), nil, withoutUpstream)
	get(t, d.proxy+"/a?b", "Host: Shop.example:80").expect(200, "shop HTTP/1.1 /a?b.")
	get(t, d.proxy+"/health", "Host: shop.example").expect(200, "shop HTTP/1.1 /health.", "Resource: health")
	get(t, d.proxy+"/api/a%2Fb?c").expect(200, "api HTTP/2.0 /v%202/api/a%2Fb?c.")
	get(t, d.proxy+"/api/export", "X-API-Key: k").expect(200, "api ", remaining(55))
	send(t, "OPTIONS", d.proxy+"/form", "", "Origin: https://a.example", "Access-Control-Request-Method: POST").expect(200, "form ")
	get(t, d.proxy+"/form", "X-API-Key: k").expect(404)
	send(t, "POST", d.proxy+"/form", "", "X-API-Key: k").expect(200, "form ", remaining(54))
	for _, climbing := range []string{"/api/../../x", "/api/%2e%2e/..%2fx", "/api/..;/..;/x", `/api/..%5c..%5cx`} {
		get(t, d.proxy+climbing).expect(400)
	}
}

func TestAReloadMovesARouteToAnotherAppAndItsOutageShows(t *testing.T) {
	t.Parallel()
	d, gone := deploy(t, "version: 1", nil), "http://"+testenv.FreeAddress(t)
	d.reload("gateway: {routes: [{path: /b/, upstream: '" + gone + "'}]}")
	get(t, d.proxy+"/b/").expect(502)
	get(t, d.proxy+"/a/").expect(200)
	if status := d.status().Upstream; status.Up || status.URL != gone {
		t.Errorf("the status is %+v", status)
	}
	d.reload("gateway: {routes: [{path: /b/, upstream: '" + namedApp(t, "tcp", "b") + "'}]}")
	d.reload("gateway: {routes: [{path: /b/, upstream: '" + d.proxy + "'}]}") // This one is not taken.
	get(t, d.proxy+"/b/").expect(200, "b HTTP")
	if status := d.status().Upstream; !status.Up || status.Failures != 1 {
		t.Errorf("the status is %+v", status)
	}
}

func TestOnlyTheAppWithAnMCPRouteIsSearchedForToolCalls(t *testing.T) {
	t.Parallel()
	tools := namedApp(t, "tcp", "tools")
	d := deploy(t, fmt.Sprintf(`
gateway:
  routes: [{path: /tools/, upstream: "%s"}, {path: /tools/mcp, mcp: true}, {path: /also/, upstream: "%[1]s/x"}]`, tools), nil)
	for path, resource := range map[string]string{"/tools/a": "mcp.tool.send", "/also/": "mcp.tool.send", "/other": "http"} {
		send(t, "POST", d.proxy+path, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"send"}}`, asJSON).expect(200, "Resource: "+resource+"\n")
	}
}

func TestAnUpstreamThatIsTheProxyItselfIsAnError(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	_, port, _ := net.SplitHostPort(testenv.FreeAddress(t))
	for _, c := range []struct{ proxy, upstream, policy string }{
		{"127.0.0.1:" + port, "http://127.0.0.1:" + port + "/app", "version: 1"},
		{"127.0.0.1:" + port, "localhost:" + port, "version: 1"},
		{"localhost:" + port, "", "gateway: {routes: [{path: /, upstream: 'h2c://127.0.0.1:" + port + "'}]}"},
	} {
		ctx, stop := context.WithCancel(t.Context())
		err := gateway.Run(ctx, gateway.Config{
			Env: role.Env{NATS: nc, Policy: []byte(c.policy), Ready: stop}, Flags: gateway.Flags{Proxy: c.proxy, Upstream: c.upstream},
		})
		stop()
		if err == nil || !strings.Contains(err.Error(), "Weir's own proxy") {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestARequestThatComesBackThroughAnotherProxyIsStopped(t *testing.T) {
	t.Parallel()
	var front atomic.Pointer[url.URL]
	balancer := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(front.Load()) }})
	defer balancer.Close()
	d := deploy(t, "version: 1", nil, func(cfg *gateway.Config) { cfg.Upstream = balancer.URL })
	front.Store(&url.URL{Scheme: "http", Host: strings.TrimPrefix(d.proxy, "http://")})
	get(t, d.proxy).expect(508, "own proxy")
}

const inFlightPolicy = `
tiers: {gold: {}}
tenants: {acme: {tier: gold}}
bypass: [{name: health, match: {resource: health}}]
rules:
  - {name: reports, match: {resource: [report, mcp.tool.report, health]}, per: [ip], limit: 1, algorithm: concurrency}
  - {name: gold, match: {resource: plan, tier: gold}, per: [tenant], limit: 1, algorithm: concurrency}
  - {name: users, per: [user], unless: {resource: plan}, limit: 1, algorithm: concurrency}
  - {name: rate, per: [ip], limit: 100/hour, algorithm: sliding_log}
gateway:
  jwt: {claims: {tenant: org}}
  routes: [{path: /report, resource: report}, {path: /plan, resource: plan}, {path: /health, resource: health}, {path: /mcp, mcp: true}]`

func TestAConcurrencyRuleHoldsOnAnyRequestThatItMatches(t *testing.T) {
	t.Parallel()
	d := deploy(t, inFlightPolicy, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.RawQuery == "slow" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			return
		}
		w.Header().Set("Content-Length", "100000")
		_, _ = w.Write(make([]byte, 100000))
	})
	running := open(t, http.DefaultClient, "GET", d.proxy+"/report?slow", nil)
	for _, path := range []string{"/report", "/Report/", "/x/../report"} {
		get(t, d.proxy+path).expect(429, "Retry-After: 1\n", `"reports";r=0;t=1`)
	}
	get(t, d.proxy+"/other").expect(200, remaining(98))
	send(t, "POST", d.proxy+"/mcp", `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"report"}}`, asJSON).expect(200, `"isError":true`)
	if streams := d.status().Upstream.Streams; streams != 0 {
		t.Errorf("%d streams are open", streams)
	}
	running.Body.Close()
	testenv.Eventually(t, "the place to be free", func() bool { return get(t, d.proxy+"/report").status == 200 })
	// The place is free by the time that a client has its answer, even on another connection.
	for range 30 {
		get(t, d.proxy+"/report", "Connection: close").expect(200)
	}

	ada := bearer(t, jwt.MapClaims{"sub": "ada", "org": "acme"})
	defer open(t, http.DefaultClient, "GET", d.proxy+"/plan?slow", nil, ada).Body.Close()
	get(t, d.proxy+"/plan", ada).expect(429, `"gold"`)
}

func TestNoLeaseIsAskedForWhereNoConcurrencyRuleMatches(t *testing.T) {
	t.Parallel()
	d := deploy(t, inFlightPolicy, nil)
	asked, err := d.nc.SubscribeSync("ratelimit.v1.lease.acquire")
	testenv.Must(t, err)
	for path, want := range map[string]int{"/other": 0, "/health": 0, "/plan": 0, "/report": 1} {
		before, _, _ := asked.Pending()
		get(t, d.proxy+path).expect(200)
		testenv.Must(t, d.nc.Flush())
		if after, _, _ := asked.Pending(); after-before != want {
			t.Errorf("%s asked for %d leases", path, after-before)
		}
	}
}
