// Package upstream passes admitted requests to the app behind the proxy, and its responses back.
package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/secreturl"
	"github.com/weir/weir/limiter/client"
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

// Upstream is the app behind the proxy.
type Upstream struct {
	url       *url.URL
	transport *http.Transport
	log       *zap.Logger
	errorLog  *log.Logger
	warn      rate.Sometimes

	// running counts the requests and streams that may still hold a lease.
	running  sync.WaitGroup
	streams  atomic.Int64
	failures atomic.Int64
	outage   atomic.Pointer[outage]
}

type outage struct {
	since time.Time
	cause error
}

// New checks the app's URL. An address without a scheme is taken for http.
func New(address string, logger *zap.Logger) (*Upstream, error) {
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	target, err := url.Parse(strings.TrimSpace(address))
	switch {
	case err != nil || (target.Scheme != "http" && target.Scheme != "https") || target.Host == "":
		return nil, errors.New("must be a URL such as http://127.0.0.1:3000")
	case target.User != nil || strings.Trim(target.Path, "/") != "" || target.RawQuery != "":
		return nil, errors.New("must have only a scheme, a host and a port, since each request keeps its own path")
	}
	errorLog, _ := zap.NewStdLogAt(logger, zap.DebugLevel) // It fails only for an unknown level.
	return &Upstream{
		url: &url.URL{Scheme: target.Scheme, Host: target.Host}, log: logger, errorLog: errorLog,
		warn: rate.Sometimes{Interval: 10 * time.Second},
		transport: &http.Transport{
			DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext, TLSHandshakeTimeout: dialTimeout,
			TLSClientConfig: &tls.Config{}, MaxIdleConnsPerHost: maxIdleConnections, IdleConnTimeout: idleFor,
			ExpectContinueTimeout: time.Second, DisableCompression: true, MaxResponseHeaderBytes: maxResponseHeaderBytes,
		},
	}, nil
}

// Options says how one request is passed on.
type Options struct {
	// FromProxy says that the request came through a trusted proxy, whose forwarding headers are kept.
	// Anyone else's are replaced, and their AddressHeader is removed.
	FromProxy     bool
	AddressHeader string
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
	proxy := httputil.ReverseProxy{
		Rewrite: e.rewrite, ModifyResponse: e.respond, ErrorHandler: e.fail,
		Transport: u.transport, BufferPool: buffers, FlushInterval: flushEvery, ErrorLog: u.errorLog,
	}
	if r.ContentLength != 0 && !e.BodyInMemory {
		e.upload = newUpload(w, r.Body)
		r = r.WithContext(r.Context()) // This makes a copy, since net/http still needs the body that it made.
		r.Body = e.upload
	}
	proxy.ServeHTTP(w, r)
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
	return u.transport.RoundTrip(out)
}

// Close waits until every lease has been released. End the requests' contexts first.
func (u *Upstream) Close() {
	u.running.Wait()
	u.transport.CloseIdleConnections()
}

// Status says how the app has been answering.
func (u *Upstream) Status() admin.Upstream {
	status := admin.Upstream{URL: u.url.String(), Up: true, Failures: u.failures.Load(), Streams: u.streams.Load()}
	if current := u.outage.Load(); current != nil {
		status.Up, status.Since, status.Error = false, current.since.UTC(), current.cause.Error()
	}
	return status
}

func (u *Upstream) recordFailure(err error) {
	latest := &outage{since: time.Now(), cause: secreturl.Cause(err)}
	if earlier := u.outage.Load(); earlier != nil {
		latest.since = earlier.since
	}
	u.outage.Store(latest)
	u.failures.Add(1)
	u.warn.Do(func() {
		u.log.Warn("the upstream does not answer", zap.Stringer("upstream", u.url), zap.Error(latest.cause))
	})
}

// bufferPool lends the buffers that bodies are copied through.
type bufferPool struct{ pool sync.Pool }

const bufferBytes = 16 << 10

var buffers = &bufferPool{pool: sync.Pool{New: func() any { return new([bufferBytes]byte) }}}

func (b *bufferPool) Get() []byte       { return b.pool.Get().(*[bufferBytes]byte)[:] }
func (b *bufferPool) Put(buffer []byte) { b.pool.Put((*[bufferBytes]byte)(buffer)) }
