// Package outbound runs the two roles that send things on: [Run] delivers webhooks at each tenant's
// pace, and [RunBroadcast] fans broadcasts out. Both keep their state in JetStream, and need no Redis.
package outbound

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/outbound/internal/store"
)

// Config configures either role. Only NATS is required.
type Config struct {
	// NATS should reconnect for ever. The role leaves it open.
	NATS *nats.Conn
	// Policy is the YAML of a policy file; nil is the platform preset. Each text on PolicyUpdates
	// replaces it, unless it is wrong. Broadcasts are judged by the limiter's policy, not this one.
	Policy        []byte
	PolicyUpdates <-chan []byte
	// Replicas is the number of copies of each stream, from 1 (the default) to 5.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	// Now is the clock for due times, times to live, signatures and events. The gaps between sends
	// are always measured in real time.
	Now func() time.Time
	// Ready is called once the role answers.
	Ready func()
}

// complete fills in the defaults, and returns the client that the role stores with.
func (c *Config) complete() (*store.Client, error) {
	c.Replicas, c.Logger = cmp.Or(c.Replicas, 1), cmp.Or(c.Logger, zap.NewNop())
	if c.Metrics == nil {
		c.Metrics = prometheus.NewRegistry()
	}
	if c.Now == nil {
		c.Now = time.Now
	}
	switch {
	case c.NATS == nil:
		return nil, errors.New("outbound: Config.NATS is required")
	case c.Replicas < 1 || c.Replicas > 5:
		return nil, errors.New("outbound: Config.Replicas must be from 1 to 5")
	}
	return store.NewClient(c.NATS, c.Replicas)
}

// part starts something, and returns how to stop it.
type part func() (stop func(), err error)

// serve starts the parts in order, waits until ctx ends, and stops them in reverse.
func (c *Config) serve(ctx context.Context, parts ...part) error {
	for _, start := range parts {
		stop, err := start()
		if err != nil {
			return err
		}
		defer stop() // Each part runs until serve returns.
	}
	// Once the server has the subscriptions, requests are answered. If NATS is away they go with the reconnection.
	_ = c.NATS.FlushTimeout(store.CallTimeout)
	if c.Ready != nil {
		c.Ready()
	}
	<-ctx.Done()
	return nil
}

// unlessStopped hides the error of a start that was cut short by a request to stop.
func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil //nolint:nilerr // Being asked to stop is no failure.
	}
	return err
}
