package gateway

import (
	"net/http"
	"slices"
	"time"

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
	request := route.Request{Method: r.Method, Host: r.Host, Target: upstream.WrittenPath(r.URL), Header: r.Header, HasBody: r.ContentLength != 0}
	match, ok := a.match(request, a.rules.addresses.Client(r))
	if !ok {
		return
	}
	switch {
	case match.Route.MCP:
		a.serveMCP(match)
	case r.ContentLength != 0 && a.rules.routes.HasMCP():
		a.serveBesideMCP(match)
	default:
		a.servePlain(match)
	}
}

func (a *admission) servePlain(match route.Match) {
	if (!match.Route.Stream || a.takeLease(match.Check)) && a.charge(match.Check) {
		a.forward(nil)
	}
}

// forwarding says what the app is told of the request's way to it.
func (a *admission) forwarding() upstream.Options {
	return upstream.Options{FromProxy: a.rules.trusts(listen.Peer(a.r.RemoteAddr)), AddressHeader: a.rules.policy.Gateway.AddressHeader}
}

// forward passes an admitted request on. If edit is set, it may change the app's response.
func (a *admission) forward(edit func(*http.Response) error) {
	a.count(admin.OutcomeOf(&a.shown))
	options := a.forwarding()
	options.Lease, options.BodyInMemory = a.lease, a.bodyInMemory
	options.Respond = func(response *http.Response) error {
		httpcall.SetTighterHeaders(response.Header, &a.shown)
		a.exposeHeaders(response.Header)
		if edit == nil {
			return nil
		}
		return edit(response)
	}
	options.Undelivered = func(status int, detail string) {
		httpcall.SetHeaders(a.w.Header(), &a.shown)
		a.allowOrigin(a.w.Header())
		httpcall.Problem(a.w, status, detail)
	}
	request := a.reportingLoad(&options)
	a.upstream.Forward(a.w, request, options)
}

// reportingLoad makes an exchange report how the app answers, if the policy asks for that. It returns the
// request to pass on.
func (a *admission) reportingLoad(options *upstream.Options) *http.Request {
	service := a.rules.policy.Gateway.ReportLoad
	// What bypasses the rules, such as a health check, cannot be limited, and would make the app look faster.
	if service == "" || a.shown.Bypass != "" || a.lease != nil {
		return a.r
	}
	timed, request := httpcall.StartTiming(a.r, func(took time.Duration, failed bool) { a.rules.client.ReportCall(service, took, failed) })
	respond, undelivered := options.Respond, options.Undelivered
	options.Respond = func(response *http.Response) error {
		timed.End(response.StatusCode)
		return respond(response)
	}
	options.Undelivered = func(status int, detail string) {
		timed.End(status)
		undelivered(status, detail)
	}
	return request
}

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
