package route

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/weir/weir/internal/policy"
)

// index holds routes as the policy writes them, and in lower case for apps that ignore case.
type index struct {
	asWritten, lowerCase *patterns
	hasUpperCase         bool
}

func newIndex(routes []*policy.Route) *index {
	x := &index{asWritten: newPatterns(), lowerCase: newPatterns()}
	add := func(method, path string, route *policy.Route) {
		x.asWritten.add(method, path, route)
		x.lowerCase.add(method, strings.ToLower(path), route)
		x.hasUpperCase = x.hasUpperCase || path != strings.ToLower(path)
	}
	for _, route := range routes {
		method, path := route.Method()
		add(method, path, route)
	}
	// MCP clients are given a server's URL with and without a slash at its end, and servers take both.
	for _, route := range routes {
		if method, path := route.Method(); route.MCP {
			add(method, strings.TrimSuffix(path, "/"), route)
			add(method, strings.TrimSuffix(path, "/")+"/{$}", route)
		}
	}
	add("", "/", unrouted)
	return x
}

// fits lists the routes that any of a request's readings fits.
func (x *index) fits(method, host string, paths []string) []*policy.Route {
	var routes []*policy.Route
	for _, path := range paths {
		routes = x.asWritten.appendFits(routes, method, host, path, false)
		if x.hasUpperCase || path != strings.ToLower(path) || strings.Contains(path, "%") {
			routes = x.lowerCase.appendFits(routes, method, host, path, true)
		}
	}
	return routes
}

// fitting returns those of a request's readings that fit a route, if its fields could depend on them.
func (x *index) fitting(route *policy.Route, method, host string, paths []string) []string {
	if len(paths) == 1 || len(route.Fields) == 0 {
		return paths
	}
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		return !slices.Contains(x.fits(method, host, []string{path}), route)
	})
}

// patterns finds the most specific route for a path. It asks an [http.ServeMux], so that a route
// means just what the same pattern means in Go.
type patterns struct {
	mux *http.ServeMux
	// maxDepth is the greatest depth of any entry.
	maxDepth int
	// hostApps holds the upstream of each host that has one for all its requests.
	hostApps map[string]string
}

// entry is what the mux holds for a route. It is a handler only because the mux wants one.
type entry struct {
	http.Handler
	route *policy.Route
	// depth is the number of slashes in the pattern.
	depth int
	// subtree says that the pattern also covers whatever is beneath it.
	subtree bool
	// method and host are empty if the pattern has none.
	method, host string
	// names says which of the path's segments are fixed.
	names        []bool
	onlyUpstream bool
}

// noName is a segment that only a wildcard matches.
const noName = "\x00"

func newPatterns() *patterns {
	return &patterns{mux: http.NewServeMux(), hostApps: map[string]string{}}
}

func (p *patterns) add(method, path string, route *policy.Route) {
	subtree := strings.HasSuffix(path, "/") || strings.HasSuffix(path, "...}")
	depth := strings.Count(path, "/")
	p.maxDepth = max(p.maxDepth, depth)
	host, rest, _ := strings.Cut(path, "/")
	if host != "" && rest == "" && method == "" && !route.OnlyGet {
		p.hostApps[host] = route.Upstream
	}
	// The policy's own patterns are known to fit together. One that is made from them can clash, as
	// when two differ only in case, and then the first stays.
	_ = policy.AddPattern(p.mux, strings.TrimSpace(method+" "+path), &entry{
		route: route, depth: depth, subtree: subtree, method: method, host: host, names: namesIn(rest), onlyUpstream: saysOnlyUpstream(route),
	})
}

// appendFits adds the route that the path fits, and the one that it fits for an app that ignores a
// slash at the end. It adds no route twice.
func (p *patterns) appendFits(routes []*policy.Route, method, host, path string, lowerCase bool) []*policy.Route {
	add := func(found *entry) {
		if found != nil && !slices.Contains(routes, found.route) {
			routes = append(routes, found.route)
		}
	}
	exact, also := p.findOnHost(method, host, path, lowerCase)
	add(exact)
	add(also)
	if also != nil && also.subtree && (!exact.subtree || also.depth < exact.depth) {
		exact = also // The wider of the two decides whether the other spelling is tried.
	}
	if !exact.subtree || path == "/" {
		return routes
	}
	toggled, hadSlash := strings.CutSuffix(path, "/")
	if !hadSlash {
		toggled += "/"
	}
	// An app tries the other spelling only to find a handler of its own for it, not a more general one.
	if strings.Count(toggled, "/") > p.maxDepth {
		return routes
	}
	first, second := p.findOnHost(method, host, toggled, lowerCase)
	for _, other := range [...]*entry{first, second} {
		if other != nil && (!other.subtree || other.depth > exact.depth) {
			add(other)
		}
	}
	return routes
}

func (p *patterns) find(method, host, path string, lowerCase bool) *entry {
	handler, _ := p.mux.Handler(&http.Request{Method: method, Host: host, URL: new(literalURL(path, lowerCase))})
	if found, ok := handler.(*entry); ok {
		return found
	}
	// The mux would redirect /static to /static/. As it is written, the path fits what a name beside it fits.
	handler, _ = p.mux.Handler(&http.Request{Method: method, Host: host, URL: new(literalURL(path+noName, lowerCase))})
	if found, ok := handler.(*entry); ok {
		return found
	}
	return &entry{route: unrouted, subtree: true}
}

// literalURL writes a path so that the mux takes each segment as a name, and cleans nothing away.
func literalURL(path string, lowerCase bool) url.URL {
	if !lowerCase && !strings.Contains(path, "%") && !strings.Contains(path, "/.") && !strings.Contains(path, "//") {
		return url.URL{Path: path}
	}
	names := strings.Split(path, "/")
	escaped := make([]string, len(names))
	for i, name := range names {
		name = decode(name)
		if lowerCase {
			name = strings.ToLower(name)
		}
		if i > 0 && i < len(names)-1 {
			name = cmp.Or(name, noName)
		}
		names[i], escaped[i] = name, strings.ReplaceAll(url.PathEscape(name), ".", "%2E")
	}
	return url.URL{Path: strings.Join(names, "/"), RawPath: strings.Join(escaped, "/")}
}
