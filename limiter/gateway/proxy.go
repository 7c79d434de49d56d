package gateway

import (
	"net/http"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/gateway/internal/listen"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/route"
)

// serveProxy charges a request, and passes it to the app if it is allowed.
func (g *gateway) serveProxy(w http.ResponseWriter, r *http.Request) {
	a := g.newAdmission(w, r, admin.Proxy)
	if r.Method == http.MethodConnect {
		a.reject(http.StatusMethodNotAllowed, "this is a reverse proxy, and does not serve CONNECT")
		return
	}
	if err := upstream.CheckSendable(r); err != nil {
		a.reject(http.StatusBadRequest, err.Error())
		return
	}
	// The path is judged in the very form in which the app will get it.
	request := route.Request{Method: r.Method, Host: r.Host, Target: r.URL.RequestURI(), Header: r.Header, HasBody: r.ContentLength != 0}
	match, ok := a.match(request, a.rules.addresses.Client(r))
	if !ok {
		return
	}
	if match.Route.MCP {
		a.serveMCP(match)
		return
	}
	if match.Route.Stream && !a.takeLease(match.Check) {
		return
	}
	if !a.charge(match.Check) {
		return
	}
	a.forward(nil)
}

// forward passes an admitted request on. If edit is set, it may change the app's response.
func (a *admission) forward(edit func(*http.Response) error) {
	a.count(admin.OutcomeOf(&a.shown))
	options := upstream.Options{
		FromProxy: a.rules.trusts(listen.Peer(a.r.RemoteAddr)), AddressHeader: a.rules.policy.Gateway.AddressHeader,
		Lease: a.lease, BodyInMemory: a.bodyInMemory,
		Respond: func(response *http.Response) error {
			httpcall.SetHeaders(response.Header, &a.shown)
			a.exposeHeaders(response.Header)
			if edit == nil {
				return nil
			}
			return edit(response)
		},
		Undelivered: func(status int, detail string) {
			httpcall.SetHeaders(a.w.Header(), &a.shown)
			a.allowOrigin(a.w.Header())
			httpcall.Problem(a.w, status, detail)
		},
	}
	request := a.reportingLoad(&options)
	a.upstream.Forward(a.w, request, options)
}
