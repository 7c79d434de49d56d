// Package rig runs a whole deployment of Weir as processes on loopback, breaks its parts by a schedule,
// and watches them.
package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

var (
	weirNames     = []string{"weir1", "weir2", "weir3"}
	natsNames     = []string{"nats1", "nats2", "nats3"}
	redisNames    = []string{"redis1", "redis2"}
	sentinelNames = []string{"sentinel1", "sentinel2", "sentinel3"}
)

// Config says what a rig runs.
type Config struct {
	// Dir gets a folder for each part, with its settings, data and log.
	Dir string
	// Weir is the absolute path of the weir program.
	Weir string
	// NATS is a command that runs a NATS server, given a configuration file as a further argument.
	NATS   []string
	Policy string
	// Upstream is the app behind each Weir's proxy, and JWTSecret the key of its callers' tokens.
	Upstream, JWTSecret string
	// Patience bounds each wait for the parts to become healthy.
	Patience time.Duration
}

// Rig is three NATS nodes, a Redis primary and its replica, three Sentinels and three Weir processes.
type Rig struct {
	cfg     Config
	network *network
	parts   map[string]*process
	// endpoints holds each part's port for clients, which for Weir is HTTP. routes holds the ports on which
	// the NATS nodes meet.
	endpoints, routes map[string]endpoint
	// gateways holds the ports of each Weir's gateway.
	gateways map[string]gatewayPorts
	// redis holds a client for each Redis and Sentinel, which passes no relay.
	redis map[string]*redis.Client

	mu      sync.Mutex
	crashes []string
}

type gatewayPorts struct{ api, proxy int }

// New returns a rig that has started nothing yet.
func New(cfg Config) *Rig {
	return &Rig{
		cfg: cfg, network: newNetwork(), parts: map[string]*process{}, gateways: map[string]gatewayPorts{},
		endpoints: map[string]endpoint{}, routes: map[string]endpoint{}, redis: map[string]*redis.Client{},
	}
}

// Start starts every part, and waits until all are healthy. Call Stop even if it fails.
func (r *Rig) Start(ctx context.Context) (err error) {
	for _, name := range slices.Concat(weirNames, natsNames, redisNames, sentinelNames) {
		if r.endpoints[name], err = r.network.newEndpoint(name); err != nil {
			return err
		}
	}
	for _, name := range natsNames {
		if r.routes[name], err = r.network.newEndpoint(name); err != nil {
			return err
		}
	}
	for _, name := range weirNames {
		api, apiErr := r.network.freePort()
		proxy, proxyErr := r.network.freePort()
		if err := errors.Join(apiErr, proxyErr); err != nil {
			return err
		}
		r.gateways[name] = gatewayPorts{api, proxy}
	}
	for _, name := range slices.Concat(redisNames, sentinelNames) {
		r.redis[name] = redis.NewClient(&redis.Options{Addr: loopback(r.endpoints[name].direct), MaxRetries: -1, DialerRetries: 1})
	}
	for _, group := range []struct {
		names []string
		setUp func(name string) (settings string, command []string)
	}{{natsNames, r.natsSetUp}, {redisNames, r.redisSetUp}, {sentinelNames, r.sentinelSetUp}, {weirNames, r.weirSetUp}} {
		for _, name := range group.names {
			settings, command := group.setUp(name)
			if err := r.startPart(name, settings, command); err != nil {
				return err
			}
		}
	}
	problems := r.AwaitHealth(ctx)
	if len(problems) == 0 {
		problems = r.Await(ctx, func(context.Context) []string { return r.network.unnamedCallers() })
	}
	if len(problems) > 0 {
		return fmt.Errorf("the rig did not start: %s", strings.Join(slices.Concat(r.Crashes(), problems), "; "))
	}
	return nil
}

func (r *Rig) startPart(name, settings string, command []string) error {
	dir := filepath.Join(r.cfg.Dir, name)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, settingsFile), []byte(settings), 0o600); err != nil {
		return err
	}
	part := &process{dir: dir, command: command, crashed: func(err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.crashes = append(r.crashes, fmt.Sprintf("%s ended by itself: %v", name, err))
	}}
	if err := part.start(); err != nil {
		return err
	}
	r.parts[name] = part
	return nil
}

// Stop kills every part, and returns the processor time that they used.
func (r *Rig) Stop() (cpuTime time.Duration) {
	for _, part := range r.parts {
		part.kill()
		cpuTime += part.cpuTime
	}
	for _, client := range r.redis {
		client.Close()
	}
	r.network.close()
	return cpuTime
}

// Crashes lists the processes that have ended without being killed.
func (r *Rig) Crashes() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.crashes)
}

// NATSURLs returns the nodes' own addresses. A caller that uses them stays with a node that is cut off.
func (r *Rig) NATSURLs() (urls []string) {
	for _, name := range natsNames {
		urls = append(urls, "nats://"+loopback(r.endpoints[name].direct))
	}
	return urls
}

// GatewayURLs returns each Weir's address for the HTTP API, and for the proxy.
func (r *Rig) GatewayURLs() map[history.Door][]string {
	urls := map[history.Door][]string{}
	for _, name := range weirNames {
		urls[history.API] = append(urls[history.API], "http://"+loopback(r.gateways[name].api))
		urls[history.Proxy] = append(urls[history.Proxy], "http://"+loopback(r.gateways[name].proxy))
	}
	return urls
}
