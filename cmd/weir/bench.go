package main

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

type benchCommand struct {
	remote `embed:""`

	Duration   time.Duration `default:"3s" help:"Length of each run."`
	Rounds     int           `default:"3" help:"Runs of the echo and of Weir, taken in turn."`
	InFlight   int           `default:"256" help:"Checks waiting for an answer at once."`
	Identities int           `help:"Distinct users and addresses. The default is 10,000, or 100 with --flood."`
	Client     bool          `help:"Send through the Go client, which batches."`
	Flood      bool          `help:"Send checks that are refused."`
}

type benchReport struct {
	Echo loadgen.Summary `json:"echo"`
	Weir loadgen.Summary `json:"weir"`
	// Ratio is the median, over the rounds, of Weir's rate to the echo's.
	Ratio float64 `json:"ratio"`
	Gates int     `json:"gates"`
	// Doubts lists the reasons why the measurement is not valid. It is empty for a valid one.
	Doubts []string `json:"doubts,omitempty"`
}

func (c *benchCommand) Run(ctx context.Context, term terminal) error {
	if c.Duration <= 0 || c.Rounds < 1 || c.InFlight < 1 || c.Identities < 0 {
		return errors.New("--duration, --rounds, --in-flight and --identities must be above zero")
	}
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	report, err := c.measure(ctx, term, nc)
	if err == nil {
		err = c.print(term, report, func() { printBench(term, report) })
	}
	if err == nil && len(report.Doubts) > 0 {
		return errRefused
	}
	return err
}

func (c *benchCommand) measure(ctx context.Context, term terminal, nc *nats.Conn) (report benchReport, err error) {
	run := loadgen.Run{Workload: loadgen.Standard, InFlight: c.InFlight, Duration: c.Duration}
	if c.Flood {
		run.Workload = loadgen.Flood
	}
	run.Workload.Identities = cmp.Or(c.Identities, run.Workload.Identities)
	sample := run.Workload.Check(0)
	sample.Detail = true
	peeked, err := call[subjects.Decision](ctx, nc, subjects.PeekSubject, sample)
	if err != nil {
		return report, err
	}
	echoSubject, stopEcho, err := startEcho(ctx, &c.remote, term)
	if err != nil {
		return report, err
	}
	defer stopEcho()
	weir := loadgen.Request(nc, subjects.CheckSubject)
	if c.Client {
		batching, err := client.New(nc, client.Config{})
		if err != nil {
			return report, err
		}
		weir = loadgen.Client(batching)
	}

	var echoes, weirs []loadgen.Result
	var ratios []float64
	progress := term.progress()
	for round := range c.Rounds {
		measure := func(name string, target loadgen.Target) loadgen.Result {
			run.Target, run.Progress = target, func(rate float64) {
				fmt.Fprintf(progress, "\rround %d of %d: %s %7.0f a second ", round+1, c.Rounds, name, rate)
			}
			defer fmt.Fprintln(progress)
			return run.Measure(ctx)
		}
		echoes = append(echoes, measure("echo", loadgen.Request(nc, echoSubject)))
		weirs = append(weirs, measure("weir", weir))
		if ctx.Err() != nil {
			return report, errors.New("interrupted")
		}
		run.First += weirs[round].Checks // The next round carries on where this one stopped.
		ratios = append(ratios, weirs[round].PerSecond/max(1, echoes[round].PerSecond))
	}
	report = benchReport{Echo: loadgen.Summarise(echoes), Weir: loadgen.Summarise(weirs), Ratio: loadgen.Median(ratios), Gates: len(peeked.Gates)}
	report.Doubts = report.doubts(c.Flood)
	return report, nil
}

func (r *benchReport) doubts(flood bool) (doubts []string) {
	const standardGates, usePreset = 3, "; start the service with `weir serve --preset bench`"
	switch {
	case !flood && r.Gates != standardGates:
		doubts = append(doubts, fmt.Sprintf("a check meets %d gates, not %d%s", r.Gates, standardGates, usePreset))
	case !flood && r.Weir.Refused > 0:
		doubts = append(doubts, "checks were refused"+usePreset)
	case flood && r.Weir.Refused < 0.9:
		doubts = append(doubts, "the flood was not refused"+usePreset)
	}
	if r.Weir.Degraded > 0 {
		doubts = append(doubts, "checks were decided without the store")
	}
	if r.Weir.Failed+r.Echo.Failed > 0 {
		doubts = append(doubts, "requests failed")
	}
	return doubts
}

func printBench(term terminal, r benchReport) {
	row := func(name string, s loadgen.Summary) []string {
		return []string{
			name, fmt.Sprintf("%.0f", s.PerSecond), fmt.Sprintf("%.0f to %.0f", s.Slowest, s.Fastest),
			fmt.Sprintf("%.2f ms", s.P50MS), fmt.Sprintf("%.2f ms", s.P99MS),
			fmt.Sprintf("%.1f%%", 100*s.Refused), fmt.Sprintf("%.1f%%", 100*s.Degraded), fmt.Sprintf("%.1f%%", 100*s.Failed),
		}
	}
	term.table([][]string{
		{"", "A SECOND", "RANGE", "P50", "P99", "REFUSED", "DEGRADED", "FAILED"}, row("NATS echo", r.Echo), row("Weir", r.Weir),
	})
	fmt.Fprintf(term.out, "\nWeir reaches %.2f of the echo rate, with %d gates a check.\n", r.Ratio, r.Gates)
	for _, doubt := range r.Doubts {
		fmt.Fprintln(term.out, "Not a valid measurement:", doubt)
	}
}

// echoCommand answers NATS requests without doing any work, which gives `weir bench` a baseline.
// It runs in a process of its own, as Weir does, so that the two are measured alike. It reads its
// settings from standard input, which keeps credentials off the command line, and ends when that closes.
type echoCommand struct{}

func (echoCommand) Run(term terminal) error {
	var settings remote
	if err := json.NewDecoder(os.Stdin).Decode(&settings); err != nil {
		return err
	}
	nc, err := settings.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	subject := "weir.bench.echo." + rand.Text()[:8]
	if err := loadgen.Echo(nc, subject); err != nil {
		return err
	}
	fmt.Fprintln(term.out, subject)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func startEcho(ctx context.Context, settings *remote, term terminal) (subject string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	child := exec.CommandContext(ctx, self, "echo")
	child.Stderr = term.err
	input, inErr := child.StdinPipe()
	output, outErr := child.StdoutPipe()
	if err := errors.Join(inErr, outErr, child.Start()); err != nil {
		return "", nil, fmt.Errorf("start the echo: %w", err)
	}
	stop = func() {
		input.Close()
		_ = child.Wait() // It has printed its own error.
	}
	if err = json.NewEncoder(input).Encode(settings); err == nil {
		_, err = fmt.Fscanln(bufio.NewReader(output), &subject)
	}
	if err != nil {
		stop()
		return "", nil, fmt.Errorf("start the echo: %w", err)
	}
	return subject, stop, nil
}
