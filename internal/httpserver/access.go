package httpserver

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// HasToken says whether a request gives the token, as a bearer token or as a basic password.
func HasToken(r *http.Request, token string) bool {
	// Digests are compared, so that the time taken does not tell the token's length either.
	presented, wanted := sha256.Sum256([]byte(presentedToken(r))), sha256.Sum256([]byte(token))
	return subtle.ConstantTimeCompare(presented[:], wanted[:]) == 1
}

func presentedToken(r *http.Request) string {
	if _, password, ok := r.BasicAuth(); ok {
		return strings.TrimSpace(password)
	}
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}

// NamesLoopback says whether a Host header names this machine. Listening on loopback is not enough
// to keep web pages out: any site can point a name of its own at 127.0.0.1, and then read what is
// served there as its own origin.
func NamesLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.IsLoopback()
	}
	// Nobody can register these names. The last is how a container reaches its host's loopback.
	host = strings.ToLower(strings.TrimSuffix(host, "."))
	return host == "localhost" || strings.HasSuffix(host, ".localhost") || host == "host.docker.internal"
}

// proxyHeaders are those by which a proxy or a tunnel says that it passes on another's request.
var proxyHeaders = []string{"X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "Forwarded", "X-Real-Ip", "Cf-Connecting-Ip", "Via"}

// IsLocal says whether a request to a loopback port is this machine's own. It is not if a web page made it
// under a name of its own, or a proxy passed it on.
func IsLocal(r *http.Request) bool {
	return NamesLoopback(r.Host) && !slices.ContainsFunc(proxyHeaders, func(name string) bool { return len(r.Header[name]) > 0 })
}

// LocalOnly refuses the requests that [IsLocal] does not accept.
func LocalOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !IsLocal(r) {
			http.Error(w, "On a loopback address, this answers only as localhost, and not through a proxy.", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}
