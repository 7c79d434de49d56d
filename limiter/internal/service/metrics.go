package service

import (
	"cmp"
	"errors"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/subjects"
)

const (
	// Besides the services that the policy names, the first maxServices of up to maxServiceBytes get
	// a label of their own. The rest share otherLabel, as do the rules of series past maxSeries.
	maxServices     = 50
	maxServiceBytes = 64
	maxSeries       = 5000
	otherLabel      = "other"
	noneLabel       = "none"
)

type metrics struct {
	latency, batchSize                   prometheus.Histogram
	decisions, errors, skips, shadowHits *prometheus.CounterVec
	degraded                             prometheus.Counter

	mu      sync.Mutex
	series  map[labels]prometheus.Counter
	tallies map[string]*tally
}

type labels struct{ service, rule, result string }

type tally struct {
	label string
	limiteradmin.Tally
}

func newMetrics(registry prometheus.Registerer, q *queue, storeStatus func() limiteradmin.StoreStatus) *metrics {
	with := promauto.With(registry)
	counters := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "weir_queue_length", Help: "Checks waiting for the store."},
		func() float64 { return float64(q.length()) })
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "weir_store_up", Help: "1 while the counter store works."}, func() float64 {
		if storeStatus().Up {
			return 1
		}
		return 0
	})
	return &metrics{
		series: map[labels]prometheus.Counter{}, tallies: map[string]*tally{},
		decisions:  counters("weir_decisions_total", "Decisions, by the rule that they describe.", "service", "rule", "result"),
		errors:     counters("weir_request_errors_total", "Requests that could not be judged.", "code"),
		skips:      counters("weir_rule_skips_total", "Checks that matched a rule but lacked a field that it counts by.", "rule", "field"),
		shadowHits: counters("weir_shadow_hits_total", "Checks that a shadow rule would have refused.", "rule"),
		degraded:   with.NewCounter(prometheus.CounterOpts{Name: "weir_degraded_decisions_total", Help: "Decisions made without the store."}),
		latency: with.NewHistogram(prometheus.HistogramOpts{
			Name: "weir_request_duration_seconds", Help: "Time from a request's arrival to its reply.",
			Buckets: prometheus.ExponentialBuckets(0.000125, 2, 14),
		}),
		batchSize: with.NewHistogram(prometheus.HistogramOpts{
			Name: "weir_store_batch_size", Help: "Checks that went to the store together.",
			Buckets: prometheus.ExponentialBuckets(1, 2, 11),
		}),
	}
}

func (m *metrics) countDecision(task *engine.Task, d *subjects.Decision) {
	result := string(d.Reason)
	switch {
	case d.Bypass != "":
		result = "bypassed"
	case d.Duplicate:
		result = "duplicate"
	case d.Allowed:
		result = "allowed"
	}
	for _, skip := range task.Skipped {
		m.skips.WithLabelValues(skip.Rule.Name, skip.Lacking).Inc()
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	service := m.tallyOf(task.Call.Service, task.Policy)
	if d.Allowed {
		service.Allowed++
	} else {
		service.Refused++
	}
	if d.Degraded {
		service.Degraded++
		m.degraded.Inc()
	}
	key := labels{service.label, cmp.Or(d.Rule, d.Bypass, noneLabel), result}
	counter := m.series[key]
	if counter == nil {
		if len(m.series) >= maxSeries {
			key.rule = otherLabel
		}
		counter = m.decisions.WithLabelValues(key.service, key.rule, key.result)
		m.series[key] = counter
	}
	counter.Inc()
}

func (m *metrics) tallyOf(service string, p *policy.Policy) *tally {
	label := cmp.Or(check.Name(service), noneLabel)
	if known := m.tallies[label]; known != nil {
		return known
	}
	if !p.NamesService(label) && label != noneLabel && (len(m.tallies) >= maxServices || len(label) > maxServiceBytes) {
		label = otherLabel
	}
	if m.tallies[label] == nil {
		label = strings.Clone(label) // It is a slice of the whole request.
		m.tallies[label] = &tally{label: label}
	}
	return m.tallies[label]
}

func (m *metrics) countError(err error) {
	code := subjects.Unavailable
	if coded, ok := errors.AsType[*subjects.Error](err); ok {
		code = coded.Code
	}
	m.errors.WithLabelValues(string(code)).Inc()
}

func (m *metrics) byService() map[string]limiteradmin.Tally {
	m.mu.Lock()
	defer m.mu.Unlock()
	services := make(map[string]limiteradmin.Tally, len(m.tallies))
	for label, service := range m.tallies {
		services[label] = service.Tally
	}
	return services
}
