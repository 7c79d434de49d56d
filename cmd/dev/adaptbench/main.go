// Command weir-adaptbench measures an adaptive limit beside a fixed one. Each stands in Weir's proxy, in
// front of an HTTP backend of bounded capacity that is offered twice what it can serve. The capacity then
// falls to a third, and later returns. It exits 1 if the adaptive limit misses a target.
//
// It listens only on loopback, and ends by itself after three phases.
package main

import (
	"context"
	"fmt"
	"io"
	"net/http/httptest"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
)

const (
	// The backend waits instead of computing, so the benchmark needs little of the machine.
	workers  = 3
	workTime = 50 * time.Millisecond
	// capacity, offered and sparedRate are calls a second. The spared tier's are among those offered.
	capacity   = workers * float64(time.Second/workTime)
	offered    = 2 * capacity
	sparedRate = 3

	phaseLength   = 60 * time.Second
	latencyTarget = 300 * time.Millisecond
	jwtSecret     = "the secret of a benchmark on loopback"
)

// phase is a stretch of time with one capacity.
type phase struct {
	name    string
	workers int
}

var phases = []phase{{"overloaded", workers}, {"a third left", workers / 3}, {"recovered", workers}}

const gatewaySection = `
tiers: {premium: {}}
gateway: {jwt: {claims: {user: sub, tier: plan}}, report_load: backend}
`

// adaptivePolicy is told nothing of the capacity: its limit is above all that is offered.
var adaptivePolicy = fmt.Sprintf(gatewaySection+`
rules: [{name: all, per: [], limit: 150/second}]
adaptive: [{name: backend, service: backend, rules: [all], latency: %s, errors: 5%%, floor: 5%%, spare: [premium]}]
`, latencyTarget)

// fixedPolicy is the best that a fixed limit can do: with the spared tier, it admits 90% of the usual capacity.
var fixedPolicy = fmt.Sprintf(gatewaySection+`
rules: [{name: all, unless: {tier: premium}, per: [], limit: %.0f/second}]
`, 0.9*capacity-sparedRate)

type flags struct {
	Trace bool `help:"Also print each second of the adaptive limit."`
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("weir-adaptbench"), kong.Description("Measure an adaptive limit beside a fixed one, in three minutes."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	command.FatalIfErrorf(run(ctx, f, os.Stdout))
}

func run(ctx context.Context, f flags, out io.Writer) error {
	fmt.Fprintf(out, "Offering %.0f calls a second to a backend that serves %.0f, then %.0f, then %.0f, for %s each.\n\n",
		offered, capacity, capacity/3, capacity, phaseLength)
	var adaptive, fixed []call
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() (err error) {
		adaptive, err = measure(ctx, adaptivePolicy)
		return err
	})
	both.Go(func() (err error) {
		fixed, err = measure(ctx, fixedPolicy)
		return err
	})
	if err := both.Wait(); err != nil {
		return err
	}
	if f.Trace {
		printTrace(out, adaptive)
	}
	printResults(out, adaptive, fixed)
	return checkTargets(adaptive)
}

// measure runs Weir with a policy in front of a backend of its own, and returns every call that was offered.
func measure(ctx context.Context, policy string) ([]call, error) {
	dir, err := os.MkdirTemp("", "weir-adaptbench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	policyFile := filepath.Join(dir, "policy.yaml")
	if err := os.WriteFile(policyFile, []byte(policy), 0o600); err != nil {
		return nil, err
	}
	service := newBackend()
	server := httptest.NewServer(service)
	defer server.Close()

	const anyPort = "127.0.0.1:0"
	var cfg app.Config
	_, err = kong.Must(&cfg).Parse([]string{
		"--roles", "limiter,gateway", "--http", anyPort, "--listen", anyPort, "--data", dir, "--policy", policyFile,
		"--proxy", anyPort, "--upstream", server.URL, "--jwt-secret", jwtSecret,
	})
	if err != nil {
		return nil, err
	}
	var calls []call
	all, ctx := errgroup.WithContext(ctx)
	serving, stopServing := context.WithCancel(ctx)
	defer stopServing()
	all.Go(func() error {
		return app.Run(serving, cfg, app.Host{Logger: zap.NewNop(), Out: io.Discard, Ready: func(weir app.Addresses) {
			all.Go(func() (err error) {
				defer stopServing()
				calls, err = offer(ctx, "http://"+weir.Gateway[admin.Proxy], service)
				return err
			})
		}})
	})
	err = all.Wait()
	return calls, err
}
