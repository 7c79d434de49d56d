// Package outbound runs the two roles that send things on: [Run] delivers webhooks at each tenant's
// pace, and [RunBroadcast] turns each broadcast into a notification for every recipient. Both keep
// their state in JetStream, and need no Redis.
package outbound

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/outbound/internal/broadcast"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

// healthInterval is how often a role looks at whether its writes are failing.
const healthInterval = 500 * time.Millisecond

// Config configures either role. Only NATS is required.
type Config struct {
	role.Env
	// SecretsKeys encrypt the tenants' signing secrets in JetStream. The first encrypts, and any of them
	// decrypts. Each is a random text of at least 16 characters. RunBroadcast does not use them.
	SecretsKeys []string
}

// runningRole is what both roles have from their start to their end.
type runningRole struct {
	role.Env
	store *store.Client
}

// runRole sets up what both roles need, calls run, and cleans up after it.
func runRole(ctx context.Context, name string, cfg Config, run func(runningRole) error) error {
	if err := cfg.Start(name); err != nil {
		return err
	}
	defer cfg.Heart.Stop()
	client := store.NewClient(cfg.JS, cfg.Replicas, cfg.Logger)
	defer client.JetStream.CleanupPublisher()
	client.Heartbeat = cfg.Heart

	var watching sync.WaitGroup
	defer watching.Wait()
	watchCtx, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	watching.Go(func() {
		for retry.Sleep(watchCtx, healthInterval) == nil {
			cfg.Problems.Set("writing to JetStream", client.WriteProblem())
		}
	})
	return role.UnlessStopped(ctx, run(runningRole{cfg.Env, client}))
}

// serve starts the parts of a role in order, waits until ctx ends, and stops them in reverse order.
func (r runningRole) serve(ctx context.Context, parts ...func() (stop func(), err error)) error {
	for _, start := range parts {
		stop, err := start()
		if err != nil {
			return err
		}
		defer stop() // Each part runs until serve returns.
	}
	r.Ready()
	<-ctx.Done()
	return nil
}

// RunBroadcast accepts broadcasts and notifies their recipients until ctx ends, and then returns nil.
// It waits for JetStream if it must. A limiter has to be running on the same NATS, to charge each publisher.
func RunBroadcast(ctx context.Context, cfg Config) error {
	return runRole(ctx, "broadcast", cfg, func(r runningRole) error {
		var service *broadcast.Service
		err := r.AwaitJetStream(ctx, func() (err error) {
			service, err = broadcast.Open(ctx, broadcast.Config{Store: r.store, Logger: r.Logger, Metrics: r.Metrics, Now: r.Now, Problems: r.Problems})
			return err
		})
		if err != nil {
			return err
		}
		return r.serve(ctx, service.Start)
	})
}

// Waiting counts the webhooks that wait in JetStream, by queue and tenant. It is for when no outbound role can be asked.
func Waiting(ctx context.Context, js jetstream.JetStream) ([]admin.Bucket, error) {
	return queue.Waiting(ctx, js)
}
