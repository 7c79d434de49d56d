package pacer

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
)

// saturate returns the starts of a bucket that always has work, each late by what late says.
func saturate(rate policy.Limit, count int, late func() time.Duration) []time.Time {
	p, starts, last := paceOf(rate), make([]time.Time, count), time.Unix(0, 0)
	for i := range starts {
		slot := p.slotAfter(last)
		if starts[i] = slot.Add(late()); i > 0 && starts[i].Before(starts[i-1]) {
			starts[i] = starts[i-1]
		}
		last = p.countedStart(slot, starts[i])
	}
	return starts
}

func TestNoWindowHoldsMoreThanTheRateHoweverLateStartsAre(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 16))
	windows := []time.Duration{time.Millisecond, 100 * time.Millisecond, time.Second, time.Minute, time.Hour}
	for range 300 {
		rate := policy.Limit{Count: 1 + random.Int64N(1<<random.IntN(11)), Window: windows[random.IntN(len(windows))]}
		starts := saturate(rate, 4*int(rate.Count)+10, func() time.Duration {
			return time.Duration(random.Int64N(1<<random.IntN(34))) * time.Duration(random.IntN(10)/9)
		})
		for i, start := range starts[rate.Count:] {
			if span := start.Sub(starts[i]); span < rate.Window {
				t.Fatalf("at %v, %d starts came within %v", rate, rate.Count+1, span)
			}
		}
	}
}

func TestLateStartsCostLittleOfTheRate(t *testing.T) {
	for _, c := range []struct {
		rate  policy.Limit
		late  time.Duration
		least float64
	}{
		{policy.Limit{Count: 100, Window: time.Minute}, 2 * time.Millisecond, 99.5},
		{policy.Limit{Count: 80, Window: time.Second}, 2 * time.Millisecond, 78},
		{policy.Limit{Count: 1000, Window: time.Second}, 2 * time.Millisecond, 975},
		{policy.Limit{Count: 12, Window: time.Minute}, 300 * time.Millisecond, 11.9},
		{policy.Limit{Count: 6, Window: time.Minute}, 300 * time.Millisecond, 5.95},
		{policy.Limit{Count: 1, Window: time.Minute}, 2 * time.Millisecond, 0.999},
	} {
		starts := saturate(c.rate, 1001, func() time.Duration { return c.late })
		if got := 1000 * c.rate.Window.Seconds() / starts[1000].Sub(starts[0]).Seconds(); got < c.least {
			t.Errorf("%v achieves %.3f, want at least %v", c.rate, got, c.least)
		}
	}
}

func TestALateStartNeverShortensTheNextGapOf600ms(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 0))
	starts := saturate(policy.Limit{Count: 100, Window: time.Minute}, 500, func() time.Duration { return time.Duration(random.Int64N(1 << random.IntN(36))) })
	for i, start := range starts[1:] {
		if gap := start.Sub(starts[i]); gap < 600*time.Millisecond {
			t.Fatalf("gap %d is %v", i, gap)
		}
	}
}
