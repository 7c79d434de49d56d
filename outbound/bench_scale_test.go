package outbound_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// These flags scale the two largest cases of BenchmarkTargets. Give them after -args.
var (
	benchTenants = flag.Int("tenants", 10_000, "saturated tenants in TenThousandTenants")
	// At 6 a minute they send 1,000 webhooks a second.
	benchRate    = flag.Int("per-minute", 12, "each tenant's rate in TenThousandTenants")
	benchWindow  = flag.Duration("window", time.Minute, "for how long TenThousandTenants measures")
	benchQueued  = flag.Int("queued", 500_000, "the long backlog in StatusLookup")
	benchProgram = flag.String("program", "", "a weir to measure instead of this tree's")
)

func (d *deployment) setQueue(b *testing.B, settings string) {
	testenv.Must(b, os.WriteFile(d.policy, policyWith("queues: {webhooks: {"+settings+"}}"), 0o600))
	time.Sleep(2 * time.Second) // The worker notices a changed file within that.
}

// tenThousandTenants fills the queue while it is paused, lets every tenant send twice, and then compares
// each tenant's rate of arrivals with the rate that it was given.
func tenThousandTenants(b *testing.B, d *deployment) {
	tenants, gap, rec := *benchTenants, time.Minute/time.Duration(*benchRate), newReceiver(b, nil)
	const spareTime = 20 * time.Second
	each := int((*benchWindow+spareTime)/gap) + 3
	d.setQueue(b, "rate: 0/minute")
	d.sendConcurrently(tenants*each, func(i int) subjects.Webhook {
		return subjects.Webhook{Tenant: fmt.Sprint(i % tenants), URL: fmt.Sprint(rec.URL, "/", i%tenants)}
	})
	began := time.Now()
	expectEqual(b, "paused buckets", d.queues().Problems.Paused.Count, tenants)
	b.ReportMetric(time.Since(began).Seconds()*1000, "queues-ms")
	d.setQueue(b, fmt.Sprintf("rate: %d/minute", *benchRate))
	rec.await(2 * tenants)
	from := time.Now()
	time.Sleep(*benchWindow)
	b.ReportMetric(d.residentMB(b), "worker-MB")

	byTenant, total := map[string][]time.Time{}, 0
	for _, a := range rec.all() {
		if a.at.After(from) && a.at.Before(from.Add(*benchWindow)) {
			byTenant[a.path] = append(byTenant[a.path], a.at)
			total++
		}
	}
	percents := []float64{}
	for _, times := range byTenant {
		// A tenant that stalled at either end of the window must not look as if it had kept its pace.
		took := max(slices.MaxFunc(times, time.Time.Compare).Sub(slices.MinFunc(times, time.Time.Compare)), *benchWindow-2*gap)
		percents = append(percents, 100*float64(len(times)-1)*gap.Seconds()/took.Seconds())
	}
	if len(percents) == 0 {
		b.Fatal("nothing was sent")
	}
	b.ReportMetric(float64(total)/benchWindow.Seconds(), "sent/s")
	expectWithin(b, "tenants", float64(len(byTenant)), float64(tenants), float64(tenants))
	expectWithin(b, "slowest-%", slices.Min(percents), 98, 102)
	expectWithin(b, "fastest-%", slices.Max(percents), 98, 102)
}

// statusLookup asks two deployments in turn about random webhooks of one tenant, and compares the medians.
func statusLookup(b *testing.B, large *deployment) {
	const lookups = 2000
	rec, random := newReceiver(b, nil), rand.New(rand.NewPCG(1, 2))
	sides := []struct {
		*deployment
		queued int
		took   []time.Duration
	}{{deployment: deploy(b, large.program), queued: 500}, {deployment: large, queued: *benchQueued}}
	for _, side := range sides {
		side.setQueue(b, fmt.Sprint("rate: 0/minute, max_pending: ", max(side.queued, 100_000)))
		side.sendConcurrently(side.queued, func(i int) subjects.Webhook { return subjects.Webhook{Tenant: "a", URL: rec.URL, ID: fmt.Sprint(i)} })
	}
	for i := range 2 * lookups {
		side := &sides[i%2]
		began := time.Now()
		side.awaitState(fmt.Sprint(random.IntN(side.queued)), subjects.WebhookPending)
		side.took = append(side.took, time.Since(began))
	}
	var medians []float64
	for _, side := range sides {
		slices.Sort(side.took)
		medians = append(medians, float64(side.took[lookups/2].Microseconds()))
		b.ReportMetric(medians[len(medians)-1], fmt.Sprintf("median-µs-of-%d", side.queued))
		b.ReportMetric(float64(side.took[lookups*99/100].Microseconds()), fmt.Sprintf("p99-µs-of-%d", side.queued))
	}
	expectWithin(b, "ratio", medians[1]/medians[0], 0, 2)
}
