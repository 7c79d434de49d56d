// Package service answers the limiter's NATS subjects: it parses requests, runs all that are waiting
// as one batch, replies, and reports what was decided.
package service

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/subjects"
)

const (
	// workers is enough to keep Redis busy: one prepares or answers while the other's script runs.
	workers      = 2
	drainTimeout = 10 * time.Second
)

// Config is what the service needs. Every field is required.
type Config struct {
	NATS      *nats.Conn
	Engine    *engine.Engine
	Overrides *overrides.Live
	Events    *events.Publisher
	Logger    *zap.Logger
	Metrics   prometheus.Registerer
	// StoreStatus is asked several times a second.
	StoreStatus func() limiteradmin.StoreStatus
	// BudgetInterval is how often tenants' budget levels are reported.
	BudgetInterval time.Duration
	Ready          func()
}

type service struct {
	Config
	replica  string
	started  time.Time
	queue    *queue
	refusals *refusals
	metrics  *metrics
	budgets  budgets

	unreadChecks, unreadBatches backlog
	// sampled is the log for what a flood repeats.
	sampled *zap.Logger
}

// Run answers until ctx ends. It then answers what it has accepted, and returns.
func Run(ctx context.Context, cfg Config) error {
	host, _ := os.Hostname() // The suffix alone tells replicas apart.
	s := &service{
		Config: cfg, replica: host + "-" + strings.ToLower(rand.Text()[:6]), started: time.Now(),
		queue: newQueue(), refusals: newRefusals(), sampled: sample(cfg.Logger),
	}
	s.metrics = newMetrics(cfg.Metrics, s.queue, cfg.StoreStatus)
	s.budgets.emit = cfg.Events.Emit

	var running sync.WaitGroup
	for range workers {
		running.Go(func() { s.work(context.WithoutCancel(ctx)) })
	}
	subs, err := s.subscribe()
	if err == nil {
		backlogs := map[string]*backlog{subjects.CheckSubject: &s.unreadChecks, subjects.BatchSubject: &s.unreadBatches}
		for _, sub := range subs {
			if unread := backlogs[sub.Subject]; unread != nil {
				running.Go(func() { unread.watch(ctx, sub) })
			}
		}
		cfg.Ready()
		s.keepHouse(ctx)
	}

	draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
	defer cancel()
	rpc.Drain(draining, subs...)
	s.queue.close()
	running.Wait()
	s.budgets.flush()
	if s.NATS.IsConnected() {
		_ = s.NATS.FlushWithContext(draining) // An embedded NATS stops next, and has to have read the last replies.
	}
	return err
}

func (s *service) subscribe() ([]*nats.Subscription, error) {
	var subs []*nats.Subscription
	var failure error
	add := func(sub *nats.Subscription, err error) {
		if err != nil {
			failure = fmt.Errorf("subscribe: %w", err)
		} else {
			subs = append(subs, sub)
		}
	}
	for subject, handle := range s.requestHandlers() {
		add(s.NATS.QueueSubscribe(subject, rpc.QueueGroup, handle))
	}
	s.subscribeAdmin(add)
	s.subscribePeers(add)
	if failure != nil {
		return subs, failure
	}
	return subs, s.NATS.Flush()
}

// work takes whatever is waiting, with no timer: a lone check goes at once, and under load the
// checks that arrive during one round trip share the next.
func (s *service) work(ctx context.Context) {
	var jobs []*job
	var tasks []*engine.Task
	for {
		if jobs = s.queue.take(jobs[:0]); len(jobs) == 0 {
			return
		}
		asked := time.Now()
		for _, j := range jobs {
			// A wait behind a hung store is no overload, and the breaker now answers at once.
			if asked.Sub(j.received) > maxQueueWait && s.StoreStatus().Up {
				j.shed()
			}
			tasks = j.appendWaiting(tasks)
		}
		stamp := s.refusals.stamp(s.Engine.Now())
		s.Engine.Run(ctx, tasks)
		s.metrics.batchSize.Observe(float64(len(tasks)))
		stamp.answered = s.Engine.Now()
		for _, j := range jobs {
			s.refusals.learn(j, stamp)
			s.compose(j)
		}
		for _, j := range jobs { // Sent back to back, the replies share a write.
			s.send(j)
		}
		clear(jobs)
		clear(tasks)
		tasks = tasks[:0]
	}
}

// keepHouse does what is due by the clock, until ctx ends.
func (s *service) keepHouse(ctx context.Context) {
	const healthInterval = 100 * time.Millisecond
	health, budgets, sweep := time.Tick(healthInterval), time.Tick(s.BudgetInterval), time.Tick(maxRefusalAge)
	reported := s.reportStore(storeReport{})
	for {
		select {
		case <-ctx.Done():
			return
		case <-health:
			reported = s.reportStore(reported)
		case <-budgets:
			s.budgets.flush()
		case <-sweep:
			s.refusals.sweep(s.Engine.Now())
		}
	}
}
