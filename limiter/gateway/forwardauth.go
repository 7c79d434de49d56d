package gateway

import (
	"bytes"
	"cmp"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/httpserver"
	"github.com/weir/weir/limiter/gateway/internal/listen"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/route"
)

// serveForwardAuth charges the request that another proxy describes, and tells it whether to pass it on.
// It sees neither that request's body nor its end, so a stream or an MCP message counts as one request.
func (g *gateway) serveForwardAuth(w http.ResponseWriter, r *http.Request) {
	a := g.newAdmission(w, r, admin.ForwardAuth)
	if peer := listen.Peer(r.RemoteAddr); !a.rules.trusts(peer) && (!peer.IsLoopback() || mayBeFromWebPage(r)) {
		a.reject(http.StatusForbidden, peer.String()+" may not ask; add it to gateway.trusted_proxies in the policy")
		return
	}
	request, err := describedRequest(r.Header)
	if err != nil {
		a.reject(http.StatusBadRequest, err.Error())
		return
	}
	match, ok := a.match(request, a.rules.addresses.Forwarded(r))
	if !ok || !a.charge(match.Check) {
		return
	}
	a.count(admin.OutcomeOf(&a.shown))
	httpcall.SetHeaders(w.Header(), &a.shown)
	upstream.SetOwner(w.Header(), a.caller.key)
	a.exposeHeaders(w.Header())
}

// mayBeFromWebPage says whether a request from loopback may be that of a site which has pointed its own name
// at this machine. Such a page has to name this port. Proxies use a name other than localhost in two ways:
// Caddy passes on its client's Host, and nginx sends the name of an upstream block.
func mayBeFromWebPage(r *http.Request) bool {
	if httpserver.NamesLoopback(r.Host) {
		return false
	}
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if local != nil && cmp.Or((&url.URL{Host: r.Host}).Port(), "80") == strconv.Itoa(local.Port) {
		return true
	}
	return strings.Contains(r.Host, ".") && r.Host != r.Header.Get("X-Forwarded-Host")
}

// describedRequest reads the request that a proxy asks about. A proxy sets one pair of headers and passes on
// the other if its client sent that, so two pairs that differ are an error.
func describedRequest(header http.Header) (route.Request, error) {
	for name := range header {
		// A proxy replaces a client's Weir-Tenant with Weir's, but would pass Weir_Tenant on, which some apps read alike.
		if upstream.IsOwnerHeader(name) && !strings.Contains(name, "-") {
			return route.Request{}, errors.New("the header " + name + " is Weir's to set")
		}
	}
	var described []route.Request
	if methods, targets := header["X-Forwarded-Method"], header["X-Forwarded-Uri"]; len(methods) == 1 && len(targets) == 1 {
		described = append(described, route.Request{Method: methods[0], Host: header.Get("X-Forwarded-Host"), Target: targets[0], Header: header})
	}
	if methods, urls := header["X-Original-Method"], header["X-Original-Url"]; len(methods) == 1 && len(urls) == 1 {
		// The URL is cut by hand, because its path must stay as it was written.
		host, path, _ := strings.Cut(urls[0], "/")
		if strings.HasSuffix(host, ":") {
			host, path, _ = strings.Cut(strings.TrimPrefix(path, "/"), "/")
		}
		described = append(described, route.Request{Method: methods[0], Host: host, Target: "/" + path, Header: header})
	}
	if len(described) == 0 {
		return route.Request{}, errors.New("the proxy must set X-Forwarded-Method and X-Forwarded-Uri, or X-Original-Method and X-Original-URL, once each")
	}
	if first, last := described[0], described[len(described)-1]; first.Method != last.Method || first.Target != last.Target || first.Host != last.Host {
		return route.Request{}, errors.New("the X-Forwarded- and X-Original- headers describe different requests")
	}
	return described[0], nil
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
