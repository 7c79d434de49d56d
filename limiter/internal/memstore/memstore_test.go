package memstore_test

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

func TestSuite(t *testing.T) { storetest.Run(t, memstore.New(1000)) }

func TestNeverAdmitsTooMuch(t *testing.T) { storetest.NeverAdmitsTooMuch(t, memstore.New(1000)) }

func apply(t *testing.T, s *memstore.Store, at time.Duration, op store.Op, key string, q store.Quota) store.Result {
	q.Capacity, q.Window = q.Limit, time.Minute.Milliseconds()
	op.Gates = []store.Gate{{Key: key, Amount: 1, Quota: q}}
	return s.Apply(t.Context(), testenv.Epoch.Add(at), []store.Op{op})[0]
}

func check(t *testing.T, s *memstore.Store, at time.Duration, key string, limit int64) store.Result {
	return apply(t, s, at, store.Op{Kind: store.Check}, key, store.Quota{Algorithm: store.FixedWindow, Limit: limit})
}

func TestAMillionAddressesEvictNeitherRefusalsNorLeases(t *testing.T) {
	const bound = 1000
	s := memstore.New(bound)
	lease := func(kind store.Kind) store.Result {
		return apply(t, s, 0, store.Op{Kind: kind, ID: "id"}, "sse", store.Quota{Algorithm: store.Leases, Limit: 1})
	}
	check(t, s, 0, "spent", 1)
	lease(store.Acquire)
	for i := range 1_000_000 {
		if result := check(t, s, 0, strconv.Itoa(i), 30); !result.OK {
			t.Fatalf("address %d: %+v", i, result)
		}
	}
	if size, evictions := s.Stats(); size != bound || evictions != 1_000_002-bound {
		t.Errorf("holds %d after %d evictions", size, evictions)
	}
	if check(t, s, 0, "spent", 1).OK || !lease(store.Renew).OK {
		t.Error("the flood pushed out a refusing counter or a lease")
	}
}

func TestEvictsTheLeastRecentlyUsed(t *testing.T) {
	s := memstore.New(2)
	for _, key := range []string{"a", "b", "a", "c"} {
		check(t, s, 0, key, 10)
	}
	if left := check(t, s, 0, "a", 10).Usage[0].Remaining; left != 7 {
		t.Errorf("the counter in use has %d left, want 7", left)
	}
}

func TestFullOfRefusalsTurnsNewKeysAway(t *testing.T) {
	s := memstore.New(3)
	for _, key := range []string{"a", "b", "c"} {
		check(t, s, 0, key, 1)
	}
	if err := check(t, s, time.Second, "new", 1).Err; !errors.Is(err, store.ErrFull) {
		t.Errorf("a new key got %v", err)
	}
	if result := check(t, s, time.Second, "a", 1); result.OK || result.Err != nil {
		t.Errorf("a known key got %+v", result)
	}
	if result := check(t, s, time.Minute, "new", 1); !result.OK {
		t.Errorf("once the refusals are over, a new key got %+v", result)
	}
}

func TestForgetsCountersTenSecondsAfterTheirWindow(t *testing.T) {
	s := memstore.New(10)
	check(t, s, 0, "a", 5)
	for _, step := range []struct {
		at   time.Duration
		want int
	}{{70*time.Second - time.Millisecond, 1}, {70 * time.Second, 0}} {
		s.Apply(t.Context(), testenv.Epoch.Add(step.at), nil)
		if size, evictions := s.Stats(); size != step.want || evictions != 0 {
			t.Errorf("at %v it holds %d after %d evictions", step.at, size, evictions)
		}
	}
}
