package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"

	"github.com/weir/weir/internal/loadgen"
)

// report prints the figures. It fails if a path was refused, degraded or failed where it should not
// have been, since its speed then means nothing.
func report(paths []*path, f footprint, stacks []stack) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	var invalid error
	results := map[string][]loadgen.Result{}
	fmt.Fprintln(table, "PATH\tA SECOND\tRANGE\tP50 MS\tP99 MS\tREFUSED\tDEGRADED\tFAILED")
	for _, p := range paths {
		results[p.name] = p.results
		s := loadgen.Summarise(p.results)
		fmt.Fprintf(table, "%s\t%.0f\t%.0f to %.0f\t%.3f\t%.3f\t%.1f%%\t%.1f%%\t%.1f%%\n",
			p.name, s.PerSecond, s.Slowest, s.Fastest, s.P50MS, s.P99MS, 100*s.Refused, 100*s.Degraded, 100*s.Failed)
		if s.Degraded+s.Failed > 0 || (p.name == flood && s.Refused < 0.99) || (p.name != flood && s.Refused > 0) {
			invalid = errors.Join(invalid, fmt.Errorf("%s is not a valid measurement", p.name))
		}
	}

	rate := func(name string) func(int) float64 {
		return func(round int) float64 { return results[name][round].PerSecond }
	}
	p50 := func(name string) func(int) float64 {
		return func(round int) float64 { return results[name][round].P50MS }
	}
	fasterPeer := func(round int) float64 { return max(rate(guber)(round), rate(redisRate)(round)) }
	ratio := func(name string, top, bottom func(round int) float64, goal target) {
		ratios := make([]float64, len(results[echo]))
		for round := range ratios {
			ratios[round] = top(round) / bottom(round)
		}
		median := loadgen.Median(ratios)
		fmt.Fprintf(table, "%s\t%.2f\t%.2f to %.2f\t%s\n", name, median, slices.Min(ratios), slices.Max(ratios), goal.judge(median))
	}
	fmt.Fprintln(table, "\nRATIO, WITHIN EACH ROUND\tMEDIAN\tRANGE\tTARGET")
	ratio("request-reply to the echo", rate(plain), rate(echo), target{least: 0.4})
	ratio("request-reply to the faster peer", rate(plain), fasterPeer, target{least: 3.5})
	ratio("Go client to the faster peer", rate(batched), fasterPeer, target{least: 5})
	ratio("flood to the echo", rate(flood), rate(echo), target{least: 0.6})
	ratio("a lone check's median to the echo's", p50(loneCheck), p50(loneEcho), target{most: 2.5})
	ratio("1,000 rules to 4", rate(manyRules), rate(plain), target{least: 0.8})
	ratio("many identities to 10,000", rate(manyUsers), rate(plain), target{least: 0.8})

	fmt.Fprintln(table, "\nMEMORY\tMEASURED\tTARGET")
	fmt.Fprintf(table, "a sliding counter, by MEMORY USAGE\t%d bytes\t%s\n", f.reported, target{most: 160}.judge(float64(f.reported)))
	fmt.Fprintf(table, "a sliding counter, by used_memory over %d\t%.0f bytes\t%s\n", f.counters, f.grown, target{most: 160}.judge(f.grown))
	var peak float64
	for _, s := range stacks {
		megabytes, known := s.peakMemory()
		if !known {
			return invalid
		}
		peak = max(peak, megabytes)
	}
	fmt.Fprintf(table, "a replica with every role, at its peak\t%.0f MB\t%s\n", peak, target{most: 150}.judge(peak))
	return invalid
}

// target has a lower bound or an upper one.
type target struct{ least, most float64 }

func (t target) judge(measured float64) string {
	bound, met := fmt.Sprint("at least ", t.least), measured >= t.least
	if t.most > 0 {
		bound, met = fmt.Sprint("at most ", t.most), measured <= t.most
	}
	if met {
		return bound + ": met"
	}
	return bound + ": MISSED"
}
