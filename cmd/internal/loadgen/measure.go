package loadgen

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Run is one measurement.
type Run struct {
	Target   Target
	Workload Workload
	InFlight int
	Duration time.Duration
	// First is the number of the first check, so that runs can continue through many identities.
	First int
	// Progress, if set, is told the rate so far a few times a second.
	Progress func(perSecond float64)
}

// Result is what a run measured. Shares are of all checks sent.
type Result struct {
	Checks    int     `json:"checks"`
	PerSecond float64 `json:"per_second"`
	P50MS     float64 `json:"p50_ms"`
	P99MS     float64 `json:"p99_ms"`
	Refused   float64 `json:"refused_share"`
	Degraded  float64 `json:"degraded_share"`
	Failed    float64 `json:"failed_share"`
}

// lastAnswerWait is how long past its end a run waits for the last answers.
const lastAnswerWait = 2 * time.Second

// Measure keeps InFlight checks waiting for an answer until the duration is over or ctx ends.
func (r Run) Measure(ctx context.Context) Result {
	var (
		sent      atomic.Int64
		tally     [outcomes]atomic.Int64
		latencies histogram
		callers   sync.WaitGroup
	)
	start := time.Now()
	for range r.InFlight {
		callers.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, r.Duration+lastAnswerWait)
			defer cancel()
			for began := time.Since(start); began < r.Duration && ctx.Err() == nil; {
				tally[r.Target(ctx, r.Workload.Check(r.First+int(sent.Add(1))))].Add(1)
				ended := time.Since(start)
				latencies.add(ended - began)
				began = ended
			}
		})
	}
	for r.Progress != nil && time.Since(start) < r.Duration && ctx.Err() == nil {
		time.Sleep(min(250*time.Millisecond, r.Duration-time.Since(start)))
		r.Progress(float64(sent.Load()) / time.Since(start).Seconds())
	}
	callers.Wait()

	total := max(1, float64(sent.Load()))
	share := func(outcome Outcome) float64 { return float64(tally[outcome].Load()) / total }
	return Result{
		Checks: int(sent.Load()), PerSecond: total * (1 - share(Failed)) / time.Since(start).Seconds(),
		P50MS: latencies.millisAt(total * 0.5), P99MS: latencies.millisAt(total * 0.99),
		Refused: share(Refused), Degraded: share(Degraded), Failed: share(Failed),
	}
}

// Summary is several runs of one thing: the median of each figure of speed, and shares over all.
type Summary struct {
	Result
	Slowest float64 `json:"slowest_per_second"`
	Fastest float64 `json:"fastest_per_second"`
}

// Summarise needs at least one result.
func Summarise(results []Result) Summary {
	var s Summary
	var rates, p50s, p99s []float64
	for _, r := range results {
		s.Checks += r.Checks
		rates, p50s, p99s = append(rates, r.PerSecond), append(p50s, r.P50MS), append(p99s, r.P99MS)
	}
	for _, r := range results {
		weight := float64(r.Checks) / float64(cmp.Or(s.Checks, 1))
		s.Refused, s.Degraded, s.Failed = s.Refused+r.Refused*weight, s.Degraded+r.Degraded*weight, s.Failed+r.Failed*weight
	}
	s.PerSecond, s.P50MS, s.P99MS = Median(rates), Median(p50s), Median(p99s)
	s.Slowest, s.Fastest = slices.Min(rates), slices.Max(rates)
	return s
}

// Median needs at least one value.
func Median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// histogram counts durations in buckets 1% wide, from a nanosecond to over a minute.
type histogram [2560]atomic.Int64

const bucketsPerE = 100

func (h *histogram) add(d time.Duration) {
	h[min(len(h)-1, int(math.Log(float64(max(d, 1)))*bucketsPerE))].Add(1)
}

func (h *histogram) millisAt(rank float64) float64 {
	for i := range h {
		if rank -= float64(h[i].Load()); rank <= 0 {
			return math.Exp((float64(i)+0.5)/bucketsPerE) / 1e6
		}
	}
	return 0
}
