package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"text/tabwriter"
	"time"
)

// The targets. A phase is judged from settleWithin to its end.
const (
	settleWithin = 30 * time.Second
	leastUse     = 0.7
	mostSwing    = 1.0 / 3
	// The limit is back when it has backShare of the mean that it settled at before the capacity fell.
	backShare  = 0.9
	backWithin = 60 * time.Second
)

// figures sums up the calls that were sent in some stretch of time.
type figures struct {
	// p90 is that of the calls that were not refused, including those whose caller gave up.
	p90                  time.Duration
	servedPerSecond      float64
	spared, sparedServed int
	lowest, highest      int
	meanLimit            float64
}

// swing is how far the limit fell below its highest value, as a share of that.
func (f figures) swing() float64 { return 1 - float64(f.lowest)/float64(max(f.highest, 1)) }

func figuresOf(calls []call, from, to time.Duration) figures {
	f := figures{lowest: math.MaxInt}
	var latencies []time.Duration
	var served, limits, limitSum int
	for _, c := range calls {
		if c.sent < from || c.sent >= to {
			continue
		}
		if c.status != http.StatusTooManyRequests {
			latencies = append(latencies, c.took)
		}
		if c.status == http.StatusOK {
			served++
		}
		switch {
		case c.spared && c.status == http.StatusOK:
			f.spared, f.sparedServed = f.spared+1, f.sparedServed+1
		case c.spared:
			f.spared++
		case c.limit > 0:
			f.lowest, f.highest = min(f.lowest, c.limit), max(f.highest, c.limit)
			limits, limitSum = limits+1, limitSum+c.limit
		}
	}
	f.servedPerSecond = float64(served) / (to - from).Seconds()
	if slices.Sort(latencies); len(latencies) > 0 {
		f.p90 = latencies[(len(latencies)*9-1)/10]
	}
	f.lowest, f.meanLimit = min(f.lowest, f.highest), float64(limitSum)/float64(max(limits, 1))
	return f
}

// settled returns the figures of a phase once it should have settled, and the share of its capacity that was used.
func settled(calls []call, phase int) (f figures, use float64) {
	start := time.Duration(phase) * phaseLength
	f = figuresOf(calls, start+settleWithin, start+phaseLength)
	return f, f.servedPerSecond / (capacity * float64(phases[phase].workers) / workers)
}

func whole(calls []call) figures { return figuresOf(calls, 0, phaseLength*time.Duration(len(phases))) }

// timeToReturn is how long after the capacity has returned the limit is back.
func timeToReturn(calls []call) (took time.Duration, back bool) {
	before, _ := settled(calls, 0)
	recovery := phaseLength * time.Duration(len(phases)-1)
	for _, c := range calls {
		if c.sent >= recovery && !c.spared && c.limit > 0 && float64(c.limit) >= backShare*before.meanLimit {
			return c.sent - recovery, true
		}
	}
	return 0, false
}

func printResults(out io.Writer, adaptive, fixed []call) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "PHASE, AFTER %s\tKIND\tP90\tCAPACITY USED\tLIMIT\tSWING\n", settleWithin)
	for i, phase := range phases {
		row := func(kind string, calls []call) {
			f, use := settled(calls, i)
			fmt.Fprintf(table, "%s\t%s\t%s\t%.0f%%\t%d to %d\t%.0f%%\n",
				phase.name, kind, f.p90.Round(time.Millisecond), 100*use, f.lowest, f.highest, 100*f.swing())
		}
		row("adaptive", adaptive)
		row("fixed", fixed)
	}
	_ = table.Flush() // Nothing can be done about a closed output.
	a, f := whole(adaptive), whole(fixed)
	fmt.Fprintf(out, "\nCalls of the spared tier that were served: adaptive %d of %d, fixed %d of %d.\n", a.sparedServed, a.spared, f.sparedServed, f.spared)
	if took, back := timeToReturn(adaptive); back {
		fmt.Fprintf(out, "The adaptive limit was back %s after the capacity returned.\n", took.Round(time.Second))
	}
}

func printTrace(out io.Writer, calls []call) {
	for at := time.Duration(0); at < phaseLength*time.Duration(len(phases)); at += time.Second {
		f := figuresOf(calls, at, at+time.Second)
		fmt.Fprintf(out, "%3.0f s  limit %3.0f  served %3.0f  p90 %s\n", at.Seconds(), f.meanLimit, f.servedPerSecond, f.p90.Round(time.Millisecond))
	}
	fmt.Fprintln(out)
}

// checkTargets returns an error for each target that was missed. The last phase is judged only by how soon
// the limit is back, since it is meant to be moving then.
func checkTargets(calls []call) error {
	var missed []error
	require := func(met bool, format string, args ...any) {
		if !met {
			missed = append(missed, fmt.Errorf(format, args...))
		}
	}
	for i, phase := range phases[:len(phases)-1] {
		f, use := settled(calls, i)
		require(f.p90 < latencyTarget, "%s: the 90th percentile is %s, not under %s", phase.name, f.p90, latencyTarget)
		require(use >= leastUse, "%s: %.0f%% of the capacity is used, less than %.0f%%", phase.name, 100*use, 100*leastUse)
		require(f.swing() <= mostSwing, "%s: the limit swings by %.0f%%, more than a third", phase.name, 100*f.swing())
	}
	all := whole(calls)
	require(all.sparedServed == all.spared, "%d calls of the spared tier were not served", all.spared-all.sparedServed)
	took, back := timeToReturn(calls)
	require(back && took <= backWithin, "the limit was not back within %s of the recovery", backWithin)
	return errors.Join(missed...)
}
