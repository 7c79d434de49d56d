package outbound_test

import (
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

var fullHistory = flag.Bool("full-history", false, "fill the history first in Sends, as some minutes of sending do")

// BenchmarkSends fills a paused queue for 10,000 tenants, lets each send 12 a minute, and then as fast as the machine
// allows. For each step it reports the webhooks a second, and the processor time of one in the worker and in NATS.
//
//	go test ./outbound -run '^$' -bench Sends -benchtime 1x
func BenchmarkSends(b *testing.B) {
	const each, gap = 9, 5 * time.Second
	d, rec, tenants := deploy(b, programToMeasure(b)), newReceiver(b, nil), *benchTenants
	b.ReportMetric(0, "ns/op")
	d.setQueue(b, "rate: 0/minute")
	if *fullHistory {
		d.fillHistory(b, tenants)
	}
	d.reportCost(b, "accepted", func() int {
		d.sendConcurrently(tenants*each, func(i int) subjects.Webhook {
			return subjects.Webhook{Tenant: fmt.Sprint(i % tenants), URL: fmt.Sprint(rec.URL, "/", i%tenants)}
		})
		return tenants * each
	})
	sentDuring := func(wait func()) func() int {
		return func() int {
			before := rec.count()
			wait()
			return rec.count() - before
		}
	}
	d.setQueue(b, "rate: 12/minute")
	rec.await(2 * tenants) // A tenant's first webhook also makes its secret.
	// The tenants start together, so only a whole number of gaps gives their rate.
	d.reportCost(b, "paced", sentDuring(func() { time.Sleep(2 * gap) }))
	d.setQueue(b, "rate: 120/minute")
	d.reportCost(b, "flat-out", sentDuring(func() { rec.await(tenants * (each - 1)) }))
}

// fillHistory writes made-up records straight into the history, until it drops its oldest.
func (d *deployment) fillHistory(b *testing.B, tenants int) {
	stream, err := d.js.Stream(b.Context(), "WEIR_WEBHOOK_HISTORY")
	testenv.Must(b, err)
	record := []byte(`1 {"queue":"webhooks","state":"delivered","host":"` + strings.Repeat("x", 200) + `"}` + "\n")
	for written := 0; stream.CachedInfo().State.FirstSeq <= 1; {
		for range 20_000 {
			id := written / 2 // A webhook has two records.
			testenv.Must(b, d.nc.Publish(fmt.Sprint("ratelimit.v1.internal.webhook.history.", id%tenants, ".old", id), record))
			written++
		}
		_, err := d.js.Publish(b.Context(), "ratelimit.v1.internal.webhook.history.0.last", record) // It is stored after the others.
		testenv.Must(b, err)
		_, err = stream.Info(b.Context())
		testenv.Must(b, err)
	}
}

// reportCost reports the rate of what work counts, and the processor time of one.
func (d *deployment) reportCost(b *testing.B, what string, work func() (count int)) {
	const used = "process_cpu_seconds_total"
	began, worker, broker := time.Now(), metricOf(b, d.worker, used), metricOf(b, d.broker, used)
	count := float64(work())
	b.ReportMetric(count/time.Since(began).Seconds(), what+"/s")
	b.ReportMetric((metricOf(b, d.worker, used)-worker)*1e6/count, "worker-µs/"+what)
	b.ReportMetric((metricOf(b, d.broker, used)-broker)*1e6/count, "nats-µs/"+what)
}
