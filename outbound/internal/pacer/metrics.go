package pacer

import (
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/deliver"
)

// metrics cover the worker's own shards, so they add up over workers. No label names a tenant.
type metrics struct {
	attempts, results                  *prometheus.CounterVec
	duration                           *prometheus.HistogramVec
	backlog, parked, deadLetters, ages *prometheus.GaugeVec
	shards                             prometheus.Gauge
	// shown is the queues that the gauges have had.
	shown map[string]bool
}

func newMetrics(registry prometheus.Registerer, flying *flights) *metrics {
	with := promauto.With(registry)
	counter := func(name, help, label string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"queue", label})
	}
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return with.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "weir_webhook_in_flight", Help: "Attempts under way."},
		func() float64 { return float64(flying.count()) })
	return &metrics{
		attempts: counter("weir_webhook_attempts_total", "Attempts, by the class of their HTTP status.", "status"),
		results:  counter("weir_webhook_results_total", "Webhooks delivered, set to retry, or given up.", "result"),
		duration: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "weir_webhook_attempt_seconds", Help: "How long attempts take.",
			Buckets: []float64{.01, .05, .1, .25, .5, 1, 2.5, 5, 10, 15, 30},
		}, []string{"queue"}),
		backlog:     gauge("weir_webhook_backlog", "Webhooks that are still to be delivered.", "queue", "state"),
		parked:      gauge("weir_webhook_parked", "How much of the backlog waits for a failing URL.", "queue"),
		deadLetters: gauge("weir_webhook_dead_letters", "Dead letters that are kept.", "queue"),
		ages:        gauge("weir_webhook_oldest_seconds", "How long the oldest first attempt has waited.", "queue"),
		shards:      with.NewGauge(prometheus.GaugeOpts{Name: "weir_webhook_shards", Help: "Shards that this worker holds, of 32."}),
		shown:       map[string]bool{},
	}
}

func (m *metrics) attempted(queue string, result deliver.Result, took time.Duration) {
	status := "error"
	if result.Status != 0 {
		status = fmt.Sprint(result.Status/100, "xx")
	}
	m.attempts.WithLabelValues(queue, status).Inc()
	m.duration.WithLabelValues(queue).Observe(took.Seconds())
}

func (m *metrics) show(p *policy.Policy, levels []level, now instant) {
	for name := range p.Outbound.Queues {
		m.shown[name] = true
	}
	totals := map[string]level{}
	for _, l := range levels {
		sum, begun := totals[l.Queue]
		if !begun {
			m.shown[l.Queue], sum.oldest = true, never
		}
		sum.Pending, sum.Retrying, sum.Dead, sum.parked = sum.Pending+l.Pending, sum.Retrying+l.Retrying, sum.Dead+l.Dead, sum.parked+l.parked
		sum.oldest = min(sum.oldest, l.oldest)
		totals[l.Queue] = sum
	}
	for name := range m.shown {
		sum, age := totals[name], time.Duration(0)
		if sum.Pending > 0 && sum.oldest < now {
			age = now.since(sum.oldest)
		}
		m.backlog.WithLabelValues(name, "pending").Set(float64(sum.Pending))
		m.backlog.WithLabelValues(name, "retrying").Set(float64(sum.Retrying))
		m.parked.WithLabelValues(name).Set(float64(sum.parked))
		m.deadLetters.WithLabelValues(name).Set(float64(sum.Dead))
		m.ages.WithLabelValues(name).Set(age.Seconds())
	}
}
