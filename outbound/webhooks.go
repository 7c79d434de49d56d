package outbound

import (
	"context"
	"errors"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/secretkey"
	"github.com/weir/weir/outbound/internal/admin"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/pacer"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/outbound/internal/store"
)

// Run accepts webhooks and delivers them until ctx ends. It waits for JetStream if it must. Any number
// of processes may run it: they divide the tenants among them, and no tenant's rate is exceeded.
//
// When ctx ends it hands its tenants over, gives the attempts in flight five seconds, and returns nil.
func Run(ctx context.Context, cfg Config) error {
	return runRole(ctx, "outbound", cfg, func(r runningRole) error { return runWebhooks(ctx, r, cfg) })
}

// runWebhooks connects the parts that a webhook passes through: intake stores it in a queue, the pacer
// decides when it goes, and the deliverer sends it and stores the result.
func runWebhooks(ctx context.Context, r runningRole, cfg Config) error {
	keyring, err := secretkey.NewKeyring(cfg.SecretsKeys)
	if err != nil {
		return err
	}
	bestEffort := store.NewClient(r.JS, r.Replicas, r.Logger)
	defer bestEffort.JetStream.CleanupPublisher()
	bestEffort.Heartbeat = r.store.Heartbeat
	ctx, stopFollowing := context.WithCancel(ctx)
	defer stopFollowing()
	policies, err := policy.Follow(ctx, cfg.Policy, cfg.PolicyUpdates, r.Logger)
	if err != nil {
		return err
	}
	live, err := overrides.Follow(ctx, r.Env)
	if err != nil {
		return err
	}
	stopConfirming, err := live.Confirm(r.NATS, r.Heart.Replica())
	if err != nil {
		return err
	}
	defer stopConfirming()
	publisher, err := events.Start(ctx, r.Env, "outbound")
	if err != nil {
		return err
	}
	defer publisher.Close()
	reporter := deliver.NewReporter(deliver.ReporterConfig{Events: publisher, Logger: r.Logger, Metrics: r.Metrics, Problems: r.Problems, Heartbeat: r.store.Heartbeat})
	deliverer := &deliver.Deliverer{Reporter: reporter, Policy: policies, Now: r.Now}
	defer deliverer.Close()

	queueConfig := queue.Config{
		Client: r.store, BestEffort: bestEffort, Policy: policies, Live: live, Logger: r.Logger, Now: r.Now,
	}
	var worker *pacer.Worker
	err = r.AwaitJetStream(ctx, func() (err error) {
		if deliverer.Queues, err = queue.Open(ctx, queueConfig); err != nil {
			return err
		}
		if deliverer.Secrets, err = secret.Open(ctx, r.store, keyring); err != nil {
			return err
		}
		if err = deliverer.Secrets.CheckKey(ctx); errors.Is(err, secretkey.ErrWrongKey) {
			return retry.Permanent(err)
		} else if err != nil {
			return err
		}
		worker, err = pacer.Open(ctx, r.store, pacer.Config{Queues: deliverer.Queues, Deliverer: deliverer, Reporter: reporter, Policy: policies, Now: r.Now})
		return err
	})
	if err != nil {
		return err
	}
	queues, secrets := deliverer.Queues, deliverer.Secrets
	return r.serve(ctx,
		secrets.Watch,
		queues.Maintain,
		worker.AnswerDelays,
		worker.Start,
		(&admin.Service{
			NATS: r.NATS, Queues: queues, Secrets: secrets, Policy: policies, Events: publisher, Finder: &queue.Finder{Queues: queues}, Now: r.Now,
		}).Start,
		(&admin.Intake{NATS: r.NATS, Queues: queues, Policy: policies, Metrics: r.Metrics, Now: r.Now}).Start,
	)
}
