package upstream

import (
	"errors"
	"net/http"
	"net/http/httputil"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// exchange is one request on its way to the app, and the response on its way back.
type exchange struct {
	Options
	upstream *Upstream
	writer   http.ResponseWriter
	request  *http.Request
	// upload is nil unless a body is on its way from the client.
	upload *upload
	// relayed says that a relay has taken over the connections and the lease.
	relayed bool
}

func (e *exchange) rewrite(r *httputil.ProxyRequest) {
	target := e.upstream.url
	// The path and the query stay as the client wrote them. So does the Host header, unless the app is
	// reached over TLS, where it has to be the name in the certificate.
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = target.Scheme, target.Host, r.In.URL.RawQuery
	if target.Scheme == "https" {
		r.Out.Host = ""
	}
	e.dropForwardingAliases(r.Out.Header)
	if e.FromProxy {
		r.Out.Header["X-Forwarded-For"] = r.In.Header["X-Forwarded-For"]
	} else {
		r.Out.Header.Del(e.AddressHeader)
	}
	r.SetXForwarded()
	for _, name := range [...]string{"Forwarded", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if given := r.In.Header[name]; e.FromProxy && given != nil {
			r.Out.Header[name] = given
		}
	}
	// After an upgrade to any other protocol, such as h2c, a client could send requests that nobody counts.
	if !IsWebSocket(r.In) {
		r.Out.Header.Del("Upgrade")
		r.Out.Header.Del("Connection")
	}
}

// dropForwardingAliases removes headers such as X_Forwarded_For. WSGI and PHP take "_" for "-", so with
// one of those a client could choose the address that the app sees.
func (e *exchange) dropForwardingAliases(header http.Header) {
	for name := range header {
		if !strings.Contains(name, "_") || strings.EqualFold(name, e.AddressHeader) {
			continue
		}
		meant := http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))
		if strings.HasPrefix(meant, "X-Forwarded-") || strings.EqualFold(meant, e.AddressHeader) {
			delete(header, name)
		}
	}
}

// CheckSendable returns an error for a request that net/http accepts from a client but will not send on
// as it came. Passing it to [Upstream.Forward] would count the client's mistake as a failure of the app,
// or give the app another request than the one that was judged.
func CheckSendable(r *http.Request) error {
	if r.URL.Opaque != "" {
		return errors.New("the path must start with a slash")
	}
	// A proxy drops the headers that Connection names, so the app would not see the token that was charged.
	if httpguts.HeaderValuesContainsToken(r.Header["Connection"], "Authorization") {
		return errors.New("the header Connection must not name Authorization")
	}
	if strings.ContainsFunc(r.Header.Get("Upgrade"), func(c rune) bool { return c < ' ' || c > '~' }) {
		return errors.New("the header Upgrade must be printable ASCII")
	}
	for name := range r.Trailer {
		if !httpguts.ValidHeaderFieldName(name) {
			return errors.New("the header Trailer must list names of headers")
		}
	}
	return nil
}

// IsWebSocket says whether a request asks to open a WebSocket.
func IsWebSocket(r *http.Request) bool {
	return r.Method == http.MethodGet && strings.EqualFold(r.Header.Get("Upgrade"), "websocket")
}

// mayBeRelayed says whether the request looks like one for a long response that a relay can carry.
func (e *exchange) mayBeRelayed() bool {
	r := e.request
	isPlainGet := r.Method == http.MethodGet && r.ContentLength == 0 && r.ProtoMajor == 1 && r.ProtoMinor == 1
	return isPlainGet && (e.Lease != nil || IsWebSocket(r) || r.Header.Get("Accept") == "text/event-stream")
}

// errRelayed tells the ReverseProxy that it has nothing more to do.
var errRelayed = errors.New("a relay has taken over")

func (e *exchange) respond(response *http.Response) error {
	if e.upstream.outage.Load() != nil {
		e.upstream.outage.Store(nil)
	}
	switched := response.StatusCode == http.StatusSwitchingProtocols
	if switched && (!IsWebSocket(e.request) || !strings.EqualFold(response.Header.Get("Upgrade"), "websocket")) {
		return errors.New("it switched to a protocol that was not asked for")
	}
	if err := e.Respond(response); err != nil {
		return err
	}
	e.upload.closeAfterResponseIfUnfinished(e.writer.Header())
	e.writer.Header()["Content-Type"] = nil // This stops net/http from guessing a type that the app did not give.
	body, dedicated := response.Body.(*dedicatedBody)
	if !dedicated || (!switched && response.ContentLength >= 0) {
		return nil
	}
	if err := e.startRelay(response, body); err != nil {
		return err
	}
	return errRelayed
}

func (e *exchange) fail(_ http.ResponseWriter, r *http.Request, err error) {
	e.upload.closeAfterResponseIfUnfinished(e.writer.Header())
	switch {
	case errors.Is(err, errRelayed):
	case e.Lease != nil && e.Lease.Context().Err() != nil:
		e.Undelivered(http.StatusServiceUnavailable, "the stream lost its lease before the app answered")
	case errors.Is(err, errUpload), r.Context().Err() != nil:
		// The fault is the client's, so it says nothing about the app's health.
		e.Undelivered(WhyUnreadable(r))
	default:
		e.upstream.recordFailure(err)
		e.Undelivered(http.StatusBadGateway, "the app behind the gateway did not answer")
	}
}

func (e *exchange) releaseUnlessRelayed() {
	if !e.relayed {
		e.Lease.Release()
	}
	e.upstream.streams.Add(-1)
}
