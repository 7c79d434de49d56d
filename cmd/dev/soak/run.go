package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/cmd/dev/soak/internal/rig"
	"github.com/weir/weir/internal/retry"
)

var errViolated = errors.New("a guarantee was violated")

type runCommand struct {
	Seed     uint64        `default:"1" help:"The first seed. A seed decides the faults and the load."`
	Seeds    int           `xor:"length" placeholder:"N" help:"How many seeds to run. The default is one."`
	For      time.Duration `xor:"length" placeholder:"TIME" help:"Start further seeds until this much time has passed."`
	Duration time.Duration `default:"1m" help:"How long each seed's load and faults last."`
	Patience time.Duration `default:"2m" help:"How long each step of starting and of recovering may take."`
	Weir     string        `default:"bin/weir" type:"path" help:"The weir program to test."`
	Keep     bool          `help:"Keep the history and the logs of seeds that pass, too."`
}

func (c *runCommand) Validate() error {
	if c.Duration < 5*time.Second || c.Duration > 20*time.Minute {
		// Much longer, and a broadcast that is sent again could outlive the hour for which it is remembered.
		return errors.New("--duration: must be from 5s to 20m")
	}
	return nil
}

func (c *runCommand) Run(ctx context.Context) error {
	for _, program := range []string{c.Weir, "redis-server"} {
		if _, err := exec.LookPath(program); err != nil {
			return err
		}
	}
	logging.Disable() // The Redis client would log each dial to a server that the schedule has killed.
	var total []history.Result
	var failed []uint64
	ran := 0
	for began := time.Now(); ctx.Err() == nil && (ran < max(c.Seeds, 1) || time.Since(began) < c.For); ran++ {
		seed := c.Seed + uint64(ran)
		results, err := c.runSeed(ctx, seed)
		if err != nil {
			fmt.Printf("seed %d: %v\n", seed, err)
			failed = append(failed, seed)
		}
		total = addFigures(total, results)
	}
	if ran > 1 {
		fmt.Printf("all %d seeds:\n", ran)
		printResults(total)
	}
	if len(failed) > 0 {
		return fmt.Errorf("these seeds did not pass: %v", failed)
	}
	return ctx.Err()
}

// runSeed runs and checks one seed. It keeps the seed's folder if there is something to read in it.
func (c *runCommand) runSeed(ctx context.Context, seed uint64) ([]history.Result, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", fmt.Sprintf("weir-soak-%d-", seed))
	if err != nil {
		return nil, err
	}
	began := time.Now()
	callers := newLoad(idsOf(seed))
	defer callers.Close()
	cluster := rig.New(rig.Config{
		Dir: dir, Weir: c.Weir, NATS: []string{self, "nats"}, Policy: policyFile(callers.ids), Upstream: callers.receiver.URL, JWTSecret: jwtSecret,
		Patience: c.Patience,
	})
	h, err := record(ctx, cluster, callers, seed, c.Duration)
	cpuTime := cluster.Stop()
	if ctx.Err() != nil {
		return nil, errors.Join(errors.New("interrupted"), os.RemoveAll(dir))
	}
	if err != nil {
		return nil, fmt.Errorf("%w; the logs are in %s", err, dir)
	}

	results := h.Judge()
	fmt.Printf("seed %d took %v, and its servers %v of processor time:\n", seed, time.Since(began).Round(time.Second), cpuTime.Round(time.Second))
	printResults(results)
	if !violated(results) && !c.Keep {
		return results, os.RemoveAll(dir)
	}
	fmt.Println("  The history and the logs are in", dir)
	err = h.Save(filepath.Join(dir, "history.json"))
	if violated(results) {
		err = errors.Join(errViolated, err)
	}
	return results, err
}

// lastEventsWait is longer than the second for which a process collects events before it buffers them.
const lastEventsWait = 2 * time.Second

// record starts the rig, runs a seed's load and faults on it, lets it recover and reads what it holds.
func record(ctx context.Context, cluster *rig.Rig, callers *load, seed uint64, duration time.Duration) (*history.History, error) {
	if err := cluster.Start(ctx); err != nil {
		return nil, err
	}
	clock := history.Clock{Start: time.Now()}
	if err := callers.Connect(cluster, clock); err != nil {
		return nil, err
	}

	h := &history.History{Seed: seed, Began: clock.Start}
	var watching, loading sync.WaitGroup
	watchCtx, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	watching.Go(func() { cluster.Watch(watchCtx, clock, h) })
	loading.Go(func() { callers.Run(watchCtx, seed, duration) })
	var err error
	if h.Faults, err = cluster.Inflict(ctx, clock, rig.Schedule(seed, duration)); err != nil {
		return nil, err
	}
	faultsEnded := clock.Now()
	h.Unhealthy = cluster.AwaitHealth(ctx)
	h.Recovery = clock.Now() - faultsEnded
	loading.Wait()

	// Each step waits for its condition. After one has run out of patience, the rest get a single try.
	await := func(step func(context.Context) []string) {
		if len(h.Unhealthy) == 0 {
			h.Unhealthy = cluster.Await(ctx, step)
		} else {
			h.Unhealthy = append(h.Unhealthy, step(ctx)...)
		}
	}
	await(callers.Backlogs)
	if err := retry.Sleep(ctx, lastEventsWait); err != nil {
		return nil, err
	}
	await(cluster.BufferedEvents)
	await(callers.MarkEnd)
	await(func(context.Context) []string { return cluster.ReadAuditLogs(h, lastUser) })
	await(callers.Backlogs) // A retry that moved between two streams can have escaped the first look.
	await(func(ctx context.Context) []string { return callers.ReadNotifications(ctx, h) })
	callers.Record(h)
	await(func(ctx context.Context) []string { return callers.ReadCounters(ctx, h) })
	await(func(ctx context.Context) []string { return callers.ReadUsage(ctx, h) })
	stopWatching()
	watching.Wait()
	await(func(ctx context.Context) []string { return cluster.FindSurvivors(ctx, h) })
	h.Crashes, h.Ended = cluster.Crashes(), clock.Now()
	return h, nil
}
