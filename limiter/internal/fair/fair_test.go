package fair_test

import (
	"testing"

	"github.com/weir/weir/limiter/internal/fair"
)

func takeAll(s *fair.Shares, owner fair.Owner) (taken int) {
	for s.Take(owner, 1) {
		taken++
	}
	return taken
}

func TestEachGreedyOwnerLeavesRoomForTheNext(t *testing.T) {
	s := fair.NewShares(50, 100)
	for owner, want := range []int{50, 25, 13, 6, 3, 2, 1, 0} {
		if got := takeAll(s, fair.Owner(owner)); got != want {
			t.Errorf("owner %d took %d, want %d", owner, got, want)
		}
	}
	if !s.AboveAverage(1) || s.AboveAverage(2) {
		t.Error("the average of 100 among 7 owners is not between 13 and 25")
	}
	s.Release(0, 50)
	if got := takeAll(s, 0); got != 25 {
		t.Errorf("beside the others, the first owner took back %d", got)
	}
	s.ReleaseAll()
	if got := takeAll(s, 1); got != 50 || s.AboveAverage(1) {
		t.Errorf("alone again, an owner took %d", got)
	}
}
