package gateway

import (
	"bytes"
	"net/http"
	"strconv"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/gateway/internal/listen"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/route"
)

// serveForwardAuth charges the request that another proxy describes, and tells it whether to pass it on.
// It sees neither that request's body nor its end, so a stream or an MCP message counts as one request.
func (g *gateway) serveForwardAuth(w http.ResponseWriter, r *http.Request) {
	a := g.newAdmission(w, r, admin.ForwardAuth)
	if peer := listen.Peer(r.RemoteAddr); !a.rules.mayAsk(peer) {
		a.reject(http.StatusForbidden, peer.String()+" may not ask; add it to gateway.trusted_proxies in the policy")
		return
	}
	methods, targets := r.Header["X-Forwarded-Method"], r.Header["X-Forwarded-Uri"]
	if len(methods) != 1 || len(targets) != 1 {
		a.reject(http.StatusBadRequest, "the proxy must set X-Forwarded-Method and X-Forwarded-Uri, once each")
		return
	}
	request := route.Request{Method: methods[0], Host: r.Header.Get("X-Forwarded-Host"), Target: targets[0], Header: r.Header}
	match, ok := a.match(request, a.rules.addresses.Forwarded(r))
	if !ok || !a.charge(match.Check) {
		return
	}
	a.count(admin.OutcomeOf(&a.shown))
	httpcall.SetHeaders(w.Header(), &a.shown)
	a.exposeHeaders(w.Header())
}

// serveNginxAuth is forward auth for nginx's auth_request, which turns any refusal but 401 and 403 into
// a 500, and drops its body. So every refusal is a 403, with its real status and body in two headers.
func (g *gateway) serveNginxAuth(w http.ResponseWriter, r *http.Request) {
	answer := &heldAnswer{ResponseWriter: w, status: http.StatusOK}
	g.serveForwardAuth(answer, r)
	if answer.status == http.StatusOK {
		return
	}
	w.Header().Set("Weir-Status", strconv.Itoa(answer.status))
	w.Header().Set("Weir-Body", string(bytes.TrimSpace(answer.body)))
	w.WriteHeader(http.StatusForbidden)
	_, _ = w.Write(answer.body) // If nginx has gone, there is nobody to tell.
}

// heldAnswer keeps a status and a body instead of sending them.
type heldAnswer struct {
	http.ResponseWriter
	status int
	body   []byte
}

func (h *heldAnswer) WriteHeader(status int) { h.status = status }

func (h *heldAnswer) Write(data []byte) (int, error) {
	h.body = append(h.body, data...)
	return len(data), nil
}
