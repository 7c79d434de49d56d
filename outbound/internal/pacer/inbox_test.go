package pacer

import "testing"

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
