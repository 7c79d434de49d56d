package gateway

import (
	"net/http"
	"slices"
)

const exposedHeaders = "Retry-After, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, X-RateLimit-Resource, RateLimit, RateLimit-Policy"

// allowOrigin lets a page of one of the policy's cors_origins read an answer of the gateway's own.
// Without it, a browser shows the page a refusal as a network error.
func (a *admission) allowOrigin(header http.Header) {
	origins, origin := a.rules.policy.Gateway.CORSOrigins, a.r.Header.Get("Origin")
	if len(origins) == 0 {
		return
	}
	header.Add("Vary", "Origin")
	switch {
	case slices.Contains(origins, origin) && origin != "*":
		header.Set("Access-Control-Allow-Origin", origin)
		header.Set("Access-Control-Allow-Credentials", "true")
	case slices.Contains(origins, "*"):
		header.Set("Access-Control-Allow-Origin", "*")
	}
	a.exposeHeaders(header)
}

// exposeHeaders lets such a page read the rate-limit headers. On the app's own responses this is all
// that the gateway adds: whether the page may read those is for the app to say.
func (a *admission) exposeHeaders(header http.Header) {
	origins, origin := a.rules.policy.Gateway.CORSOrigins, a.r.Header.Get("Origin")
	if origin != "" && (slices.Contains(origins, origin) || slices.Contains(origins, "*")) {
		header.Add("Access-Control-Expose-Headers", exposedHeaders)
	}
}
