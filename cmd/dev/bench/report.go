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
func (c *comparison) report(paths []*path) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	var invalid error
	fmt.Fprintln(table, "PATH\tA SECOND\tRANGE\tP50 MS\tP99 MS\tREFUSED\tDEGRADED\tFAILED")
	for _, p := range paths {
		s := loadgen.Summarise(p.results)
		fmt.Fprintf(table, "%s\t%.0f\t%.0f to %.0f\t%.3f\t%.3f\t%.1f%%\t%.1f%%\t%.1f%%\n",
			p.name, s.PerSecond, s.Slowest, s.Fastest, s.P50MS, s.P99MS, 100*s.Refused, 100*s.Degraded, 100*s.Failed)
		if s.Degraded+s.Failed > 0 || !refusesAsPlanned(p.run.Workload, s.Refused) {
			invalid = errors.Join(invalid, fmt.Errorf("%s is not a valid measurement", p.name))
		}
	}
	reportProcessorTime(table, paths)
	reportRatios(table, paths)
	c.reportMemory(table)
	return invalid
}

func refusesAsPlanned(workload loadgen.Workload, share float64) bool {
	switch workload {
	case loadgen.Flood:
		return share >= 0.99
	case mixed:
		return share > 0.5/refusedOneIn && share < 1.5/refusedOneIn
	}
	return share == 0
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

// redisTime returns Redis's processor time for a check, over all rounds.
func (p *path) redisTime() []float64 {
	return []float64{p.spent[redisProcess].Seconds() / float64(loadgen.Summarise(p.results).Checks)}
}

func reportRatios(table io.Writer, paths []*path) {
	by := map[string]*path{}
	for _, p := range paths {
		by[p.key] = p
	}
	var fasterPeer []float64
	if by["gubernator"] != nil && by["redis_rate"] != nil {
		for round, result := range by["gubernator"].results {
			fasterPeer = append(fasterPeer, max(result.PerSecond, by["redis_rate"].results[round].PerSecond))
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
	rates := func(name, top, bottom string, least float64) {
		ratio(name, by[top].rates(), by[bottom].rates(), target{least: least})
	}
	rates("the mixed load through the Go client, to the echo", "mixed", "echo", 0.4)
	rates("the mixed load through the middleware, to the echo", "middleware", "echo", 0)
	ratio("three gates through the Go client, to the faster peer", by["client"].rates(), fasterPeer, target{least: 8})
	ratio("three gates by request-reply, to the faster peer", by["plain"].rates(), fasterPeer, target{least: 3.8})
	rates("a flood, to the echo", "flood", "echo", 0.6)
	ratio("a lone check's time, to the echo's", by["lone"].medianTimes(), by["lone-echo"].medianTimes(), target{most: 2.5})
	rates("1,000 rules, to 4", "rules", "plain", 0.8)
	rates("metered, to unmetered", "metered", "plain", 0.9)
	rates("a million identities, to 10,000", "identities", "plain", 0.8)
	rates("the HTTP API, to the bare server", "api", "bare-api", 0.5)
	rates("forward auth, to the bare server", "auth", "bare-auth", 0.65)
	rates("Envoy's gRPC, to the bare server", "envoy", "bare-envoy", 0.7)
	rates("the proxy, to Traefik", "proxy", "traefik", 1.6)
	ratio("a lone request's time through the proxy, to Traefik's", by["lone-proxy"].medianTimes(), by["lone-traefik"].medianTimes(), target{most: 1})
	if ids := by["ids"]; ids != nil && ids.against != nil {
		ratio("Redis's time for a check with an id, to -against", ids.redisTime(), ids.against.redisTime(), target{})
	}
	for _, p := range paths {
		ratio(p.name+", to -against", p.rates(), p.against.rates(), target{least: 0.9})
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
