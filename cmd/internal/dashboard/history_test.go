package dashboard

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
)

func second(n int) time.Time { return testenv.Epoch.Add(time.Duration(n) * time.Second) }

// says is the answer of a replica that has allowed so many checks of the service "api".
func says(name string, started, allowed int) admin.LimiterStatus {
	return admin.LimiterStatus{Replica: name, Started: second(started), Services: map[string]admin.Tally{"api": {Allowed: int64(allowed)}}}
}

type rollCalls map[int][]admin.LimiterStatus

func (calls rollCalls) play() (h *history, last []replica) {
	h = newHistory()
	for at := range 2 * int(retention.Seconds()) {
		if statuses, held := calls[at]; held {
			last = h.record(second(at), statuses)
		}
	}
	return h, last
}

func TestRatesAsReplicasComeAndGo(t *testing.T) {
	for name, c := range map[string]struct {
		calls rollCalls
		want  []float64
	}{
		"what was decided before the history began is left out": {
			rollCalls{0: {says("a", -60, 9000)}, 2: {says("a", -60, 9020)}, 4: {says("a", -60, 9060)}}, []float64{10, 20},
		},
		"replicas add up": {
			rollCalls{0: {says("a", -1, 0), says("b", -1, 5)}, 2: {says("a", -1, 20), says("b", -1, 11)}}, []float64{13},
		},
		"one that leaves takes nothing away": {
			rollCalls{0: {says("a", -1, 0), says("b", -1, 500)}, 2: {says("a", -1, 20)}}, []float64{10},
		},
		"one that restarts counts from zero": {
			rollCalls{0: {says("a", -1, 500)}, 2: {says("a", -1, 520)}, 4: {says("a2", 3, 8)}}, []float64{10, 4},
		},
		"a new one that missed its first poll loses nothing": {
			rollCalls{0: {}, 2: {}, 4: {}, 6: {says("a", 2, 40)}}, []float64{0, 10, 10},
		},
		"a new one whose clock is ahead loses nothing": {
			rollCalls{0: {}, 2: {says("a", 30, 40)}}, []float64{20},
		},
		"an old one that is heard late makes no spike": {
			rollCalls{0: {}, 2: {says("a", -60, 9000)}, 4: {says("a", -60, 9020)}}, []float64{0, 10},
		},
		"missed polls make no spike": {
			rollCalls{0: {says("a", -1, 0)}, 2: {}, 4: {}, 6: {says("a", -1, 60)}}, []float64{10, 10, 10},
		},
		"the point under way is a whole rate": {
			rollCalls{0: {says("a", -1, 0)}, 3: {says("a", -1, 30)}}, []float64{10, 10},
		},
	} {
		h, _ := c.calls.play()
		if got := h.traffic(5 * time.Minute).Services; len(got) != 1 || !slices.Equal(got[0].Allowed, c.want) {
			t.Errorf("%s: got %+v, want %v", name, got, c.want)
		}
	}
}

func TestThePresentRateIsOfTheLastSeconds(t *testing.T) {
	h, _ := rollCalls{0: {says("a", -1, 0)}, 50: {says("a", -1, 5000)}, 61: {says("a", -1, 5033)}}.play()
	for _, span := range spans {
		if got := h.traffic(span).Services[0]; math.Abs(got.Rate.Allowed-3) > 1e-9 || math.Round(got.Total.Allowed) != 5033 {
			t.Errorf("over %v: rate %v, total %v", span, got.Rate, got.Total)
		}
	}
}

func TestASilentReplicaIsListedAndThenForgotten(t *testing.T) {
	h, listed := rollCalls{0: {}, 2: {says("a", 1, 10), says("b", 1, 0)}, 302: {says("b", 1, 0)}}.play()
	if len(listed) != 2 || listed[0].Replica != "b" || listed[0].Silent || !listed[1].Silent || !listed[1].Heard.Equal(second(2)) {
		t.Errorf("after five minutes: %+v", listed)
	}
	if listed = h.record(second(304), []admin.LimiterStatus{says("b", 1, 0)}); len(listed) != 1 {
		t.Errorf("later: %+v", listed)
	}
	h.record(second(306), []admin.LimiterStatus{says("a", 1, 10)})
	if total := h.traffic(retention).Services[0].Total.Allowed; math.Round(total) != 10 {
		t.Errorf("when it came back, its 10 decisions became %v", total)
	}
}

func TestTheHistoryIsBounded(t *testing.T) {
	h := newHistory()
	h.record(second(0), nil)
	const crashes = 3 * maxServices
	for i := 1; i <= crashes; i++ {
		h.record(second(i), []admin.LimiterStatus{{
			Replica: fmt.Sprint("r", i), Started: second(i), Services: map[string]admin.Tally{fmt.Sprint("s", i): {Refused: 1}},
		}})
	}
	refused := 0.0
	for _, service := range h.traffic(retention).Services {
		refused += service.Total.Refused
	}
	if len(h.services) != maxServices+1 || len(h.replicas) != maxSilent+1 || math.Round(refused) != crashes {
		t.Errorf("%d services, %d replicas, %v refused", len(h.services), len(h.replicas), refused)
	}
	if h.record(second(crashes+1).Add(retention), nil); len(h.services)+len(h.replicas) != 0 {
		t.Errorf("an hour later: %d services, %d replicas", len(h.services), len(h.replicas))
	}
}

// The model keeps every difference, and has no ring to go round.
func TestASpanHoldsWhatWasDecidedInIt(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		type stretch struct{ from, to, allowed int }
		var model []stretch
		h, now, allowed := newHistory(), 0, 0
		h.record(second(0), []admin.LimiterStatus{says("a", -1, 0)})
		for range rapid.IntRange(1, 30).Draw(t, "polls") {
			pause := rapid.SampledFrom([]int{1, 2, 3, 10, 299, 1801, 3599, 3600, 3602, 9000}).Draw(t, "pause")
			more := rapid.SampledFrom([]int{0, 1, 70_000}).Draw(t, "more")
			model = append(model, stretch{now, now + pause, more})
			now, allowed = now+pause, allowed+more
			h.record(second(now), []admin.LimiterStatus{says("a", -1, allowed)})
		}
		for _, span := range spans {
			step := int(span.Seconds()) / maxPoints
			points := min((now+step-1)/step, maxPoints)
			start := ((now+step-1)/step - points) * step
			want, got := 0.0, 0.0
			for _, s := range model {
				want += float64(s.allowed) * float64(max(s.to-max(s.from, start), 0)) / float64(s.to-s.from)
			}
			for _, service := range h.traffic(span).Services {
				if got = service.Total.Allowed; len(service.Allowed) != points {
					t.Fatalf("%v has %d points, want %d", span, len(service.Allowed), points)
				}
			}
			if math.Abs(got-want) > 1e-6 {
				t.Fatalf("%v holds %v, want %v", span, got, want)
			}
		}
	})
}

func TestALimiterThatStopsLeavesAMarkedGap(t *testing.T) {
	calls := rollCalls{0: {says("a", -1, 0), says("b", -1, 0)}, 10: {says("a", -1, 9), says("b", -1, 9)}, 20: {}, 30: {says("b", -1, 20)}}
	h, _ := calls.play()
	if gaps := h.traffic(5 * time.Minute).Gaps; len(gaps) != 1 || !gaps[0].From.Equal(second(10)) {
		t.Errorf("one has come back and one has not, and the gaps are %v", gaps)
	}
	if h.record(second(400), []admin.LimiterStatus{says("b", -1, 20)}); len(h.traffic(5*time.Minute).Gaps) != 0 || len(h.traffic(retention).Gaps) != 1 {
		t.Error("a gap belongs to just the spans that hold it")
	}
}
