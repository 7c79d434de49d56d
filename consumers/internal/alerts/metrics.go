package alerts

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	leaderMetric = prometheus.NewDesc("weir_alerts_leader", "1 on the one process that counts events for alerts.", nil, nil)
	firingMetric = prometheus.NewDesc("weir_alerts_firing", "Subjects for which an alert is firing.", []string{"alert"}, nil)
	hitsMetric   = prometheus.NewDesc("weir_principal_hits",
		"Hits of the 20 most limited principals, within the window of token_hits.", []string{"principal"}, nil)
	budgetMetric = prometheus.NewDesc("weir_tenant_budget_used_ratio",
		"Share of its budget that a tenant had used at its latest check, for the 100 fullest.", []string{"tenant", "rule"}, nil)
)

// collector reads the top lists at each scrape, so a series ends when its subject leaves the list.
// Only the leader has them, so they need no merging across replicas.
type collector struct{ leader *atomic.Pointer[leader] }

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, metric := range []*prometheus.Desc{leaderMetric, firingMetric, hitsMetric, budgetMetric} {
		out <- metric
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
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
	for name, b := range l.books {
		gauge(firingMetric, float64(len(b.firing)), name)
	}
	principals, budgets := l.tops(l.now())
	for _, p := range principals {
		gauge(hitsMetric, float64(p.Hits), p.Principal)
	}
	for _, b := range budgets {
		gauge(budgetMetric, b.Share, b.Tenant, b.Rule)
	}
}
