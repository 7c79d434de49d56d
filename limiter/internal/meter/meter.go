// Package meter records what metered rules admit, restores their counters after the store is lost, and
// sends the notices that rules ask for.
//
// The meter adds each outcome to a table (table.go). Once a second the table becomes numbered batches,
// which are published in order until JetStream has them (outbox.go). The role usage keeps the history
// that is made from them, and restore.go and terms.go read it back.
package meter

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
)

// closeTimeout is how long a stopping replica waits for JetStream to store its last batches.
const closeTimeout = 10 * time.Second

// Pace says how soon the meter acts.
type Pace struct {
	// Interval is the time between two batches, and between two looks at the store's markers.
	Interval time.Duration
	// Settling is how long every replica is given to publish what it has, before the history is read.
	Settling time.Duration
}

// UsualPace is the pace of a running service, and TestPace that of one whose clock is a test's.
var (
	UsualPace = Pace{Interval: time.Second, Settling: 3 * time.Second}
	TestPace  = Pace{Interval: 100 * time.Millisecond, Settling: time.Second}
)

// Config is what a meter needs. Every field is required.
type Config struct {
	NATS      *nats.Conn
	JS        jetstream.JetStream
	Replicas  int
	Engine    *engine.Engine
	Emit      func(events.Event)
	Heartbeat *role.Heart
	Logger    *zap.Logger
	Metrics   prometheus.Registerer
	Pace      Pace
}

// Meter is a [pipeline.Observer]. It uses neither NATS nor the store until a rule has a meter or a notify.
type Meter struct {
	Config
	table   *table
	outbox  *outbox
	notices *notices
	markers *markers
	settled *settlements
	// plansChanged says that a tenant's plan has changed since the recorded terms were last reviewed.
	plansChanged atomic.Bool
	// historyAnswered says that the role usage has answered this replica, and historyAbsent that a request
	// has found nobody to answer it.
	historyAnswered, historyAbsent atomic.Bool

	restored prometheus.Counter
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// Start returns a meter that works until [Meter.Close].
func Start(cfg Config) (*Meter, error) {
	ctx, stop := context.WithCancel(context.Background())
	m := &Meter{Config: cfg, stop: stop, notices: newNotices(), settled: newSettlements(), markers: &markers{engine: cfg.Engine}}
	m.table = newTable(cfg.Engine, usualTableBounds)
	m.outbox = newOutbox(cfg.JS, &m.Config, m.table, maxOutboxBytes)
	metrics := promauto.With(cfg.Metrics)
	m.restored = metrics.NewCounter(prometheus.CounterOpts{
		Name: "weir_usage_restored_total", Help: "Counters that this replica restored from the history of use.",
	})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_usage_unpublished_seconds", Help: "Age of the oldest metered use that JetStream does not have yet.",
	}, func() float64 { return m.outbox.unpublishedFor().Seconds() })
	for _, work := range []func(context.Context){m.outbox.keepSealing, m.outbox.keepPublishing, m.keepRestoring, m.keepReviewingTerms, m.keepNotifying} {
		m.running.Go(func() { work(ctx) })
	}
	return m, nil
}

// Observe implements [pipeline.Observer].
func (m *Meter) Observe(outcome *pipeline.Outcome) {
	task := outcome.Task
	if task == nil || outcome.Remembered || (!task.Degraded && !concernsMeter(task.Gates)) {
		return
	}
	var scratch [4]engine.Use
	uses := task.AppendUse(scratch[:0])
	if len(uses) > 0 && (task.Kind != store.Settle || !m.settled.isRepeat(task)) {
		m.table.addUse(task, uses)
	}
	m.notices.observe(task)
}

func concernsMeter(gates []policy.Gate) bool {
	for i := range gates {
		if rule := gates[i].Rule; rule.Meter || len(rule.Notify) > 0 {
			return true
		}
	}
	return false
}

// Close sends the last notices and publishes the last use. It is called once no more outcomes can come.
func (m *Meter) Close() {
	m.stop()
	m.running.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if m.notices.anyDue() && m.mayNotify(ctx) { // Otherwise each counter's next check finds its notice due.
		m.sendNotices(ctx)
	}
	if err := m.outbox.drain(ctx); err != nil {
		m.Logger.Error("metered use is lost at shutdown", zap.Int("bytes", m.outbox.size()), zap.Error(err))
	}
}
