package dashboard

import (
	"net/http"

	"github.com/weir/weir/internal/httpserver"
)

// contentPolicy lets the page load only its own files. Trusted types make the browser refuse to parse
// any string as markup, whatever the scripts do.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

const (
	offMessage = `The dashboard is off, because --http is not a loopback address and no token is set.

Start weir serve with --dashboard-token TOKEN, or set WEIR_DASHBOARD_TOKEN.
This makes a good one: openssl rand -hex 24

/health, /ready and /metrics need no token.`
	tokenMessage = `The dashboard needs the value of --dashboard-token.

In a browser, give it as the password, with any user name.
From a program, send the header "Authorization: Bearer TOKEN".`
	hostMessage = `Without a token, the dashboard answers only as localhost or a loopback address, and not through a proxy.

To reach it in another way, start weir serve with --dashboard-token TOKEN.`
)

// access decides who sees the dashboard.
type access struct {
	token    string
	loopback bool
}

func (a access) off() bool { return a.token == "" && !a.loopback }

func (a access) guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header := w.Header()
		header.Set("Content-Security-Policy", contentPolicy)
		header.Set("X-Content-Type-Options", "nosniff")
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
		header.Set("Cache-Control", "no-store")
		switch {
		case a.off():
			http.Error(w, offMessage, http.StatusForbidden)
		case a.token == "" && !httpserver.IsLocal(r):
			http.Error(w, hostMessage, http.StatusForbidden)
		case a.token != "" && !httpserver.HasToken(r, a.token):
			header.Set("WWW-Authenticate", `Basic realm="Weir: the password is the dashboard token", charset="UTF-8"`)
			http.Error(w, tokenMessage, http.StatusUnauthorized)
		default:
			next.ServeHTTP(w, r)
		}
	})
}
