// Package meter records what metered rules admit, restores their counters after the store is lost, and
// sends the notices that rules ask for.
//
// The meter adds use to tables (table.go). What a shared store counted goes on the page of a book, of which
// the store has a copy (books.go). Once a second the tables become numbered batches, which are published in
// order until JetStream has them (outbox.go). The role usage keeps the history that is made from them, and
// restore.go and terms.go read it back.
package meter

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/rpc"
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

// PaceOf returns the pace for an interval. A busy replica may need a second to publish, however short that is.
func PaceOf(interval time.Duration) Pace {
	return Pace{Interval: interval, Settling: max(3*interval, time.Second)}
}

// Config is what a meter needs. Every field but Disk is required.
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
	Disk      Disk
}

// Disk keeps the counts of a store in memory. The meter saves them together with its unpublished batches, before it
// publishes those, so that a kill takes the same use from a quota and from its bill.
type Disk interface {
	// Bills returns the batches that an earlier process may not have published.
	Bills() [][]byte
	Save(bills [][]byte)
}

// Meter is a [pipeline.Observer]. It sends nothing to NATS or the store until a rule has a meter or a notify.
type Meter struct {
	Config
	table   *table
	books   *books
	outbox  *outbox
	notices *notices
	markers *markers
	ids     *idMemory
	// plansChanged says that a tenant's plan has changed since the recorded terms were last reviewed.
	plansChanged atomic.Bool
	// historyAnswered says that the role usage has answered this replica, and historyAbsent that a request
	// has found nobody to answer it.
	historyAnswered, historyAbsent atomic.Bool

	restored prometheus.Counter
	owning   *nats.Subscription
	stop     context.CancelFunc
	running  sync.WaitGroup
}

func newMeter(cfg Config, bounds tableBounds) *Meter {
	shared, _ := cfg.Engine.Store.(store.Shared)
	m := &Meter{Config: cfg, notices: newNotices(), ids: newIDMemory(), markers: &markers{shared: shared, partitions: cfg.Engine.Store.Partitions()}}
	m.table = newTable(cfg.Engine, bounds, make(chan struct{}, 1))
	m.books = newBooks(shared, m.table)
	m.outbox = newOutbox(&m.Config, m.table, m.books, maxOutboxBytes)
	return m
}

// Start returns a meter that works until [Meter.Close].
func Start(cfg Config) (*Meter, error) {
	m := newMeter(cfg, usualTableBounds)
	owning, err := rpc.Handle(cfg.NATS, ownerPrefix+m.books.owner, m.books.holds)
	if err != nil {
		return nil, fmt.Errorf("subscribe: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	m.owning, m.stop = owning, stop
	metrics := promauto.With(cfg.Metrics)
	m.restored = metrics.NewCounter(prometheus.CounterOpts{
		Name: "weir_usage_restored_total", Help: "Counters that this replica restored from the history of use.",
	})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_usage_unpublished_seconds", Help: "Age of the oldest metered use that JetStream does not have yet.",
	}, func() float64 { return m.outbox.unpublishedFor().Seconds() })
	for _, work := range []func(context.Context){m.outbox.keepSealing, m.outbox.keepPublishing, m.keepAdopting, m.keepConfirming, m.keepRestoring, m.keepReviewingTerms, m.keepNotifying} {
		m.running.Go(func() { work(ctx) })
	}
	for _, b := range m.books.byPartition {
		m.running.Go(func() { b.keepTrimming(ctx, cfg.Pace.Interval) })
	}
	return m, nil
}

// Observe implements [pipeline.Observer].
func (m *Meter) Observe(outcome *pipeline.Outcome) {
	task := outcome.Task
	if task == nil || outcome.Remembered || (!task.Degraded && !task.MayBeChargedElsewhere() && !concernsMeter(task.Gates)) {
		return
	}
	m.forgetVoided(task)
	// A shared store has told its use already.
	if onPage := m.books.shared != nil && !task.Degraded; !onPage || task.Kind == store.Settle {
		m.record(task, onPage)
	}
	m.notices.observe(task)
}

func (m *Meter) record(task *engine.Task, onPage bool) {
	var scratch [4]store.Use
	uses := task.AppendUse(scratch[:0])
	switch repeat := len(uses) > 0 && m.ids.isRepeat(task); {
	case len(uses) == 0 && !task.Degraded:
		m.SettledElsewhere(task, false) // This replica may be the one that admitted the check.
	case onPage, repeat:
	case !task.Degraded:
		m.table.addUse(uses, false)
	case len(task.Doubts) > 0:
		m.outbox.doubtful.add(task, uses)
	default:
		m.table.addUse(uses, true)
		m.outbox.unconfirmed.add(billOf(task, uses))
	}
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
	defer func() { _ = m.owning.Unsubscribe() }() // It fails only on a closed connection.
	m.stop()
	m.running.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if m.notices.anyDue() && m.mayNotify(ctx) { // Otherwise each counter's next check finds its notice due.
		m.sendNotices(ctx)
	}
	if err := m.outbox.drain(ctx); err != nil {
		m.Logger.Error("metered use is not published at shutdown, and is lost unless Redis counted it", zap.Int("bytes", m.outbox.size()), zap.Error(err))
	}
	for _, b := range m.books.byPartition {
		b.trim(ctx)
	}
}
