// Command weir-soak runs a cluster of Weir, NATS and Redis on loopback under load and overlapping faults,
// and then holds what happened to Weir's guarantees.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

type commands struct {
	Run   runCommand   `cmd:"" default:"withargs" help:"Run seeds. This is the default."`
	Check checkCommand `cmd:"" help:"Check a saved history again."`
	NATS  natsCommand  `cmd:"" name:"nats" hidden:""`
}

func main() {
	// The load and the NATS nodes mostly wait, and further threads would spend processor time looking for work.
	runtime.GOMAXPROCS(1)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	command := kong.Parse(&commands{}, kong.Name("weir-soak"), kong.BindTo(ctx, (*context.Context)(nil)),
		kong.Description("Test Weir's guarantees under overlapping faults, on loopback."))
	err := command.Run()
	stop()
	command.FatalIfErrorf(err)
}

type checkCommand struct {
	File string `arg:"" help:"The history.json of a seed."`
}

func (c *checkCommand) Run() error {
	h, err := history.Load(c.File)
	if err != nil {
		return err
	}
	results := h.Judge()
	printFaults(h.Faults)
	printResults(results)
	if violated(results) {
		return errViolated
	}
	return nil
}

// natsCommand is a NATS node. The soak test runs itself with this command, so that it needs no
// nats-server program and tests the version that Weir is built with.
type natsCommand struct {
	File string `arg:""`
}

func (c *natsCommand) Run() error {
	options, err := server.ProcessConfigFile(c.File)
	if err != nil {
		return err
	}
	node, err := server.NewServer(options)
	if err != nil {
		return err
	}
	node.ConfigureLogger()
	node.Start()
	node.WaitForShutdown()
	return nil
}

const maxViolationsShown = 10

func violated(results []history.Result) bool {
	return slices.ContainsFunc(results, func(result history.Result) bool { return len(result.Violations) > 0 })
}

func printResults(results []history.Result) {
	for _, result := range results {
		verdict := "ok"
		if len(result.Violations) > 0 {
			verdict = "FAIL"
		}
		var figures []string
		for _, figure := range result.Figures {
			figures = append(figures, fmt.Sprint(figure.Count, " ", figure.Of))
		}
		fmt.Printf("  %-4s %-10s %s\n", verdict, result.Property, strings.Join(figures, ", "))
		for i, violation := range result.Violations {
			if i == maxViolationsShown {
				fmt.Printf("         and %d more\n", len(result.Violations)-i)
				break
			}
			fmt.Println("        ", violation)
		}
	}
}

func printFaults(faults []history.Fault) {
	for _, fault := range faults {
		fmt.Printf("  %-6s %-9s from %v to %v\n", fault.Kind, fault.Part, fault.From.Round(time.Millisecond), fault.To.Round(time.Millisecond))
	}
}

// addFigures adds one seed's results to those of the seeds before it.
func addFigures(total, results []history.Result) []history.Result {
	if total == nil {
		return results
	}
	for i, result := range results {
		total[i].Violations = append(total[i].Violations, result.Violations...)
		for j, figure := range result.Figures {
			total[i].Figures[j].Count += figure.Count
		}
	}
	return total
}
