package limiter_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

const adaptivePolicy = `
tiers: {premium: {multiplier: 2}}
rules:
  - {name: search, match: {resource: search}, per: [principal], limit: 1000/minute}
  - {name: shared, match: {resource: shared}, per: [], limit: 100/second, algorithm: token_bucket}
  - {name: other, match: {resource: other}, per: [principal], limit: 1000/minute}
adaptive:
  - {name: courier, service: Courier-MCP, rules: [search, shared], latency: 300ms, errors: 5%, floor: 25%, spare: [premium]}
`

const (
	adaSearch  = `{"resource":"search","user":"ada"}`
	slowReport = `{"service":"courier-mcp","calls":100,"failed":0,"latency_ms":2000}`
)

// reportUntil sends a report each second of the clock, until a peek shows a limit. An empty report is none.
func (d *deployment) reportUntil(report string, limit int64) {
	d.t.Helper()
	testenv.Eventually(d.t, fmt.Sprint("the limit ", limit), func() bool {
		if report != "" {
			d.send("load", report)
		}
		d.clock.Advance(time.Second)
		return d.decide("peek", adaSearch).Limit == limit
	})
}

func TestLimitsFallWithLoadAndRiseWhenReportsStop(t *testing.T) {
	onBothStores(t, adaptivePolicy, func(t *testing.T, d *deployment) {
		d.reportUntil(slowReport, 250)
		d.expect("check", adaSearch, `"limit":250`, `"remaining":249`, `"adapted":true`)
		for check, limit := range map[string]int64{`{"resource":"search","user":"bo","tier":"premium"}`: 2000, `{"resource":"other","user":"ada"}`: 1000} {
			if got := d.decide("check", check); got.Adapted || got.Limit != limit {
				t.Errorf("%s got %+v", check, got)
			}
		}
		// What fits the usual limit can still be admitted.
		d.expect("check", `{"resource":"search","user":"cy","cost":600}`, allowed)
		d.expect("check", `{"resource":"search","user":"cy","cost":600}`, limited, "retry_after_ms")
		d.expect("admin.explain", `{"check":`+adaSearch+`}`, `"limit":"250/minute"`, "lowered from 1000/minute by courier (factor 0.25): latency 2s is above 300ms")
		d.expect("admin.status", "", `"factor":0.25`, `"cause":"latency 2s is above 300ms"`)
		d.expectMetrics(`weir_adaptive_factor{name="courier",service="courier-mcp"} 0.25`)
		testenv.AwaitMetric(t, d.metrics[0], 2000.0/300, "weir_adaptive_pressure", "courier", "latency")

		d.reportUntil("", 1000)
		if d.decide("check", adaSearch).Adapted {
			t.Error("the usual limit is marked as adapted")
		}
		d.stop()
		all := d.events(events.Adaptive)
		if first, last := all[0], all[len(all)-1]; first.Status != events.Lowered || first.Adaptive != "courier" || last.Status != events.Restored || last.Factor != 1 {
			t.Errorf("got %+v", all)
		}
	})
}

func TestASparedTierDoesNotRefillASharedBucket(t *testing.T) {
	t.Parallel()
	d := deploy(t, adaptivePolicy)
	d.reportUntil(slowReport, 250)
	const check, spared = `{"resource":"shared","user":"ada"}`, `{"resource":"shared","user":"bo","tier":"premium"}`
	d.admit(25, check)
	d.expect("check", check, limited)
	d.clock.Advance(200 * time.Millisecond)
	d.admit(50, spared)
	d.admit(5, check)
	d.expect("check", check, limited)
}

func TestANewReplicaTakesOverTheFactor(t *testing.T) {
	t.Parallel()
	d := deploy(t, adaptivePolicy)
	d.reportUntil(`{"service":"courier-mcp","calls":100,"failed":80}`, 250)
	d.addReplica()
	d.eventually("peek", adaSearch, `"limit":250`)
	d.stops[0]()
	d.reportUntil(`{"service":"courier-mcp","calls":100,"failed":0,"latency_ms":20.5,"later":true}`, 1000)
}

func TestABadReportIsIgnored(t *testing.T) {
	t.Parallel()
	d := deploy(t, adaptivePolicy)
	bad := []string{
		"", "[]", "null", strings.Replace(slowReport, "100", "-1", 1), strings.Replace(slowReport, ":0", ":101", 1),
		strings.Replace(slowReport, "2000", "1e300", 1), strings.Replace(slowReport, "2000", `"2000"`, 1), slowReport + strings.Repeat(" ", 5000),
	}
	for _, report := range bad {
		d.expect("load", report, "bad_request")
	}
	d.send("load", strings.Replace(slowReport, "courier", "another", 1))
	d.expectMetrics(fmt.Sprint(`weir_load_reports_total{result="invalid"} `, len(bad)), `weir_load_reports_total{result="unwatched"} 1`)
	d.reportUntil(slowReport, 250)
	d.reportUntil(bad[4], 1000)
}
