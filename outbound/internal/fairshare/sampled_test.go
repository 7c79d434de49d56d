package fairshare

import (
	"fmt"
	"maps"
	"testing"
)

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
