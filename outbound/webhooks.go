package outbound

import (
	"context"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/streams"
	"github.com/weir/weir/outbound/internal/admin"
	"github.com/weir/weir/outbound/internal/intake"
	"github.com/weir/weir/outbound/internal/pacer"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/outbound/internal/store"
)

// Run accepts webhooks and delivers them until ctx ends. It waits for JetStream if it must. Any number
// of workers may run; they share the tenants, and each bucket keeps one pace.
//
// When ctx ends it hands its tenants over, gives the attempts in flight five seconds, and returns nil.
func Run(ctx context.Context, cfg Config) error {
	client, err := cfg.complete()
	if err != nil {
		return err
	}
	defer client.JetStream.CleanupPublisher()
	following, stop := context.WithCancel(ctx)
	defer stop()
	shared, err := openShared(following, &cfg, client)
	if err != nil {
		return unlessStopped(ctx, err)
	}
	defer shared.Events.Close()
	var worker *pacer.Worker
	if err := streams.Retry(ctx, cfg.Logger, func() (err error) {
		worker, err = pacer.Open(ctx, client, shared)
		return err
	}); err != nil {
		return unlessStopped(ctx, err)
	}
	return cfg.serve(ctx,
		shared.Secrets.Watch,
		worker.Start,
		func() (func(), error) { return admin.Start(cfg.NATS, shared) },
		func() (func(), error) {
			return intake.Start(intake.Config{NATS: cfg.NATS, Queues: shared.Queues, Policy: shared.Policy, Metrics: cfg.Metrics, Now: cfg.Now})
		},
	)
}

func openShared(ctx context.Context, cfg *Config, client *store.Client) (shared pacer.Config, err error) {
	shared = pacer.Config{Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now}
	if shared.Policy, err = policy.Follow(ctx, cfg.Policy, cfg.PolicyUpdates, cfg.Logger); err != nil {
		return shared, err
	}
	if err := streams.Retry(ctx, cfg.Logger, func() (err error) {
		if shared.Queues, err = queue.Open(ctx, client, shared.Policy.Current()); err == nil {
			shared.Secrets, err = secret.Open(ctx, client)
		}
		return err
	}); err != nil {
		return shared, err
	}
	shared.Live, err = overrides.Follow(ctx, overrides.Config{NATS: cfg.NATS, Replicas: cfg.Replicas, Logger: cfg.Logger, Now: cfg.Now})
	if err != nil {
		return shared, err
	}
	shared.Events, err = events.Start(ctx, events.Config{
		NATS: cfg.NATS, Replicas: cfg.Replicas, Role: "outbound", Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now,
	})
	return shared, err
}
