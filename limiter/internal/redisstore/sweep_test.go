package redisstore

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

// storeFields adds counters that have used 1 at the epoch, and that last until a moment.
func storeFields(t testing.TB, server *testenv.Redis, name string, count int, dropAt time.Time) {
	value := packed{formatVersion}.number(3, 1).number(6, testenv.Epoch.UnixMilli()).number(6, 1).number(6, 0).number(6, 60_000).number(6, dropAt.UnixMilli())
	for first := 0; first < count; first += 10_000 {
		var fields []any
		for i := first; i < min(count, first+10_000); i++ {
			fields = append(fields, fmt.Sprint(keyPrefix, name, i), []byte(value))
		}
		testenv.Must(t, server.Client.HSet(t.Context(), keyPrefix+countersKey, fields...).Err())
	}
}

func scriptCalls(t *testing.T, server *testenv.Redis) (calls int) {
	_, err := fmt.Sscanf(server.Client.InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_evalsha"), "calls=%d", &calls)
	testenv.Must(t, err)
	testenv.Must(t, server.Client.ConfigResetStat(t.Context()).Err())
	return calls
}

func TestASweepRemovesWhatHasExpiredInSmallStepsAndRestsOtherwise(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, server.URL, Single, 1)
	s.stopProbing()
	storeFields(t, server, "live:", 3000, time.Now().Add(time.Hour))
	storeFields(t, server, "gone:", 30_000, time.Now())
	scriptCalls(t, server)

	cursor := s.partitions[0].sweep(t.Context(), countersKey, "0")
	live, gone, steps := len(server.Lifetimes("live:*")), len(server.Lifetimes("gone:*")), scriptCalls(t, server)
	if live != 3000 || gone != 0 || steps < 33_000/largestSweepStep {
		t.Errorf("%d steps left %d live fields and %d that had expired", steps, live, gone)
	}
	s.partitions[0].sweep(t.Context(), countersKey, cursor)
	if steps := scriptCalls(t, server); steps != 1 {
		t.Errorf("a sweep with nothing to remove took %d steps", steps)
	}
}

func TestNewValuesStayOutOfTheHashesWhileASweepIsBehind(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, server.URL, Single, 1)
	s.stopProbing()
	storeFields(t, server, "gone:", 10_000, time.Now())
	checks := 0
	isField := func() bool {
		checks++
		one(t, s, testenv.Epoch, checkOp(5, fmt.Sprint("rule:", checks)))
		return server.Client.HExists(t.Context(), keyPrefix+countersKey, fmt.Sprint(keyPrefix, "rule:", checks)).Val()
	}
	var duringSteps []bool
	s.client.AddHook(beforeSweepStep(func() { duringSteps = append(duringSteps, isField()) }))
	s.partitions[0].sweep(t.Context(), countersKey, "0")
	if !duringSteps[0] || duringSteps[len(duringSteps)/2] || !isField() {
		t.Errorf("a new counter became a field in these steps: %v", duringSteps)
	}
}

type beforeSweepStep func()

func (beforeSweepStep) DialHook(next redis.DialHook) redis.DialHook { return next }

func (beforeSweepStep) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (before beforeSweepStep) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if args := cmd.Args(); len(args) > 1 && args[1] == sweepScript.Hash() {
			before()
		}
		return next(ctx, cmd)
	}
}

func TestAFullRedisIsSweptUntilItHasRoom(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	storeFields(t, server, "gone:", 50_000, time.Now())
	testenv.Must(t, server.Client.ConfigSet(t.Context(), "maxmemory", "4mb").Err())
	s := open(t, server.URL, Single, 1)
	if outage := s.Outage(); outage == nil || !strings.Contains(outage.Err.Error(), "OOM") {
		t.Fatalf("Redis is not full: %v", outage)
	}
	testenv.Eventually(t, "room in Redis", func() bool { return s.Outage() == nil })
}

func TestReceiptsAreSweptAndASmallHashIsNoList(t *testing.T) {
	t.Parallel()
	server, op := testenv.StartRedis(t), checkOp(5, "rule:a")
	op.ID, op.KeepMS = "brief", 1
	one(t, open(t, server.URL, Single, 1), testenv.Epoch, op)
	testenv.Eventually(t, "the sweeps", func() bool {
		return len(server.Lifetimes("_id:*")) == 0 && server.Client.ObjectEncoding(t.Context(), keyPrefix+countersKey).Val() == "hashtable"
	})
}

func TestAnExpiredFieldCountsForNothingBeforeItIsSwept(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, server.URL, Single, 1)
	s.stopProbing()
	for _, limit := range []int64{1, 5} { // Only the second has room even if the field counts.
		storeFields(t, server, "rule:", 1, time.Now())
		for want := range int64(2) {
			if got := one(t, s, testenv.Epoch, checkOp(limit, "rule:0")).Usage[0].Remaining; got != max(0, limit-1-want) {
				t.Errorf("check %d under %d left %d", want, limit, got)
			}
		}
	}
}

func TestValuesThatFindTheirHashFullCountTheSameUnderTheirOwnKeys(t *testing.T) {
	t.Parallel()
	const maxFields = 20
	server := testenv.StartRedis(t)
	s := open(t, server.URL, Single, 1)
	s.stopProbing()
	s.partitions[0].maxFields = maxFields
	agreeOnMixedBatches(t, s)
	storetest.Agree(t, memstore.New(1e6), s, 8)
	for _, hash := range []string{countersKey, receiptsKey} {
		// The batch that fills a hash may take it past its bound.
		if size := server.Client.HLen(t.Context(), keyPrefix+hash).Val(); size < maxFields || size > maxFields+3*30 {
			t.Errorf("%s has %d fields", hash, size)
		}
	}
}

func TestACounterKeepsItsOwnKeyUntilItsNextWindow(t *testing.T) {
	t.Parallel()
	server, ctx, op := testenv.StartRedis(t), t.Context(), checkOp(10, "rule:a")
	const key = keyPrefix + "rule:a"
	value := packed{formatVersion}.number(3, 7).number(6, testenv.Epoch.UnixMilli()).number(6, 3).number(6, 0).number(6, 60_000)
	testenv.Must(t, server.Client.Set(ctx, key, []byte(value), time.Hour).Err())
	s := open(t, server.URL, Single, 1)
	for minute, want := range []int64{4, 5} {
		used := one(t, s, testenv.Epoch.Add(time.Duration(minute)*time.Minute), op).Usage[0].Used
		if isField := server.Client.HExists(ctx, keyPrefix+countersKey, key).Val(); used != want || isField != (minute == 1) {
			t.Errorf("minute %d: %d used, and in the hash is %v", minute, used, isField)
		}
	}
	one(t, s, testenv.Epoch.Add(time.Minute), store.Op{Kind: store.Reset, Gates: op.Gates})
	if left := server.Lifetimes("rule:a"); len(left) > 0 {
		t.Errorf("a reset left %v", left)
	}
}

// BenchmarkSweep reports what it costs Redis that the counters of a million callers expire at once.
func BenchmarkSweep(b *testing.B) {
	const fields = 1_000_000
	server := testenv.StartRedis(b, "--latency-tracking-info-percentiles", "99 100")
	s, spent := open(b, server.URL, Single, 1), 0.0
	s.stopProbing()
	for b.Loop() {
		storeFields(b, server, "principal:0123456789abcdef", fields, time.Now())
		before := cpuSeconds(b, server)
		s.partitions[0].sweep(b.Context(), countersKey, "0")
		spent += cpuSeconds(b, server) - before
	}
	var p99, longest float64
	_, err := fmt.Sscanf(server.Client.InfoMap(b.Context(), "latencystats").Item("Latencystats", "latency_percentiles_usec_evalsha"), "p99=%f,p100=%f", &p99, &longest)
	testenv.Must(b, err)
	b.ReportMetric(spent*1e6/float64(b.N*fields), "redis-µs/field")
	b.ReportMetric(p99/1000, "p99-step-ms")
	b.ReportMetric(longest/1000, "longest-step-ms")
}
