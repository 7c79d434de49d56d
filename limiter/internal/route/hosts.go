package route

import (
	"reflect"
	"strings"

	"github.com/weir/weir/internal/policy"
)

// To net/http, any pattern with a host hides every pattern without one. But the client chooses the host, so that
// would be a way round a route such as "POST /login". This file lets such a route hold on every host.

// findOnHost returns the most specific entry for a path. If one entry names the host, another does not, and neither
// is the more specific, it returns both. Otherwise the second is nil.
func (p *patterns) findOnHost(method, host, path string, lowerCase bool) (found, also *entry) {
	hosted := p.find(method, host, path, lowerCase)
	if hosted.host == "" {
		return hosted, nil
	}
	general := p.find(method, "", path, lowerCase)
	app, named := p.hostApps[hosted.host], general.route.Upstream
	switch {
	case general.route == unrouted, app != "" && named != "" && named != app: // The latter describes another app.
		return hosted, nil
	case hosted.onlyUpstream:
		return general, nil
	case hosted.methodWithin(general) && hosted.pathWithin(general):
		return hosted, nil
	case general.methodWithin(hosted) && general.pathWithin(hosted) && !hosted.pathWithin(general):
		return general, nil
	}
	return hosted, general
}

// methodWithin says whether other fits every method that e does. Both must fit one request.
func (e *entry) methodWithin(other *entry) bool {
	return other.method == "" || e.method == other.method || e.method == "HEAD"
}

// pathWithin says whether other fits every path that e does. Both must fit one request, so their names agree.
func (e *entry) pathWithin(other *entry) bool {
	if e.depth < other.depth || (e.subtree && !other.subtree) {
		return false
	}
	for i, isName := range other.names {
		if isName && !e.names[i] {
			return false
		}
	}
	return true
}

// namesIn says of each segment of a pattern's path whether it is fixed, rather than a wildcard or an open end.
func namesIn(path string) (names []bool) {
	for segment := range strings.SplitSeq(path, "/") {
		names = append(names, segment == "{$}" || (segment != "" && segment[0] != '{'))
	}
	return names
}

// saysOnlyUpstream is true of a route that says where a request goes, and nothing of how it is charged.
func saysOnlyUpstream(route *policy.Route) bool {
	return route.Upstream != "" && reflect.DeepEqual(route, &policy.Route{Path: route.Path, Upstream: route.Upstream, OnlyGet: route.OnlyGet})
}
