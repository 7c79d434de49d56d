package memstore_test

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

func TestSuite(t *testing.T) { storetest.Run(t, memstore.New(1000)) }

func TestNeverAdmitsTooMuch(t *testing.T) { storetest.NeverAdmitsTooMuch(t, memstore.New(1000)) }

func TestGivesTurns(t *testing.T) { storetest.GivesTurns(t, memstore.New(1e6)) }

func apply(t *testing.T, s *memstore.Store, at time.Duration, op store.Op, key string, q store.Quota) store.Result {
	q.Capacity, q.WindowMS = q.Limit, time.Minute.Milliseconds()
	op.Gates = []store.Gate{{Key: key, Amount: 1, Quota: q}}
	return s.Apply(t.Context(), testenv.Epoch.Add(at), []store.Op{op})[0]
}

func check(t *testing.T, s *memstore.Store, at time.Duration, key string, limit int64) store.Result {
	return apply(t, s, at, store.Op{Kind: store.Check}, key, store.Quota{Algorithm: store.FixedWindow, Limit: limit})
}

func TestAFloodOfAddressesEvictsNeitherRefusalsNorLeases(t *testing.T) {
	const bound = 1000
	s := memstore.New(bound)
	lease := func(kind store.Kind) store.Result {
		return apply(t, s, 0, store.Op{Kind: kind, ID: "id"}, "sse", store.Quota{Algorithm: store.Leases, Limit: 1})
	}
	check(t, s, 0, "spent", 1)
	lease(store.Acquire)
	for i := range 100_000 {
		if result := check(t, s, 0, strconv.Itoa(i), 30); !result.OK {
			t.Fatalf("address %d: %+v", i, result)
		}
	}
	if got := s.Stats(); got.Size != bound || got.Evictions != 100_002-bound {
		t.Errorf("holds %d after %d evictions", got.Size, got.Evictions)
	}
	if check(t, s, 0, "spent", 1).OK || !lease(store.Renew).OK {
		t.Error("the flood pushed out a refusing counter or a lease")
	}
}

func TestEvictsTheLeastRecentlyUsed(t *testing.T) {
	s := memstore.New(2)
	// The first eviction finds the order, and the second relies on its having been kept.
	for _, key := range []string{"a", "b", "a", "c", "a", "d"} {
		check(t, s, 0, key, 10)
	}
	if left := check(t, s, 0, "a", 10).Usage[0].Remaining; left != 6 {
		t.Errorf("the counter in use has %d left, want 6", left)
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
		if got := s.Stats(); got.Size != step.want || got.Evictions != 0 {
			t.Errorf("at %v it holds %d after %d evictions", step.at, got.Size, got.Evictions)
		}
	}
}

func TestTheTenantWhoHoldsTheMostGivesWay(t *testing.T) {
	// With a limit of 1 every counter of the greedy tenant is refusing, and with a limit of 5 none is.
	for _, greedyLimit := range []int64{1, 5} {
		s, evictedFrom := memstore.New(100), map[string]int{}
		s.OnFull = func(tenant string) { evictedFrom[tenant]++ }
		checkAs := func(tenant, key string, limit int64) store.Result {
			return apply(t, s, 0, store.Op{Kind: store.Check, Tenant: tenant}, key, store.Quota{Algorithm: store.FixedWindow, Limit: limit})
		}
		quiet := "quiet"
		for fair.Named(quiet) == fair.Named("greedy") {
			quiet += "er"
		}
		checkAs(quiet, "early", 10)
		for i := range 1000 {
			checkAs("greedy", strconv.Itoa(i), greedyLimit)
		}
		early, late := checkAs(quiet, "early", 10), checkAs(quiet, "late", 10)
		if !early.OK || early.Usage[0].Remaining != 8 || !late.OK || len(evictedFrom) != 1 || evictedFrom["greedy"] == 0 {
			t.Errorf("limit %d: got %+v and %+v, after evicting from %v", greedyLimit, early, late, evictedFrom)
		}
	}
}

const month = 30 * 24 * time.Hour

// spend is a check of a fixed window. With an id, it is a reservation.
func spend(key, id string, amount int64, window time.Duration, metered bool) store.Op {
	q := store.Quota{Algorithm: store.FixedWindow, Limit: 1000, Capacity: 1000, WindowMS: window.Milliseconds(), Metered: metered}
	return store.Op{
		Kind: store.Check, ID: id, Reserves: id != "", KeepMS: time.Hour.Milliseconds(), Gates: []store.Gate{{Key: key, Amount: amount, Quota: q}},
	}
}

func run(t *testing.T, s *memstore.Store, op store.Op) store.Result {
	return s.Apply(t.Context(), testenv.Epoch, []store.Op{op})[0]
}

func TestNoFloodRefillsAQuotaOrLosesAMeteredReservation(t *testing.T) {
	floods := map[string]func(name string) store.Op{
		"ids":            func(name string) store.Op { return spend("few"+name[:1], name, 0, month, false) },
		"reservations":   func(name string) store.Op { return spend("few"+name[:1], name, 1, month, true) },
		"short windows":  func(name string) store.Op { return spend(name, "", 950, time.Minute, false) },
		"quotas":         func(name string) store.Op { return spend(name, "", 1, month, false) },
		"metered quotas": func(name string) store.Op { return spend(name, "", 950, month, true) },
	}
	for name, flood := range floods {
		s, reservation := memstore.New(100), spend("metered", "open", 2, month, true)
		run(t, s, reservation)
		run(t, s, spend("unmetered", "", 900, month, false))
		for i := range 2000 {
			run(t, s, flood(strconv.Itoa(i)))
		}
		reservation.Kind, reservation.Gates[0].Amount = store.Settle, 1
		if got := run(t, s, reservation); !got.OK || got.Usage[0].Used != 1 {
			t.Errorf("after a flood of %s, the settlement got %+v", name, got)
		}
		if got := run(t, s, spend("unmetered", "", 1, month, false)); !got.OK || got.Usage[0].Used != 901 {
			t.Errorf("after a flood of %s, the quota got %+v", name, got)
		}
		newcomer := spend("newcomer", "new", 1, month, true)
		for newcomer.Tenant = "t"; fair.Named(newcomer.Tenant) == fair.Named(""); {
			newcomer.Tenant += "t"
		}
		if got := run(t, s, newcomer); !got.OK || s.Stats().Size > 300 {
			t.Errorf("after a flood of %s, another tenant got %+v, and the store holds %d", name, got, s.Stats().Size)
		}
	}
}

func TestSettledReservationsMakeRoomForNewOnes(t *testing.T) {
	s := memstore.New(10)
	for i := range 500 {
		op := spend("a", strconv.Itoa(i), 1, month, true)
		reserved := run(t, s, op)
		if op.Kind = store.Settle; !reserved.OK || !run(t, s, op).OK {
			t.Fatalf("reservation %d got %+v", i, reserved)
		}
	}
}
