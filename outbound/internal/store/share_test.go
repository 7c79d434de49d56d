package store

import (
	"fmt"
	"maps"
	"testing"
)

var large, many = Holder{Tenant: "few large messages"}, Holder{Tenant: "many small messages"}

const (
	largeSize, smallSize = 256 << 10, 300
	limit                = 1 << 30
	used                 = 3200*largeSize + 90_000*smallSize
)

func TestTheLargestHolderIsJudgedByBytes(t *testing.T) {
	counts := map[Holder]int64{large: 3200, many: 90_000}
	for name, c := range map[string]struct {
		storedHere, sampled map[Holder]int64
	}{
		"one worker stored everything":   {storedHere: counts},
		"one of four workers":            {storedHere: map[Holder]int64{large: 800, many: 22_500}},
		"another worker stored the most": {storedHere: map[Holder]int64{many: 90_000}},
		"after a restart":                {sampled: map[Holder]int64{large: largeSize, many: smallSize}},
	} {
		u := usage{holdings: map[Holder]holding{}}
		for holder, size := range map[Holder]int64{large: largeSize, many: smallSize} {
			for range c.storedHere[holder] {
				u.add(holder, size)
			}
		}
		u.update(used, counts, c.sampled)
		if !u.exceeded(large, limit) || u.exceeded(many, limit) {
			t.Errorf("%s: the estimates are %+v", name, u.holdings)
		}
		if holder, keep, _ := u.takeFromLargest(100*largeSize - 1); holder != large || keep != 3100 {
			t.Errorf("%s: %s keeps %d", name, holder, keep)
		}
	}
}

func TestEachGreedyHolderLeavesRoomForTheNext(t *testing.T) {
	u := usage{holdings: map[Holder]holding{}}
	for _, tenant := range []string{"a", "b", "c", "d"} {
		holder, stored := Holder{Tenant: tenant}, 0
		for ; !u.exceeded(holder, limit); stored++ {
			u.add(holder, largeSize)
		}
		if stored < 40 || u.used >= limit {
			t.Fatalf("%s stored %d, and %d bytes are used", tenant, stored, u.used)
		}
	}
}

func TestHoldersOfEqualSizeGiveWayInTurn(t *testing.T) {
	u := usage{holdings: map[Holder]holding{}}
	u.update(2000, map[Holder]int64{large: 10, many: 10}, nil)
	first, keep, _ := u.takeFromLargest(900)
	second, _, _ := u.takeFromLargest(400)
	if keep != 5 || first == second {
		t.Errorf("%s keeps %d, and then %s gives way", first, keep, second)
	}
}

func TestATrimTakesFromTheLargestHoldersAndLeavesSmallOnesAlone(t *testing.T) {
	first, second := Holder{Tenant: "first"}, Holder{Tenant: "second"}
	for wanted, want := range map[int64]map[Holder]uint64{
		0:    {},
		30:   {first: 30},
		60:   {first: 50, second: 10},
		1000: {first: 100 - minSamplesToTrim + 1, second: 60 - minSamplesToTrim + 1},
	} {
		samples := map[Holder][]sample{}
		for seq := range uint64(100) {
			samples[first] = append(samples[first], sample{seq + 1, 1})
			samples[Holder{Tenant: fmt.Sprint("small", seq)}] = []sample{{seq + 1, 1}}
		}
		samples[second] = samples[first][:60]
		if got := planTrim(samples, wanted); !maps.Equal(got, want) {
			t.Errorf("to free %d it deletes through %v, want %v", wanted, got, want)
		}
	}
}
