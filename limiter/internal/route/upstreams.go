package route

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/internal/policy"
)

// upstreams holds only the routes that name an app, so that a narrower route which names none changes nothing.
type upstreams struct{ forGet, forOthers *index }

// newUpstreams returns nil if no route names an app.
func newUpstreams(routes []*policy.Route) *upstreams {
	routes = slices.DeleteFunc(slices.Clone(routes), func(route *policy.Route) bool { return route.Upstream == "" })
	if len(routes) == 0 {
		return nil
	}
	return &upstreams{newIndex(routes), newIndex(slices.DeleteFunc(routes, func(route *policy.Route) bool { return route.OnlyGet }))}
}

func (u *upstreams) find(method, host, path string) string {
	routes := u.forOthers
	if method == http.MethodGet || method == http.MethodHead {
		routes = u.forGet
	}
	return routes.asWritten.find(method, host, path, false).route.Upstream
}

// UpstreamOf returns the upstream of the most specific route that has one and fits the path as it is written.
// It is empty if there is none.
func (t *Table) UpstreamOf(request Request) string {
	if t.upstreams == nil {
		return ""
	}
	path, err := pathOf(request.Target)
	if err != nil {
		return ""
	}
	method := strings.ToUpper(request.Method)
	// A CORS preflight goes to the app that would get the request which it asks about.
	if asked := request.Header.Get("Access-Control-Request-Method"); method == http.MethodOptions && asked != "" && !request.HasBody {
		method = asked
	}
	return t.upstreams.find(method, hostOf(request), path)
}

// MCPRoutes yields each MCP route with the upstream that its requests go to. After them all come the routes without
// a host again, with the upstream that they lead to on each host that has its own.
func (t *Table) MCPRoutes(yield func(route *policy.Route, upstream string) bool) {
	var hosts []string
	var onEveryHost []*policy.Route
	for i := range t.policy.Gateway.Routes {
		route := &t.policy.Gateway.Routes[i]
		host, _ := hostAndPath(route)
		if host != "" && route.Upstream != "" {
			hosts = append(hosts, host)
		}
		if route.MCP && host == "" && route.Upstream == "" {
			onEveryHost = append(onEveryHost, route)
		}
		if route.MCP && !yield(route, cmp.Or(route.Upstream, t.upstreamOn(host, route))) {
			return
		}
	}
	for _, route := range onEveryHost {
		for _, host := range hosts {
			if !yield(route, t.upstreamOn(host, route)) {
				return
			}
		}
	}
}

func (t *Table) upstreamOn(host string, route *policy.Route) string {
	_, path := hostAndPath(route)
	return t.UpstreamOf(Request{Method: http.MethodPost, Host: host, Target: path})
}

func hostAndPath(route *policy.Route) (host, path string) {
	_, rest := route.Method()
	host, path, _ = strings.Cut(rest, "/")
	return host, "/" + strings.TrimSuffix(path, "{$}")
}

// Climbs says whether an app might find a ".." in a request's path, and so leave the path that its upstream has.
func Climbs(target string) bool {
	paths, err := readings(target)
	return err != nil || slices.ContainsFunc(paths, func(path string) bool { return strings.Contains(path+"/", "/../") })
}
