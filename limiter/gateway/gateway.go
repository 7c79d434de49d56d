// Package gateway is the role that lets programs which cannot speak NATS use Weir. It serves a
// reverse proxy, forward auth for other proxies, an HTTP API and Envoy's rate-limit protocol.
//
// It is an ordinary caller of the limiter, so it needs no Redis and keeps no counts. Its sub-packages
// each do one step: route and identity turn a request into checks, upstream passes it to the app,
// mcpwire reads MCP messages, and api and envoy serve those two protocols.
package gateway

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/limiter/gateway/internal/listen"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/mcpcall"
)

// Flags is the settings that `weir serve` takes for the gateway. Its tags make the flags.
type Flags struct {
	Proxy      string `group:"Gateway" placeholder:"ADDR" help:"Serve a reverse proxy here that limits what it passes to --upstream."`
	Upstream   string `group:"Gateway" placeholder:"URL" help:"The app behind --proxy, such as http://127.0.0.1:3000, h2c://127.0.0.1:50051 or unix:///run/app.sock. A route's upstream replaces it."`
	API        string `group:"Gateway" name:"gateway" placeholder:"ADDR" help:"Serve the HTTP API and forward auth here."`
	Token      string `group:"Gateway" name:"gateway-token" placeholder:"TOKEN" help:"Bearer token of the HTTP API. Without it, the API works only when --gateway is a loopback address."`
	AdminToken string `group:"Gateway" name:"admin-token" placeholder:"TOKEN" help:"Serve operators' requests on --gateway, under /v1/admin/, to whoever has this bearer token."`
	GRPC       string `group:"Gateway" name:"gateway-grpc" placeholder:"ADDR" help:"Serve Envoy's rate-limit protocol here."`
	JWTSecret  string `group:"Gateway" name:"jwt-secret" placeholder:"SECRET" help:"Key that verifies HS256 tokens."`
}

// HasAddress says whether there is anything to serve.
func (f *Flags) HasAddress() bool { return f.Proxy != "" || f.API != "" || f.GRPC != "" }

// descriptors is what one connection to each port takes. The proxy's may need another to the app.
func (f *Flags) descriptors() int {
	return len(slices.DeleteFunc([]string{f.Proxy, f.Proxy, f.API, f.GRPC}, func(address string) bool { return address == "" }))
}

// CheckTogether says which flag lacks the one that it goes with.
func (f *Flags) CheckTogether() error {
	switch {
	case f.AdminToken != "" && strings.TrimSpace(f.AdminToken) == "":
		return errors.New("--admin-token is blank")
	case f.AdminToken != "" && f.API == "":
		return errors.New("--admin-token needs --gateway, the address to serve the admin API on, such as 127.0.0.1:8470")
	case f.AdminToken != "" && strings.TrimSpace(f.AdminToken) == strings.TrimSpace(f.Token):
		return errors.New("--admin-token must differ from --gateway-token, or every caller could change its own limits")
	case f.Proxy == "" && f.Upstream != "":
		return errors.New("--upstream needs --proxy, the address to serve the app on, such as :8080")
	}
	return nil
}

// Config is the role's settings.
type Config struct {
	Flags
	role.Env
	// Limiter, if set, is the limiter of this process. It is asked without NATS, and must outlast Run.
	Limiter direct.Limiter
	// TLS, if set, is spoken on every port.
	TLS *tls.Config
	// Listening, if set, is told each entry's address before Ready is called.
	Listening func(map[admin.Entry]string)
	// Bounds lets a test scale the bounds down. A zero field has its default.
	Bounds Bounds
}

// Bounds says how long the gateway waits, and how much clients may hold.
type Bounds struct {
	// Check is how long a limiter may take before on_unreachable decides.
	Check time.Duration
	// Header is how long a client may take to send a request's header.
	Header time.Duration
	// Stall is how long a client may pause in sending a body, or in reading a response.
	Stall time.Duration
	// Drain is how long a stop waits for open requests and streams.
	Drain time.Duration
	// OpenReservations is how long a call to a model waits for others to give back what they have reserved.
	OpenReservations time.Duration
	// Abandoned is how long a request may run on after its client has left.
	Abandoned time.Duration
	// Connections is how many may be open on one port, and PerClient is how many one address may have.
	Connections, PerClient int
	// Bodies is how many bytes of bodies may be in memory. One address may have a quarter.
	Bodies int
}

// withDefaults is told how many descriptors a connection to each of the ports takes together.
func (b Bounds) withDefaults(descriptors int) Bounds {
	// A quarter of the process's descriptors is left for the other roles, and for NATS.
	connections := cmp.Or(b.Connections, min(20_000, listen.DescriptorLimit()/4*3/max(1, descriptors)))
	return Bounds{
		Check: cmp.Or(b.Check, time.Second), Header: cmp.Or(b.Header, 10*time.Second),
		Stall: cmp.Or(b.Stall, 30*time.Second), Drain: cmp.Or(b.Drain, 10*time.Second),
		Connections: connections, PerClient: cmp.Or(b.PerClient, min(2_000, connections/4+1)),
		Bodies: cmp.Or(b.Bodies, 128<<20), OpenReservations: cmp.Or(b.OpenReservations, 2*time.Minute),
		Abandoned: cmp.Or(b.Abandoned, 10*time.Minute),
	}
}

// gateway is a running replica.
type gateway struct {
	Config
	// replica names this run of the role, and host is the node in its leases.
	replica, host string
	started       time.Time
	// background lasts until a stop has drained. Requests, leases and the refreshing of keys run under it.
	background context.Context

	current   atomic.Pointer[ruleset]
	pool      *upstream.Pool
	listeners map[admin.Entry]*listen.Listener
	counts    *counts
	warnings  *warnings
	bodies    *bodyBudget
	mcp       mcpState
	// reasoningModels holds the models that have reasoned in a call that did not ask them to.
	reasoningModels *lru.Cache[string, struct{}]
	// reportingKeys keeps an older state of the key set from being reported after a newer one.
	reportingKeys sync.Mutex
}

// Run serves until ctx ends. It then stops accepting, and lets what is open finish.
func Run(ctx context.Context, cfg Config) (err error) {
	if err := cfg.Start("gateway"); err != nil {
		return err
	}
	defer cfg.Heart.Stop()
	cfg.Bounds = cfg.Bounds.withDefaults(cfg.descriptors())
	background, stopBackground := context.WithCancel(context.WithoutCancel(ctx))
	defer stopBackground()
	g := newGateway(background, cfg)
	g.replica = cfg.Heart.Replica()
	if err := g.adopt(cfg.Policy); err != nil {
		return err
	}
	servers, err := g.openServers()
	if err != nil {
		return err
	}
	failed := make(chan error, len(servers))
	for _, s := range servers {
		go func() { failed <- s.serve() }()
	}
	defer g.drain(servers, stopBackground)

	g.registerMetrics()
	subs, err := admin.Guard{NATS: g.NATS, Heart: g.Heart}.Serve(admin.ShowGateways.HandledBy(g.status))
	if err != nil {
		return err
	}
	defer subs[0].Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if g.Listening != nil {
		g.Listening(g.addresses())
	}
	g.Ready()
	return g.followPolicy(ctx, failed)
}

func newGateway(background context.Context, cfg Config) *gateway {
	host, _ := os.Hostname()                                            // Without a host name, leases are counted on the node "gateway".
	reasoningModels, _ := lru.New[string, struct{}](maxReasoningModels) // It fails only for a size below 1.
	return &gateway{
		Config: cfg, background: background, started: time.Now(), pool: upstream.NewPool(cfg.Logger),
		host:      cmp.Or(host, "gateway"),
		listeners: map[admin.Entry]*listen.Listener{}, counts: newCounts(), bodies: newBodyBudget(cfg.Bounds.Bodies),
		mcp: mcpState{rounds: mcpcall.Rounds[struct{}]{SubjectPrefix: "ratelimit.v1.internal.round."}}, warnings: newWarnings(cfg.Logger),
		reasoningModels: reasoningModels,
	}
}

// followPolicy adopts each new policy, until ctx ends or a server fails.
func (g *gateway) followPolicy(ctx context.Context, failed <-chan error) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case text := <-g.PolicyUpdates:
			if err := g.adopt(text); err != nil {
				g.Logger.Error("cannot use the new policy; keeping the old one", zap.Error(err))
			}
		}
	}
}

// drain stops every server at once, so that they share one deadline. It then cuts off whatever is still
// waiting for the app.
func (g *gateway) drain(servers []server, stopBackground context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.Background(), g.Bounds.Drain)
	defer cancel()
	var stopping sync.WaitGroup
	for _, s := range servers {
		stopping.Go(func() { s.stop(ctx) })
	}
	stopping.Wait()
	stopBackground()
	g.pool.Close()
}
