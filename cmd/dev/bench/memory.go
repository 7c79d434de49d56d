package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/retry"
)

func (s stack) redisMemory(ctx context.Context) float64 {
	bytes, _ := strconv.ParseFloat(s.redis.InfoMap(ctx, "memory").Item("Memory", "used_memory"), 64)
	return bytes
}

// visit sends at least that many checks of a workload, taking its identities in turn. It returns by how many
// bytes each made Redis grow.
func (c *comparison) visit(s stack, workload loadgen.Workload, checks int) float64 {
	before := s.redisMemory(c.ctx)
	workload.InOrder = true
	run := loadgen.Run{Target: viaClient(c, s), Workload: workload, InFlight: loadgen.InFlight, Duration: 200 * time.Millisecond}
	for run.First < checks && c.ctx.Err() == nil {
		fmt.Fprintf(progress, "\rfilling Redis: %d of %d checks", run.First, checks)
		result := run.Measure(c.ctx)
		run.First += result.Checks
		if result.Refused+result.Degraded+result.Failed > 0 {
			c.fail(errors.New("Redis did not count every check that was to fill it")) //nolint:staticcheck // It is a name.
		}
	}
	if workload.Tokens == 0 {
		run.First = min(run.First, workload.Identities) // Without an id, a second visit stores nothing more.
	}
	return (s.redisMemory(c.ctx) - before) / float64(run.First)
}

// bytesForAnID measures a remembered id on a Weir of its own, once every counter exists.
func (c *comparison) bytesForAnID(program string) float64 {
	const ids = 300_000
	s := c.startWeir(program, policies["platform"])
	if c.err != nil {
		return 0
	}
	c.visit(s, loadgen.Platform, loadgen.Platform.Identities)
	return c.visit(s, loadgen.Platform, ids)
}

func (c *comparison) reportMemory(table io.Writer) {
	fmt.Fprintln(table, "\nMEMORY\tMEASURED\tTARGET")
	if c.counterBytes > 0 {
		fmt.Fprintf(table, "a sliding counter in Redis\t%.0f bytes\t\n", c.counterBytes)
	}
	if slices.Contains(c.paths, "ids") {
		bytes := c.bytesForAnID(c.weir)
		fmt.Fprintf(table, "a remembered id in Redis\t%.0f bytes\t\n", bytes)
		if c.against != "" {
			fmt.Fprintf(table, "the same, to -against\t%.2f\t\n", bytes/c.bytesForAnID(c.against))
		}
	}
	var peak float64
	for _, s := range c.stacks {
		if megabytes, known := s.peakMemory(); known {
			peak = max(peak, megabytes)
		}
	}
	if peak > 0 {
		fmt.Fprintf(table, "a replica with every role, at its peak\t%.0f MB\t%s\n", peak, target{most: 200}.judge(peak))
	}
}

const (
	openStreams = 5000
	// streamsHeldFor is past the first renewal of the last lease.
	streamsHeldFor = 6 * time.Second
)

// reportStreams holds streams open through the proxy, each with a lease, and prints the process's peak memory.
func (c *comparison) reportStreams() error {
	c.tokens() // The policy names their key set.
	// The proxy is the only port, so that it has all the descriptors that the gateway may use.
	proxy := c.freeAddress()
	s := c.startStack(c.weir, gatewayPolicy, "--proxy", proxy, "--upstream", c.app().address)
	s.proxy = proxy
	if c.awaitListening("the proxy", proxy); c.err != nil {
		return c.err
	}
	ctx, closeAll := context.WithTimeout(c.ctx, 2*time.Minute)
	defer closeAll()
	before, _ := s.peakMemory()
	transport := newTransport()
	var opening errgroup.Group
	opening.SetLimit(loadgen.InFlight)
	for n := range openStreams {
		opening.Go(func() error { return openStream(ctx, transport, s.proxy, n) })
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
		fmt.Printf("\nA replica with every role and %d open streams, at its peak: %.0f MB, from %.0f MB\n", openStreams, peak, before)
	}
	return s.expectAllAllowed(ctx)
}
