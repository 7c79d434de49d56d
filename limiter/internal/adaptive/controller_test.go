package adaptive

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

var (
	start   = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	courier = &policy.Adaptive{Latency: 300 * time.Millisecond, Errors: 0.05, Floor: 0.02}
)

// simulation is a service with a fixed number of workers and a queue, behind an adaptive limit.
type simulation struct {
	seed uint64
	// limit and capacity are calls a second. Callers offer twice the capacity.
	limit, capacity float64
	work            time.Duration
	// sheds makes the service fail a call that would have to queue for long.
	sheds bool
}

// reportsLate says that each report is a second old when it is judged. That is the worst that can happen to
// one of a service's several processes.
func (sim simulation) reportsLate() bool { return sim.seed%3 == 2 }

// second is what happened in one second of a simulation.
type second struct {
	factor    float64
	latencies []float64
	failed    int
}

// run has the full capacity for 60 s, a third of it for 60 s, and then the full capacity again.
func (sim simulation) run() []second {
	random := rand.New(rand.NewPCG(sim.seed, 1))
	seconds := make([]second, 400)
	free := make([]float64, int(sim.capacity*sim.work.Seconds()+0.5))
	s, tokens, at := state{Factor: 1}, 0.0, 0.0
	var reports []subjects.Load
	for now := range 180 {
		seconds[now].factor = s.Factor
		workers, admitted := free, 0.0
		if now/60 == 1 {
			workers = free[:len(free)/3]
		}
		for at < float64(now+1) {
			gap := random.ExpFloat64() / (2 * sim.capacity)
			at += gap
			rate := sim.limit * s.Factor
			if tokens = min(tokens+gap*rate, 2+rate/10); tokens < 1 {
				continue
			}
			tokens--
			admitted++
			worker := slices.Index(workers, slices.Min(workers))
			if sim.sheds && workers[worker] > at+0.1 {
				seconds[now].failed++
				continue
			}
			workers[worker] = max(workers[worker], at) + sim.work.Seconds()*(0.8+0.4*random.Float64())
			ended := &seconds[int(workers[worker])]
			ended.latencies = append(ended.latencies, workers[worker]-at)
		}
		reported := seconds[now]
		if sim.reportsLate() {
			reported = seconds[max(0, now-1)]
		}
		report := subjects.Load{
			Calls: int64(len(reported.latencies) + reported.failed), Failed: int64(reported.failed), LatencyMS: 1000 * percentile90(reported.latencies),
		}
		reports = append(reports, report)
		joined := summarise(reports, time.Duration(len(reports))*time.Second)
		if joined.calls >= fewestCalls {
			reports = nil
		}
		s = s.step(courier, joined, admitted/sim.limit, start.Add(time.Duration(now)*time.Second))
	}
	return seconds
}

func percentile90(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[len(values)*9/10]
}

func TestTheFactorSettlesNearTheCapacity(t *testing.T) {
	t.Parallel()
	for _, sim := range []simulation{
		{limit: 300, capacity: 120, work: 50 * time.Millisecond},
		{limit: 900, capacity: 120, work: 50 * time.Millisecond},
		{limit: 150, capacity: 60, work: 100 * time.Millisecond},
		{limit: 600, capacity: 300, work: 20 * time.Millisecond},
		{limit: 240, capacity: 120, work: 200 * time.Millisecond},
		{limit: 300, capacity: 120, work: 50 * time.Millisecond, sheds: true},
	} {
		for sim.seed = range 6 {
			seconds := sim.run()
			for phase, capacity := range []float64{sim.capacity, sim.capacity / 3, sim.capacity} {
				var latencies, factors []float64
				failed := 0
				for _, s := range seconds[phase*60+30 : phase*60+60] {
					latencies, factors, failed = append(latencies, s.latencies...), append(factors, s.factor), failed+s.failed
				}
				p90, use := percentile90(latencies), float64(len(latencies))/30/capacity
				swing, errors := 1-slices.Min(factors)/slices.Max(factors), float64(failed)/float64(len(latencies)+failed)
				slack := 1.0
				if sim.reportsLate() || phase == 2 {
					slack = 1.6
				}
				// The last phase is the climb back, in which the limit is meant to move, and overshoots once.
				if p90 > 0.3*slack || use < 0.7 || (phase < 2 && swing > slack/3) || errors > 0.05 {
					t.Errorf("%+v, phase %d: p90 %.3f s, use %.2f, swing %.2f, errors %.2f\n%s", sim, phase, p90, use, swing, errors, trace(sim, seconds[phase*60:][:60]))
				}
			}
		}
	}
}

func trace(sim simulation, seconds []second) (text string) {
	for _, s := range seconds {
		text += fmt.Sprintf("%.0f/%.0f ", s.factor*sim.limit, 1000*percentile90(s.latencies))
	}
	return text
}

// stepsUntil counts the steps after which the factor has a value, or gives up at 1,000.
func stepsUntil(s *state, factor, used float64, report func() sample) (steps int) {
	for now := s.Heard; s.Factor != factor && steps < 1000; steps++ {
		now = now.Add(time.Second)
		*s = s.step(courier, report(), used, now)
	}
	return steps
}

func TestTheFactorReachesItsBounds(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 1))
	steady := func(calls, failed int64, latency time.Duration) func() sample {
		return func() sample { return sample{calls: calls, failed: failed, latency: latency, length: time.Second} }
	}
	for _, test := range []struct {
		name     string
		from, to float64
		used     float64
		report   func() sample
		within   int
	}{
		{"slow", 1, courier.Floor, 0, steady(100, 0, 2*time.Second), 7},
		{"a little slow", 1, courier.Floor, 0, steady(100, 0, 310*time.Millisecond), 26},
		{"failing", 1, courier.Floor, 0, steady(100, 60, time.Millisecond), 6},
		{"slow far below its limit", 1, courier.Floor, 0.02, steady(100, 0, 310*time.Millisecond), 1},
		{"silent", courier.Floor, 1, 1, steady(0, 0, 0), 15},
		{"too few calls to judge", courier.Floor, 1, 1, steady(1, 1, time.Hour), 15},
		{"well and idle", 0.1, 1, 0, steady(100, 0, 20*time.Millisecond), 20},
		{"well and busy", 0.1, 1, 1, steady(100, 0, 20*time.Millisecond), 50},
		{"just within its target", 0.1, 1, 1, steady(100, 4, 295*time.Millisecond), 50},
		{"noisy within its target", 0.1, 1, 1, func() sample {
			return steady(100, 0, time.Duration(150+random.IntN(140))*time.Millisecond)()
		}, 240},
	} {
		s := state{Factor: test.from, Heard: start}
		if steps := stepsUntil(&s, test.to, test.used, test.report); steps > test.within {
			t.Errorf("%s: took %d steps, want at most %d; the factor is %.2f", test.name, steps, test.within, s.Factor)
		}
	}
}

func TestOneOddProcessAmongManyChangesNothing(t *testing.T) {
	t.Parallel()
	reports := []subjects.Load{{Calls: 100, LatencyMS: 20}, {Calls: 3, LatencyMS: 3_000_000}, {Calls: 100, LatencyMS: 40}}
	if got := summarise(reports, time.Second); got.latency != 40*time.Millisecond || got.calls != 203 {
		t.Errorf("got %+v", got)
	}
}
