// Package alerts watches the event stream, and publishes alerts as they fire and resolve.
package alerts

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/consumers/internal/oncall"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/streams"
	"github.com/weir/weir/subjects"
)

// Config is what [Run] needs. Every field but Targets is required.
type Config struct {
	JS       jetstream.JetStream
	Policy   *policy.Source
	Replicas int
	Targets  []*oncall.Target
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	Now      func() time.Time
	Ready    func()
}

// role is what outlasts a term as leader.
type role struct {
	Config
	acts     *events.Publisher
	progress [2]*feed.Progress // by source
	leader   atomic.Pointer[leader]
}

// Run delivers pages, and counts events whenever this process leads, until ctx ends.
func Run(ctx context.Context, cfg Config) error {
	r := &role{Config: cfg}
	lease := &lease{js: cfg.JS, replicas: cfg.Replicas, holder: nuid.Next()}
	defer lease.release()
	err := streams.Retry(ctx, cfg.Logger, func() error {
		if _, err := streams.Ensure(ctx, cfg.JS, stream(cfg.Replicas)); err != nil {
			return err
		}
		return lease.contend(ctx)
	})
	if err != nil {
		return err
	}
	r.acts, err = events.Start(ctx, events.Config{
		NATS: cfg.JS.Conn(), Replicas: cfg.Replicas, Role: "alerts", Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now,
	})
	if err != nil {
		return err
	}
	defer r.acts.Close()
	r.progress[counts], r.progress[reports] = feed.NewProgress(cfg.Metrics, "alerts"), feed.NewProgress(cfg.Metrics, "alerts-health")
	cfg.Metrics.MustRegister(collector{&r.leader})

	group, ctx := errgroup.WithContext(ctx)
	pages := feed.Feed{JS: cfg.JS, Stream: stream(cfg.Replicas), Subjects: []string{subjects.AlertPrefix + "*." + pagedToken}, Logger: cfg.Logger}
	for _, target := range cfg.Targets {
		group.Go(func() error { return oncall.Deliver(ctx, target, pages, cfg.Metrics) })
	}
	group.Go(func() error { return r.campaign(ctx, lease) })
	return group.Wait()
}

// campaign leads for as long as it holds the lease.
func (r *role) campaign(ctx context.Context, lease *lease) error {
	var stepDown func()
	defer func() {
		if stepDown != nil {
			stepDown()
		}
	}()
	for ready, failing := false, false; ; ready = true {
		switch {
		case lease.held && stepDown == nil:
			var err error
			if stepDown, err = r.lead(ctx); err != nil {
				return err
			}
		case !lease.held && stepDown != nil:
			r.Logger.Warn("another alerts process has taken the lead")
			stepDown()
			stepDown = nil
		}
		if !ready {
			r.Ready()
		}
		if !feed.Sleep(ctx, renewInterval) {
			return nil
		}
		// Cut short, a renewal would leave the revision unknown, and the lease could not be released.
		err := lease.contend(context.WithoutCancel(ctx))
		if err != nil && !failing {
			r.Logger.Warn("the alerts lease cannot be reached", zap.Error(err))
		}
		failing = err != nil
	}
}
