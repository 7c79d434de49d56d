package upstream

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"log"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/policy"
)

// Pool is what all the apps behind one proxy share. It outlives a reload of the policy.
type Pool struct {
	log      *zap.Logger
	errorLog *log.Logger
	// mark is what this proxy adds to the header loopHeader of each request.
	mark string

	// running counts the requests and streams that may still hold a lease.
	running                sync.WaitGroup
	streams                atomic.Int64
	failures, serverErrors atomic.Int64
}

// NewPool makes a pool with no app.
func NewPool(logger *zap.Logger) *Pool {
	errorLog, _ := zap.NewStdLogAt(logger, zap.DebugLevel) // It fails only for an unknown level.
	return &Pool{log: logger, errorLog: errorLog, mark: "weir-" + rand.Text()[:8]}
}

// Open checks an app's address, which must not be own, the one that the proxy listens on. An upstream needs no
// closing, since its idle connections soon close by themselves.
func (p *Pool) Open(ctx context.Context, address, own string) (*Upstream, error) {
	target, err := policy.ParseUpstream(address)
	if err != nil {
		return nil, err
	}
	if leadsTo(ctx, target, own) {
		return nil, errors.New("is Weir's own proxy, so every request would go round in a circle; give the address of the app")
	}
	// A name that has no form in ASCII fails when it is dialled.
	dialled, _ := httpguts.PunycodeHostPort(net.JoinHostPort(target.Hostname(), cmp.Or(target.Port(), "80")))
	transport := newTransport()
	u := &Upstream{
		Pool: p, address: target.String(), scheme: "http", host: target.Host, prefix: target.EscapedPath(),
		warn: rate.Sometimes{Interval: 10 * time.Second}, transport: &inlineTransport{general: transport, address: dialled},
	}
	switch target.Scheme {
	case "https":
		u.scheme, transport.ForceAttemptHTTP2 = "https", true
		u.transport, u.forGRPC = transport, transport
	case "h2c":
		u.forGRPC, u.prefersHTTP2 = withoutTLS(transport), true
	case "unix":
		u.host, u.prefix, u.socket = "localhost", "", target.Path
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return dialer.DialContext(ctx, "unix", target.Path)
		}
		u.forGRPC = withoutTLS(transport)
	}
	return u, nil
}

var dialer = &net.Dialer{Timeout: dialTimeout}

func newTransport() *http.Transport {
	return &http.Transport{
		DialContext: dialer.DialContext, TLSHandshakeTimeout: dialTimeout,
		TLSClientConfig: &tls.Config{}, MaxIdleConnsPerHost: maxIdleConnections, IdleConnTimeout: idleFor,
		ExpectContinueTimeout: time.Second, DisableCompression: true, MaxResponseHeaderBytes: maxResponseHeaderBytes,
	}
}

// withoutTLS returns a copy of a transport that speaks HTTP/2 in the clear.
func withoutTLS(transport *http.Transport) *http.Transport {
	copied := newTransport()
	copied.DialContext, copied.Protocols = transport.DialContext, new(http.Protocols)
	copied.Protocols.SetUnencryptedHTTP2(true)
	return copied
}

// leadsTo says whether a connection to the target would arrive at a listening address of this machine.
func leadsTo(ctx context.Context, target *url.URL, listening string) bool {
	host, port, _ := net.SplitHostPort(listening) // The listener reports a malformed address.
	if target.Scheme == "unix" || port != cmp.Or(target.Port(), map[string]string{"https": "443"}[target.Scheme], "80") {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	// A name that cannot be looked up yet is left to [Pool.HasLooped].
	reached, _ := net.DefaultResolver.LookupIP(ctx, "ip", target.Hostname())
	if host == "" || net.ParseIP(host).IsUnspecified() {
		return slices.ContainsFunc(reached, isOfThisMachine)
	}
	own, _ := net.DefaultResolver.LookupIP(ctx, "ip", host)
	return slices.ContainsFunc(reached, func(ip net.IP) bool {
		return slices.ContainsFunc(own, func(listened net.IP) bool { return ip.Equal(listened) || (ip.IsUnspecified() && listened.IsLoopback()) })
	})
}

func isOfThisMachine(ip net.IP) bool {
	own, _ := net.InterfaceAddrs()
	return ip.IsLoopback() || ip.IsUnspecified() || slices.ContainsFunc(own, func(address net.Addr) bool {
		network, ok := address.(*net.IPNet)
		return ok && network.IP.Equal(ip)
	})
}

const (
	// loopHeader is that of RFC 8586. Via would do, but makes nginx stop compressing.
	loopHeader = "Cdn-Loop"
	// maxPasses is more than one, since an app may call another through the proxy with the headers that it got.
	maxPasses = 3
)

// HasLooped says whether a request keeps coming back to this proxy, as it does through a load balancer or a
// forwarded port that leads here.
func (p *Pool) HasLooped(r *http.Request) bool {
	return strings.Count(strings.Join(r.Header[loopHeader], ","), p.mark) >= maxPasses
}

// Close waits until every lease has been released. End the requests' contexts first.
func (p *Pool) Close() { p.running.Wait() }
