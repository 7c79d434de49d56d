// Command weir-demo runs Weir with sample traffic, to be watched on its dashboard.
package main

import (
	"context"
	_ "embed"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/internal/app"
)

//go:embed policy.yaml
var demoPolicy []byte

type flags struct {
	HTTP   string `name:"http" default:"127.0.0.1:8480" help:"Address of the dashboard."`
	Listen string `default:"127.0.0.1:4222" help:"Address of the embedded NATS."`
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("demo"), kong.Description("Run Weir with sample traffic. Port 0 picks a free port."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	command.FatalIfErrorf(run(ctx, f, os.Stdout))
}

// run keeps Weir up until ctx ends, and leaves nothing behind.
func run(ctx context.Context, f flags, out io.Writer) error {
	dir, err := os.MkdirTemp("", "weir-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	cfg, err := configure(f, dir)
	if err != nil {
		return err
	}
	log := zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), zapcore.Lock(os.Stderr), zap.ErrorLevel))

	all, ctx := errgroup.WithContext(ctx)
	all.Go(func() error {
		started := false
		err := app.Run(ctx, cfg, app.Host{Logger: log, Out: io.Discard, Ready: func(weir app.Addresses) {
			started = true
			welcome(out, weir)
			all.Go(func() error { return sendTraffic(ctx, weir) })
		}})
		if err != nil && !started {
			return fmt.Errorf("%w\nTo use free ports: go run ./cmd/weir-demo --http 127.0.0.1:0 --listen 127.0.0.1:0", err)
		}
		return err
	})
	return all.Wait()
}

// configure starts from the defaults of weir serve. It reads no WEIR_ variable, so the demo can reach
// no real Redis and page nobody.
func configure(f flags, dir string) (cfg app.Config, err error) {
	policyFile := filepath.Join(dir, "policy.yaml")
	if err := os.WriteFile(policyFile, demoPolicy, 0o600); err != nil {
		return cfg, err
	}
	_, err = kong.Must(&cfg).Parse([]string{"--http", f.HTTP, "--listen", f.Listen, "--gateway", "127.0.0.1:0", "--data", dir, "--policy", policyFile})
	return cfg, err
}

func welcome(out io.Writer, weir app.Addresses) {
	natsFlag := ""
	if weir.NATS != app.DefaultNATS {
		natsFlag = " --nats " + weir.NATS
	}
	fmt.Fprintf(out, `Weir is running with sample traffic. Open its dashboard:

  %s

Four sports clubs use the platform. Within a minute you will see a script of slovan's being refused,
tatran using up its budget, a backlog of spartak's webhooks, and dead letters from dukla's receiver.
An agent that ignores its waits gets a cooldown, and a slow courier-mcp has its limits lowered.
dukla's calls to a model spend its budget of $1 a month, and are then refused.
Click any name, or search for slovan, user:%[2]s or result-1.

To see what dukla has spent, and to shut the script out, in another terminal:

  go run ./cmd/weir usage --tenant dukla%[3]s
  go run ./cmd/weir block add --user %[2]s --for 1m%[3]s

Ctrl-C stops the demo and deletes its data.
`, weir.HTTP, runawayUser, natsFlag)
}
