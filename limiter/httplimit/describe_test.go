package httplimit_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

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

func TestOnlyThePlainSpellingOfAnExemptPathIsExempt(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: none, per: [], limit: 0/minute}]")
	api := newLimiter(t, weir.Client, httplimit.Config{Exempt: []string{"/health", "/static/"}}).Handler(ok)
	for target, status := range map[string]int{
		"/health": 200, "/health?full=1": 200, "/static/": 200, "/static/css/a%20b.css": 200,
		"/healthy": 429, "/health/x": 429, "/static": 429, "/static/../api": 429, "/static/%2e%2e/api": 429, "/static%2Fapi": 429,
		"/static%2Fa|b": 429,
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
			response.Body.Close()
			if response.StatusCode != want {
				t.Errorf("request %d got %d, want %d", i+1, response.StatusCode, want)
			}
		}
		if d, err := weir.Client.Peek(t.Context(), subjects.Check{Resource: "r", IP: "203.0.113.0"}); err != nil || d.Remaining != 2 {
			t.Errorf("the forged address was charged: %+v, %v", d, err)
		}
	}
}

func TestTheClientBehindATrustedProxyIsCharged(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoPerAddress)
	limiter := newLimiter(t, weir.Client, httplimit.Config{TrustedProxies: []string{"192.0.2.1"}, ProxyHeader: "CloudFront-Viewer-Address"})
	expect(t, send(limiter.Handler(ok), "GET /", "CloudFront-Viewer-Address", "2001:db8::7:46532"), 200)
	expectLeft(t, weir, subjects.Check{IP: "2001:db8::7"}, 1)
}

func TestARuleAppliesToARouteOfANestedMux(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, `rules: [{name: exports, match: {resource: "GET /v1/export"}, per: [ip], limit: 1/hour}]`)
	outer, inner := http.NewServeMux(), http.NewServeMux()
	inner.Handle("GET /v1/export", ok)
	outer.Handle("/v1/", inner)
	var logged strings.Builder
	api := newLimiter(t, weir.Client, httplimit.Config{Logger: slog.New(slog.NewTextHandler(&logged, nil))}).Handler(outer)
	expect(t, send(api, "GET /v1/export"), 200, "X-RateLimit-Resource", "GET /v1/export")
	expect(t, send(api, "GET /v1/export"), 429)
	expect(t, send(api, "GET /v1/nowhere"), 404, "X-RateLimit-Resource", "/v1/")
	if logged.Len() > 0 {
		t.Errorf("every route was known, but it logged %s", &logged)
	}
}

func TestAHiddenRouteIsWarnedOfOnce(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: wide, per: [ip], limit: 100/hour}]")
	inner, outer := http.NewServeMux(), http.NewServeMux()
	inner.Handle("GET /export", ok)
	outer.Handle("/v1/", http.StripPrefix("/v1", inner))
	named := func(*http.Request) subjects.Check { return subjects.Check{Resource: "export"} }
	for name, c := range map[string]struct {
		next     http.Handler
		identify func(*http.Request) subjects.Check
		warnings int
	}{
		"middleware round the mux":    {http.StripPrefix("/v1", inner), nil, 1},
		"middleware between muxes":    {outer, nil, 1},
		"Identify gives the resource": {outer, named, 0},
	} {
		var logged strings.Builder
		api := newLimiter(t, weir.Client, httplimit.Config{Identify: c.identify, Logger: slog.New(slog.NewTextHandler(&logged, nil))}).Handler(c.next)
		expect(t, send(api, "GET /v1/export"), 200)
		expect(t, send(api, "GET /v1/export"), 200)
		if got := strings.Count(logged.String(), "cannot see a request's route"); got != c.warnings {
			t.Errorf("%s: %d warnings, want %d", name, got, c.warnings)
		}
	}
}
