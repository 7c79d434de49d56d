// Package route turns the method and the path of an HTTP request into checks, by the routes of a
// policy. It needs no server and no network, so it serves as well for the lines of an access log.
package route

import (
	"cmp"
	"net/http"
	"net/netip"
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
	// SomeHeaders says that Header may lack some of what was sent, as that of a log does.
	SomeHeaders bool
	// Proxied says that the body can be read, and that the app's answer will be seen.
	Proxied bool
	// Status is the answer that a logged request got. It is 0 if that is not known.
	Status int
	// Body returns the whole body, each time that it is called. It is nil if there is none to be read.
	Body func() ([]byte, error)
}

// Match is a route that a request may lead to, with the check to charge for it.
type Match struct {
	Route *policy.Route
	Check subjects.Check
}

// Table holds the routes of one policy. It is safe for concurrent use.
type Table struct {
	policy *policy.Policy
	// forGet holds every route, and forOthers those that are not only for GET and HEAD.
	forGet, forOthers *index
	hasLLM            bool
	upstreams         *upstreams
	leaseRules        *policy.LeaseRules
	hasFields         bool
}

// unrouted stands for the route of a request that fits none.
var unrouted = &policy.Route{}

// NewTable indexes the routes of a policy.
func NewTable(p *policy.Policy) *Table {
	t := &Table{policy: p, leaseRules: p.LeaseRules()}
	t.hasLLM = slices.ContainsFunc(p.Gateway.Routes, func(route policy.Route) bool { return route.IsLLM() })
	var routes []*policy.Route
	for i := range p.Gateway.Routes {
		routes = append(routes, &p.Gateway.Routes[i])
		t.hasFields = t.hasFields || len(p.Gateway.Routes[i].Fields) > 0
	}
	t.forGet, t.upstreams = newIndex(routes), newUpstreams(routes)
	t.forOthers = newIndex(slices.DeleteFunc(routes, func(route *policy.Route) bool { return route.OnlyGet }))
	return t
}

// HasFields says whether any route has fields. If none has, a request's query and body do not matter.
func (t *Table) HasFields() bool { return t.hasFields }

// AsMCP moves a match to an MCP route. It is for a tool call that was sent to another path, which a server that
// is mounted at "/" would run.
func (m Match) AsMCP(route *policy.Route) Match {
	m.Check.Units = nil
	return Match{route, describe(m.Check, route, http.MethodPost)}
}

// MayNeedLease says whether a concurrency rule could apply to a check.
func (t *Table) MayNeedLease(c subjects.Check) bool {
	if t.leaseRules == nil {
		return false
	}
	address, _ := netip.ParseAddr(c.IP) // Without one, a rule on addresses does not apply.
	return t.leaseRules.MayApply(check.Described(c, address))
}

// IsLLM says whether a request, with its path as written, fits a route to a model provider.
func (t *Table) IsLLM(request Request) bool {
	if !t.hasLLM {
		return false
	}
	path, err := pathOf(request.Target)
	if err != nil {
		return false
	}
	found, also := t.forOthers.asWritten.findOnHost(request.Method, hostOf(request), path, false)
	return found.route.IsLLM() || (also != nil && also.route.IsLLM())
}

// IsRouted says whether the request fits a route of the policy.
func (m Match) IsRouted() bool { return m.Route != unrouted }

// Match returns the checks to charge for a request, each a copy of caller with its route's fields.
//
// There is nearly always one. But the app behind the gateway may decode or clean a path in its own
// way, so a path such as /static/../export is matched in every way that an app might read it, and the
// result charges every counter that any of those readings would. A match for a stream or for MCP comes
// last. The error says why the path, or a field, cannot be judged.
func (t *Table) Match(request Request, caller subjects.Check) ([]Match, error) {
	return t.MatchInto(nil, request, caller)
}

// MatchInto is [Table.Match] for a caller that has memory to spare for the matches.
func (t *Table) MatchInto(spare []Match, request Request, caller subjects.Check) ([]Match, error) {
	methods := methodsOf(request)
	if len(methods) == 1 && isPreflight(request, &caller) {
		caller.Resource, caller.Operation = PreflightResource, "read"
		return []Match{{unrouted, caller}}, nil
	}
	paths, err := readings(request.Target)
	if err != nil {
		return nil, err
	}
	host := hostOf(request)
	matches := spare[:0]
	for _, method := range methods {
		routes := t.forOthers
		if method == http.MethodGet || method == http.MethodHead {
			routes = t.forGet
		}
		for _, route := range routes.fits(method, host, paths) {
			match := Match{route, describe(caller, route, method)}
			if err := match.fill(request, routes.fitting(route, method, host, paths)); err != nil {
				return nil, err
			}
			matches = append(matches, match)
		}
	}
	if len(matches) == 1 {
		return matches, nil
	}
	return t.withoutCovered(matches)
}

func hostOf(request Request) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: request.Host}).Hostname()), ".")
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
