package httplimit

import (
	"cmp"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/weir/weir/subjects"
)

// describe makes the check for a request: what Identify says, with defaults for what it leaves empty.
// If defaultResource is empty too, the caller must set the resource.
func (l *Limiter) describe(r *http.Request, defaultResource, defaultOperation string) subjects.Check {
	var check subjects.Check
	if !l.exempt(r) {
		if l.cfg.Identify != nil {
			check = l.cfg.Identify(r)
		}
		if check.IP == "" {
			check.IP = l.addresses.Client(r)
		}
	}
	check.Resource = cmp.Or(check.Resource, defaultResource)
	check.Operation = cmp.Or(check.Operation, defaultOperation)
	check.Service = cmp.Or(check.Service, l.cfg.Service)
	check.Headers = true
	return check
}

// exempt says whether the request's path is one that is never checked. It accepts only a path's
// plain spelling, because routers differ on where /static/../api and /static%2Fapi lead.
func (l *Limiter) exempt(r *http.Request) bool {
	listed := slices.ContainsFunc(l.cfg.Exempt, func(exempt string) bool {
		written := cmp.Or(r.URL.RawPath, r.URL.EscapedPath())
		return written == exempt || (strings.HasSuffix(exempt, "/") && strings.HasPrefix(written, exempt))
	})
	return listed && path.Clean(r.URL.Path) == strings.TrimSuffix(r.URL.Path, "/")
}

// routeResource names a request by the pattern of its route. The path itself is never used, because
// it could carry personal data into the audit log.
func (l *Limiter) routeResource(r *http.Request, next http.Handler) string {
	pattern, known := findPattern(r, next)
	resource := cmp.Or(pattern, "http")
	if !known && !l.exempt(r) {
		l.warnOfUnknownRoute.Do(func() {
			l.cfg.Logger.WarnContext(r.Context(), "httplimit cannot see a request's route, so no rule for a single route applies to it: "+
				"wrap the ServeMux directly, inside any other middleware, or set Resource in Identify", "resource", resource)
		})
	}
	return resource
}

// findPattern follows a request through next and every ServeMux that is mounted in it. The route is
// not known if that ends at a handler which serves a whole subtree, since it may be another router.
func findPattern(r *http.Request, next http.Handler) (pattern string, known bool) {
	pattern = r.Pattern
	if r.Method == http.MethodConnect {
		// For a CONNECT that it would redirect, a ServeMux gives the path in place of a pattern.
		return pattern, true
	}
	for {
		mux, isMux := next.(*http.ServeMux)
		if !isMux {
			servesSubtree := pattern == "" || strings.HasSuffix(pattern, "/") || strings.HasSuffix(pattern, "...}")
			return pattern, !servesSubtree
		}
		handler, matched := mux.Handler(r)
		if matched == "" { // The mux will answer 404 or 405.
			return pattern, true
		}
		next, pattern = handler, matched
	}
}
