package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/simulate"
)

type simulateCommand struct {
	Files   []string `arg:"" name:"file" help:"Recordings or access logs, in any order. They may end in .gz, and - is standard input."`
	Policy  string   `placeholder:"DRAFT" help:"The policy file to try."`
	Preset  string   `placeholder:"NAME" help:"A built-in policy to try instead: platform, simple or bench."`
	Against string   `placeholder:"CURRENT" help:"A policy file to compare it with."`
	Format  string   `default:"weir" help:"weir (from weir record), combined (nginx, Apache, Traefik), traefik-json or caddy-json."`
	output  `embed:""`
}

func (c *simulateCommand) Run(ctx context.Context, term terminal) error {
	draft, current, err := c.policies()
	if err != nil {
		return err
	}
	reader, err := simulate.OpenTraffic(simulate.TrafficConfig{Paths: c.Files, Stdin: os.Stdin, Format: c.Format, Draft: draft, Current: current})
	if err != nil {
		return err
	}
	defer reader.Close()

	stopProgress := showProgress(ctx, term.progress(), reader)
	report, err := simulate.Run(ctx, simulate.Config{
		Draft: draft, Current: current, Calls: func(yield func(simulate.Call) bool) { reader.Calls(ctx, yield) },
	})
	stopProgress()
	if err != nil {
		return errors.New("stopped before the end of the traffic")
	}
	if reader.Err != nil {
		return reader.Err
	}
	report.Skipped = reader.Skipped
	err = c.print(term, report, func() { printSimulation(term, &report, draft) })
	printSimulationWarnings(term.err, &report, reader.Unreadable)
	return err
}

// policies returns no current policy unless one was asked for.
func (c *simulateCommand) policies() (draft, current *policy.Policy, err error) {
	if c.Policy == "" && c.Preset == "" {
		return nil, nil, errors.New("give the policy to try, with --policy FILE or --preset NAME")
	}
	_, draft, err = (&policyChoice{Policy: c.Policy, Preset: c.Preset}).load()
	if err == nil && c.Against != "" {
		_, current, err = (&policyChoice{Policy: c.Against}).load()
	}
	return draft, current, err
}

// showProgress keeps one line up to date until stop is called, which erases it.
func showProgress(ctx context.Context, to io.Writer, reader *simulate.Traffic) (stop func()) {
	const eraseLine = "\r\x1b[K"
	ctx, cancel := context.WithCancel(ctx)
	var showing sync.WaitGroup
	showing.Go(func() {
		for retry.Sleep(ctx, 250*time.Millisecond) == nil {
			lines, percent := reader.Progress()
			fmt.Fprint(to, eraseLine, counted(lines, "line"))
			if percent >= 0 {
				fmt.Fprintf(to, " (%d%%)", percent)
			}
		}
		fmt.Fprint(to, eraseLine)
	})
	return func() {
		cancel()
		showing.Wait()
	}
}

type recordCommand struct {
	For    time.Duration `placeholder:"TIME" help:"How long to record, such as 10m. The default is until you press Ctrl-C."`
	remote `embed:""`
}

func (c *recordCommand) Run(ctx context.Context, term terminal) error {
	if c.For < 0 {
		return errors.New("--for must not be negative")
	}
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	recorded, err := simulate.Record(ctx, simulate.RecordConfig{
		NATS: nc, For: c.For, Out: bufio.NewWriter(term.out), Timeout: admin.ReplyTimeout,
		Started: func() { fmt.Fprintln(term.err, "Recording. Press Ctrl-C to stop.") },
	})
	if err != nil {
		return admin.WithAdvice(nc, admin.RecordCalls.Subject, err)
	}
	losses := "and dropped " + grouped(recorded.Dropped)
	if len(recorded.Gaps) > 0 {
		losses = "dropped " + grouped(recorded.Dropped) + ", and may have missed others"
	}
	fmt.Fprintf(term.err, "Recorded %s, %s.\n", counted(recorded.Calls, "call"), losses)
	for _, gap := range recorded.Gaps {
		fmt.Fprintln(term.err, "warning:", harmless(gap))
	}
	return nil
}
