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
	maxIdleSenders       = 16

	// An answer that takes more than a quarter of the time-out is slow. For busyPeriod after one, the
	// time-out is multiplied by busyTimeoutFactor.
	slowAnswerDivisor = 4
	busyPeriod        = 5 * time.Second
	busyTimeoutFactor = 3
)

// partition is a set of keys that one script may touch together: all of them, or one slot of a cluster.
// After a failure it is in an outage. Operations then fail at once, without waiting for Redis, until a
// probe succeeds.
type partition struct {
	client  redis.UniversalClient
	prefix  string
	suffix  string
	timeout time.Duration
	log     *zap.Logger

	idleSenders chan *sender
	outage      atomic.Pointer[Outage]
	outageBegan chan struct{}

	lastSlowAnswer atomic.Pointer[time.Time]
}

// Outage says why, and since when, Redis has been failing.
type Outage struct {
	Err   error
	Since time.Time
}

// Apply runs the operations in order, in as many scripts as their work needs.
func (p *partition) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	count := opsForOneScript(ops)
	results := p.applyTogether(ctx, at, ops[:count])
	for ops = ops[count:]; len(ops) > 0; ops = ops[count:] {
		count = opsForOneScript(ops)
		results = append(results, p.applyTogether(ctx, at, ops[:count])...)
	}
	return results
}

func (p *partition) applyTogether(ctx context.Context, at time.Time, ops []store.Op) (results []store.Result) {
	if outage := p.outage.Load(); outage != nil {
		return store.Failed(ops, outage.Err)
	}
	err := p.drainLeasesToReset(ctx, ops)
	if err == nil {
		err = p.roundTrip(ctx, func(ctx context.Context) (err error) {
			results, err = p.run(ctx, at, ops)
			return err
		})
	}
	if err != nil {
		if ctx.Err() == nil { // A caller that gave up says nothing about Redis.
			p.beginOutage(err)
		}
		return store.Failed(ops, err)
	}
	return results
}

// roundTrip makes a call to Redis within the time-out. The time-out starts here, so time spent waiting
// in a queue, or for another partition, is never taken for a failure of this one.
//
// A Redis that has lately answered slowly is busy and not broken, so it is given longer. The pipeline
// then sheds what it cannot do in time, where a time-out would let every check through. A probe of
// a failing Redis is given longer too, so that it finds out if Redis is only busy.
func (p *partition) roundTrip(ctx context.Context, call func(context.Context) error) error {
	started, timeout := time.Now(), p.timeout
	if slow := p.lastSlowAnswer.Load(); p.outage.Load() != nil || (slow != nil && started.Sub(*slow) < busyPeriod) {
		timeout *= busyTimeoutFactor
	}
	ctx, cancel := context.WithDeadline(ctx, started.Add(timeout))
	defer cancel()
	err := call(ctx)
	if err == nil && time.Since(started) > p.timeout/slowAnswerDivisor {
		p.lastSlowAnswer.Store(new(time.Now()))
	}
	return err
}

func (p *partition) run(ctx context.Context, at time.Time, ops []store.Op) ([]store.Result, error) {
	var s *sender
	select {
	case s = <-p.idleSenders:
	default:
		s = newSender(p.prefix, p.suffix)
	}
	defer func() {
		select {
		case p.idleSenders <- s:
		default:
		}
	}()

	onLeases := func(op store.Op) bool { return op.Kind.OnLeases() }
	if !slices.ContainsFunc(ops, onLeases) {
		return s.apply(ctx, p.client, at, ops)
	}
	// Leases and counters share no key, so each kind can go in a script of its own. The counters'
	// script runs even when it is empty, since it is the one that a full Redis refuses.
	counted, err := s.apply(ctx, p.client, at, slices.DeleteFunc(slices.Clone(ops), onLeases))
	if err != nil {
		return nil, err
	}
	leased, err := s.applyLeases(ctx, p.client, at, slices.DeleteFunc(slices.Clone(ops), func(op store.Op) bool { return !onLeases(op) }))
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

// slotMovingErrors are the errors with which the cluster client gives up on a slot that is being moved.
var slotMovingErrors = []string{"TRYAGAIN", "ASK", "MOVED"}

// runScript runs a script, and sends it again after a broken connection or while its slot is moving.
// All the scripts are safe to repeat.
func runScript(ctx context.Context, client redis.Scripter, script *redis.Script, keys []string, args ...any) *redis.Cmd {
	const reconnects, migrationPause = 2, 5 * time.Millisecond
	for broken := 0; ; {
		cmd := script.Run(ctx, client, keys, args...)
		_, answered := errors.AsType[redis.Error](cmd.Err())
		switch {
		case cmd.Err() == nil, ctx.Err() != nil:
			return cmd
		case slices.ContainsFunc(slotMovingErrors, func(prefix string) bool { return redis.HasErrorPrefix(cmd.Err(), prefix) }):
			time.Sleep(migrationPause)
		case answered, broken == reconnects:
			return cmd
		default:
			broken++
		}
	}
}

func (p *partition) beginOutage(err error) {
	if !p.outage.CompareAndSwap(nil, &Outage{err, time.Now()}) {
		return
	}
	p.log.Error("Redis is failing; deciding by on_store_failure", zap.Error(err))
	select {
	case p.outageBegan <- struct{}{}:
	default:
	}
}

// probe runs an empty batch, and begins or ends an outage by the result. Even an empty batch writes the
// sender's key, so the probe also fails on a Redis that is read-only or full.
func (p *partition) probe(ctx context.Context) {
	before := p.outage.Load()
	err := p.roundTrip(ctx, func(ctx context.Context) error {
		_, err := p.run(ctx, time.Time{}, nil)
		return err
	})
	switch {
	case ctx.Err() != nil:
	case err != nil:
		p.beginOutage(err)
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
		case <-p.outageBegan:
		case <-time.After(pause):
		}
		p.probe(ctx)
	}
}
