package advice

import (
	"testing"
	"time"
)

func TestBackoffDoublesFromASecondWithUpToHalfAddedAndStopsAtAMinute(t *testing.T) {
	jittered := false
	for range 200 {
		next := Backoff()
		for i := range 12 {
			least, wait := min(time.Second<<i, time.Minute), next()
			if wait < least || wait > min(least*3/2, time.Minute) {
				t.Fatalf("wait %d is %v", i+1, wait)
			}
			jittered = jittered || wait > least*7/5
		}
	}
	if !jittered {
		t.Error("no wait had more than 40% added")
	}
}

func TestSlowdownSpreadsTheLastTenth(t *testing.T) {
	for _, c := range []struct {
		limit, remaining int64
		untilReset, want time.Duration
	}{
		{100, 10, 10 * time.Second, 0},
		{100, 9, 10 * time.Second, time.Second},
		{100, 4, 10 * time.Second, 2 * time.Second},
		{100, 0, time.Hour, 5 * time.Second},
		{100, 4, -time.Second, 0},
		{1, 0, time.Hour, 0},
		{0, 0, 0, 0},
	} {
		if got := Slowdown(c.limit, c.remaining, c.untilReset); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
