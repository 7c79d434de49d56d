// Package loadreport measures the calls that a service serves, and sums them up once a second as the load
// reports that adaptive limits follow.
package loadreport

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/subjects"
)

const (
	interval = time.Second
	// maxSamples latencies are kept for one report. Past that they are a random sample of its calls.
	maxSamples = 1024
	// maxServices can be reported on in one second. A process is normally just one.
	maxServices = 100
)

// Collector is safe for concurrent use. It has no goroutine, and sends nothing while there are no calls.
type Collector struct {
	// Send is called with each report, from another goroutine.
	Send func(subjects.Load)

	mu        sync.Mutex
	byService map[string]*calls
}

type calls struct {
	count, failed int64
	latencies     []time.Duration
}

// Add records a call that has ended.
func (c *Collector) Add(service string, took time.Duration, failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byService == nil {
		c.byService = map[string]*calls{}
		time.AfterFunc(interval, c.flush)
	}
	ended := c.byService[service]
	if ended == nil {
		if len(c.byService) == maxServices {
			return
		}
		ended = new(calls)
		c.byService[service] = ended
	}
	ended.count++
	if failed {
		ended.failed++
	}
	if len(ended.latencies) < maxSamples {
		ended.latencies = append(ended.latencies, took)
	} else if at := rand.Int64N(ended.count); at < maxSamples {
		ended.latencies[at] = took
	}
}

func (c *Collector) flush() {
	c.mu.Lock()
	byService := c.byService
	c.byService = nil
	c.mu.Unlock()
	for service, ended := range byService {
		latency := max(0, Percentile90(ended.latencies))
		c.Send(subjects.Load{Service: service, Calls: ended.count, Failed: ended.failed, LatencyMS: float64(latency.Microseconds()) / 1000})
	}
}

// Percentile90 sorts latencies, and returns the least that nine in ten of them do not exceed, or 0 for none.
func Percentile90(latencies []time.Duration) time.Duration {
	if len(latencies) == 0 {
		return 0
	}
	slices.Sort(latencies)
	return latencies[(len(latencies)*9-1)/10]
}
