package pacer

import "testing"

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
