package alerts

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	roundsMetric = prometheus.CounterOpts{Name: "weir_alerts_rounds_total", Help: "Rounds in which this process, as the leader, judged every alert."}

	leaderMetric = prometheus.NewDesc("weir_alerts_leader", "1 on the one process that counts events for alerts.", nil, nil)
	firingMetric = prometheus.NewDesc("weir_alerts_firing", "Subjects for which an alert is firing.", []string{"alert"}, nil)
	hitsMetric   = prometheus.NewDesc("weir_principal_hits",
		"Hits of the 20 most limited principals, within the window of token_hits.", []string{"principal"}, nil)
	budgetMetric = prometheus.NewDesc("weir_tenant_budget_used_ratio",
		"Share of its budget that a tenant had used at its latest check, for the 100 fullest.", []string{"tenant", "rule"}, nil)
)

// leaderCollector exports the figures that only the leader has. It builds them at each scrape, so
// the series of a principal or a tenant ends when it leaves its list, and their number stays bounded.
type leaderCollector struct{ leader *atomic.Pointer[leader] }

func (leaderCollector) Describe(out chan<- *prometheus.Desc) {
	for _, metric := range []*prometheus.Desc{leaderMetric, firingMetric, hitsMetric, budgetMetric} {
		out <- metric
	}
}

func (c leaderCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(metric *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(metric, prometheus.GaugeValue, value, labels...)
	}
	l := c.leader.Load()
	if l == nil {
		gauge(leaderMetric, 0)
		return
	}
	gauge(leaderMetric, 1)
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, firing := range l.firing {
		gauge(firingMetric, float64(len(firing.bySubject)), name)
	}
	principals, budgets := l.topLists(l.now())
	for _, p := range principals {
		gauge(hitsMetric, float64(p.Hits), p.Principal)
	}
	for _, b := range budgets {
		gauge(budgetMetric, b.Share, b.Tenant, b.Rule)
	}
}
