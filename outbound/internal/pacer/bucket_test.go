package pacer

import (
	"context"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

func TestARecountAloneDoesNotWakeABucket(t *testing.T) {
	i := inbox{arrived: make(chan struct{}, 1)}
	i.add(func(u *updates) { u.recounted = 7 })
	if len(i.arrived) != 0 || i.empty() {
		t.Fatal("the recount woke the bucket, or was lost")
	}
	i.add(func(u *updates) { u.newPending = true })
	if len(i.arrived) != 1 || i.take().recounted != 7 {
		t.Fatal("the new webhook did not wake the bucket, or the recount was lost")
	}
}

func TestALongSleepEndsWithANewRateADeadlineOrAnUnknownWebhook(t *testing.T) {
	p, rate := new(policy.Policy), policy.Limit{Count: 1, Window: time.Hour}
	b := &bucket{reader: reader{scheduler: newScheduler()}, readyAt: never}
	b.scheduler.add(entry{seq: 1, expires: 1000}, 0)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() {
		for ctx.Err() == nil {
			b.sleep(ctx, time.NewTimer(0), time.Hour, p, rate)
		}
	}()
	var on *premises
	testenv.Eventually(t, "a long sleep", func() bool {
		on = b.sleepsOn.Load()
		return on != nil
	})
	if !on.hold(p, rate, 999, 1) {
		t.Error("the bucket is woken for nothing")
	}
	for news, sleepsOn := range map[string]bool{
		"a new policy":       on.hold(new(policy.Policy), rate, 999, 1),
		"a new rate":         on.hold(p, policy.Limit{Count: 2, Window: time.Hour}, 999, 1),
		"a webhook's expiry": on.hold(p, rate, 1000, 1),
		"an unknown webhook": on.hold(p, rate, 999, 2),
	} {
		if sleepsOn {
			t.Errorf("the bucket sleeps through %s", news)
		}
	}
}

func TestOnlyTheBucketWithTheMostInFlightWaits(t *testing.T) {
	const largest = 256<<10 + attemptOverheadBytes
	var f attemptsInFlight
	for f.hasRoom(f.bytes) {
		f.bytes += largest
	}
	if !f.hasRoom(maxInFlightPerBucket * attemptOverheadBytes) {
		t.Errorf("one bucket took %d bytes, and left another no room", f.bytes)
	}
	f.bytes = 2 * maxInFlightBytes
	if !f.hasRoom(0) {
		t.Error("a bucket with nothing in flight has no room")
	}
}
