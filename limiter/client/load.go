package client

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/subjects"
)

// ReportCall tells Weir how a call that a service has served went, so that the policy's adaptive limits can
// follow the service's load. Set failed only if the fault was the service's, not its caller's.
//
// It never waits. Calls are summed up, and sent once a second.
func (c *Client) ReportCall(service string, took time.Duration, failed bool) {
	c.load.add(service, took, failed)
}

func newLoadCollector(nc *nats.Conn) *loadCollector {
	return &loadCollector{send: func(load subjects.Load) {
		if !nc.IsConnected() {
			return // NATS would keep the report, and deliver it when it is no longer true.
		}
		text, _ := json.Marshal(load)              // Plain fields always encode.
		_ = nc.Publish(subjects.LoadSubject, text) // The next report replaces one that is lost.
	}}
}

const (
	loadInterval = time.Second
	// maxSamples latencies are kept for one report. Past that they are a random sample of its calls.
	maxSamples = 1024
	// maxServices can be reported on in one second. A process is normally just one.
	maxServices = 100
)

// loadCollector sums up the calls that a service has served, as the load reports that adaptive limits follow.
// It is safe for concurrent use. It has no goroutine, and sends nothing while there are no calls.
type loadCollector struct {
	// send is called with each report, from another goroutine.
	send func(subjects.Load)

	mu        sync.Mutex
	byService map[string]*calls
}

type calls struct {
	count, failed int64
	latencies     []time.Duration
}

// add records a call that has ended.
func (c *loadCollector) add(service string, took time.Duration, failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byService == nil {
		c.byService = map[string]*calls{}
		time.AfterFunc(loadInterval, c.flush)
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

func (c *loadCollector) flush() {
	c.mu.Lock()
	byService := c.byService
	c.byService = nil
	c.mu.Unlock()
	for service, ended := range byService {
		latency := max(0, percentile90(ended.latencies))
		c.send(subjects.Load{Service: service, Calls: ended.count, Failed: ended.failed, LatencyMS: float64(latency.Microseconds()) / 1000})
	}
}

// percentile90 sorts latencies, and returns the least that nine in ten of them do not exceed, or 0 for none.
func percentile90(latencies []time.Duration) time.Duration {
	if len(latencies) == 0 {
		return 0
	}
	slices.Sort(latencies)
	return latencies[(len(latencies)*9-1)/10]
}
