package adaptive

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"
)

type metrics struct {
	reports    *prometheus.CounterVec
	invalidLog rate.Sometimes
}

func newMetrics(registry prometheus.Registerer, gauges prometheus.Collector) *metrics {
	registry.MustRegister(gauges)
	return &metrics{
		invalidLog: rate.Sometimes{Interval: time.Minute},
		reports: promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
			Name: "weir_load_reports_total", Help: "Load reports: used, invalid, or unwatched if no adaptive entry names the service.",
		}, []string{"result"}),
	}
}

var (
	factorGauge = prometheus.NewDesc("weir_adaptive_factor",
		"The share of an adaptive entry's limits that is in force.", []string{"name", "service"}, nil)
	pressureGauge = prometheus.NewDesc("weir_adaptive_pressure",
		"What the service last reported, as a multiple of its target for latency or errors. Above 1, limits fall.", []string{"name", "service", "cause"}, nil)
)

// gauges reads the entries when it is scraped, so one that leaves the policy leaves the metrics too.
type gauges struct{ adapter *Adapter }

func (gauges) Describe(descriptions chan<- *prometheus.Desc) {
	descriptions <- factorGauge
	descriptions <- pressureGauge
}

func (g gauges) Collect(samples chan<- prometheus.Metric) {
	g.adapter.mu.Lock()
	defer g.adapter.mu.Unlock()
	for name, e := range *g.adapter.entries.Load() {
		service := e.settings.Service
		samples <- prometheus.MustNewConstMetric(factorGauge, prometheus.GaugeValue, rounded(e.state.Factor), name, service)
		samples <- prometheus.MustNewConstMetric(pressureGauge, prometheus.GaugeValue, e.state.Slowness, name, service, "latency")
		samples <- prometheus.MustNewConstMetric(pressureGauge, prometheus.GaugeValue, e.state.Failing, name, service, "errors")
	}
}
