package redisstore

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/weir/weir/limiter/internal/store"
)

const (
	// A healthy partition is probed too, so that an outage is known with no traffic.
	healthyProbeInterval = time.Second
	failingProbeInterval = 100 * time.Millisecond
	maxIdleLanes         = 16
)

// partition is the keys that one script may touch together: all of them, or one slot of a cluster.
// It has a breaker: after a failure, operations fail at once until a probe succeeds.
type partition struct {
	client  redis.UniversalClient
	suffix  string
	timeout time.Duration
	log     *zap.Logger

	lanes   chan *lane
	outage  atomic.Pointer[Outage]
	tripped chan struct{}
}

// Outage says why, and since when, Redis has been failing.
type Outage struct {
	Err   error
	Since time.Time
}

// Apply implements [store.Store]. Its time-out starts here, so time spent waiting for a turn, or for
// another partition, is never taken for a failure of this one.
func (p *partition) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	if outage := p.outage.Load(); outage != nil {
		return store.Failed(ops, outage.Err)
	}
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	results, err := p.run(ctx, at, ops)
	if err != nil {
		p.trip(err)
		return store.Failed(ops, err)
	}
	return results
}

func (p *partition) run(ctx context.Context, at time.Time, ops []store.Op) ([]store.Result, error) {
	var l *lane
	select {
	case l = <-p.lanes:
	default:
		l = newLane(p.suffix)
	}
	defer func() {
		select {
		case p.lanes <- l:
		default:
		}
	}()

	onLeases := func(op store.Op) bool { return op.Kind.OnLeases() }
	if !slices.ContainsFunc(ops, onLeases) {
		return l.apply(ctx, p.client, at, ops)
	}
	// Leases and counters share no key, so each kind can go in a script of its own. The counters'
	// script runs even when it is empty, since it is the one that a full Redis refuses.
	counted, err := l.apply(ctx, p.client, at, slices.DeleteFunc(slices.Clone(ops), onLeases))
	if err != nil {
		return nil, err
	}
	leased, err := l.applyLeases(ctx, p.client, at, slices.DeleteFunc(slices.Clone(ops), func(op store.Op) bool { return !onLeases(op) }))
	if err != nil {
		return nil, err
	}
	results := make([]store.Result, len(ops))
	for i, op := range ops {
		if onLeases(op) {
			results[i], leased = leased[0], leased[1:]
		} else {
			results[i], counted = counted[0], counted[1:]
		}
	}
	return results, nil
}

// slotMoving holds the errors that remain when the cluster client has run out of redirects.
var slotMoving = []string{"TRYAGAIN", "ASK", "MOVED"}

// send runs a script, and sends it again after a broken connection or while its slot is moving.
// Both scripts are safe to repeat.
func send(ctx context.Context, client redis.Scripter, script *redis.Script, keys []string, args ...any) *redis.Cmd {
	const reconnects, migrationPause = 2, 5 * time.Millisecond
	for broken := 0; ; {
		cmd := script.Run(ctx, client, keys, args...)
		_, answered := errors.AsType[redis.Error](cmd.Err())
		switch {
		case cmd.Err() == nil, ctx.Err() != nil:
			return cmd
		case slices.ContainsFunc(slotMoving, func(prefix string) bool { return redis.HasErrorPrefix(cmd.Err(), prefix) }):
			time.Sleep(migrationPause)
		case answered, broken == reconnects:
			return cmd
		default:
			broken++
		}
	}
}

func (p *partition) trip(err error) {
	if !p.outage.CompareAndSwap(nil, &Outage{err, time.Now()}) {
		return
	}
	p.log.Error("Redis is failing; deciding by on_store_failure", zap.Error(err))
	select {
	case p.tripped <- struct{}{}:
	default:
	}
}

// probe runs an empty batch. That writes its lane, so a Redis that is read-only or full fails it too.
func (p *partition) probe(ctx context.Context) {
	limited, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	before := p.outage.Load()
	_, err := p.run(limited, time.Time{}, nil)
	switch {
	case ctx.Err() != nil:
	case err != nil:
		p.trip(err)
		if cluster, ok := p.client.(*redis.ClusterClient); ok {
			cluster.ReloadState(ctx) // A time-out alone does not make the client look for a new master.
		}
	case before != nil:
		p.outage.Store(nil)
		p.log.Info("Redis is back", zap.Duration("after", time.Since(before.Since).Round(time.Millisecond)))
	}
}

func (p *partition) keepProbing(ctx context.Context) {
	for {
		pause := healthyProbeInterval
		if p.outage.Load() != nil {
			pause = failingProbeInterval
		}
		select {
		case <-ctx.Done():
			return
		case <-p.tripped:
		case <-time.After(pause):
		}
		p.probe(ctx)
	}
}
