package observe

import (
	"cmp"
	"errors"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/subjects"
)

const (
	// A service that the policy names always has a label of its own. So do maxServices others whose
	// names have up to maxServiceBytes, and one tenant may bring in maxServicesForOne of those.
	maxServices       = 100
	maxServicesForOne = 50
	maxServiceBytes   = 64
	// weir_decisions_total names the rule in maxSeries series, of which one service may have maxSeriesForOne.
	maxSeries       = 5000
	maxSeriesForOne = 4000
	// otherLabel stands for a service or a rule that is past those bounds, and noneLabel for the lack of one.
	otherLabel = "other"
	noneLabel  = "none"
)

// Metrics is a [pipeline.Observer] that counts outcomes.
type Metrics struct {
	decisions, errors, skips, shadowHits *prometheus.CounterVec
	degraded                             prometheus.Counter

	mu sync.Mutex
	// series holds the counters of decisions, because a look-up in the vector is several times slower.
	series                      map[seriesLabels]prometheus.Counter
	services                    map[string]*service
	seriesShares, serviceShares *fair.Shares
}

type seriesLabels struct{ service, rule, result string }

type service struct {
	label string
	tally admin.Tally
}

// NewMetrics registers the metrics.
func NewMetrics(registry prometheus.Registerer, storeStatus func() admin.StoreStatus) *Metrics {
	with := promauto.With(registry)
	counters := func(name, help string, labels ...string) *prometheus.CounterVec {
		return with.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "weir_store_up", Help: "1 while the counter store works."}, func() float64 {
		if storeStatus().Up {
			return 1
		}
		return 0
	})
	return &Metrics{
		series: map[seriesLabels]prometheus.Counter{}, seriesShares: fair.NewShares(maxSeriesForOne, maxSeries),
		services: map[string]*service{}, serviceShares: fair.NewShares(maxServicesForOne, maxServices),
		decisions:  counters("weir_decisions_total", "Decisions, by the rule that they describe.", "service", "rule", "result"),
		errors:     counters("weir_request_errors_total", "Requests that could not be judged.", "code"),
		skips:      counters("weir_rule_skips_total", "Checks that matched a rule but lacked a field that it counts by.", "rule", "field"),
		shadowHits: counters("weir_shadow_hits_total", "Checks that a shadow rule would have refused.", "rule"),
		degraded:   with.NewCounter(prometheus.CounterOpts{Name: "weir_degraded_decisions_total", Help: "Decisions made without the store."}),
	}
}

// Observe implements [pipeline.Observer].
func (o *Metrics) Observe(outcome *pipeline.Outcome) {
	switch {
	case outcome.Err != nil:
		o.countError(outcome.Err)
	case outcome.IsAttempt() && !outcome.Continues():
		o.countDecision(outcome.Task, outcome.Decision)
	}
}

func (o *Metrics) countDecision(task *engine.Task, d *subjects.Decision) {
	for _, skip := range task.Skipped {
		o.skips.WithLabelValues(skip.Rule.Name, skip.Lacking).Inc()
	}
	for _, rule := range d.Shadow {
		o.shadowHits.WithLabelValues(rule).Inc()
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	service := o.serviceOf(task)
	if d.Allowed {
		service.tally.Allowed++
	} else {
		service.tally.Refused++
	}
	if d.Degraded {
		service.tally.Degraded++
		o.degraded.Inc()
	}
	o.seriesOf(seriesLabels{service.label, cmp.Or(d.Rule, d.Bypass, noneLabel), resultLabel(d)}).Inc()
}

func resultLabel(d *subjects.Decision) string {
	switch {
	case d.Bypass != "":
		return "bypassed"
	case d.Duplicate:
		return "duplicate"
	case d.Allowed:
		return "allowed"
	}
	return string(d.Reason)
}

func (o *Metrics) seriesOf(labels seriesLabels) prometheus.Counter {
	if counter := o.series[labels]; counter != nil {
		return counter
	}
	if !o.seriesShares.Take(fair.Named(labels.service), 1) {
		labels.rule = otherLabel
	}
	counter := o.decisions.WithLabelValues(labels.service, labels.rule, labels.result)
	o.series[labels] = counter
	return counter
}

func (o *Metrics) serviceOf(task *engine.Task) *service {
	label := cmp.Or(check.Name(task.Call.Service), noneLabel)
	if known := o.services[label]; known != nil {
		return known
	}
	hasOwnLabel := label == noneLabel || task.Policy.NamesService(label) ||
		(len(label) <= maxServiceBytes && o.serviceShares.Take(fair.OwnerOf(task.Call.Request), 1))
	if !hasOwnLabel {
		label = otherLabel
	}
	if o.services[label] == nil {
		label = strings.Clone(label) // It would otherwise keep the whole request in memory.
		o.services[label] = &service{label: label}
	}
	return o.services[label]
}

func (o *Metrics) countError(err error) {
	code := subjects.Unavailable
	if coded, ok := errors.AsType[*subjects.Error](err); ok {
		code = coded.Code
	}
	o.errors.WithLabelValues(string(code)).Inc()
}

// Tallies returns the decisions since the start, by service label.
func (o *Metrics) Tallies() map[string]admin.Tally {
	o.mu.Lock()
	defer o.mu.Unlock()
	tallies := make(map[string]admin.Tally, len(o.services))
	for label, service := range o.services {
		tallies[label] = service.tally
	}
	return tallies
}
