package redisstore

import (
	"fmt"
	random "math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

// The standard workload has 10,000 callers in 100 tenants. It keeps 256 checks in flight, which a
// replica's two workers send to Redis 128 at a time.
const (
	standardCallers, standardTenants, standardBatch = 10_000, 100, 128
	// scaleSlices is how often each cluster has its turn, so that all meet the same noise of the machine.
	scaleSlices = 8
)

// scaleWorkloads make a caller's check of three gates.
var scaleWorkloads = []struct {
	name  string
	check func(caller, tenant string) store.Op
}{
	{"standard", func(caller, tenant string) store.Op {
		op := checkOp(1e9, "ip:"+caller, "principal:"+caller, "tenant-total:"+tenant)
		op.Gates[2].Tenant = tenant
		return op
	}},
	{"per tenant", func(caller, tenant string) store.Op {
		return ofTenant(tenant, checkOp(1e9, "tenant-ip:"+caller, "tenant-user:"+caller, "tenant-total:"+tenant))
	}},
}

// BenchmarkScale reports the processor time that the busiest master of a cluster spends for each check that
// the whole cluster decides, with one partition for each master. It also reports what the store's Go code
// spends, which is more for a check that spans partitions. Run it with -benchtime 1x.
//
// A script has a fixed cost, so the time depends on how many checks share one. "Load per master" gives
// each master the standard workload: a cluster of three gets three times the callers, tenants and checks
// at once. That is what sizing needs, since masters are added as load grows. "Load in all" divides one
// standard workload among the masters, so their scripts shrink. It is the worse case.
func BenchmarkScale(b *testing.B) {
	var clusters []*scaleCluster
	for _, masters := range []int{1, 3, 6} {
		nodes := testenv.StartRedisClusterOf(b, masters)
		clusters = append(clusters, &scaleCluster{nodes: nodes, store: openSpread(b, nodes, masters)})
	}
	for _, workload := range scaleWorkloads {
		b.Run(workload.name+"/load per master", func(b *testing.B) {
			for _, c := range clusters {
				c.prepare(b, len(c.nodes), workload.check)
			}
			if ratio := compareClusters(b, clusters); ratio > 0.5 {
				b.Errorf("the busiest of three masters takes %.2f of the time that one takes", ratio)
			}
		})
		b.Run(workload.name+"/load in all", func(b *testing.B) {
			for _, c := range clusters {
				c.prepare(b, 1, workload.check)
			}
			compareClusters(b, clusters)
		})
	}
}

// compareClusters reports each cluster's times, and returns the second's as a share of the first's.
func compareClusters(b *testing.B, clusters []*scaleCluster) float64 {
	for b.Loop() {
		for range scaleSlices {
			for _, c := range clusters {
				c.measure(b)
			}
		}
	}
	for _, c := range clusters {
		b.ReportMetric(c.busiestMicroseconds(), fmt.Sprintf("redis-µs/check@%d", len(c.nodes)))
		b.ReportMetric(float64(c.ownTime.Microseconds())/float64(c.checks), fmt.Sprintf("weir-µs/check@%d", len(c.nodes)))
	}
	ratio := clusters[1].busiestMicroseconds() / clusters[0].busiestMicroseconds()
	b.ReportMetric(ratio, "three/one")
	b.ReportMetric(0, "ns/op")
	return ratio
}

// scaleCluster is a cluster under one workload.
type scaleCluster struct {
	nodes []*testenv.Redis
	store *Store

	// callers holds each caller's check, and batch is filled from it at random.
	callers, batch []store.Op
	random         *random.Rand
	checks         int
	// seconds is the processor time of each master, and ownTime is that of this process.
	seconds []float64
	ownTime time.Duration
}

// prepare makes a multiple of the standard workload, and creates all its counters.
func (c *scaleCluster) prepare(b *testing.B, multiple int, check func(caller, tenant string) store.Op) {
	c.random, c.checks, c.ownTime, c.seconds = random.New(random.NewPCG(1, 0)), 0, 0, make([]float64, len(c.nodes))
	c.callers, c.batch = make([]store.Op, standardCallers*multiple), make([]store.Op, standardBatch*multiple)
	for _, node := range c.nodes {
		testenv.Must(b, node.Client.FlushAll(b.Context()).Err())
	}
	for i := range c.callers {
		c.callers[i] = check(fmt.Sprintf("%016d", i), fmt.Sprintf("%016d", i%(standardTenants*multiple)))
	}
	for first := 0; first < len(c.callers); first += len(c.batch) {
		c.admit(b, c.callers[first:min(first+len(c.batch), len(c.callers))])
	}
}

func (c *scaleCluster) admit(b *testing.B, ops []store.Op) {
	// The time stands still, so that no run meets the end of a window while another does not.
	for _, result := range c.store.Apply(b.Context(), testenv.Epoch.Add(time.Second), ops) {
		if !result.OK {
			b.Fatalf("not admitted: %v", result.Err)
		}
	}
}

func (c *scaleCluster) measure(b *testing.B) {
	const batches = 12
	for i, node := range c.nodes {
		c.seconds[i] -= cpuSeconds(b, node)
	}
	c.ownTime -= ownProcessorTime(b)
	for range batches {
		for i := range c.batch {
			c.batch[i] = c.callers[c.random.IntN(len(c.callers))]
		}
		c.admit(b, c.batch)
		c.checks += len(c.batch)
	}
	c.ownTime += ownProcessorTime(b)
	for i, node := range c.nodes {
		c.seconds[i] += cpuSeconds(b, node)
	}
}

func ownProcessorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	testenv.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func (c *scaleCluster) busiestMicroseconds() float64 {
	return slices.Max(c.seconds) * 1e6 / float64(c.checks)
}
