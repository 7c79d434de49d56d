package main

import (
	"context"
	"sync"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/cmd/dev/soak/internal/load"
	"github.com/weir/weir/cmd/dev/soak/internal/rig"
	"github.com/weir/weir/internal/retry"
)

// lastEventsWait is longer than the second for which a process collects events before it buffers them.
const lastEventsWait = 2 * time.Second

// record starts the rig, runs a seed's load and faults on it, lets it recover and reads what it holds.
func record(ctx context.Context, cluster *rig.Rig, seed uint64, duration time.Duration) (*history.History, error) {
	if err := cluster.Start(ctx); err != nil {
		return nil, err
	}
	clock := history.Clock{Start: time.Now()}
	callers, err := load.Connect(cluster.NATSURLs(), clock)
	if err != nil {
		return nil, err
	}
	defer callers.Close()

	h := &history.History{Seed: seed, Began: clock.Start}
	var watching, loading sync.WaitGroup
	watchCtx, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	watching.Go(func() { cluster.Watch(watchCtx, clock, h) })
	loading.Go(func() { callers.Run(watchCtx, seed, duration) })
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
	await(func(context.Context) []string { return cluster.ReadAuditLogs(h, load.LastUser) })
	await(callers.Backlogs) // A retry that moved between two streams can have escaped the first look.
	await(func(ctx context.Context) []string { return callers.ReadNotifications(ctx, h) })
	callers.Record(h)
	await(func(ctx context.Context) []string { return callers.ReadCounters(ctx, h) })
	await(func(ctx context.Context) []string { return callers.ReadUsage(ctx, h) })
	stopWatching()
	watching.Wait()
	await(func(ctx context.Context) []string { return cluster.FindSurvivors(ctx, h) })
	h.Crashes = cluster.Crashes()
	return h, nil
}
