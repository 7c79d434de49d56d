package simulate

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// BenchmarkAccessLog simulates the platform preset on a combined log of 20,000 addresses. An operation is a line.
func BenchmarkAccessLog(b *testing.B) {
	draft, err := policy.Parse([]byte("extends: platform"))
	testenv.Must(b, err)
	var log bytes.Buffer
	for i := range b.N {
		client, at := i*7919%20_000, time.Unix(1_800_000_000+int64(i)/300, 0).UTC()
		fmt.Fprintf(&log, `10.0.%d.%d - - [%s] "GET /people/%d?x=1 HTTP/1.1" 200 512 "-" "Mozilla/5.0 (X11; Linux x86_64)"`+"\n",
			client/256, client%256, at.Format("02/Jan/2006:15:04:05 -0700"), i%1000)
	}
	b.ReportAllocs()
	b.ResetTimer()
	traffic, err := OpenTraffic(TrafficConfig{Paths: []string{"-"}, Stdin: &log, Format: "combined", Draft: draft})
	testenv.Must(b, err)
	report, err := Run(b.Context(), Config{Draft: draft, Calls: func(yield func(Call) bool) { traffic.Calls(b.Context(), yield) }})
	if err != nil || report.Checks != int64(b.N) {
		b.Fatalf("%d of %d lines were decided: %v", report.Checks, b.N, err)
	}
}
