package redisstore

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

// keyPrefix is spelled out here, because it is a stored format.
const keyPrefix = "counter:rate_limit:"

func init() { logging.Disable() }

func open(t testing.TB, url, mode string, partitions int) *Store {
	t.Helper()
	s, err := Open(Config{URL: url, Mode: mode, Partitions: partitions, Timeout: testenv.Patience, Logger: zap.NewNop()})
	testenv.Must(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func checkOp(limit int64, keys ...string) store.Op {
	op := store.Op{Kind: store.Check}
	for _, key := range keys {
		op.Gates = append(op.Gates, store.Gate{Key: key, Amount: 1, Quota: store.Quota{
			Algorithm: store.SlidingWindow, Limit: limit, Capacity: limit, WindowMS: time.Minute.Milliseconds(),
		}})
	}
	return op
}

func one(t *testing.T, s *Store, at time.Time, op store.Op) store.Result {
	t.Helper()
	result := s.Apply(t.Context(), at, []store.Op{op})[0]
	testenv.Must(t, result.Err)
	return result
}

func TestSingle(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s := open(t, server.URL, Single, 1)
	storetest.Run(t, s)
	t.Run("agrees with the memory store", func(t *testing.T) { storetest.Agree(t, memstore.New(1e6), s, 8) })
	t.Run("gives turns", func(t *testing.T) { storetest.GivesTurns(t, s) })
	t.Run("never admits too much", func(t *testing.T) { storetest.NeverAdmitsTooMuch(t, s) })
	t.Run("every key has the prefix, and every value an end", func(t *testing.T) {
		for _, key := range server.Client.Keys(t.Context(), "*").Val() {
			if !strings.HasPrefix(key, keyPrefix) {
				t.Errorf("%q lacks the prefix", key)
			}
		}
		lifetimes := server.Lifetimes("*")
		if len(lifetimes) < 100 {
			t.Fatalf("only %d values to look at", len(lifetimes))
		}
		for name, lifetime := range lifetimes {
			if lifetime == -1 {
				t.Errorf("%q lasts for ever", name)
			}
		}
	})
}

func TestAValueThatLostItsTTLOrWasDamagedLocksNobodyOut(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	s, op := open(t, server.URL, Single, 1), checkOp(1, "rule:a")
	const key, hash = keyPrefix + "rule:a", keyPrefix + countersKey
	for i, damage := range []func(field string) redis.Cmder{
		func(field string) redis.Cmder { return server.Client.Set(ctx, key, field[:counterSize], 0) },
		func(string) redis.Cmder { return server.Client.Set(ctx, key, "999", 0) },
		func(string) redis.Cmder { return server.Client.LPush(ctx, key, "x") },
		func(string) redis.Cmder { return server.Client.HSet(ctx, hash, key, "999") },
		func(string) redis.Cmder { return server.Client.HSet(ctx, hash, key, strings.Repeat("9", plainSize)) },
	} {
		testenv.Must(t, server.Client.Del(ctx, key, hash).Err())
		one(t, s, testenv.Epoch, op)
		field := server.Client.HGet(ctx, hash, key).Val()
		testenv.Must(t, server.Client.Del(ctx, hash).Err())
		testenv.Must(t, damage(field).Err())
		if later := testenv.Epoch.Add(2 * time.Minute); !one(t, s, later, op).OK || one(t, s, later, op).OK {
			t.Errorf("damage %d: still refused, or not counted", i)
		}
	}
}

func TestACounterExpiresTenSecondsAfterItsFixedWindow(t *testing.T) {
	t.Parallel()
	server, op := testenv.StartRedis(t), checkOp(5, "rule:a")
	op.Gates[0].Algorithm = store.FixedWindow
	s, before := open(t, server.URL, Single, 1), time.Now()
	one(t, s, testenv.Epoch.Add(20*time.Second), op)
	lifetime := server.Lifetimes("rule:a")["rule:a"]
	if lifetime > 50*time.Second || lifetime < 50*time.Second-time.Since(before)-2*time.Millisecond {
		t.Errorf("it lasts %v, want 50s", lifetime)
	}
}

func TestALengthenedWindowLengthensTheLifetime(t *testing.T) {
	t.Parallel()
	server, op := testenv.StartRedis(t), checkOp(5, "rule:a")
	s := open(t, server.URL, Single, 1)
	one(t, s, testenv.Epoch, op)
	op.Gates[0].WindowMS = time.Hour.Milliseconds()
	one(t, s, testenv.Epoch, op)
	if lifetime := server.Lifetimes("rule:a")["rule:a"]; lifetime < time.Hour {
		t.Errorf("it lasts %v", lifetime)
	}
}

func TestALostReplyChargesOnce(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartRedis(t).Address)
	s, op := open(t, "redis://"+link.Address, Single, 1), checkOp(100, "rule:a")
	s.stopProbing() // A probe must not be the one to lose its reply.
	for want := int64(99); want > 95; want-- {
		link.LoseNextReply()
		if left := one(t, s, testenv.Epoch, op).Usage[0].Remaining; left != want || !link.ReplyWasLost() {
			t.Fatalf("%d left, want %d; lost: %v", left, want, link.ReplyWasLost())
		}
	}
}

func TestABatchThatArrivesAfterItsSuccessorDoesNothing(t *testing.T) {
	t.Parallel()
	server, l, ops := testenv.StartRedis(t), newSender(keyPrefix, ""), []store.Op{checkOp(10, "rule:a")}
	l.sequence = 5
	_, err := l.apply(t.Context(), server.Client, testenv.Epoch, ops, "", 0)
	testenv.Must(t, err)
	l.sequence = 3
	if _, err := l.apply(t.Context(), server.Client, testenv.Epoch, ops, "", 0); err == nil {
		t.Error("the late batch ran")
	}
	if left := one(t, open(t, server.URL, Single, 1), testenv.Epoch, ops[0]).Usage[0].Remaining; left != 8 {
		t.Errorf("%d left, want 8", left)
	}
}

func TestABatchWithMoreKeysThanLuaUnpacksAtOnce(t *testing.T) {
	t.Parallel()
	s, keys := open(t, testenv.StartRedis(t).URL, Single, 1), make([]string, 10_000)
	for i := range keys {
		keys[i] = fmt.Sprint("rule:", i)
	}
	withReceipt := checkOp(1, keys...)
	withReceipt.ID, withReceipt.KeepMS = "id", 1000
	if !one(t, s, testenv.Epoch, withReceipt).OK {
		t.Fatal("refused")
	}
	for i, usage := range one(t, s, testenv.Epoch, checkOp(1, keys...)).Usage {
		if usage.Allowed {
			t.Fatalf("gate %d was not charged", i)
		}
	}
}

// These bytes are format 1. Every later release has to read them.
func TestReadsFormat1(t *testing.T) {
	t.Parallel()
	const at = "\x00\xe8\xfe\xdd\xa2\x01"  // 2027-01-04T00:00:00Z
	const tag = "\x5e\x49\x92\x81\x62\xa6" // of "rule:a"
	const three, zero = "\x03\x00\x00\x00\x00\x00", "\x00\x00\x00\x00\x00\x00"
	server, op := testenv.StartRedis(t), checkOp(10, "rule:a")
	server.Client.Set(t.Context(), "counter:rate_limit:rule:a", "\x01\x07\x00\x00"+at+three+zero+zero, time.Hour)
	server.Client.Set(t.Context(), "counter:rate_limit:_id:x", "\x01\xff\xff\xff\xff\xff\x01\x00"+tag+three+at+"\x07\x00\x00", time.Hour)
	s := open(t, server.URL, Single, 1)
	if left := one(t, s, testenv.Epoch, op).Usage[0].Remaining; left != 6 {
		t.Errorf("%d left, want 6", left)
	}
	one(t, s, testenv.Epoch, store.Op{Kind: store.Settle, ID: "x", Gates: op.Gates})
	if left := one(t, s, testenv.Epoch, op).Usage[0].Remaining; left != 7 {
		t.Errorf("%d left after the refund, want 7", left)
	}
}

// These bytes are format 3, whose values are fields. Every later release has to read them.
func TestReadsFormat3(t *testing.T) {
	t.Parallel()
	const at, never = "\x00\xe8\xfe\xdd\xa2\x01", "\xff\xff\xff\xff\xff\x01"
	const tag, zero = "\x5e\x49\x92\x81\x62\xa6", "\x00\x00\x00\x00\x00\x00"
	server, op := testenv.StartRedis(t), checkOp(10, "rule:a")
	server.Client.HSet(t.Context(), "counter:rate_limit:_counters", "counter:rate_limit:rule:a", "\x01\x07\x00\x00"+at+"\x03\x00\x00\x00\x00\x00"+zero+zero+never)
	server.Client.HSet(t.Context(), "counter:rate_limit:_receipts", "x", "\x02"+never+"\x00"+at+tag+"\x03\x00\x00"+"\x07\x00\x00"+never)
	s := open(t, server.URL, Single, 1)
	if left := one(t, s, testenv.Epoch, op).Usage[0].Remaining; left != 6 {
		t.Errorf("%d left, want 6", left)
	}
	one(t, s, testenv.Epoch, store.Op{Kind: store.Settle, ID: "x", Gates: op.Gates})
	if left := one(t, s, testenv.Epoch, op).Usage[0].Remaining; left != 7 {
		t.Errorf("%d left after the refund, want 7", left)
	}
}

func FuzzReadStoredValue(f *testing.F) {
	f.Add("\x01" + strings.Repeat("\x07", counterSize+entrySize-1))
	f.Add("\x01" + strings.Repeat("\xff", receiptSize+chargeSize-1))
	f.Add("\x02" + strings.Repeat("\xff", briefSize+briefChargeSize+generationSize-1))
	f.Fuzz(func(t *testing.T, value string) {
		if r, ok := readReply(value, 2, nil); ok && len(strings.Join(r.valuesBefore, ""))+len(r.refusals) > len(value) {
			t.Errorf("read the reply %+v", r)
		}
		counter, receipt := readCounter(value), readReceipt(value)
		if len(counter.Log)*entrySize > len(value) || len(receipt.Charges)*briefChargeSize > len(value) || counter.Used < 0 {
			t.Errorf("read %+v and %+v", counter, receipt)
		}
	})
}

func TestWrongSettingsAreNamedWithoutThePassword(t *testing.T) {
	url := "redis://" + testenv.FreeAddress(t)
	for want, cfg := range map[string]Config{
		"none of single":   {URL: url, Mode: "clustr", Partitions: 1},
		"in cluster mode":  {URL: url, Mode: Single, Partitions: 2},
		"the prefix":       {URL: url, Mode: Single, Partitions: 1, Prefix: "{app}"},
		"neither key nor":  {URL: url, Mode: Cluster, Partitions: 3, Placement: "even"},
		"only for cluster": {URL: url, Mode: Single, Partitions: 1, Placement: Spread},
		"master_name":      {URL: url, Mode: Sentinel, Partitions: 1},
		"HOST:PORT":        {URL: "redis://:hunter2@127.0.0.1:x", Mode: Single, Partitions: 1},
	} {
		if _, err := Open(cfg); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
