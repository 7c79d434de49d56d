package deliver

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/outbound/internal/queue"
)

// This file tells the outside world what the outbound role is doing: through metrics, events,
// the log, readiness and pages.

// maxBacklogEvents is how many backlogs one worker reports at a time. It picks those that have waited longest.
const maxBacklogEvents = 1000

// ReporterConfig lists where the reports go. Every field is required.
type ReporterConfig struct {
	Events    *events.Publisher
	Logger    *zap.Logger
	Metrics   prometheus.Registerer
	Problems  *role.Problems
	Heartbeat *role.Heart
}

// Reporter reports on one worker. Its metrics cover only that worker's shards, so they add up over
// workers. No label names a tenant, since there is no bound on their number.
type Reporter struct {
	ReporterConfig
	// InFlight counts the worker's running attempts, and Shards the shards that it owns.
	InFlight, Shards prometheus.Gauge

	attempts, results                  *prometheus.CounterVec
	attemptSeconds                     *prometheus.HistogramVec
	backlog, parked, deadLetters, ages *prometheus.GaugeVec
	// knownQueues is every queue that the gauges have shown, so that one which empties is set to zero.
	knownQueues map[string]bool
	failureLog  rate.Sometimes
}

// NewReporter registers the metrics.
func NewReporter(cfg ReporterConfig) *Reporter {
	with := promauto.With(cfg.Metrics)
	counter := func(name, help, label string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"queue", label})
	}
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return with.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	}
	return &Reporter{
		ReporterConfig: cfg, knownQueues: map[string]bool{}, failureLog: rate.Sometimes{Interval: 5 * time.Second},
		InFlight: with.NewGauge(prometheus.GaugeOpts{Name: "weir_webhook_in_flight", Help: "Attempts under way."}),
		Shards:   with.NewGauge(prometheus.GaugeOpts{Name: "weir_webhook_shards", Help: "Shards that this worker holds, of 32."}),
		attempts: counter("weir_webhook_attempts_total", "Attempts, by the class of their HTTP status.", "status"),
		results:  counter("weir_webhook_results_total", "Webhooks delivered, set to retry, given up or cancelled.", "result"),
		attemptSeconds: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "weir_webhook_attempt_seconds", Help: "How long attempts take.",
			Buckets: []float64{.01, .05, .1, .25, .5, 1, 2.5, 5, 10, 15, 30},
		}, []string{"queue"}),
		backlog:     gauge("weir_webhook_backlog", "Webhooks that are still to be delivered.", "queue", "state"),
		parked:      gauge("weir_webhook_parked", "How much of the backlog waits for a failing URL.", "queue"),
		deadLetters: gauge("weir_webhook_dead_letters", "Dead letters that are kept.", "queue"),
		ages:        gauge("weir_webhook_oldest_seconds", "How long the oldest first attempt has waited.", "queue"),
	}
}

// Attempt counts a finished attempt. Its HTTP status is 0 if no response came.
func (r *Reporter) Attempt(queueName string, httpStatus int, took time.Duration) {
	class := "error"
	if httpStatus != 0 {
		class = fmt.Sprint(httpStatus/100, "xx")
	}
	r.attempts.WithLabelValues(queueName, class).Inc()
	r.attemptSeconds.WithLabelValues(queueName).Observe(took.Seconds())
}

// Status reports that a webhook is now [events.Delivered], [events.Retrying] or [events.Dead].
func (r *Reporter) Status(hook *queue.Webhook, status string) {
	event := events.Event{
		Type: events.Webhook, Status: status, Tenant: hook.Tenant, Queue: hook.Queue, Webhook: hook.ID, Host: hook.Host(),
		Attempts: hook.Attempts, HTTPStatus: hook.HTTPStatus, Error: hook.Error,
	}
	level := zap.DebugLevel
	if status == events.Dead {
		level, event.Detail = zap.WarnLevel, hook.Reason
		event.Error = strings.TrimSuffix(hook.Reason+": "+hook.Error, ": ")
	}
	r.Events.Emit(event)
	r.results.WithLabelValues(hook.Queue, status).Inc()
	if line := r.Logger.Check(level, "webhook "+status); line != nil {
		line.Write(zap.String("tenant", hook.Tenant), zap.String("queue", hook.Queue), zap.String("id", hook.ID),
			zap.String("host", event.Host), zap.Int("attempts", hook.Attempts), zap.String("error", event.Error))
	}
}

// Cancelled counts a cancelled webhook. The request that cancelled it is audited where it was answered.
func (r *Reporter) Cancelled(hook *queue.Webhook) {
	r.results.WithLabelValues(hook.Queue, "cancelled").Inc()
}

// JetStreamFailed logs a failure at most every few seconds, since thousands of buckets may meet the same one.
func (r *Reporter) JetStreamFailed(err error) {
	r.failureLog.Do(func() { r.Logger.Warn("webhooks are waiting for JetStream", zap.Error(err)) })
}

// Full tells on-call that something in the worker's memory is full, which tenant holds the most of
// it if that is known, and what the worker does about it.
func (r *Reporter) Full(what, tenant, effect string) {
	r.Heartbeat.ReportFull(role.Full{What: what, Holder: role.TenantHolder(tenant), Effect: effect})
}

// Backlog is what one bucket holds.
type Backlog struct {
	queue.Key
	admin.Counts
	Parked int64
	// Oldest is when the longest-waiting untried webhook was accepted. If there is none, it is the time of the count.
	Oldest time.Time
}

// Recounted sets the gauges from the backlogs of all the worker's buckets. If counting them failed, it
// reports that the role cannot work instead. Only one goroutine may call it.
func (r *Reporter) Recounted(p *policy.Policy, backlogs []Backlog, now time.Time, failure error) {
	r.Problems.Set("reading JetStream", failure)
	if failure != nil {
		r.JetStreamFailed(failure)
		return
	}
	for name := range p.Outbound.Queues {
		r.knownQueues[name] = true
	}
	counts, parked, ages := map[string]admin.Counts{}, map[string]int64{}, map[string]time.Duration{}
	for _, b := range backlogs {
		r.knownQueues[b.Queue] = true
		counts[b.Queue] = counts[b.Queue].Plus(b.Counts)
		parked[b.Queue] += b.Parked
		if b.Pending > 0 {
			ages[b.Queue] = max(ages[b.Queue], now.Sub(b.Oldest))
		}
	}
	for name := range r.knownQueues {
		r.backlog.WithLabelValues(name, "pending").Set(float64(counts[name].Pending))
		r.backlog.WithLabelValues(name, "retrying").Set(float64(counts[name].Retrying))
		r.parked.WithLabelValues(name).Set(float64(parked[name]))
		r.deadLetters.WithLabelValues(name).Set(float64(counts[name].Dead))
		r.ages.WithLabelValues(name).Set(ages[name].Seconds())
	}
}

// OldBacklogs publishes an event for each bucket that has waited longer than the policy's alert allows.
func (r *Reporter) OldBacklogs(p *policy.Policy, backlogs []Backlog, now time.Time) {
	for _, b := range tooOld(p.Alerts.WebhookBacklog, backlogs, now) {
		r.Events.Emit(events.Event{Type: events.Backlog, Tenant: b.Tenant, Queue: b.Queue, Pending: b.Pending, Since: b.Oldest})
	}
}

func tooOld(alert *policy.LastingAlert, backlogs []Backlog, now time.Time) []Backlog {
	old := slices.DeleteFunc(slices.Clone(backlogs), func(b Backlog) bool { return alert == nil || b.Pending == 0 || now.Sub(b.Oldest) <= alert.For })
	slices.SortFunc(old, func(a, b Backlog) int { return a.Oldest.Compare(b.Oldest) })
	return old[:min(len(old), maxBacklogEvents)]
}
