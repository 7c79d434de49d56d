package gateway

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/httpserver"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/gateway/internal/api"
	"github.com/weir/weir/limiter/gateway/internal/envoy"
	"github.com/weir/weir/limiter/gateway/internal/listen"
)

const (
	maxHeaderBytes = 64 << 10
	// idleTimeout is longer than that of the usual proxies in front, so that they are the ones who close.
	idleTimeout = 3 * time.Minute
)

// server is one port being served. Its stop waits for what is open until ctx ends.
type server struct {
	serve func() error
	stop  func(ctx context.Context)
}

// openServers opens every port that the flags name, or none. This is the one place that makes
// listeners and servers.
func (g *gateway) openServers() ([]server, error) {
	bounds := listen.Bounds{
		Connections: g.Bounds.Connections, PerClient: g.Bounds.PerClient, Stall: g.Bounds.Stall,
		IsProxy: func(peer netip.Addr) bool { return g.current.Load().mayAsk(peer) },
	}
	var servers []server
	for _, port := range []struct {
		flag, address string
		entry         admin.Entry
		build         func(*listen.Listener) server
	}{
		{"--proxy", g.Proxy, admin.Proxy, g.proxyServer},
		{"--gateway", g.API, admin.API, g.apiServer},
		{"--gateway-grpc", g.GRPC, admin.GRPC, g.grpcServer},
	} {
		if port.address == "" {
			continue
		}
		listener, err := listen.Open(port.address, bounds)
		if err != nil {
			for _, opened := range g.listeners {
				opened.Close()
			}
			return nil, fmt.Errorf("%s: %w", port.flag, err)
		}
		g.listeners[port.entry] = listener
		servers = append(servers, port.build(listener))
	}
	return servers, nil
}

func (g *gateway) proxyServer(listener *listen.Listener) server {
	return g.httpServer(listener, withSpans("weir proxy", g.followsAtProxy, http.HandlerFunc(g.serveProxy)), true)
}

func (g *gateway) apiServer(listener *listen.Listener) server {
	if g.Token == "" && g.AdminToken == "" && !listener.IsLoopback() {
		g.Logger.Warn("the HTTP API is off: --gateway is not a loopback address, so it needs --gateway-token. Forward auth works without it")
	}
	httpAPI := api.New(api.Config{
		NATS: g.NATS, Limiter: g.Limiter, Client: func() *client.Client { return g.current.Load().client },
		Token: g.Token, AdminToken: strings.TrimSpace(g.AdminToken), Loopback: listener.IsLoopback(), Count: g.counts.counter(admin.API),
	})
	return g.httpServer(listener, withSpans("weir gateway", followsAtAPI, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/v1/auth":
			g.serveForwardAuth(w, r)
		case "/v1/auth/nginx":
			g.serveNginxAuth(w, r)
		default:
			httpAPI.ServeHTTP(w, r)
		}
	})), false)
}

func (g *gateway) httpServer(listener *listen.Listener, handler http.Handler, speaksHTTP2 bool) server {
	s := &http.Server{
		ReadHeaderTimeout: g.Bounds.Header, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes, ErrorLog: httpserver.ErrorLog(g.Logger),
		ConnState:   listener.Track,
		BaseContext: func(net.Listener) context.Context { return g.background },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if speaksHTTP2 && r.ProtoMajor > 1 {
				g.serveHTTP2(listener, handler, w, r)
				return
			}
			if r.ContentLength != 0 {
				r = withSteadyBody(w, r, g.Bounds.Stall)
			}
			handler.ServeHTTP(w, r)
		}),
	}
	var preferred []string
	if speaksHTTP2 {
		preferred, s.Protocols, s.HTTP2 = []string{"h2"}, new(http.Protocols), new(http2Settings)
		s.Protocols.SetHTTP1(true)
		s.Protocols.SetHTTP2(true)
		s.Protocols.SetUnencryptedHTTP2(true)
	}
	return server{
		serve: func() error { return s.Serve(httpserver.WrapTLS(listener, g.TLS, preferred...)) },
		stop: func(ctx context.Context) {
			_ = s.Shutdown(ctx) // If it runs out of time, Drain closes what is left.
			listener.Drain(ctx)
		},
	}
}

func (g *gateway) grpcServer(listener *listen.Listener) server {
	var options []grpc.ServerOption
	if g.TLS != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(g.TLS)))
	}
	if trace.IsOn() {
		options = append(options, grpc.UnaryInterceptor(grpcSpans))
	}
	s := envoy.NewServer(envoy.Config{
		Current: func() (*client.Client, *policy.Policy) {
			rules := g.current.Load()
			return rules.client, rules.policy
		},
		Unreachable: g.limiterUnreachable,
		MayAsk:      func(peer netip.Addr) bool { return g.current.Load().mayAsk(peer) },
		Now:         g.Now, Logger: g.Logger, Count: g.counts.counter(admin.GRPC),
	}, options...)
	return server{serve: func() error { return s.Serve(listener) }, stop: s.Stop}
}
