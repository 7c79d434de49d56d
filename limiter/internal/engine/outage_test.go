package engine_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func TestTurnsKeepToTheirLimitAcrossReplicasWhileTheStoreGoesAndReturns(t *testing.T) {
	const policy, limit, waitMS, gapMS = "rules: [{name: pay, per: [], limit: 40/second, wait: 5s}]", 40, 5000, 52
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		replicas := []fixture{newFixture(t, policy), newFixture(t, policy)}
		shared, clock := replicas[0].store, replicas[0].clock
		for _, f := range replicas {
			f.Store, f.Now, f.StoreTime, f.Replicas = shared, clock.Now, clock.Now, func() int { return len(replicas) }
		}
		var turns []int64
		for phase := range 6 {
			shared.err = []error{nil, context.DeadlineExceeded}[phase%2]
			// Each phase favours a replica by chance, so the two queues end far apart.
			share, pause := random.Float64(), 1+random.IntN(30)
			for range random.IntN(300) {
				clock.Advance(time.Duration(random.IntN(pause)) * time.Millisecond)
				asked, other := replicas[0], replicas[1]
				if random.Float64() < share {
					asked, other = other, asked
				}
				decision := asked.check(ada).Decision(0)
				if decision.DelayMS > waitMS+2*gapMS {
					t.Fatalf("seed %d: a call waits %d ms", seed, decision.DelayMS)
				}
				if decision.Allowed {
					turns = append(turns, clock.Now().UnixMilli()+decision.DelayMS)
				}
				other.Backlogs.Hear(asked.Backlogs.TakeNews(clock.Now()), clock.Now())
			}
		}
		slices.Sort(turns)
		most := 0
		for i, turn := range turns {
			end, _ := slices.BinarySearch(turns, turn+1000)
			most = max(most, end-i)
		}
		if most > limit {
			t.Errorf("seed %d: %d calls leave within a second", seed, most)
		}
	}
}
