package redisstore

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

// BenchmarkBatch reports the processor time that Redis spends on a check of three gates.
func BenchmarkBatch(b *testing.B) {
	server := testenv.StartRedis(b)
	s, ops := open(b, server.URL, Single, 1), make([]store.Op, 10_240)
	for i := range ops {
		ops[i] = checkOp(1e9, fmt.Sprintf("ip:%016d", i), fmt.Sprintf("principal:%016d", i), fmt.Sprintf("tenant-total:%016d", i%100))
	}
	for _, size := range []int{1, 128} {
		b.Run(fmt.Sprint("of ", size), func(b *testing.B) {
			before, next := cpuSeconds(b, server), 0
			for b.Loop() {
				testenv.Must(b, s.Apply(b.Context(), time.Time{}, ops[next:next+size])[0].Err)
				next = (next + size) % len(ops)
			}
			b.ReportMetric((cpuSeconds(b, server)-before)*1e6/float64(b.N*size), "redis-µs/check")
		})
	}
}

// BenchmarkMixedBatch reports the same for checks of four gates, of which a fifth also reserve under two more and
// are settled in the next batch, and one in a hundred is refused.
func BenchmarkMixedBatch(b *testing.B) {
	const size = 100
	server, random := testenv.StartRedis(b), rand.New(rand.NewPCG(1, 2))
	s, before := open(b, server.URL, Single, 1), cpuSeconds(b, server)
	var settlements []store.Op
	for b.Loop() {
		ops := settlements
		settlements = nil
		for i := range size {
			n := random.IntN(2000)
			user, tenant := fmt.Sprintf(":%016d", n), fmt.Sprintf(":%016d", n%200)
			op := checkOp(1e9, "ip"+user, "read"+user, "total"+tenant, "reads"+tenant, "tokens"+user, "all-tokens"+tenant)
			if i%5 == 0 {
				op.ID, op.KeepMS, op.Gates[4].Amount, op.Gates[5].Amount = fmt.Sprint(random.Uint64()), 60_000, 20, 20
				settlement := store.Op{Kind: store.Settle, ID: op.ID, Gates: slices.Clone(op.Gates)}
				settlement.Gates[4].Amount, settlement.Gates[5].Amount = 7, 7
				settlements = append(settlements, settlement)
			} else if op.Gates = op.Gates[:4]; i == 1 {
				op.Gates = append(op.Gates, checkOp(1, "export").Gates...)
			}
			ops = append(ops, op)
		}
		testenv.Must(b, s.Apply(b.Context(), time.Time{}, ops)[0].Err)
	}
	b.ReportMetric((cpuSeconds(b, server)-before)*1e6/float64(b.N*size), "redis-µs/check")
}

// BenchmarkLongLog reports the processor time that Redis spends on a check of a log with 900 entries.
func BenchmarkLongLog(b *testing.B) {
	server := testenv.StartRedis(b)
	s, spent := open(b, server.URL, Single, 1), 0.0
	const users = 512
	for b.Loop() {
		ops := storeLogs(b, server, users, 900)
		before := cpuSeconds(b, server)
		testenv.Must(b, s.Apply(b.Context(), testenv.Epoch.Add(time.Second), ops)[0].Err)
		spent += cpuSeconds(b, server) - before
	}
	b.ReportMetric(spent*1e6/float64(b.N*users), "redis-µs/check")
}

func cpuSeconds(b *testing.B, server *testenv.Redis) (seconds float64) {
	cpu := server.Client.InfoMap(b.Context(), "cpu").Val()["CPU"]
	for _, part := range []string{"used_cpu_user", "used_cpu_sys"} {
		value, _ := strconv.ParseFloat(cpu[part], 64)
		seconds += value
	}
	return seconds
}
