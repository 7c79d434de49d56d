package gateway

import (
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/gateway/internal/listen"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/route"
)

// serveProxy charges a request, and passes it to its app if it is allowed.
func (g *gateway) serveProxy(w http.ResponseWriter, r *http.Request) {
	a := g.newAdmission(w, r, admin.Proxy)
	defer a.releasePlaces()
	// The path is judged in the very form in which the app will get it.
	request := route.Request{Method: r.Method, Host: r.Host, Target: upstream.WrittenPath(r.URL), Header: r.Header, HasBody: r.ContentLength != 0, Proxied: true}
	a.upstream = a.rules.apps.byAddress[a.rules.routes.UpstreamOf(request)]
	if !a.isSendable(request) {
		return
	}
	address := a.rules.addresses.Client(r)
	var body *heldBody
	if a.rules.routes.HasFields() {
		request.Target += "?" + r.URL.RawQuery
		if request.HasBody {
			body = a.holdBody(address)
			defer body.release()
			request.Body = func() ([]byte, error) { return a.readForFields(body) }
		}
	}
	match, ok := a.match(request, address)
	if !ok {
		return
	}
	if body != nil && body.whole {
		a.passOn(body, body.data)
	}
	switch {
	case match.Route.Usage:
		a.serveUsage()
	case a.upstream == nil:
		a.reject(http.StatusNotFound, "no route with an upstream fits this request")
	case match.Route.IsLLM():
		a.serveLLM(match)
	case match.Route.MCP:
		a.serveMCP(match)
	case r.ContentLength != 0 && a.rules.apps.mcpRoutes[a.upstream.Origin()] != nil:
		a.serveBesideMCP(match)
	default:
		a.servePlain(match)
	}
}

// isSendable rejects a request that must not be passed on, whatever the rules say.
func (a *admission) isSendable(request route.Request) bool {
	switch err := upstream.CheckSendable(a.r); {
	case a.r.Method == http.MethodConnect:
		return a.reject(http.StatusMethodNotAllowed, "this is a reverse proxy, and does not serve CONNECT")
	case err != nil:
		return a.reject(http.StatusBadRequest, err.Error())
	case a.pool.HasLooped(a.r):
		a.warnings.warn("an upstream leads back to this proxy")
		return a.reject(http.StatusLoopDetected, "the upstream leads back to Weir's own proxy")
	case a.upstream != nil && a.upstream.HasPath() && route.Climbs(request.Target):
		return a.reject(http.StatusBadRequest, `write the path without ".."`)
	}
	return true
}

// maxFieldsBodyBytes bounds a body that a route's fields are read from.
const maxFieldsBodyBytes = 4 << 20

func (a *admission) readForFields(body *heldBody) ([]byte, error) {
	if !a.readWhole(body, maxFieldsBodyBytes) {
		return nil, errors.New("cannot be read")
	}
	return body.data, nil
}

func (a *admission) servePlain(match route.Match) {
	if a.takeLeaseFor(match) && a.chargeMatch(match) {
		a.forwardInPlace(nil, false)
	}
}

// forwarding says what the app is told of the request's way to it.
func (a *admission) forwarding() upstream.Options {
	return upstream.Options{FromProxy: a.rules.trusts(listen.Peer(a.r.RemoteAddr)), AddressHeader: a.rules.policy.Gateway.AddressHeader, Key: a.caller.key}
}

// forward passes an admitted request on. If edit is set, it may change the app's response.
func (a *admission) forward(edit func(*http.Response) error) {
	if !a.vetKey() {
		return
	}
	a.count(admin.OutcomeOf(&a.shown))
	options, deadline := a.forwarding(), a.grpcDeadline()
	options.Lease, options.BodyInMemory = a.lease, a.bodyInMemory
	options.Respond = func(response *http.Response) error {
		a.settleCountBy(response, deadline)
		a.releasePlacesAtEnd(response)
		httpcall.SetTighterHeaders(a.w.Header(), response.Header, &a.shown)
		a.exposeHeaders(response.Header)
		if edit == nil {
			return nil
		}
		return edit(response)
	}
	options.Undelivered = func(status int, detail string) {
		if status >= http.StatusInternalServerError && !deadline.hasPassed() { // Otherwise the client left first, and the app may have acted.
			a.settleCount(unanswered)
		}
		httpcall.SetHeaders(a.w.Header(), &a.shown)
		a.allowOrigin(a.w.Header())
		a.writeProblem(status, detail)
	}
	request := a.reportingLoad(&options)
	a.upstream.Forward(a.writerForApp(), request, options)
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
