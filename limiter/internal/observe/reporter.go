// Package observe tells operators what the limiter does. It counts outcomes for Prometheus and for status
// requests, and turns them and the store's health into events and log lines.
package observe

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

// StartReporter returns a reporter that works until [Reporter.Close].
func StartReporter(cfg Config) *Reporter {
	ctx, stop := context.WithCancel(context.Background())
	r := &Reporter{Config: cfg, sampledLog: sampleLog(cfg.Logger), stop: stop, stopped: make(chan struct{})}
	r.budgets = budgets{emit: cfg.Events.Emit, byTenant: map[string]*budget{}}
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
		r.reportDecision(outcome.Task, outcome.Decision, outcome.At)
	} else if outcome.Task != nil {
		r.budgets.addCorrections(outcome.Task, outcome.At)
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

// storeReport is the status in the last Store event, and when that was emitted.
type storeReport struct {
	status string
	at     time.Time
}

// reportStore emits an event when the health of Redis changes, and repeats it while Redis is down.
func (r *Reporter) reportStore(last storeReport) storeReport {
	health, now := r.StoreStatus(), r.Now()
	event := events.Event{Type: events.Store, Replica: r.Replica, Status: events.Up}
	if !health.Up {
		event.Status, event.Error = events.Down, health.Error
		// The store times its outage by the real clock, while events use one that a test may have set.
		event.Since = now.Add(-time.Since(health.Since)).UTC()
	}
	reminderDue := !health.Up && now.Sub(last.at) >= events.DownReminder
	if health.Kind == "memory" || (event.Status == last.status && !reminderDue) {
		return last
	}
	r.Events.Emit(event)
	return storeReport{event.Status, now}
}
