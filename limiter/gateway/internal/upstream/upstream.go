// Package upstream passes admitted requests to the apps behind the proxy, and their responses back.
package upstream

import (
	"cmp"
	"context"
	"net/http"
	"net/http/httputil"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

const (
	dialTimeout = 5 * time.Second
	// flushEvery is the longest that a part of a response of known length waits in a buffer. A response
	// of unknown length is flushed at once.
	flushEvery = 50 * time.Millisecond
	// idleFor is shorter than the two seconds after which some app servers close an idle connection. A
	// request that is sent just as they do so is lost.
	idleFor                = 1500 * time.Millisecond
	maxIdleConnections     = 1024
	maxResponseHeaderBytes = 1 << 20
)

// Upstream is one app behind the proxy.
type Upstream struct {
	*Pool
	address string
	// scheme, host and prefix begin the URL of each request. The socket is empty unless it is a Unix one.
	scheme, host, prefix, socket string
	// forGRPC speaks HTTP/2. It is nil for an app that has only HTTP/1.
	transport, forGRPC http.RoundTripper
	// prefersHTTP2 sends all but WebSockets through forGRPC.
	prefersHTTP2 bool

	warn rate.Sometimes
	health
}

// Origin is the same for upstreams that differ only in their path.
func (u *Upstream) Origin() string { return cmp.Or(u.socket, u.host) }

// HasPath says whether a path is put before that of each request.
func (u *Upstream) HasPath() bool { return u.prefix != "" }

// CarriesGRPC says whether the app is reached in a way that gRPC works over.
func (u *Upstream) CarriesGRPC() bool { return u.forGRPC != nil }

func (u *Upstream) transportFor(r *http.Request) http.RoundTripper {
	if u.CarriesGRPC() && (IsGRPC(r) || u.prefersHTTP2 && !IsWebSocket(r)) {
		return u.forGRPC
	}
	return u.transport
}

// Options says how one request is passed on.
type Options struct {
	// FromProxy says that the request came through a trusted proxy, whose forwarding headers are kept.
	// Anyone else's are replaced, and their AddressHeader is removed.
	FromProxy     bool
	AddressHeader string
	// Key is the request's issued key, if it has one.
	Key *subjects.Key
	// BodyInMemory says that the request's body has been read from the client already.
	BodyInMemory bool
	// Lease, if set, is released when the response has ended. Losing it ends the response.
	Lease *client.Lease
	// Respond is given the app's response before the client is.
	Respond func(*http.Response) error
	// Undelivered answers the client when there is no response to give it.
	Undelivered func(status int, detail string)
}

// Forward serves a request from the app. It returns when the response, or the WebSocket, has ended.
func (u *Upstream) Forward(w http.ResponseWriter, r *http.Request, options Options) {
	u.running.Add(1)
	defer u.running.Done()
	e := &exchange{Options: options, upstream: u, writer: w, request: r}
	defer e.end()
	if e.Lease != nil {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		defer context.AfterFunc(e.Lease.Context(), cancel)()
		e.countAsStream()
		r = r.WithContext(ctx)
	}
	e.proxy = httputil.ReverseProxy{
		Rewrite: e.rewrite, ModifyResponse: e.respond, ErrorHandler: e.fail,
		Transport: u.transportFor(r), BufferPool: buffers, FlushInterval: flushEvery, ErrorLog: u.errorLog,
	}
	if IsGRPC(r) {
		e.proxy.FlushInterval = 0 // An error is a header that ends the stream, and must not be sent ahead of that end.
	}
	if r.ContentLength != 0 && !e.BodyInMemory {
		e.upload = newUpload(w, r)
		r = r.WithContext(r.Context()) // This makes a copy, since net/http still needs the body that it made.
		r.Body = e.upload
	}
	u.recordRequest()
	e.proxy.ServeHTTP(w, r)
}

// Ask sends the app a request of the gateway's own, made from a client's. Of the options it uses only those
// on forwarding headers.
func (u *Upstream) Ask(r *http.Request, options Options) (*http.Response, error) {
	out := r.Clone(r.Context())
	out.RequestURI = ""
	for _, name := range [...]string{"Forwarded", "X-Forwarded-For"} { // A ReverseProxy does this before it rewrites.
		out.Header.Del(name)
	}
	(&exchange{Options: options, upstream: u}).rewrite(&httputil.ProxyRequest{In: r, Out: out})
	return u.transportFor(r).RoundTrip(out)
}

// bufferPool lends the buffers that bodies are copied through.
type bufferPool struct{ pool sync.Pool }

const bufferBytes = 16 << 10

var buffers = &bufferPool{pool: sync.Pool{New: func() any { return new([bufferBytes]byte) }}}

func (b *bufferPool) Get() []byte       { return b.pool.Get().(*[bufferBytes]byte)[:] }
func (b *bufferPool) Put(buffer []byte) { b.pool.Put((*[bufferBytes]byte)(buffer)) }
