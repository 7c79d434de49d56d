// Command weir runs the rate-limit service, and talks to one that is running.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/app"
)

// Exit codes besides 0.
const (
	exitRefused = 1
	exitError   = 2
)

// errRefused ends a command that has already said what was refused.
var errRefused = errors.New("refused")

type commands struct {
	Serve serveCommand `cmd:"" help:"Run the service."`

	Outbound  outboundCommands `embed:""`
	Consumers consumerCommands `embed:""`
}

// terminal is where a command writes.
type terminal struct{ out, err io.Writer }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(run(ctx, os.Args[1:], terminal{os.Stdout, os.Stderr}))
}

// run executes a command line and returns its exit code. A command's Run method may ask for the
// context and the terminal.
func run(ctx context.Context, args []string, term terminal) int {
	if len(args) == 0 {
		args = []string{"--help"}
	}
	helped := false
	parser, err := kong.New(new(commands),
		kong.Name("weir"),
		kong.Description("Weir is a rate-limit service reached over NATS. Every flag is also WEIR_<FLAG>."),
		kong.DefaultEnvars("WEIR"),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true}),
		kong.Vars{"default_nats": app.DefaultNATS},
		kong.Writers(term.out, term.err),
		kong.Exit(func(int) { helped = true }),
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.Bind(term),
	)
	if err == nil {
		var command *kong.Context
		if command, err = parser.Parse(args); helped {
			return 0
		} else if err == nil {
			err = command.Run()
		}
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errRefused):
		return exitRefused
	default:
		fmt.Fprintln(term.err, "weir:", err)
		return exitError
	}
}
