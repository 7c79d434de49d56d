// Package limiter runs the role that answers checks, settlements, leases and operators' changes
// over NATS. Any number of replicas that share a Redis share one count.
package limiter

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/keys"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/limiter/internal/redisstore"
)

// Config configures [Run]. Only NATS is required.
type Config struct {
	role.Env
	// Redis says where the counters are. Without a URL they are in this replica's memory.
	Redis Redis
	// MemoryCounters bounds the counters in memory. The default is 250,000.
	MemoryCounters int
	// Tick lets a test have metered use and budgets published this often, and not every 1 and 10 seconds.
	Tick time.Duration
	// Dir is the folder in which a limiter without Redis keeps its counts. If it is empty, they end with Run.
	Dir string
	// Serving, if set, is given the way in for a gateway in this process, before Ready is called.
	Serving func(direct.Limiter)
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
	// Placement is "key" (the default) or "spread", which gives each master of a cluster an equal share of
	// the partitions, and keeps a tenant's counters in one. Every replica must use the same.
	Placement string
	// Prefix begins every key, and so keeps deployments apart in one Redis. A colon is added if it does
	// not end in one. The default is "counter:rate_limit:".
	Prefix string
	// TLS replaces the default settings of a rediss:// URL.
	TLS *tls.Config
	// Timeout is how long Redis may take before a check is decided without it. The default is 250 ms.
	// A Redis that is busy but still answering is given three times as long.
	Timeout time.Duration
}

// Run answers until ctx ends. It then answers what it has accepted, publishes its last events and
// returns nil. It waits for JetStream before it starts, but not for Redis.
func Run(ctx context.Context, cfg Config) error {
	testClock := cfg.Now
	if err := cfg.applyDefaults(); err != nil {
		return fmt.Errorf("limiter: %w", err)
	}
	if err := cfg.Start("limiter"); err != nil {
		return err
	}
	defer cfg.Heart.Stop()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	source, err := policy.Follow(ctx, cfg.Policy, cfg.PolicyUpdates, cfg.Logger)
	if err != nil {
		return err
	}
	beats, name := cfg.Heart, cfg.Heart.Replica()
	// A limiter keeps a roster too, so that a dead role is noticed even where no alerts role runs.
	keeper, err := roster.Listen(cfg.Env)
	if err != nil {
		return err
	}
	defer keeper.Close()
	if cfg.Redis.URL != "" {
		if err := keeper.AwaitEarlierFormats(ctx, "limiter"); err != nil {
			return role.UnlessStopped(ctx, err)
		}
	}
	counters, err := openStores(&cfg, beats)
	if err != nil {
		return err
	}
	defer counters.close()

	live, stopFollowing, err := followOverrides(ctx, &cfg, source)
	if err != nil {
		return role.UnlessStopped(ctx, err)
	}
	defer stopFollowing()
	issued, err := keys.Follow(ctx, cfg.Env)
	if err != nil {
		return role.UnlessStopped(ctx, err)
	}
	if counters.peers != nil {
		stopWatching, err := counters.peers.start(ctx)
		if err != nil {
			return role.UnlessStopped(ctx, err)
		}
		defer stopWatching()
	}
	stopConfirming, err := live.Confirm(cfg.NATS, name)
	if err != nil {
		return err
	}
	defer stopConfirming()
	publisher, err := events.Start(ctx, cfg.Env, "limiter")
	if err != nil {
		return role.UnlessStopped(ctx, err)
	}
	defer publisher.Close()
	keeper.Serve(beats, publisher)
	announcePolicies(source, publisher, beats)

	r := replica{cfg: &cfg, name: name, policy: source, counters: counters, live: live, keys: issued, events: publisher, beats: beats, keeper: keeper}
	return r.serve(ctx, testClock)
}

// followOverrides loads the live changes, and keeps the policy's cycle days among them.
//
// Once they are loaded, the changes are followed past the end of ctx, until stop is called. An operator's
// change is answered only when the replica has seen it, and a stopping replica still answers those it accepted.
func followOverrides(ctx context.Context, cfg *Config, source *policy.Source) (live *overrides.Live, stop func(), err error) {
	following, stop := context.WithCancel(context.WithoutCancel(ctx))
	detach := context.AfterFunc(ctx, stop)
	live, err = overrides.Follow(following, cfg.Env)
	detach()
	if err != nil {
		stop()
		return nil, nil, err
	}
	source.Prepare(func(p *policy.Policy) {
		if err := live.NoteCycleDays(ctx, p); err != nil && ctx.Err() == nil {
			cfg.Logger.Warn("the policy's new cycle days will apply once NATS has stored them", zap.Error(err))
		}
	})
	return live, stop, nil
}

// applyDefaults fills in every optional field, or says which is wrong.
func (c *Config) applyDefaults() error {
	if c.MemoryCounters < 0 || c.Redis.Timeout < 0 {
		return errors.New("Config.MemoryCounters and Config.Redis.Timeout must not be negative")
	}
	c.MemoryCounters = cmp.Or(c.MemoryCounters, 250_000)
	c.Redis.Mode = cmp.Or(c.Redis.Mode, redisstore.Single)
	c.Redis.Partitions = cmp.Or(c.Redis.Partitions, 1)
	c.Redis.Timeout = cmp.Or(c.Redis.Timeout, 250*time.Millisecond)
	return nil
}
