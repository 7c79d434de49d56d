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
	Serve  serveCommand   `cmd:"" help:"Run the service."`
	Check  checkCommand   `cmd:"" help:"Ask whether a call may go ahead. Exits 0 if allowed, 1 if refused, 2 on an error."`
	Policy policyCommands `cmd:"" help:"Validate, print or explain a policy."`
	Status statusCommand  `cmd:"" help:"Show every limiter replica and its store."`

	Tier  tierCommands  `cmd:"" help:"Change a tenant's tier on every replica."`
	Limit limitCommands `cmd:"" help:"Change one of a tenant's limits on every replica."`
	Block blockCommands `cmd:"" help:"Block an address, user, tenant or token on every replica."`
	Reset resetCommand  `cmd:"" help:"Forget what a caller has used."`

	Outbound  outboundCommands `embed:""`
	Consumers consumerCommands `embed:""`

	Bench   benchCommand   `cmd:"" help:"Measure a running service beside a bare NATS echo."`
	Echo    echoCommand    `cmd:"" hidden:""`
	Version versionCommand `cmd:"" help:"Print the version."`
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
