// Package route turns the method and the path of an HTTP request into checks, by the routes of a
// policy. It needs no server and no network, so it serves as well for the lines of an access log.
package route

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// The resources of requests whose route names none.
const (
	HTTPResource      = "http"
	StreamResource    = "sse"
	MCPResource       = "mcp"
	PreflightResource = "preflight"
)

// Request is what decides a request's route.
type Request struct {
	Method string
	// Host may be empty.
	Host string
	// Target is the path as the client wrote it, still percent-encoded. It may have a query.
	Target string
	// Header may be nil.
	Header http.Header
	// HasBody says that the request is known to carry a body.
	HasBody bool
}

// Match is a route that a request may lead to, with the check to charge for it.
type Match struct {
	Route *policy.Route
	Check subjects.Check
}

// Table holds the routes of one policy. It is safe for concurrent use.
type Table struct {
	policy *policy.Policy
	// asWritten holds the policy's patterns, and lowerCase holds the same in lower case.
	asWritten, lowerCase *patterns
	hasUpperCase         bool
}

// unrouted stands for the route of a request that fits none.
var unrouted = &policy.Route{}

// NewTable indexes the routes of a policy.
func NewTable(p *policy.Policy) *Table {
	t := &Table{policy: p, asWritten: newPatterns(), lowerCase: newPatterns()}
	for i := range p.Gateway.Routes {
		route := &p.Gateway.Routes[i]
		method, path := route.Method()
		t.asWritten.add(method, path, route)
		t.lowerCase.add(method, strings.ToLower(path), route)
		t.hasUpperCase = t.hasUpperCase || path != strings.ToLower(path)
	}
	// MCP clients are given a server's URL with and without a slash at its end, and servers take both.
	for i := range p.Gateway.Routes {
		if route := &p.Gateway.Routes[i]; route.MCP {
			method, path := route.Method()
			for _, ending := range []string{"", "/{$}"} {
				t.asWritten.add(method, strings.TrimSuffix(path, "/")+ending, route)
				t.lowerCase.add(method, strings.ToLower(strings.TrimSuffix(path, "/"))+ending, route)
			}
		}
	}
	t.asWritten.add("", "/", unrouted)
	t.lowerCase.add("", "/", unrouted)
	return t
}

// Match returns the checks to charge for a request, each a copy of caller with its route's fields.
//
// There is nearly always one. But the app behind the gateway may decode or clean a path in its own
// way, so a path such as /static/../export is matched in every way that an app might read it, and the
// result charges every counter that any of those readings would. A match for a stream or for MCP comes
// last. The error says why the path cannot be judged.
func (t *Table) Match(request Request, caller subjects.Check) ([]Match, error) {
	methods := methodsOf(request)
	if len(methods) == 1 && isPreflight(request, &caller) {
		caller.Resource, caller.Operation = PreflightResource, "read"
		return []Match{{unrouted, caller}}, nil
	}
	paths, err := readings(request.Target)
	if err != nil {
		return nil, err
	}
	host := strings.TrimSuffix(strings.ToLower((&url.URL{Host: request.Host}).Hostname()), ".")
	var matches []Match
	for _, method := range methods {
		var routes []*policy.Route
		for _, path := range paths {
			routes = t.asWritten.appendFits(routes, method, host, path, false)
			if t.hasUpperCase || path != strings.ToLower(path) || strings.Contains(path, "%") {
				routes = t.lowerCase.appendFits(routes, method, host, path, true)
			}
		}
		for _, route := range routes {
			matches = append(matches, Match{route, describe(caller, route, method)})
		}
	}
	if len(matches) == 1 {
		return matches, nil
	}
	return t.withoutCovered(matches)
}

// isPreflight accepts only what a browser sends, which has neither credentials nor a body. Otherwise
// an app that ignores the method could be used outside its caller's limits.
func isPreflight(request Request, caller *subjects.Check) bool {
	return request.Method == http.MethodOptions && !request.HasBody &&
		request.Header.Get("Origin") != "" && request.Header.Get("Access-Control-Request-Method") != "" &&
		request.Header.Get("Cookie") == "" && cmp.Or(caller.User, caller.APIKey, caller.Token) == ""
}

// overrideHeaders are those by which some frameworks let a request name another method.
var overrideHeaders = [...]string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// isOverrideHeader takes "_" in a name for "-", as WSGI and PHP do.
func isOverrideHeader(name string) bool {
	return slices.ContainsFunc(overrideHeaders[:], func(override string) bool {
		return len(name) == len(override) && strings.EqualFold(strings.ReplaceAll(name, "_", "-"), override)
	})
}

var overridable = []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete}

// methodsOf lists the methods that an app might take the request to have.
func methodsOf(request Request) []string {
	methods := []string{strings.ToUpper(request.Method)}
	var named []string
	for name, values := range request.Header {
		if isOverrideHeader(name) {
			named = append(named, values...)
		}
	}
	if len(named) == 0 {
		return methods
	}
	overrides := strings.ToUpper(strings.Join(named, ","))
	for _, method := range overridable {
		if strings.Contains(overrides, method) && !slices.Contains(methods, method) {
			methods = append(methods, method)
		}
	}
	return methods
}

func describe(caller subjects.Check, route *policy.Route, method string) subjects.Check {
	resource, operation := HTTPResource, check.OperationOf(method)
	switch {
	case route.Stream:
		resource = StreamResource
	case route.MCP:
		resource, operation = MCPResource, "read"
	}
	caller.Resource, caller.Operation = cmp.Or(route.Resource, resource), cmp.Or(route.Operation, operation)
	caller.Service, caller.Cost = route.Service, route.Cost
	return caller
}
