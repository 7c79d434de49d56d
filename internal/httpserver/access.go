package httpserver

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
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
	return strings.EqualFold(strings.TrimSuffix(host, "."), "localhost")
}
