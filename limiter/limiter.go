// Package limiter runs the role that answers checks, settlements, leases and operators' changes
// over NATS. Any number of replicas that share a Redis share one count.
package limiter

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/redisstore"
	"github.com/weir/weir/limiter/internal/service"
)

// Config configures [Run]. Only NATS is required.
type Config struct {
	// NATS must reach a server with JetStream.
	NATS *nats.Conn
	// Policy is the text of a policy file. The default is the platform preset.
	Policy []byte
	// PolicyUpdates delivers new texts. A wrong one is logged, and the policy in force stays.
	PolicyUpdates <-chan []byte
	// Redis says where the counters are. Without a URL they are in this replica's memory.
	Redis Redis
	// MemoryCounters bounds the counters in memory. The default is 250,000.
	MemoryCounters int
	// Replicas is how many copies JetStream keeps of events and live changes. The default is 1.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	// Now is for tests. It replaces this replica's clock, and Redis's too.
	Now func() time.Time
	// Ready is called once checks are being answered.
	Ready func()
}

// Redis says how to reach Redis or Valkey.
type Redis struct {
	// URL is redis:// or rediss://, with any user and password.
	URL string
	// Mode is "single" (the default), "cluster" or "sentinel".
	Mode string
	// Partitions is how many slots of a cluster the counters spread over. Only 1, the default, is
	// fully exact. Every replica must use the same number.
	Partitions int
	// TLS replaces the default settings of a rediss:// URL.
	TLS *tls.Config
	// Timeout is how long Redis may take before a check is decided without it. The default is 250 ms.
	Timeout time.Duration
}

// Run answers until ctx ends. It then answers what it has accepted, publishes its last events and
// returns nil. It waits for JetStream before it starts, but not for Redis.
func Run(ctx context.Context, cfg Config) error {
	storeTime, budgetInterval := func() time.Time { return time.Time{} }, events.LevelInterval
	if cfg.Now != nil {
		storeTime, budgetInterval = cfg.Now, 100*time.Millisecond
	}
	if err := cfg.complete(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	source, err := policy.Follow(ctx, cfg.Policy, cfg.PolicyUpdates, cfg.Logger)
	if err != nil {
		return err
	}
	memory := newMemory(&cfg)
	decider := &engine.Engine{Policy: source.Current, Store: memory, Local: memory, Now: cfg.Now, StoreTime: storeTime}
	storeStatus := func() limiteradmin.StoreStatus { return limiteradmin.StoreStatus{Kind: "memory", Up: true} }
	if r := cfg.Redis; r.URL != "" {
		shared, err := redisstore.Open(redisstore.Config{
			URL: r.URL, Mode: r.Mode, Partitions: r.Partitions, TLS: r.TLS, Timeout: r.Timeout, Logger: cfg.Logger,
		})
		if err != nil {
			return err
		}
		defer shared.Close()
		decider.Store, storeStatus = shared, func() limiteradmin.StoreStatus { return statusOf(shared) }
	}

	// Once loaded, the live changes are followed past the end of ctx, since a change that has been
	// accepted is answered only when it is seen.
	following, stopFollowing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopFollowing()
	detach := context.AfterFunc(ctx, stopFollowing)
	live, err := overrides.Follow(following, overrides.Config{NATS: cfg.NATS, Replicas: cfg.Replicas, Logger: cfg.Logger, Now: cfg.Now})
	if detach(); err != nil {
		return err
	}
	decider.Overrides = live
	publisher, err := events.Start(ctx, events.Config{
		NATS: cfg.NATS, Replicas: cfg.Replicas, Role: "limiter", Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now,
	})
	if err != nil {
		return err
	}
	defer publisher.Close()

	return service.Run(ctx, service.Config{
		NATS: cfg.NATS, Engine: decider, Overrides: live, Events: publisher, Logger: cfg.Logger, Metrics: cfg.Metrics,
		StoreStatus: storeStatus, BudgetInterval: budgetInterval, Ready: cfg.Ready,
	})
}

// complete fills in the defaults, and then validates.
func (c *Config) complete() error {
	c.MemoryCounters, c.Replicas = cmp.Or(c.MemoryCounters, 250_000), cmp.Or(c.Replicas, 1)
	c.Redis.Mode, c.Redis.Partitions = cmp.Or(c.Redis.Mode, redisstore.Single), cmp.Or(c.Redis.Partitions, 1)
	c.Redis.Timeout, c.Logger = cmp.Or(c.Redis.Timeout, 250*time.Millisecond), cmp.Or(c.Logger, zap.NewNop())
	if c.Now == nil {
		c.Now = time.Now
	}
	if c.Ready == nil {
		c.Ready = func() {}
	}
	switch {
	case c.NATS == nil:
		return errors.New("limiter: Config.NATS is required")
	case c.MemoryCounters < 0, c.Replicas < 0, c.Redis.Timeout < 0:
		return errors.New("limiter: MemoryCounters, Replicas and Redis.Timeout must not be negative")
	}
	return nil
}

func newMemory(cfg *Config) *memstore.Store {
	memory := memstore.New(cfg.MemoryCounters)
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_memory_counters", Help: "Counters held in this replica's memory.",
	}, func() float64 { size, _ := memory.Stats(); return float64(size) })
	promauto.With(cfg.Metrics).NewCounterFunc(prometheus.CounterOpts{
		Name: "weir_memory_evictions_total", Help: "Counters forgotten early to make room.",
	}, func() float64 { _, evictions := memory.Stats(); return float64(evictions) })
	return memory
}

func statusOf(shared *redisstore.Store) limiteradmin.StoreStatus {
	if outage := shared.Outage(); outage != nil {
		return limiteradmin.StoreStatus{Kind: "redis", Since: outage.Since, Error: outage.Err.Error()}
	}
	return limiteradmin.StoreStatus{Kind: "redis", Up: true}
}
