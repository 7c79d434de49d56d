package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/retry"
)

// gatewayPolicy gives every path the three rules of the bench preset. Leases last only a few seconds,
// so that the memory is measured after each has been renewed.
const gatewayPolicy = `extends: bench
gateway:
  trusted_proxies: [127.0.0.1]
  jwt: {jwks: jwks.json, claims: {tenant: org}}
  api_key_header: X-API-Key
  routes: [{path: /call, resource: bench.call}, {path: /events, stream: true}]
rules:
  - {name: streams, match: {resource: sse}, per: [principal], limit: 10, algorithm: concurrency, ttl: 15s}`

const (
	openStreams = 5000
	// streamsHeldFor is past the first renewal of the last lease.
	streamsHeldFor = 6 * time.Second
)

// pair is one of the gateway's paths and the same server doing no work.
type pair struct {
	weir, bare *path
	goal       target
}

// compareGateway measures each of the gateway's paths, and then its memory with many streams open.
func compareGateway(ctx context.Context, o options) error {
	l := newLab(ctx, o.program)
	defer l.close()
	signedIn := loadgen.Standard
	signedIn.Identities = signedInUsers
	tokens := l.signIn(signedIn)
	app := l.startBare("http")
	bareGRPC, bareProxy := l.startBare("grpc"), l.startBare("proxy", app)
	api, envoy, proxy, streamProxy := l.freeAddress(), l.freeAddress(), l.freeAddress(), l.freeAddress()
	busy := l.startStack("gateway", gatewayPolicy, "--gateway", api, "--gateway-grpc", envoy, "--proxy", proxy, "--upstream", app)
	l.awaitListening("the gateway", envoy)

	var pairs []pair
	var paths []*path
	add := func(name string, least float64, workload loadgen.Workload, weir, bare loadgen.Target) {
		newPath := func(name string, target loadgen.Target) *path {
			paths = append(paths, &path{name: name, run: loadgen.Run{Target: target, Workload: workload, InFlight: loadgen.InFlight, Duration: o.duration}})
			return paths[len(paths)-1]
		}
		pairs = append(pairs, pair{newPath(name, weir), newPath(name+", no work", bare), target{least: least}})
	}
	add("HTTP API", 0.5, loadgen.Standard, viaAPI(api), viaAPI(app))
	add("Forward auth", 0.5, signedIn, asSignedInUser("http://"+api+"/v1/auth", tokens), asSignedInUser("http://"+app+"/v1/auth", tokens))
	add("Envoy gRPC", 0.55, loadgen.Standard, l.viaEnvoyProtocol(envoy), l.viaEnvoyProtocol(bareGRPC))
	add("Proxy", 0.6, signedIn, asSignedInUser("http://"+proxy+"/call", tokens), asSignedInUser("http://"+bareProxy+"/call", tokens))
	if l.err != nil {
		return l.err
	}
	if err := measure(ctx, paths, o.rounds); err != nil {
		return err
	}
	invalid := errors.Join(reportPairs(pairs), busy.expectAllAllowed(ctx))

	// The streams get a new process, whose peak is theirs alone.
	streaming := l.startStack("streams", gatewayPolicy, "--proxy", streamProxy, "--upstream", app)
	if l.awaitListening("the gateway", streamProxy); l.err != nil {
		return l.err
	}
	return errors.Join(invalid, streaming.reportStreams(ctx, streamProxy))
}

func (l *lab) startBare(kind string, args ...string) (address string) {
	address = l.freeAddress()
	l.startHelper(append([]string{"bare", kind, address}, args...)...)
	l.awaitListening("the bare "+kind+" server", address)
	return address
}

func reportPairs(pairs []pair) (invalid error) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "GATEWAY PATH\tA SECOND\tP50 MS\tP99 MS\tNO WORK, A SECOND\tRATIO\tRANGE\tTARGET")
	for _, p := range pairs {
		ratios := make([]float64, len(p.weir.results))
		for round := range ratios {
			ratios[round] = p.weir.results[round].PerSecond / p.bare.results[round].PerSecond
		}
		weir, bare, median := loadgen.Summarise(p.weir.results), loadgen.Summarise(p.bare.results), loadgen.Median(ratios)
		fmt.Fprintf(table, "%s\t%.0f\t%.3f\t%.3f\t%.0f\t%.2f\t%.2f to %.2f\t%s\n",
			p.weir.name, weir.PerSecond, weir.P50MS, weir.P99MS, bare.PerSecond, median, slices.Min(ratios), slices.Max(ratios), p.goal.judge(median))
		if weir.Failed+weir.Refused+bare.Failed > 0 {
			invalid = errors.Join(invalid, fmt.Errorf("%s is not a valid measurement", p.weir.name))
		}
	}
	return invalid
}

// expectAllAllowed fails if the gateway let anything pass uncounted, since its speed then means nothing.
func (s stack) expectAllAllowed(ctx context.Context) error {
	status, err := s.gatewayStatus(ctx)
	for entry, outcomes := range status.Requests {
		for outcome, count := range outcomes {
			if outcome != admin.Allowed && count > 0 {
				err = errors.Join(err, fmt.Errorf("the gateway's %s had %d requests %s", entry, count, outcome))
			}
		}
	}
	return err
}

func (s stack) gatewayStatus(ctx context.Context) (admin.GatewayStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return admin.ShowGateways.Call(ctx, admin.Over(s.nc), struct{}{})
}

// reportStreams holds streams open through the proxy, each with a lease, and prints the process's peak memory.
func (s stack) reportStreams(ctx context.Context, proxy string) error {
	ctx, closeAll := context.WithTimeout(ctx, 2*time.Minute)
	defer closeAll()
	before, _ := s.peakMemory()
	transport := newTransport()
	var opening errgroup.Group
	opening.SetLimit(loadgen.InFlight)
	for n := range openStreams {
		opening.Go(func() error { return openStream(ctx, transport, proxy, n) })
	}
	if err := errors.Join(opening.Wait(), retry.Sleep(ctx, streamsHeldFor)); err != nil {
		return fmt.Errorf("open %d streams: %w", openStreams, err)
	}
	status, err := s.gatewayStatus(ctx)
	if err != nil {
		return err
	}
	if status.Upstream.Streams != openStreams {
		return fmt.Errorf("%d of %d streams are open", status.Upstream.Streams, openStreams)
	}
	if peak, known := s.peakMemory(); known {
		fmt.Printf("\nA replica with every role and %d open streams, at its peak: %.0f MB, from %.0f MB (%s)\n", openStreams, peak, before, target{most: 150}.judge(peak))
	}
	return s.expectAllAllowed(ctx)
}
