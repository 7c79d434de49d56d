package client

import (
	"encoding/json"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/loadreport"
	"github.com/weir/weir/subjects"
)

// ReportCall tells Weir how a call that a service has served went, so that the policy's adaptive limits can
// follow the service's load. Set failed only if the fault was the service's, not its caller's.
//
// It never waits. Calls are summed up, and sent once a second.
func (c *Client) ReportCall(service string, took time.Duration, failed bool) {
	c.load.Add(service, took, failed)
}

func newLoadCollector(nc *nats.Conn) *loadreport.Collector {
	return &loadreport.Collector{Send: func(load subjects.Load) {
		if !nc.IsConnected() {
			return // NATS would keep the report, and deliver it when it is no longer true.
		}
		text, _ := json.Marshal(load)              // Plain fields always encode.
		_ = nc.Publish(subjects.LoadSubject, text) // The next report replaces one that is lost.
	}}
}
