package store

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// mostInOneWindow lets a caller alternate between pauses and bursts, and returns the most calls that
// went ahead within any span of one window.
func mostInOneWindow(gate Gate, random *rand.Rand) (most int64) {
	var counter Counter
	var starts []int64
	now := gate.WindowMS * 1000
	for range 12 {
		now += random.Int64N(3 * gate.WindowMS)
		if random.IntN(2) == 0 { // The end of a window is where a burst gains the most.
			now += gate.WindowMS - 1 - now%gate.WindowMS
		}
		for end := now + random.Int64N(2*gate.WindowMS); now < end; {
			usage := counter.Judge(&gate, now)
			if !usage.Allowed {
				now += usage.WaitMS
				continue
			}
			starts = append(starts, now+usage.DelayMS)
			(&Transaction{Now: now, Generation: 1}).charge(&counter, &gate, &usage)
		}
	}
	slices.Sort(starts)
	for first, start := range starts {
		after, _ := slices.BinarySearch(starts, start+gate.WindowMS)
		most = max(most, int64(after-first))
	}
	return most
}

// The bounds are those of the table of algorithms in docs/policy.md. Each must hold, and be nearly reached.
func TestEachAlgorithmKeepsItsStatedBoundInAnySpanOfOneWindow(t *testing.T) {
	const limit, burst, queue = 100, 30, 50
	for _, c := range []struct {
		algorithm       Algorithm
		capacity, bound int64
	}{
		{SlidingWindow, limit, 2*limit - 1}, {SlidingLog, limit, limit}, {FixedWindow, limit, 2 * limit},
		{TokenBucket, burst, burst + limit}, {LeakyBucket, queue + 1, limit},
	} {
		var most int64
		for seed := range uint64(40) {
			random := rand.New(rand.NewPCG(seed, 0))
			quota := Quota{Algorithm: c.algorithm, Limit: limit, Capacity: c.capacity, WindowMS: []int64{1000, 4000, 7001}[seed%3]}
			most = max(most, mostInOneWindow(Gate{Amount: 1, Quota: quota}, random))
		}
		if most > c.bound || most < c.bound-1 {
			t.Errorf("algorithm %d admitted at most %d in one window, and its bound is %d", c.algorithm, most, c.bound)
		}
	}
}
