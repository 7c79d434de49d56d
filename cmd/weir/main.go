// Command weir runs the rate-limit service, and talks to one that is running.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"runtime/debug"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/cmd/internal/app"
)

// Exit codes besides 0.
const (
	exitRefused = 1
	exitError   = 2
)

// errRefused makes the exit code 1, and prints nothing: the command has already said why.
var errRefused = errors.New("refused")

type commands struct {
	Serve  serveCommand   `cmd:"" help:"Run the service."`
	Doctor doctorCommand  `cmd:"" help:"Say what about NATS, Redis and the policy would break a guarantee. Takes the flags of serve."`
	Check  checkCommand   `cmd:"" help:"Ask whether a call may go ahead. Exits 0 if allowed, 1 if refused, 2 on an error."`
	Policy policyCommands `cmd:"" help:"Validate, print or explain a policy."`
	Usage  usageCommands  `cmd:"" help:"Show what a tenant or a caller has used."`
	Status statusCommand  `cmd:"" help:"Show every limiter replica and its store, and the list of problems."`
	Roster rosterCommands `embed:""`

	Record   recordCommand   `cmd:"" help:"Print what the limiters are asked, for simulate to read."`
	Simulate simulateCommand `cmd:"" help:"Show whom a policy would refuse, from a recording or an access log."`

	Tier     tierCommands     `cmd:"" help:"Change a tenant's tier on every replica."`
	Key      keyCommands      `cmd:"" help:"Issue, list and revoke API keys."`
	Limit    limitCommands    `cmd:"" help:"Change one of a tenant's limits on every replica."`
	Grant    grantCommand     `cmd:"" help:"Add to a tenant's quota until its period ends."`
	Block    blockCommands    `cmd:"" help:"Block an address, user, tenant or token on every replica."`
	Reset    resetCommand     `cmd:"" help:"Forget what a caller has used."`
	Cooldown cooldownCommands `cmd:"" help:"List or lift the cooldowns of callers that ignored their waits."`

	Outbound  outboundCommands `embed:""`
	Consumers consumerCommands `embed:""`

	Bench   benchCommand   `cmd:"" help:"Measure a running service beside a bare NATS echo."`
	Echo    echoCommand    `cmd:"" hidden:""`
	Version versionCommand `cmd:"" help:"Print the version."`
}

// terminal is where a command writes.
type terminal struct{ out, err io.Writer }

func main() {
	runtime.MemProfileRate = 0 // The NATS server links the heap profiler, which would sample allocations for nobody.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(run(ctx, os.Args[1:], terminal{os.Stdout, os.Stderr}))
}

// run executes a command line and returns its exit code.
func run(ctx context.Context, args []string, term terminal) int {
	switch err := execute(ctx, args, term); {
	case err == nil:
		return 0
	case errors.Is(err, errRefused):
		return exitRefused
	default:
		fmt.Fprintln(term.err, "weir:", err)
		return exitError
	}
}

// execute parses a command line and calls the command's Run method, which may take the context and
// the terminal as parameters.
func execute(ctx context.Context, args []string, term terminal) error {
	if len(args) == 0 {
		args = []string{"--help"}
	}
	helped := false
	parser, err := kong.New(new(commands),
		kong.Name("weir"),
		kong.Description("Weir is a rate-limit service reached over NATS. Every flag is also WEIR_<FLAG>, and WEIR_<FLAG>_FILE reads a secret from a file."),
		kong.DefaultEnvars("WEIR"),
		kong.Resolvers(kong.ResolverFunc(valueFromFile)),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true}),
		kong.Vars{"default_nats": app.DefaultNATS},
		kong.Writers(term.out, term.err),
		kong.Exit(func(int) { helped = true }), // Kong would end the process after --help.
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.Bind(term),
	)
	if err != nil {
		return err
	}
	command, err := parser.Parse(args)
	if helped {
		return nil
	}
	if err != nil {
		return err
	}
	if err := refuseRepeatedFlags(command); err != nil {
		return err
	}
	if name := command.Command(); name == "serve" || name == "doctor" {
		warnOfMisspeltVariables(term.err, command.Flags(), os.Environ())
	}
	return command.Run()
}

// releaseVersion is set by `make dist`, through the linker.
var releaseVersion string

type versionCommand struct {
	output `embed:""`
}

func (c *versionCommand) Run(term terminal) error {
	version := "(devel)"
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "" {
		version = build.Main.Version
	}
	version = cmp.Or(releaseVersion, version)
	return c.print(term, map[string]string{"version": version, "go": runtime.Version()}, func() {
		fmt.Fprintf(term.out, "weir %s, built with %s\n", version, runtime.Version())
	})
}
