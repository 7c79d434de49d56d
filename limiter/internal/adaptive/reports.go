package adaptive

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

const (
	// maxReports are kept for one entry between two steps. That is as many processes as a service may have.
	maxReports     = 4096
	maxReportBytes = 4096
	maxCalls       = 1_000_000_000
	maxLatencyMS   = float64(time.Hour / time.Millisecond)
)

// parseReport ignores fields that it does not know, since a publisher would never learn of a refusal.
func parseReport(text []byte) (report subjects.Load, err error) {
	if len(text) > maxReportBytes {
		return report, errors.New("is larger than 4 KiB")
	}
	if err := json.Unmarshal(text, &report); err != nil {
		return report, err
	}
	report.Service = check.Fold(report.Service)
	switch {
	case report.Service == "":
		return report, errors.New("service: is required")
	case report.Calls < 0 || report.Calls > maxCalls:
		return report, errors.New("calls: must be from 0 to a billion")
	case report.Failed < 0 || report.Failed > report.Calls:
		return report, errors.New("failed: must be from 0 to calls")
	case report.LatencyMS < 0 || report.LatencyMS > maxLatencyMS:
		return report, errors.New("latency_ms: must be from 0 to an hour")
	}
	return report, nil
}

func (a *Adapter) hearReport(msg *nats.Msg) {
	report, err := parseReport(msg.Data)
	if err != nil {
		a.metrics.reports.WithLabelValues("invalid").Inc()
		a.metrics.invalidLog.Do(func() { a.Logger.Warn("ignoring a load report", zap.Error(err)) })
		err = rpc.BadRequest("%v", err)
	} else {
		a.metrics.reports.WithLabelValues(a.collect(report)).Inc()
	}
	if msg.Reply != "" { // Someone who tries a report by hand can send it as a request, to see what is wrong.
		rpc.Reply(msg, struct{}{}, err)
	}
}

// collect gives a report to the entries that watch its service, and returns the result for the metrics.
func (a *Adapter) collect(report subjects.Load) (result string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	result = "unwatched"
	for _, e := range *a.entries.Load() {
		if e.settings.Service != report.Service {
			continue
		}
		result = "used"
		if report.Calls > 0 && len(e.reports) < maxReports {
			e.reports, e.fresh = append(e.reports, report), true
		}
	}
	return result
}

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
