package redisstore

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
)

func logOp(key string, limit int64) store.Op {
	op := checkOp(limit, key)
	op.Gates[0].Algorithm, op.Gates[0].WindowMS = store.SlidingLog, time.Hour.Milliseconds()
	return op
}

// storeLogs gives each of a number of users a log with one entry a second up to the epoch, and returns
// a check for each.
func storeLogs(t testing.TB, server *testenv.Redis, users int, entries int64) (ops []store.Op) {
	last := testenv.Epoch.UnixMilli()
	value := packed{formatVersion}.number(3, 1).number(6, last).number(6, entries).number(6, 0).number(6, time.Hour.Milliseconds())
	for i := range entries {
		value = value.number(6, last-1000*(entries-1-i)).number(6, 1)
	}
	for user := range users {
		ops = append(ops, logOp(fmt.Sprint("log:", user), 1000))
		testenv.Must(t, server.Client.Set(t.Context(), keyPrefix+ops[user].Gates[0].Key, []byte(value), time.Hour).Err())
	}
	return ops
}

func TestLongLogsGoInSmallScriptsAndAreNotSentBack(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s, ops := open(t, server.URL, Single, 1), storeLogs(t, server, 512, 900)
	s.stopProbing()
	ops[511].Gates[0].Amount = 103
	testenv.Must(t, server.Client.ConfigResetStat(t.Context()).Err())
	results := s.Apply(t.Context(), testenv.Epoch, ops)
	if first, last := results[0].Usage[0], results[511].Usage[0]; first.Remaining != 99 || last.WaitMS != (3600-897)*1000 {
		t.Errorf("got %+v and %+v", first, last)
	}
	stats := server.Client.InfoMap(t.Context(), "commandstats").Val()["Commandstats"]["cmdstat_evalsha"]
	if !strings.HasPrefix(stats, "calls=8,") {
		t.Errorf("want 8 scripts of 64 logs, got %s", stats)
	}
	sent, err := strconv.Atoi(server.Client.InfoMap(t.Context(), "stats").Val()["Stats"]["total_net_output_bytes"])
	if err != nil || sent > 100*len(ops) {
		t.Errorf("Redis sent %d bytes (%v)", sent, err)
	}
}

func TestChecksOfOneLongLogShareAScript(t *testing.T) {
	ops := make([]store.Op, 512)
	for i := range ops {
		ops[i] = logOp("log", 1e6)
	}
	if count := opsForOneScript(ops); count != len(ops) {
		t.Errorf("only %d checks fit", count)
	}
	for i := range ops {
		ops[i].Kind = store.Settle
	}
	if count := opsForOneScript(ops); count != 31 {
		t.Errorf("%d settlements fit, although each copies the log", count)
	}
}

// The script returns only a summary of a long log, which must give the answers that the whole would.
func TestLongLogsAgreeWithTheMemoryStore(t *testing.T) {
	t.Parallel()
	s := open(t, testenv.StartRedis(t).URL, Single, 1)
	for seed, limit := range []int64{40, 200, 2500} {
		random, memory, now := rand.New(rand.NewPCG(uint64(seed), 0)), memstore.New(1e6), testenv.Epoch
		for step := range 400 + limit*3/5 {
			now = now.Add(time.Duration(1+random.Int64N(2000/limit+2)) * time.Millisecond)
			ops := make([]store.Op, 1+random.IntN(4))
			for i := range ops {
				ops[i] = randomLogOp(random, fmt.Sprint("log:", seed), limit)
			}
			want, got := memory.Apply(t.Context(), now, ops), s.Apply(t.Context(), now, ops)
			for i := range ops {
				testenv.Must(t, got[i].Err)
				got[i].Usage[0].Charge.Generation, want[i].Usage[0].Charge.Generation = 0, 0
				got[i].Usage[0].Generation, want[i].Usage[0].Generation = 0, 0
				if !reflect.DeepEqual(got[i].Usage, want[i].Usage) {
					t.Fatalf("limit %d, step %d: %+v\nwant %+v\n got %+v", limit, step, ops[i], want[i], got[i])
				}
			}
		}
	}
}

func randomLogOp(random *rand.Rand, key string, limit int64) store.Op {
	op := logOp(key, limit)
	gate := &op.Gates[0]
	gate.WindowMS = 3000
	switch random.IntN(12) {
	case 0, 1:
		op.Kind, gate.Amount = store.Peek, random.Int64N(limit+2)
	case 2:
		gate.Amount = limit - random.Int64N(limit/20)
	case 3:
		gate.Capacity /= 2
	}
	return op
}

func TestARefundFindsItsEntryInALongLog(t *testing.T) {
	t.Parallel()
	s, op := open(t, testenv.StartRedis(t).URL, Single, 1), logOp("log", 40)
	op.KeepMS = time.Hour.Milliseconds()
	for second := range 40 {
		op.ID = fmt.Sprint(second)
		one(t, s, testenv.Epoch.Add(time.Duration(second)*time.Second), op)
	}
	refund, peek := logOp("log", 40), logOp("log", 40)
	refund.Kind, refund.ID, refund.Gates[0].Amount = store.Settle, "7", 0
	peek.Kind, peek.Gates[0].Amount = store.Peek, 9
	now := testenv.Epoch.Add(time.Minute)
	// Eight entries have to leave: those of seconds 0 to 6, and that of second 8.
	for _, result := range []store.Result{s.Apply(t.Context(), now, []store.Op{refund, peek})[1], one(t, s, now, peek)} {
		if result.Err != nil || result.Usage[0].WaitMS != (3600+8-60)*1000 {
			t.Errorf("got %+v", result)
		}
	}
}

func TestALargeSetOfLeasesIsEmptiedAPieceAtATime(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	s, now := open(t, server.URL, Single, 1), testenv.Epoch.UnixMilli()
	leases := make([]redis.Z, 10_000)
	for i := range leases { // Half have expired.
		leases[i] = redis.Z{Member: i, Score: float64(now + int64(i) - 4999)}
	}
	testenv.Must(t, server.Client.ZAdd(ctx, keyPrefix+"streams", leases...).Err())
	op := checkOp(5000, "streams")
	op.Kind, op.ID, op.Gates[0].Algorithm = store.Acquire, "4999", store.Leases
	if got := one(t, s, testenv.Epoch, op); got.OK || got.Usage[0].Used != 5000 || got.Usage[0].WaitMS != 1 {
		t.Errorf("got %+v", got)
	}
	if left := server.Client.ZCard(ctx, keyPrefix+"streams").Val(); left != 8000 {
		t.Errorf("one script left %d leases", left)
	}

	testenv.Must(t, server.Client.ConfigResetStat(ctx).Err())
	one(t, s, testenv.Epoch, store.Op{Kind: store.Reset, Gates: op.Gates})
	removals := server.Client.InfoMap(ctx, "commandstats").Val()["Commandstats"]["cmdstat_zremrangebyrank"]
	if !strings.HasPrefix(removals, "calls=4,") || server.Client.Exists(ctx, keyPrefix+"streams").Val() != 0 {
		t.Errorf("the reset's removals: %s", removals)
	}
}

func TestABusyRedisIsWaitedFor(t *testing.T) {
	t.Parallel()
	const timeout = 2 * time.Second
	server := testenv.StartRedis(t)
	s, err := Open(Config{URL: server.URL, Mode: Single, Partitions: 1, Timeout: timeout, Logger: zap.NewNop()})
	testenv.Must(t, err)
	defer s.Close()
	s.stopProbing()
	for _, pause := range []time.Duration{timeout / 2, timeout * 5 / 4} {
		testenv.Must(t, server.Client.ClientPause(t.Context(), pause).Err())
		one(t, s, testenv.Epoch, checkOp(10, "rule:a"))
	}
}

func TestTheFirstProbeFindsThatRedisIsBack(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, server.URL+"?pool_size=2", Single, 1)
	s.stopProbing()
	server.Kill()
	for range 5 {
		s.partitions[0].probe(t.Context())
	}
	if outage := s.Outage(); outage == nil {
		t.Fatal("no outage")
	}
	server.Start()
	s.partitions[0].probe(t.Context())
	if outage := s.Outage(); outage != nil {
		t.Errorf("still failing: %v", outage.Err)
	}
}

func TestNoPartOfAnUnescapedPasswordIsPrinted(t *testing.T) {
	address := testenv.FreeAddress(t)
	for _, mode := range []string{Single, Cluster, Sentinel} {
		for _, pattern := range []string{
			"redis://:swordfish/marlin@%s?master_name=m", "redis://:swordfish?marlin@%s", "redis://:swordfish#marlin@%s",
			"rediss://weir:swordfish%%marlin@%s", "redis://:swordfish marlin@%s", ":swordfish/marlin@%s", "redis://:1234/marlin@%s",
			"redis://:1234?marlin=swordfish@%s", "redis://%s?master_name=m&password=swordfish&marlin", "redis://%s?master_name=m&password=swordfish#marlin",
		} {
			_, err := Open(Config{URL: fmt.Sprintf(pattern, address), Mode: mode, Partitions: 1, Timeout: time.Second, Logger: zap.NewNop()})
			text := fmt.Sprint(err)
			if !strings.Contains(text, "# as %23") || strings.Contains(text, "swordf") || strings.Contains(text, "marlin") || strings.Contains(text, "1234") {
				t.Errorf("%s in mode %s: %s", pattern, mode, text)
			}
		}
	}
}

func TestASeparateCounterInheritsWhatAnEarlierReleaseCountedUnderItsWindow(t *testing.T) {
	t.Parallel()
	s, daily := open(t, testenv.StartRedis(t).URL, Single, 1), checkOp(1000, "rule:a")
	daily.Gates[0].WindowMS, daily.Gates[0].Amount = 24*time.Hour.Milliseconds(), 1000
	one(t, s, testenv.Epoch, daily)
	daily.Gates[0].Amount, daily.Gates[0].Separate = 1, &store.SeparateCounter{Key: "rule:a:day", InheritWindowMS: daily.Gates[0].WindowMS}
	for i, op := range []store.Op{daily, checkOp(100, "rule:a"), daily} {
		if ok := one(t, s, testenv.Epoch.Add(time.Duration(i+1)*time.Hour), op).OK; ok != (i == 1) {
			t.Errorf("check %d: admitted is %v", i, ok)
		}
	}
}
