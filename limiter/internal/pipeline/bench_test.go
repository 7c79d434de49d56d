package pipeline_test

import (
	"bytes"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/redisstore"
)

// BenchmarkBatch reports the processor time that this process spends on a check, from a batch's text to
// its reply, with a real Redis. Unlike the time on the clock, that means something on a busy machine.
func BenchmarkBatch(b *testing.B) {
	const checksPerBatch = 100
	for _, load := range []struct{ preset, fields string }{
		{"bench", `"resource":"bench.call"`},
		{"platform", `"resource":"mcp.tool.get_person","service":"registry-mcp","operation":"read","units":{"tokens":10},"id":"ID"`},
	} {
		b.Run(load.preset, func(b *testing.B) {
			batches := make([][]byte, b.N)
			for i := range batches {
				checks := make([]string, checksPerBatch)
				for j := range checks {
					n := i*checksPerBatch + j
					user := n * 7919 % 10_000
					checks[j] = fmt.Sprintf(`{%s,"user":"u%d","tenant":"t%d","ip":"10.0.%d.%d"}`,
						strings.Replace(load.fields, "ID", fmt.Sprint(n), 1), user, user%100, user/256, user%256)
				}
				batches[i] = []byte("[" + strings.Join(checks, ",") + "]")
			}
			p, replies := startOnRedis(b, "extends: "+load.preset)
			b.ReportAllocs()
			b.ResetTimer()
			before := processorTime(b)
			for _, batch := range batches {
				p.Submit(pipeline.Request{Kind: pipeline.Batch, Text: batch})
				if reply := <-replies; !strings.HasPrefix(string(reply[:20]), `[{"allowed":true`) {
					b.Fatalf("%.300s", reply)
				}
			}
			b.ReportMetric((processorTime(b)-before).Seconds()*1e6/float64(b.N*checksPerBatch), "cpu-µs/check")
		})
	}
}

func startOnRedis(b *testing.B, rules string) (*pipeline.Pipeline, <-chan []byte) {
	parsed, err := policy.Parse([]byte(rules))
	testenv.Must(b, err)
	counters, err := redisstore.Open(redisstore.Config{
		URL: testenv.StartRedis(b).URL, Mode: redisstore.Single, Partitions: 1, Timeout: testenv.Patience, Logger: zap.NewNop(),
	})
	testenv.Must(b, err)
	b.Cleanup(func() { counters.Close() })
	replies := make(chan []byte, 1)
	p := pipeline.Start(pipeline.Config{
		Engine: &engine.Engine{
			Policy: func() *policy.Policy { return parsed }, Overrides: new(overrides.Set),
			Store: counters, Local: counters, Now: time.Now, StoreTime: func() time.Time { return time.Time{} },
		},
		Reply: func(_ string, reply []byte) { replies <- bytes.Clone(reply[:min(len(reply), 300)]) }, MaxReplyBytes: func() int64 { return 1 << 20 },
	})
	b.Cleanup(p.Close)
	return p, replies
}

func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	testenv.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
