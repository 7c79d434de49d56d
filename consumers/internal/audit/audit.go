// Package audit writes events to the audit log: files by day, or MongoDB.
package audit

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/feed"
)

// Sink is where records are kept.
type Sink interface {
	// Consume writes the events that the sink has not had yet, until ctx ends.
	Consume(context.Context, *Intake) error
	Search(context.Context, auditlog.Query) (auditlog.Page, error)
}

// Intake is what both sinks need to turn the event stream into records.
type Intake struct {
	events  feed.Feed
	log     *zap.Logger
	sinkUp  prometheus.Gauge
	written prometheus.Counter
	aside   prometheus.Counter
}

// NewIntake registers the role's metrics.
func NewIntake(js jetstream.JetStream, replicas int, log *zap.Logger, metrics prometheus.Registerer) *Intake {
	auto := promauto.With(metrics)
	in := &Intake{
		events: feed.Feed{JS: js, Stream: events.Stream(replicas), Logger: log, Progress: feed.NewProgress(metrics, "audit")},
		log:    log,
		sinkUp: auto.NewGauge(prometheus.GaugeOpts{Name: "weir_audit_sink_up", Help: "0 while the audit log cannot be written."}),
		written: auto.NewCounter(prometheus.CounterOpts{
			Name: "weir_audit_records_total", Help: "Audit records written.",
		}),
		aside: auto.NewCounter(prometheus.CounterOpts{
			Name: "weir_audit_set_aside_total", Help: "Events that could not be parsed.",
		}),
	}
	in.sinkUp.Set(1)
	return in
}

// records parses a batch, and sets aside what it cannot parse.
func (in *Intake) records(ctx context.Context, batch []feed.Message) ([]auditlog.Record, error) {
	records := make([]auditlog.Record, 0, len(batch))
	for _, msg := range batch {
		if !auditlog.Audited(msg.Subject()) {
			continue
		}
		if record, cause := auditlog.Parse(msg.Subject(), msg.Data()); cause == nil {
			records = append(records, record)
		} else if err := in.setAside(ctx, msg, cause); err != nil {
			return nil, err
		}
	}
	return records, nil
}

// insist repeats an attempt on the sink until it succeeds or ctx ends.
func (in *Intake) insist(ctx context.Context, attempt func() error) error {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(100*time.Millisecond), backoff.WithMaxInterval(3*time.Second), backoff.WithMaxElapsedTime(0),
	)
	var logged time.Time
	err := backoff.RetryNotify(attempt, backoff.WithContext(pauses, ctx), func(err error, _ time.Duration) {
		in.sinkUp.Set(0)
		if time.Since(logged) > time.Minute {
			logged = time.Now()
			in.log.Error("the audit log cannot be written; events wait in NATS", zap.Error(err))
		}
	})
	if err == nil && !logged.IsZero() {
		in.sinkUp.Set(1)
		in.log.Info("the audit log can be written again")
	}
	return err
}
