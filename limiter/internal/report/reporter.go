// Package report turns the limiter's outcomes, and the health of its store, into events and log lines.
package report

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/limiter/internal/pipeline"
)

// healthInterval is how often the store's health is looked at.
const healthInterval = 100 * time.Millisecond

// Config is what a reporter needs. Every field is required.
type Config struct {
	Events *events.Publisher
	Logger *zap.Logger
	Now    func() time.Time
	// Replica names this replica in the events about its store.
	Replica     string
	StoreStatus func() admin.StoreStatus
	// BudgetInterval is how often tenants' budget levels are reported.
	BudgetInterval time.Duration
}

// Reporter is a [pipeline.Observer].
type Reporter struct {
	Config
	budgets budgets
	// sampledLog is for the lines that a flood of checks would repeat.
	sampledLog *zap.Logger
	stop       context.CancelFunc
	stopped    chan struct{}
}

// Start returns a reporter that works until [Reporter.Close].
func Start(cfg Config) *Reporter {
	ctx, stop := context.WithCancel(context.Background())
	r := &Reporter{Config: cfg, sampledLog: sampleLog(cfg.Logger), stop: stop, stopped: make(chan struct{})}
	r.budgets = budgets{emit: cfg.Events.Emit, now: cfg.Now, byTenant: map[string]*events.Event{}}
	go r.runPeriodicTasks(ctx)
	return r
}

// Close emits what has not been reported yet. Call it after the last outcome.
func (r *Reporter) Close() {
	r.stop()
	<-r.stopped
	r.budgets.flush()
}

// Observe implements [pipeline.Observer].
func (r *Reporter) Observe(outcome *pipeline.Outcome) {
	if outcome.IsAttempt() {
		r.reportDecision(outcome.Task, outcome.Decision)
	} else if outcome.Task != nil {
		r.budgets.addCorrections(outcome.Task)
	}
}

func (r *Reporter) runPeriodicTasks(ctx context.Context) {
	defer close(r.stopped)
	health, budgets := time.Tick(healthInterval), time.Tick(r.BudgetInterval)
	reported := r.reportStore(storeReport{})
	for {
		select {
		case <-ctx.Done():
			return
		case <-health:
			reported = r.reportStore(reported)
		case <-budgets:
			r.budgets.flush()
		}
	}
}
