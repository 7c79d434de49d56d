package outbound_test

import (
	"bufio"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// BenchmarkTargets runs the real program with the platform preset's rates, and fails if a target is
// missed. A send's start is timed where a receiver would time it, as the request arrives.
//
//	go test ./outbound -run '^$' -bench Targets -benchtime 1x
func BenchmarkTargets(b *testing.B) {
	program := programToMeasure(b)
	for _, target := range []struct {
		name    string
		measure func(*testing.B, *deployment)
	}{
		{"SaturatedTenant", saturatedTenant},
		{"Payments", payments},
		{"ThousandTenants", thousandTenants},
		{"TenThousandTenants", tenThousandTenants},
		{"StatusLookup", statusLookup},
		{"BacklogMemory", backlogMemory},
		{"HugeResponses", hugeResponses},
		{"Broadcast", largeBroadcast},
	} {
		b.Run(target.name, func(b *testing.B) {
			b.ReportMetric(0, "ns/op")
			target.measure(b, deploy(b, program))
		})
	}
}

func programToMeasure(b *testing.B) string {
	if *benchProgram != "" {
		return *benchProgram
	}
	return testenv.BuildWeir(b)
}

// deployment is three processes: NATS with the limiter and broadcasts, a worker, and the benchmark.
type deployment struct {
	*testbed
	program, policy string
	// broker and worker are the HTTP addresses of the process that has NATS, and of the first worker.
	broker, worker string
}

func deploy(b *testing.B, program string) *deployment {
	d := &deployment{program: program, policy: filepath.Join(b.TempDir(), "policy.yaml")}
	testenv.Must(b, os.WriteFile(d.policy, policyWith(), 0o600))
	address := testenv.FreeAddress(b)
	d.broker = d.serve(b, "--roles=limiter,broadcast", "--listen", address)
	d.testbed = testbedAt(b, "nats://"+address)
	d.worker = d.addWorker(b)
	return d
}

func (d *deployment) addWorker(b *testing.B) string {
	return d.serve(b, "--roles=outbound", "--nats", d.url)
}

func (d *deployment) serve(b *testing.B, flags ...string) (url string) {
	address := testenv.FreeAddress(b)
	testenv.Start(b, d.program, append([]string{"serve", "--policy", d.policy, "--http", address}, flags...)...).AwaitListening(b, address)
	testenv.Eventually(b, "readiness", func() bool {
		response, err := http.Get("http://" + address + "/ready")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	return "http://" + address
}

// residentMB is the worker's resident memory.
func (d *deployment) residentMB(b *testing.B) float64 {
	return metricOf(b, d.worker, "process_resident_memory_bytes") / 1e6
}

// metricOf reads a metric without labels from the process that has this HTTP address.
func metricOf(b *testing.B, process, name string) float64 {
	response, err := http.Get(process + "/metrics")
	testenv.Must(b, err)
	defer response.Body.Close()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if value, found := strings.CutPrefix(lines.Text(), name+" "); found {
			figure, err := strconv.ParseFloat(value, 64)
			testenv.Must(b, err)
			return figure
		}
	}
	b.Fatal("the process does not report ", name)
	return 0
}

// addedMB is how far the worker's memory peaks above where it was, while work runs.
func (d *deployment) addedMB(b *testing.B, work func()) (added float64) {
	before, done := d.residentMB(b), make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	for {
		added = max(added, d.residentMB(b)-before)
		select {
		case <-done:
			return added
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// expectWithin reports a figure, and fails unless it is from least to most.
func expectWithin(b *testing.B, unit string, figure, least, most float64) {
	b.Helper()
	if b.ReportMetric(figure, unit); figure < least || figure > most {
		b.Errorf("%s is %.1f; the target is %v to %v", unit, figure, least, most)
	}
}

// perWindow is the fewest and the most arrivals in any half-open window between two moments, so a stall
// at either end shows too. The most are in one that begins at an arrival, and the fewest in the first or
// in one that begins just after an arrival.
func perWindow(arrivals []arrival, window time.Duration, from, until time.Time) (fewest, most float64) {
	slices.SortFunc(arrivals, func(x, y arrival) int { return x.at.Compare(y.at) })
	before := func(end time.Time) int {
		i, _ := slices.BinarySearchFunc(arrivals, end, func(a arrival, end time.Time) int { return a.at.Compare(end) })
		return i
	}
	count := func(start time.Time) float64 { return float64(before(start.Add(window)) - before(start)) }
	fewest = count(from)
	for _, a := range arrivals[before(from):] {
		if most = max(most, count(a.at)); a.at.Add(window).Before(until) {
			fewest = min(fewest, count(a.at.Add(1)))
		}
	}
	return fewest, most
}

func TestPerWindowSeesBurstsAndStalls(t *testing.T) {
	for _, c := range []struct {
		seconds      []time.Duration
		fewest, most float64
	}{
		{[]time.Duration{0, 2, 4, 6, 8, 10}, 2, 2},
		{[]time.Duration{0, 2, 3, 4, 6, 8, 10}, 2, 3},
		{[]time.Duration{0, 2, 6, 8, 10}, 1, 2},
		{[]time.Duration{4, 6, 8, 10}, 0, 2},
		{[]time.Duration{0, 2, 4}, 0, 2},
	} {
		var arrivals []arrival
		for _, second := range c.seconds {
			arrivals = append(arrivals, arrival{at: testenv.Epoch.Add(second * time.Second)})
		}
		fewest, most := perWindow(arrivals, 4*time.Second, testenv.Epoch, testenv.Epoch.Add(10*time.Second))
		expectEqual(t, fmt.Sprintf("fewest and most of %d", c.seconds), []float64{fewest, most}, []float64{c.fewest, c.most})
	}
}

// saturatedTenant has three workers, and a receiver that takes 2 s.
func saturatedTenant(b *testing.B, d *deployment) {
	d.addWorker(b)
	d.addWorker(b)
	rec := newReceiver(b, func(http.ResponseWriter, *http.Request, int) { time.Sleep(2 * time.Second) })
	d.sendConcurrently(1000, func(int) subjects.Webhook { return subjects.Webhook{Tenant: "a", URL: rec.URL} })
	time.Sleep(90 * time.Second)
	until, arrivals := time.Now(), rec.await(1)
	fewest, most := perWindow(arrivals, time.Minute, arrivals[0].at, until)
	expectWithin(b, "fewest/min", fewest, 98, 100)
	expectWithin(b, "most/min", most, 98, 100)
}

func payments(b *testing.B, d *deployment) {
	rec := newReceiver(b, nil)
	d.sendConcurrently(500, func(i int) subjects.Webhook {
		return subjects.Webhook{Tenant: fmt.Sprint(i % 10), URL: rec.URL, Queue: "payments"}
	})
	arrivals := rec.await(500)
	fewest, most := perWindow(arrivals, time.Second, arrivals[0].at, arrivals[499].at)
	expectWithin(b, "fewest/s", fewest, 72, 80)
	expectWithin(b, "most/s", most, 72, 80)
}

// thousandTenants fills the queue while it is paused. It then measures for 70 s, and wakes a new
// tenant every second.
func thousandTenants(b *testing.B, d *deployment) {
	const tenants, each, newcomers = 1000, 130, 70
	rec, fresh := newReceiver(b, nil), newReceiver(b, nil)
	testenv.Must(b, os.WriteFile(d.policy, policyWith("queues: {webhooks: {rate: 0/minute}}"), 0o600))
	time.Sleep(2 * time.Second)
	d.sendConcurrently(tenants*each, func(i int) subjects.Webhook {
		return subjects.Webhook{Tenant: fmt.Sprint(i % tenants), URL: fmt.Sprint(rec.URL, "/", i%tenants)}
	})
	testenv.Must(b, os.WriteFile(d.policy, policyWith(), 0o600))
	rec.await(rec.count() + tenants)
	from, second := time.Now(), time.NewTicker(time.Second)
	defer second.Stop()
	var longest time.Duration
	for i := range newcomers {
		sent := time.Now()
		d.send(subjects.Webhook{Tenant: fmt.Sprint("new", i), URL: fresh.URL})
		longest = max(longest, fresh.await(i + 1)[i].at.Sub(sent))
		<-second.C
	}
	until, byTenant := time.Now(), map[string][]arrival{}
	for _, a := range rec.all() {
		byTenant[a.path] = append(byTenant[a.path], a)
	}
	fewest, most := 100.0, 0.0
	for _, arrivals := range byTenant {
		low, high := perWindow(arrivals, time.Minute, from, until)
		fewest, most = min(fewest, low), max(most, high)
	}
	expectWithin(b, "tenants", float64(len(byTenant)), tenants, tenants)
	expectWithin(b, "fewest/min", fewest, 95, 100)
	expectWithin(b, "most/min", most, 95, 100)
	expectWithin(b, "newcomer-ms", longest.Seconds()*1000, 0, 999)
}

// backlogMemory takes the worst case: the URL fails, so the worker reads and parks all 100,000.
func backlogMemory(b *testing.B, d *deployment) {
	const backlog = 100_000
	failing, healthy := newReceiver(b, answering(http.StatusBadGateway)), newReceiver(b, nil)
	body := strings.Repeat("x", 1000)
	added := d.addedMB(b, func() {
		began := time.Now()
		d.sendConcurrently(backlog-1, func(int) subjects.Webhook { return subjects.Webhook{Tenant: "a", URL: failing.URL, Body: body} })
		b.ReportMetric(backlog/time.Since(began).Seconds(), "accepted/s")
		d.send(subjects.Webhook{Tenant: "a", URL: healthy.URL})
		healthy.await(1)
	})
	expectWithin(b, "added-MB", added, 0, 50)
}

// hugeResponses are 50 MB each.
func hugeResponses(b *testing.B, d *deployment) {
	huge := make([]byte, 50<<20)
	rec := newReceiver(b, func(w http.ResponseWriter, _ *http.Request, _ int) { _, _ = w.Write(huge) })
	added := d.addedMB(b, func() {
		d.sendMany(subjects.Webhook{Tenant: "a", URL: rec.URL, Queue: "payments"}, "m", 100)
		rec.await(100)
	})
	expectWithin(b, "added-MB", added, 0, 20)
}

func largeBroadcast(b *testing.B, d *deployment) {
	began := time.Now()
	d.broadcast(toFans("b1", 10_000))
	b.ReportMetric(time.Since(began).Seconds()*1000, "reply-ms")
	d.expectNotifications(10_000)
	expectWithin(b, "10000-notified-ms", time.Since(began).Seconds()*1000, 0, 3000)
}
