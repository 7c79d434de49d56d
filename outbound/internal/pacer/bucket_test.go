package pacer

import (
	"testing"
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
