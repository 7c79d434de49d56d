// Command weir-soak runs a cluster of Weir, NATS and Redis on loopback under load and overlapping faults,
// and then holds what happened to Weir's guarantees.
package main

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/cmd/dev/soak/internal/checker"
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
	results := checker.Check(h)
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
