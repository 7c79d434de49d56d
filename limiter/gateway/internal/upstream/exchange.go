package upstream

import (
	"cmp"
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// exchange is one request on its way to the app, and the response on its way back.
type exchange struct {
	Options
	proxy    httputil.ReverseProxy
	upstream *Upstream
	writer   http.ResponseWriter
	request  *http.Request
	// upload is nil unless a body is on its way from the client.
	upload *upload
	// streaming says that the exchange is counted among the open streams.
	streaming bool
}

func (e *exchange) rewrite(r *httputil.ProxyRequest) {
	target := e.upstream
	// The path and the query stay as the client wrote them. So does the Host header, unless the app is
	// reached over TLS, where it has to be the name in the certificate.
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = target.scheme, target.host, r.In.URL.RawQuery
	if path := target.prefix + WrittenPath(r.In.URL); strings.HasPrefix(path, "//") {
		r.Out.URL.RawPath = path // As Opaque, it would be sent as a host.
	} else {
		r.Out.URL.Opaque = path
	}
	if target.scheme == "https" {
		r.Out.Host = ""
	}
	r.Out.Header[loopHeader] = append(r.Out.Header[loopHeader], target.mark)
	e.dropForwardingAliases(r.Out.Header)
	SetOwner(r.Out.Header, e.Key)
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

// WrittenPath is a request's path as the app will get it, which is as the client wrote it. [url.URL.EscapedPath]
// encodes a path anew if it has a character such as "|", and so turns %2F into a slash.
func WrittenPath(target *url.URL) string {
	path := cmp.Or(target.RawPath, target.EscapedPath(), "/")
	if !strings.HasPrefix(path, "//") || path == target.EscapedPath() {
		return path
	}
	// net/http sends a path that starts so only if it is well encoded. Its segments at least are kept.
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		name, _ := url.PathUnescape(segment) // net/http has refused a malformed escape.
		segments[i] = url.PathEscape(name)
	}
	return strings.Join(segments, "/")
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
	// HTTP/2 lets through what would break the first line of a request in HTTP/1.
	if r.ProtoMajor > 1 && (strings.Contains(r.RequestURI, " ") || !httpguts.ValidHeaderFieldName(r.Method) || !httpguts.ValidHostHeader(r.Host)) {
		return errors.New("the method, the host or the path has a character that is not allowed there")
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

// IsGRPC says whether a request is a gRPC call. One of gRPC-Web is not: that is ordinary HTTP.
func IsGRPC(r *http.Request) bool {
	if r.ProtoMajor < 2 {
		return false
	}
	rest, found := strings.CutPrefix(r.Header.Get("Content-Type"), "application/grpc")
	return found && (rest == "" || rest[0] == '+' || rest[0] == ';')
}

func (e *exchange) respond(response *http.Response) error {
	e.upstream.recordAnswer(response.StatusCode)
	switched := response.StatusCode == http.StatusSwitchingProtocols
	if switched && (!IsWebSocket(e.request) || !strings.EqualFold(response.Header.Get("Upgrade"), "websocket")) {
		return errors.New("it switched to a protocol that was not asked for")
	}
	if hasArrived(response) {
		e.proxy.FlushInterval = 0 // No part of it can be kept waiting, so this spares a timer.
	}
	if err := e.Respond(response); err != nil {
		return err
	}
	e.upload.closeAfterResponseIfUnfinished(e.writer.Header())
	e.writer.Header()["Content-Type"] = nil // This stops net/http from guessing a type that the app did not give.
	if switched || strings.HasPrefix(response.Header.Get("Content-Type"), "text/event-stream") {
		e.countAsStream()
	}
	return nil
}

func (e *exchange) fail(_ http.ResponseWriter, r *http.Request, err error) {
	e.upload.closeAfterResponseIfUnfinished(e.writer.Header())
	switch {
	case e.Lease != nil && e.Lease.Context().Err() != nil:
		e.Undelivered(http.StatusServiceUnavailable, "the stream lost its lease before the app answered")
	case errors.As(err, new(*http.MaxBytesError)):
		e.Undelivered(http.StatusRequestEntityTooLarge, "the body is too large for the gateway to count")
	case errors.Is(err, errUpload), r.Context().Err() != nil:
		// The fault is the client's, so it says nothing about the app's health.
		e.Undelivered(WhyUnreadable(r))
	default:
		// On a socket, the client chose HTTP/2. An app that does not speak it is not down.
		if dial, failed := errors.AsType[*net.OpError](err); e.upstream.socket == "" || !IsGRPC(r) || (failed && dial.Op == "dial") {
			e.upstream.recordFailure(err)
		}
		e.Undelivered(http.StatusBadGateway, "the app behind the gateway did not answer")
	}
}

func (e *exchange) countAsStream() {
	if !e.streaming {
		e.streaming = true
		e.upstream.streams.Add(1)
	}
}

func (e *exchange) end() {
	if e.Lease != nil {
		e.Lease.Release()
	}
	if e.streaming {
		e.upstream.streams.Add(-1)
	}
}
