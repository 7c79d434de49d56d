// Package audit reads the event stream and writes the audit log, to a file for each day or to MongoDB.
package audit

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

// Sink is where records are kept.
type Sink interface {
	// Consume writes the events that the sink has not had yet, until ctx ends.
	Consume(context.Context, *Intake) error
	Search(context.Context, auditlog.Query) (auditlog.Page, error)
}

// Intake is what both sinks share: the event stream, the turning of events into records, and the
// reporting of a sink that fails. One goroutine uses it at a time.
type Intake struct {
	events   feed.Feed
	log      *zap.Logger
	problems *role.Problems
	heart    *role.Heart
	sinkUp   prometheus.Gauge
	written  prometheus.Counter
	setAside *setAside
}

// newIntake registers the role's metrics.
func newIntake(settings role.Env) *Intake {
	problems := settings.Problems
	metrics := promauto.With(settings.Metrics)
	in := &Intake{
		events: feed.Feed{
			JS: settings.JS, Stream: events.Stream(settings.Replicas), Logger: settings.Logger, Progress: feed.NewProgress(settings.Metrics, "audit"),
			Health: func(err error) { problems.Set("reading events", err) },
		},
		log:      settings.Logger,
		problems: problems,
		heart:    settings.Heart,
		sinkUp:   metrics.NewGauge(prometheus.GaugeOpts{Name: "weir_audit_sink_up", Help: "0 while the audit log cannot be written."}),
		written:  metrics.NewCounter(prometheus.CounterOpts{Name: "weir_audit_records_total", Help: "Audit records written."}),
		setAside: newSetAside(settings),
	}
	in.sinkUp.Set(1)
	return in
}

// entry is a record, and the place of its event in the stream.
type entry struct {
	auditlog.Record
	position feed.Position
}

// entries returns the records of a batch, and sets aside the events that it cannot parse.
func (in *Intake) entries(ctx context.Context, batch []feed.Message) []entry {
	entries := make([]entry, 0, len(batch))
	for _, msg := range batch {
		if !auditlog.Audited(msg.Subject()) {
			continue
		}
		record, err := auditlog.Parse(msg.Subject(), msg.Data())
		if err != nil {
			in.setAside.keep(ctx, msg, err)
			continue
		}
		entries = append(entries, entry{record, msg.Position})
	}
	return entries
}

var sinkRetries = retry.Policy{First: 100 * time.Millisecond, Longest: 3 * time.Second}

// retryUntilDone repeats an attempt on the sink until it succeeds or ctx ends. Meanwhile the role
// is not ready, and says why.
func (in *Intake) retryUntilDone(ctx context.Context, attempt func() error) error {
	const part = "writing the audit log"
	failed, onceAMinute := false, rate.Sometimes{Interval: time.Minute}
	err := sinkRetries.Do(ctx, attempt, func(err error) {
		failed = true
		in.sinkUp.Set(0)
		onceAMinute.Do(func() { in.log.Error("the audit log cannot be written; events wait in NATS", zap.Error(err)) })
		if errors.Is(err, errFolderInUse) {
			// The other process does the work. A rolling upgrade stops it only once this one is ready.
			in.problems.Set(part, nil)
			in.events.Progress.Reset()
			return
		}
		in.problems.Set(part, err)
		in.events.Progress.Interrupt()
	})
	if err == nil && failed {
		in.sinkUp.Set(1)
		in.problems.Set(part, nil)
		in.log.Info("the audit log can be written again")
	}
	return err
}
