package limiter

import (
	"cmp"
	"context"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/keys"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/limiter/internal/adaptive"
	"github.com/weir/weir/limiter/internal/cooldown"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/meter"
	"github.com/weir/weir/limiter/internal/observe"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/redisstore"
	"github.com/weir/weir/limiter/internal/service"
)

// replica is what [Run] has opened and connected by the time it can decide checks.
type replica struct {
	cfg      *Config
	name     string
	policy   *policy.Source
	counters stores
	live     *overrides.Live
	keys     *keys.Live
	events   *events.Publisher
	beats    *role.Heart
	keeper   *roster.Keeper
}

func (r *replica) ready(way direct.Limiter) {
	if r.cfg.Serving != nil {
		r.cfg.Serving(way)
	}
	r.cfg.Ready()
}

// serve starts the pipeline's observers and the engine, and answers requests until ctx ends.
// testClock is nil outside tests.
func (r *replica) serve(ctx context.Context, testClock func() time.Time) error {
	cfg := r.cfg
	// A replica goes by the store's clock, which is what the zero time asks for, unless a test sets one.
	storeTime := func() time.Time { return time.Time{} }
	if testClock != nil {
		storeTime = testClock
	}

	counts := observe.NewMetrics(cfg.Metrics, r.counters.status)
	reporter := observe.StartReporter(observe.Config{
		Events: r.events, Logger: cfg.Logger, Now: cfg.Now, Replica: r.name, StoreStatus: r.counters.status, BudgetInterval: cmp.Or(cfg.Tick, events.LevelInterval),
	})
	defer reporter.Close()

	guard := admin.Guard{NATS: cfg.NATS, Heart: r.beats, Audit: r.events, Confirm: func(ctx context.Context) error {
		return r.keeper.AskPeers(ctx, overrides.ConfirmPrefix, r.live.Progress(), "limiter", "outbound")
	}}
	cooldowns := cooldown.Start(cooldown.Config{
		Guard: guard, AskPeers: r.keeper.AskPeers,
		NATS: cfg.NATS, JS: cfg.JS, Replicas: cfg.Replicas, Replica: r.name, Policy: r.policy.Current, Events: r.events, Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now,
	})
	defer cooldowns.Close()
	adapter := adaptive.Start(adaptive.Config{
		NATS: cfg.NATS, Replica: r.name, Policy: r.policy.Current, Events: r.events, Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now,
	})
	defer adapter.Close()

	decider := &engine.Engine{
		Policy: r.policy.Current, Overrides: r.live, Store: r.counters.primary(), Local: r.counters.memory, Now: cfg.Now, StoreTime: storeTime,
		Cooldowns: cooldowns, Factors: adapter, Keys: r.keys, Backlogs: engine.NewBacklogs(),
		Replicas: func() int { return r.keeper.Running("limiter") },
	}
	usage, err := meter.Start(meter.Config{
		NATS: cfg.NATS, JS: cfg.JS, Replicas: cfg.Replicas, Engine: decider, Emit: r.events.Emit, Heartbeat: r.beats, Logger: cfg.Logger, Metrics: cfg.Metrics, Pace: meter.PaceOf(cmp.Or(cfg.Tick, time.Second)),
		Disk: r.counters.disk,
	})
	if err != nil {
		return err
	}
	defer usage.Close()

	return service.Run(ctx, service.Config{
		Engine: decider, Meter: usage, Guard: guard, AskPeers: r.keeper.AskPeers, Roster: r.keeper.List,
		Observers: []pipeline.Observer{counts, reporter, usage, cooldowns, adapter, newOverloadObserver(r.beats)},
		NATS:      cfg.NATS, Overrides: r.live, Keys: r.keys, Events: r.events, Logger: cfg.Logger, Metrics: cfg.Metrics,
		Replica: r.name, StoreStatus: r.counters.status, Tallies: counts.Tallies, Ready: r.ready,
		Adaptations: adapter.Status, CooldownsInForce: cooldowns.InForce,
		LongestRoundTrip: redisstore.BusyTimeoutFactor * cfg.Redis.Timeout,
	})
}
