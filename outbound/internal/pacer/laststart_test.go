package pacer

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

func TestStoredFormOfALastStart(t *testing.T) {
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, lastStartRecord{testenv.Epoch}, "", `1 {"at":"2027-01-04T00:00:00Z"}`+"\n")
	for tenant, want := range map[string]string{
		"":    "ratelimit.v1.internal.webhook.stamp.sms",
		"a.b": "ratelimit.v1.internal.webhook.stamp.sms.a=2Eb",
	} {
		if got := (&bucket{key: queue.Key{Queue: "sms", Tenant: tenant}}).lastStartSubject(); got != want {
			t.Errorf("stored on %s, want %s", got, want)
		}
	}
}

// startsThroughTakeovers returns the starts of a slow bucket that always has work. Each is late by a random time,
// and after some of them the shard moves to another worker.
func startsThroughTakeovers(random *rand.Rand, rate policy.Limit) (starts []time.Time) {
	p, last := paceOf(rate), testenv.Epoch
	var stored time.Time
	for range 200 {
		slot := p.slotAfter(last)
		stored, _ = recordFor(p, slot, slot.Add(-prepareAhead*time.Duration(random.IntN(2))), stored)
		start := slot.Add([]time.Duration{0, 0, 0, time.Millisecond, maxSlowCatchUp, storedStartLasts}[random.IntN(6)])
		starts, last = append(starts, start), p.countedStart(slot, start)
		if random.IntN(4) == 0 {
			handedOver := start.Add([]time.Duration{0, 0, time.Second, 5 * time.Second}[random.IntN(4)])
			// The old owner may already have stored its next start.
			if random.IntN(2) == 0 {
				stored, _ = recordFor(p, p.slotAfter(last), handedOver, stored)
			}
			last, stored = lastStartRecord{stored}.latestStart(handedOver, handedOver), time.Time{}
		}
	}
	return starts
}

func TestNoWindowHoldsMoreThanTheRateThroughTakeovers(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 1))
	for range 300 {
		rate := policy.Limit{Count: 1 + random.Int64N(30), Window: []time.Duration{time.Minute, time.Hour}[random.IntN(2)]}
		starts := startsThroughTakeovers(random, rate)
		for i, start := range starts[rate.Count:] {
			if span := start.Sub(starts[i]); span < rate.Window {
				t.Fatalf("at %v, %d starts came within %v", rate, rate.Count+1, span)
			}
		}
	}
}

func TestOnlyABacklogWithShortGapsSharesARecord(t *testing.T) {
	for _, c := range []struct {
		perMinute int64
		// early is how long before each slot the bucket has a webhook for it.
		early  time.Duration
		writes int
	}{{12, prepareAhead, 3}, {12, 0, 24}, {2, prepareAhead, 24}} {
		p, slot, writes := paceOf(policy.Limit{Count: c.perMinute, Window: time.Minute}), testenv.Epoch, 0
		var stored time.Time
		for range 24 {
			slot = p.slotAfter(slot)
			if until, mustWrite := recordFor(p, slot, slot.Add(-c.early), stored); mustWrite {
				stored, writes = until, writes+1
			}
		}
		if writes != c.writes {
			t.Errorf("%+v: %d writes for 24 starts", c, writes)
		}
	}
}

func TestAStartThatIsHeldUpIsStoredAgain(t *testing.T) {
	slow, slot := paceOf(policy.Limit{Count: 12, Window: time.Minute}), time.Now().Add(time.Hour)
	for heldUp, want := range map[time.Duration]bool{0: false, storedStartLasts: false, startDelayAllowed - slow.catchUp + 1: true} {
		if got := (&bucket{storedStart: slot.Add(-heldUp)}).mustStoreStart(slow, slot); got != want {
			t.Errorf("%v after its stored time, it must be stored again: %v", heldUp, got)
		}
	}
}
