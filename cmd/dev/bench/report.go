package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/weir/weir/cmd/internal/loadgen"
)

// report prints the figures. It fails if a path was refused, degraded or failed where it should not
// have been, since its speed then means nothing.
func report(paths []*path, f *footprint, stacks map[string]stack) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	var invalid error
	fmt.Fprintln(table, "PATH\tA SECOND\tRANGE\tP50 MS\tP99 MS\tREFUSED\tDEGRADED\tFAILED")
	for _, p := range paths {
		s := loadgen.Summarise(p.results)
		fmt.Fprintf(table, "%s\t%.0f\t%.0f to %.0f\t%.3f\t%.3f\t%.1f%%\t%.1f%%\t%.1f%%\n",
			p.name, s.PerSecond, s.Slowest, s.Fastest, s.P50MS, s.P99MS, 100*s.Refused, 100*s.Degraded, 100*s.Failed)
		floods := p.run.Workload == loadgen.Flood
		if s.Degraded+s.Failed > 0 || (floods && s.Refused < 0.99) || (!floods && s.Refused > 0) {
			invalid = errors.Join(invalid, fmt.Errorf("%s is not a valid measurement", p.name))
		}
	}
	reportProcessorTime(table, paths)
	reportRatios(table, paths)
	reportMemory(table, f, stacks)
	return invalid
}

func reportProcessorTime(table io.Writer, paths []*path) {
	fmt.Fprintln(table, "\nPROCESSOR µS A CHECK\tCALLER\tNATS\tWEIR OR PEER\tREDIS\tTOTAL\tCORES BUSY")
	for _, p := range paths {
		checks, total := float64(loadgen.Summarise(p.results).Checks), time.Duration(0)
		fmt.Fprint(table, p.name)
		for _, spent := range p.spent {
			total += spent
			fmt.Fprintf(table, "\t%.1f", spent.Seconds()*1e6/checks)
		}
		fmt.Fprintf(table, "\t%.1f\t%.2f\n", total.Seconds()*1e6/checks, total.Seconds()/p.run.Duration.Seconds()/float64(len(p.results)))
	}
}

// figures returns one figure of each round. It returns none for a path that was not chosen.
func (p *path) figures(of func(loadgen.Result) float64) (each []float64) {
	if p == nil {
		return nil
	}
	for _, result := range p.results {
		each = append(each, of(result))
	}
	return each
}

func (p *path) rates() []float64 {
	return p.figures(func(r loadgen.Result) float64 { return r.PerSecond })
}

func (p *path) medianTimes() []float64 {
	return p.figures(func(r loadgen.Result) float64 { return r.P50MS })
}

func reportRatios(table io.Writer, paths []*path) {
	by := map[string]*path{}
	for _, p := range paths {
		by[p.key] = p
	}
	var fasterPeer []float64
	if by[guber] != nil && by[redisRate] != nil {
		for round, result := range by[guber].results {
			fasterPeer = append(fasterPeer, max(result.PerSecond, by[redisRate].results[round].PerSecond))
		}
	}
	ratio := func(name string, top, bottom []float64, goal target) {
		if top == nil || bottom == nil {
			return
		}
		ratios := make([]float64, len(top))
		for round := range ratios {
			ratios[round] = top[round] / bottom[round]
		}
		median := loadgen.Median(ratios)
		fmt.Fprintf(table, "%s\t%.2f\t%.2f to %.2f\t%s\n", name, median, slices.Min(ratios), slices.Max(ratios), goal.judge(median))
	}
	fmt.Fprintln(table, "\nRATIO, WITHIN EACH ROUND\tMEDIAN\tRANGE\tTARGET")
	ratio("request-reply to the echo", by[plain].rates(), by[echo].rates(), target{least: 0.47})
	ratio("Go client to the echo", by[batched].rates(), by[echo].rates(), target{least: 0.8})
	ratio("request-reply to the faster peer", by[plain].rates(), fasterPeer, target{least: 3.5})
	ratio("Go client to the faster peer", by[batched].rates(), fasterPeer, target{least: 7})
	ratio("platform, request-reply to the echo", by[platformPlain].rates(), by[echo].rates(), target{})
	ratio("platform, Go client to the echo", by[platformBatched].rates(), by[echo].rates(), target{})
	ratio("flood to the echo", by[flood].rates(), by[echo].rates(), target{least: 0.6})
	ratio("a lone check's median to the echo's", by[loneCheck].medianTimes(), by[loneEcho].medianTimes(), target{most: 2.5})
	ratio("1,000 rules to 4", by[manyRules].rates(), by[plain].rates(), target{least: 0.8})
	ratio("metered to unmetered", by[metered].rates(), by[plain].rates(), target{least: 0.9})
	ratio("many identities to 10,000", by[manyUsers].rates(), by[plain].rates(), target{least: 0.8})
	for _, p := range paths {
		ratio(p.name+", to -against", p.rates(), p.against.rates(), target{least: 0.9})
	}
}

func reportMemory(table io.Writer, f *footprint, stacks map[string]stack) {
	fmt.Fprintln(table, "\nMEMORY\tMEASURED\tTARGET")
	if f != nil {
		fmt.Fprintf(table, "a sliding counter, by MEMORY USAGE\t%d bytes\t%s\n", f.reported, target{most: 160}.judge(float64(f.reported)))
		fmt.Fprintf(table, "a sliding counter, by used_memory over %d\t%.0f bytes\t\n", f.counters, f.grown)
	}
	var peak float64
	for _, s := range stacks {
		if megabytes, known := s.peakMemory(); known {
			peak = max(peak, megabytes)
		}
	}
	if peak > 0 {
		fmt.Fprintf(table, "a replica with every role, at its peak\t%.0f MB\t%s\n", peak, target{most: 150}.judge(peak))
	}
}

// target has a lower bound or an upper one, or neither.
type target struct{ least, most float64 }

func (t target) judge(measured float64) string {
	if t == (target{}) {
		return ""
	}
	bound, met := fmt.Sprint("at least ", t.least), measured >= t.least
	if t.most > 0 {
		bound, met = fmt.Sprint("at most ", t.most), measured <= t.most
	}
	if met {
		return bound + ": met"
	}
	return bound + ": MISSED"
}
