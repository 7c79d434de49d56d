package testenv

import (
	"encoding/json"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/subjects"
)

// HearLoad listens for load reports. The function that it returns waits until they cover a number of calls,
// and returns their sum, with the greatest of their latencies.
func HearLoad(t testing.TB, nc *nats.Conn) func(calls int64) subjects.Load {
	t.Helper()
	reports, err := nc.SubscribeSync(subjects.LoadSubject)
	Must(t, err)
	Must(t, nc.Flush())
	return func(calls int64) (sum subjects.Load) {
		t.Helper()
		for sum.Calls < calls {
			msg, err := reports.NextMsg(Patience)
			Must(t, err)
			var report subjects.Load
			Must(t, json.Unmarshal(msg.Data, &report))
			sum.Service, sum.LatencyMS = report.Service, max(sum.LatencyMS, report.LatencyMS)
			sum.Calls, sum.Failed = sum.Calls+report.Calls, sum.Failed+report.Failed
		}
		return sum
	}
}
