package route_test

import (
	"fmt"
	"net/http"
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

const routes = `
extends: simple
gateway:
  routes:
    - {path: POST /export, resource: export, cost: 5}
    - {path: "/repos/{name}/Archive", resource: archive, cost: 3}
    - {path: /cheap/, resource: cheap}
    - {path: /events, stream: true}
    - {path: /mcp, mcp: true}
    - {path: /tools/, mcp: true}
rules:
  - {name: deletes, match: {operation: mutate}, per: [user], limit: 20/hour}
  - {name: unlisted, match: {resource: http, operation: read}, per: [user], limit: 20/hour}
`

func newTable(t testing.TB, text string) *route.Table {
	parsed, err := policy.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return route.NewTable(parsed)
}

// charged lists the resource and operation of each check for a request, or gives the error.
func charged(table *route.Table, request route.Request, caller subjects.Check) string {
	matches, err := table.Match(request, caller)
	if err != nil {
		return err.Error()
	}
	var checks []string
	for _, match := range matches {
		checks = append(checks, match.Check.Resource+" "+match.Check.Operation)
	}
	return strings.Join(checks, ", ")
}

var ada = subjects.Check{User: "ada", IP: "192.0.2.7"}

func TestEverySpellingOfAPathIsChargedInFull(t *testing.T) {
	table := newTable(t, routes)
	for want, requests := range map[string][]string{
		"health read": {"GET /health", "HEAD /health?full=1", "GET http://app.example/health"},
		"static read": {"GET /static/", "GET /static/Logo%20big.PNG", "GET /static//a/../b.css", "GET /static/.well-known", "GET /static/a%2Fb;v=1"},
		"http read": {
			"GET /", "GET /export", "GET /static", "GET /staticky", "GET /health/", "GET /HEALTH", "GET /health;a", "GET /health#", "GET //health",
			"GET /static/../api", "GET /static/..", "GET /static/%2e%2E/api", "GET /static/..%2fapi", "GET /static/..;/api", `GET /static/..\api`,
			"GET /static/%252e%252e%252fapi", "GET /static/%zz/..%2f..%2fapi", "GET /static%2fa", "GET /api/../static/a", "GET /static//../api",
			"GET /api?/health", "GET /api#/../health", "GET /cheap/../api",
		},
		"export write": {
			"POST /export", "post /export", "POST /export/", "POST /EXPORT", "POST /%65xport", "POST //export", "POST /./export", "POST /export/.",
			"POST /a/../export", "POST /static/../export", "POST /export;v=1", "POST /export;v=1/a", "POST /export#a", "POST /export%00", "POST /export%20",
			"POST /a//../../export", "POST /a//../export", "POST /%2565xport", `POST /\export`, "POST /export\xa0", "POST /export%85", "POST /export%1f",
		},
		"archive write":       {"POST /repos/a/Archive", "POST /repos/a/archive", "POST /repos/a%2Fb/Archive", "POST /repos/../Archive", "POST /repos//Archive"},
		"http mutate":         {"DELETE /a"},
		"sse read":            {"GET /events"},
		"http read, sse read": {"GET /Events/"},
		"mcp read":            {"POST /mcp", "POST /mcp/", "POST /tools", "POST /tools/a"},
		"http read, mcp read": {"GET /tools/../api"},
		"the path can be read as two different routes; write it without encoding, dot segments or doubled slashes": {"GET /tools/../events"},
		"the path must start with a slash": {"OPTIONS *", "GET "},
	} {
		for _, line := range requests {
			method, target, _ := strings.Cut(line, " ")
			if got := charged(table, route.Request{Method: method, Target: target}, ada); got != want {
				t.Errorf("%s: got %q, want %q", line, got, want)
			}
		}
	}
}

func TestACatchAllRouteLeavesTheExemptOnesFree(t *testing.T) {
	table := newTable(t, "extends: simple\ngateway: {routes: [{path: /, resource: web}]}")
	for target, want := range map[string]string{"/health": "health read", "/static/": "static read", "/static": "web read", "/health/": "web read"} {
		if got := charged(table, route.Request{Method: "GET", Target: target}, ada); got != want {
			t.Errorf("%s: got %q, want %q", target, got, want)
		}
	}
}

func TestThePresetsExemptOnlyGetAndHeadAndDoSoOnEveryHost(t *testing.T) {
	for routes, cases := range map[string]map[string]string{
		"": {"GET /health": "health read", "HEAD /static/a": "static read", "POST /health": "http write", "DELETE /static/a": "http mutate"},
		"{path: /, resource: web}, {path: /static/private/, resource: private}": {
			"GET /static/a": "static read", "POST /static/a": "web write", "GET /static/private/a": "private read",
		},
		"{path: a.test/, resource: a}":                                   {"GET /health": "health read", "GET /static/a": "static read", "POST /health": "a write", "GET /b": "a read"},
		"{path: a.test/, resource: a}, {path: /static/, disabled: true}": {"GET /health": "health read", "GET /static/a": "a read"},
	} {
		table := newTable(t, "extends: simple\ngateway: {routes: ["+routes+"]}")
		for line, want := range cases {
			method, target, _ := strings.Cut(line, " ")
			if got := charged(table, route.Request{Method: method, Host: "a.test", Target: target}, ada); got != want {
				t.Errorf("%s under %q: got %q, want %q", line, routes, got, want)
			}
		}
	}
}

func TestHeadersCannotMakeARequestCheaper(t *testing.T) {
	table := newTable(t, routes)
	preflight := http.Header{"Origin": {"https://app.example"}, "Access-Control-Request-Method": {"POST"}}
	preflightWith := func(name, value string) route.Request {
		header := preflight.Clone()
		header.Set(name, value)
		return route.Request{Method: "OPTIONS", Target: "/export", Header: header}
	}
	for _, c := range []struct {
		request route.Request
		caller  subjects.Check
		want    string
	}{
		{route.Request{Method: "OPTIONS", Target: "/a", Header: preflight}, subjects.Check{}, "preflight read"},
		{route.Request{Method: "OPTIONS", Target: "/a", Header: preflight}, ada, "http read"},
		{route.Request{Method: "OPTIONS", Target: "/a"}, subjects.Check{}, "http read"},
		{route.Request{Method: "GET", Target: "/a", Header: preflight}, subjects.Check{}, "http read"},
		{route.Request{Method: "POST", Target: "/a", Header: http.Header{"X-Http-Method-Override": {"delete"}}}, ada, "http mutate"},
		{route.Request{Method: "POST", Target: "/export", Header: http.Header{"X-Http-Method-Override": {"PUT"}}}, ada, "export write"},
		{route.Request{Method: "POST", Target: "/a", Header: http.Header{"X_http_method_override": {"DELETE"}}}, ada, "http mutate"},
		{preflightWith("X-HTTP-Method-Override", "POST"), subjects.Check{}, "export write"},
		{preflightWith("Cookie", "session=1"), subjects.Check{}, "http read"},
	} {
		if got := charged(table, c.request, c.caller); got != c.want {
			t.Errorf("%+v: got %q, want %q", c.request, got, c.want)
		}
	}
}

func TestTheWorkForOnePathIsBounded(t *testing.T) {
	got := charged(newTable(t, routes), route.Request{Method: "GET", Target: "/%" + strings.Repeat("25", 100)}, ada)
	if !strings.Contains(got, "too many ways") {
		t.Errorf("got %q", got)
	}
}

// Whatever a server that decodes and cleans a path makes of it, that route's cost is among those charged.
func FuzzNoPathIsCheaperThanItsCleanedForm(f *testing.F) {
	for _, seed := range []string{"/export", "/static/..%2fexport", "/static/a/../../b", "/health/.", "//static/"} {
		f.Add(seed)
	}
	table := newTable(f, routes)
	f.Fuzz(func(t *testing.T, target string) {
		got := charged(table, route.Request{Method: "POST", Target: target}, ada)
		parsed, err := url.ParseRequestURI(target)
		if err != nil || !strings.HasPrefix(target, "/") || strings.HasPrefix(got, "the path") {
			return
		}
		cleaned := path.Clean(parsed.Path)
		if (cleaned == "/export" && !strings.Contains(got, "export")) || strings.Contains(got, "health") || strings.Contains(got, "static") {
			t.Errorf("%q, which is %q, is charged as %q", target, cleaned, got)
		}
	})
}

func ExampleTable_Match() {
	parsed, _ := policy.Parse([]byte(`gateway: {routes: [{path: "POST /export", resource: export, cost: 5}]}`))
	matches, _ := route.NewTable(parsed).Match(route.Request{Method: "POST", Target: "/export?all=1"}, subjects.Check{IP: "192.0.2.7"})
	fmt.Println(matches[0].Check.Resource, matches[0].Check.Cost, matches[0].Check.IP)
	// Output: export 5 192.0.2.7
}
