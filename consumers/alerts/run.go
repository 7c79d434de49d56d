package alerts

import (
	"context"
	"sync/atomic"

	"github.com/nats-io/nuid"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/consumers/alerts/internal/oncall"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/subjects"
)

// runner is the state of one process that runs the role, whether or not it leads.
type runner struct {
	Config
	policy *policy.Source
	oncall []*oncall.Target
	// auditEvents publishes what operators do: silences and test pages.
	auditEvents *events.Publisher
	keeper      *roster.Keeper
	rounds      prometheus.Counter
	// progress says how far each of the leader's two readers of events is behind.
	progress map[input]*feed.Progress
	// leader is nil while another process leads.
	leader atomic.Pointer[leader]
}

// Run fires and resolves alerts, and delivers them, until ctx ends. Any number of processes may run
// it, and on-call is paged once. It returns nil after a clean stop.
func Run(ctx context.Context, cfg Config) (err error) {
	if err := cfg.Start("alerts"); err != nil {
		return err
	}
	defer cfg.Heart.Stop()
	targets, err := cfg.targets()
	if err != nil {
		return err
	}
	if cfg.DashboardURL, err = parseDashboardURL(cfg.DashboardURL); err != nil {
		return err
	}
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	source, err := policy.Follow(running, cfg.Policy, cfg.PolicyUpdates, cfg.Logger)
	if err != nil {
		return err
	}
	r := newRunner(cfg)
	r.policy, r.oncall = source, targets
	return role.UnlessStopped(ctx, r.run(running))
}

// run delivers pages, and judges alerts whenever this process is the leader.
func (r *runner) run(ctx context.Context) error {
	cfg := r.Config
	keeper, err := roster.Listen(cfg.Env)
	if err != nil {
		return err
	}
	defer keeper.Close()
	r.keeper = keeper

	lease := &leaderLease{js: cfg.JS, replicas: cfg.Replicas, id: nuid.Next()}
	defer lease.release()
	err = cfg.AwaitJetStream(ctx, func() error {
		if _, err := streams.Ensure(ctx, cfg.JS, streamConfig(cfg.Replicas)); err != nil {
			return err
		}
		return lease.renewOrAcquire(ctx)
	})
	if err != nil {
		return err
	}
	r.auditEvents, err = events.Start(ctx, cfg.Env, "alerts")
	if err != nil {
		return err
	}
	defer r.auditEvents.Close()
	keeper.Serve(r.Heart, r.auditEvents)

	group, ctx := errgroup.WithContext(ctx)
	for _, target := range r.oncall {
		pages := feed.Feed{
			JS: cfg.JS, Stream: streamConfig(cfg.Replicas), Subjects: []string{subjects.AlertPrefix + "*." + pagedToken}, Logger: cfg.Logger,
			Health: func(problem error) { r.Problems.Set("reading the pages for "+target.Name, problem) },
		}
		group.Go(func() error { return oncall.Deliver(ctx, target, pages, cfg.Metrics, r.Heart) })
	}
	group.Go(func() error { return r.leadWhileHolding(ctx, lease) })
	return group.Wait()
}

func newRunner(cfg Config) *runner {
	r := &runner{Config: cfg, rounds: prometheus.NewCounter(roundsMetric), progress: map[input]*feed.Progress{
		countedEvents: feed.NewProgress(cfg.Metrics, "alerts"),
		statusEvents:  feed.NewProgress(cfg.Metrics, "alerts-health"),
	}}
	cfg.Metrics.MustRegister(leaderCollector{&r.leader}, r.rounds)
	return r
}

// leadWhileHolding renews or tries to take the lease every second, until ctx ends. It starts to
// lead when this process gains the lease, and stops when it sees that another process has it.
func (r *runner) leadWhileHolding(ctx context.Context, lease *leaderLease) error {
	defer r.stopLeading()
	if err := r.followLease(ctx, lease); err != nil {
		return err
	}
	r.Ready()
	var lastErr error
	for retry.Sleep(ctx, renewInterval) == nil {
		// A renewal runs to its end even at shutdown. If it were cut short, the lease's revision would
		// be unknown, and the lease could not be released.
		err := lease.renewOrAcquire(context.WithoutCancel(ctx))
		if err != nil && lastErr == nil {
			r.Logger.Warn("the alerts lease cannot be reached", zap.Error(err))
		}
		lastErr = err
		r.Problems.Set("choosing a leader", err)
		if err := r.followLease(ctx, lease); err != nil {
			return err
		}
	}
	return nil
}

// followLease starts or stops leading, so that this process leads exactly if it holds the lease.
func (r *runner) followLease(ctx context.Context, lease *leaderLease) error {
	leading := r.leader.Load() != nil
	if lease.held && !leading {
		return r.startLeading(ctx)
	}
	if !lease.held && leading {
		r.Logger.Warn("another alerts process has taken the lead")
		r.stopLeading()
	}
	return nil
}
