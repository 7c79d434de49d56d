package redisstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/redisconn"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	// A healthy partition is probed too, so that an outage is known with no traffic.
	healthyProbeInterval = time.Second
	failingProbeInterval = 100 * time.Millisecond
	maxIdleSenders       = 16

	// An answer that takes more than a quarter of the time-out is slow. For busyPeriod after one, the
	// time-out is multiplied by BusyTimeoutFactor.
	slowAnswerDivisor = 4
	busyPeriod        = 5 * time.Second
)

// BusyTimeoutFactor is how many times its time-out a busy Redis is given.
const BusyTimeoutFactor = 3

// partition is a set of keys that one script may touch together: all of them, or one slot of a cluster.
// After a failure it is in an outage. Operations then fail at once, without waiting for Redis, until a
// probe succeeds.
type partition struct {
	client  redis.UniversalClient
	prefix  string
	suffix  string
	timeout time.Duration
	log     *zap.Logger
	// maxFields bounds each hash, unless it is 0.
	maxFields    int64
	sweepsBehind atomic.Int32

	idleSenders chan *sender
	outage      atomic.Pointer[Outage]
	outageBegan chan struct{}
	outages     atomic.Int64

	lastSlowAnswer atomic.Pointer[time.Time]
	loneFailures   rate.Sometimes

	// openPage is nil until the store keeps books.
	openPage atomic.Pointer[func() store.Page]
	// doubtful holds the metered batches that Redis has not answered, oldest first.
	doubtsMu sync.Mutex
	doubtful []*doubtfulBatch
	// inspecting guards what this process last saw in the partition's mark.
	inspecting              sync.Mutex
	seenIncident, seenLooks string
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

// applyTogether sends leases and counters in a script each. They share no key, so each stands if the other fails.
func (p *partition) applyTogether(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	onLeases := func(op store.Op) bool { return op.Kind.OnLeases() }
	if !slices.ContainsFunc(ops, onLeases) {
		return p.attempt(ctx, at, ops, p.runCounters)
	}
	// The counters' script runs even when it is empty, since it is the one that a full Redis refuses.
	counted := p.attempt(ctx, at, slices.DeleteFunc(slices.Clone(ops), onLeases), p.runCounters)
	leased := p.attempt(ctx, at, slices.DeleteFunc(slices.Clone(ops), func(op store.Op) bool { return !onLeases(op) }), p.runLeases)
	results := make([]store.Result, len(ops))
	for i, op := range ops {
		if onLeases(op) {
			results[i], leased = leased[0], leased[1:]
		} else {
			results[i], counted = counted[0], counted[1:]
		}
	}
	return results
}

// runner runs operations in one script.
type runner func(context.Context, time.Time, []store.Op) ([]store.Result, error)

// attempt begins an outage if Redis fails. If it is the script that fails, on something that a key holds, it
// tries each half of the operations, so that only those at fault fail.
func (p *partition) attempt(ctx context.Context, at time.Time, ops []store.Op, run runner) (results []store.Result) {
	if outage := p.outage.Load(); outage != nil {
		return store.Failed(ops, outage.Err)
	}
	err := p.drainLeasesToReset(ctx, ops)
	if err == nil {
		err = p.roundTrip(ctx, func(ctx context.Context) (err error) {
			results, err = run(ctx, at, ops)
			return err
		})
	}
	switch doubtful, inDoubt := errors.AsType[*doubtfulBatch](err); {
	case err == nil:
		return results
	case inDoubt:
		if ctx.Err() == nil {
			_ = p.beginOutage(doubtful.error)
		}
		return doubtful.results()
	case ctx.Err() != nil: // A caller that gave up says nothing about Redis.
	case len(ops) == 0 || !isFaultOfScript(err):
		err = p.beginOutage(err)
	case len(ops) > 1:
		return append(p.attempt(ctx, at, ops[:len(ops)/2], run), p.attempt(ctx, at, ops[len(ops)/2:], run)...)
	default:
		p.loneFailures.Do(func() { p.log.Error("Redis failed on one check; deciding it by on_store_failure", zap.Error(err)) })
	}
	return store.Failed(ops, err)
}

// isFaultOfScript tells an error that a script ran into from one that says that Redis cannot work.
func isFaultOfScript(err error) bool {
	text := err.Error()
	return !isDenial(err) && (strings.HasPrefix(text, "WRONGTYPE") || (strings.HasPrefix(text, "ERR") && strings.Contains(text, "user_script")))
}

// isDenial knows the errors for a missing permission. Inside a script, Redis 7 has no code for them.
func isDenial(err error) bool {
	text := err.Error()
	return strings.HasPrefix(text, "NOPERM") || strings.Contains(text, "The user executing the script") || strings.Contains(text, "ACL failure in script")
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
		timeout *= BusyTimeoutFactor
	}
	ctx, cancel := context.WithDeadline(ctx, started.Add(timeout))
	defer cancel()
	err := call(ctx)
	if err == nil && time.Since(started) > p.timeout/slowAnswerDivisor {
		p.lastSlowAnswer.Store(new(time.Now()))
	}
	return err
}

func (p *partition) takeSender() *sender {
	select {
	case s := <-p.idleSenders:
		return s
	default:
		return newSender(p.prefix, p.suffix)
	}
}

func (p *partition) returnSender(s *sender) {
	select {
	case p.idleSenders <- s:
	default:
	}
}

func (p *partition) runCounters(ctx context.Context, at time.Time, ops []store.Op) ([]store.Result, error) {
	s, openPage, billed := p.takeSender(), p.openPage.Load(), false
	s.maxFields = p.fieldBound()
	for i := 0; i < len(ops) && openPage != nil && !billed; i++ {
		billed = isBilled(&ops[i])
	}
	if !billed {
		defer p.returnSender(s)
		return s.apply(ctx, p.client, at, ops, "", 0)
	}
	for { // The page after a closed one is in a new book.
		page := (*openPage)()
		book, number := page.Name()
		results, err := s.apply(ctx, p.client, at, ops, book, number)
		if _, unanswered := errors.AsType[unansweredError](err); unanswered {
			defer page.Done(nil, len(s.entry.text), err)
			return nil, p.doubt(s, page, at, ops, err)
		}
		page.Done(s.usesOf(ops, results), len(s.entry.text), err)
		if !errors.Is(err, store.ErrBookClosed) {
			p.returnSender(s)
			return results, err
		}
	}
}

func (p *partition) runLeases(ctx context.Context, at time.Time, ops []store.Op) ([]store.Result, error) {
	s := p.takeSender()
	defer p.returnSender(s)
	return s.applyLeases(ctx, p.client, at, ops)
}

// slotMovingErrors are the errors with which the cluster client gives up on a slot that is being moved.
var slotMovingErrors = []string{"TRYAGAIN", "ASK", "MOVED"}

// runScript runs a script, and sends it again after a broken connection or while its slot is moving.
// All the scripts are safe to repeat. The error is an [unansweredError] if any try may have reached Redis unanswered.
func runScript(ctx context.Context, client redis.Scripter, script *redis.Script, keys []string, args ...any) *redis.Cmd {
	const reconnects, migrationPause = 2, 5 * time.Millisecond
	for broken, inDoubt := 0, false; ; {
		cmd := script.Run(ctx, client, keys, args...)
		err := cmd.Err()
		if err == nil || redis.HasErrorPrefix(err, "CLOSED") { // The script says so only of a batch that has not run.
			return cmd
		}
		_, answered := errors.AsType[redis.Error](err)
		if inDoubt = inDoubt || (!answered && mayHaveBeenSent(client, err)); inDoubt {
			cmd.SetErr(unansweredError{err})
		}
		switch {
		case ctx.Err() != nil:
			return cmd
		case slices.ContainsFunc(slotMovingErrors, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) }):
			time.Sleep(migrationPause)
		case answered, broken == reconnects:
			return cmd
		default:
			broken++
		}
	}
}

// mayHaveBeenSent rules out only a refused connection. A cluster's client hides its earlier tries behind one.
func mayHaveBeenSent(client redis.Scripter, err error) bool {
	_, isCluster := client.(*redis.ClusterClient)
	return isCluster || !errors.Is(err, syscall.ECONNREFUSED)
}

// beginOutage returns the error that operations are to fail with.
func (p *partition) beginOutage(err error) error {
	if isDenial(err) {
		err = fmt.Errorf("%w: %w", store.ErrDenied, err)
	}
	if before := p.outage.Load(); before != nil && errors.Is(before.Err, store.ErrDenied) == errors.Is(err, store.ErrDenied) {
		return err
	} else if !p.outage.CompareAndSwap(before, &Outage{err, time.Now()}) {
		return err
	}
	p.outages.Add(1)
	if errors.Is(err, store.ErrDenied) {
		p.log.Error("Redis denies what Weir needs; counting in this replica's memory", zap.Error(err))
	} else {
		p.log.Error("Redis is failing; deciding by on_store_failure", zap.Error(err))
	}
	select {
	case p.outageBegan <- struct{}{}:
	default:
	}
	return err
}

// checkPermissions finds a missing permission before a script does, which might be halfway through its writes.
func (p *partition) checkPermissions(ctx context.Context) error {
	denied, err := redisconn.Denied(ctx, p.client, p.key(markKey), redisconn.NeededCommands)
	switch {
	case len(denied) > 0:
		return fmt.Errorf("%w: %s", store.ErrDenied, redisconn.Advice(p.prefix, denied))
	case redis.HasErrorPrefix(err, "NOPERM"):
		return fmt.Errorf("%w: %s", store.ErrDenied, redisconn.Advice(p.prefix, []string{"eval"}))
	case errors.Is(err, redisconn.ErrTooOld):
		return nil // A denial then shows when a script meets it.
	}
	return err
}

// probe runs an empty batch, and begins or ends an outage by the result. Even an empty batch writes the
// sender's key, so the probe also fails on a Redis that is read-only or full.
func (p *partition) probe(ctx context.Context) {
	before := p.outage.Load()
	err := p.roundTrip(ctx, func(ctx context.Context) error {
		if err := p.checkPermissions(ctx); err != nil {
			return err
		}
		if err := p.endDoubts(ctx); err != nil {
			return err
		}
		_, err := p.runCounters(ctx, time.Time{}, nil)
		return err
	})
	switch {
	case ctx.Err() != nil:
	case err != nil:
		_ = p.beginOutage(err)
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

// Redis runs one script at a time for all replicas, so a slow script would make the others miss their
// time-outs. Work is therefore estimated before it is sent, in units of one ordinary gate, which takes
// Redis a few microseconds.
const (
	maxWorkPerScript = 2048
	// leaseWork is higher because each gate of a lease takes several commands.
	leaseWork = 4
	// logEntriesPerUnit is how many entries of a sliding log are copied in about the time of one gate.
	logEntriesPerUnit = 32
)

// opsForOneScript says how many operations, from the first, fit in one script. An operation is atomic,
// so the first is always counted in, whatever its size.
func opsForOneScript(ops []store.Op) int {
	var openLogs map[string]store.Quota
	work := 0
	for i := range ops {
		op := &ops[i]
		for j := range op.Gates {
			gate := &op.Gates[j]
			work++
			switch {
			case gate.Algorithm == store.Leases:
				work += leaseWork - 1
			case gate.GivesTurns():
				work += 4 * leaseWork // It reads a window of its timetable.
			case gate.Algorithm != store.SlidingLog || gate.Capacity < logEntriesPerUnit:
			case op.Kind != store.Check || openLogs[gate.Key] != gate.Quota:
				// Only Redis knows how long the log is, so it is taken to be full. Further checks under
				// the same quota do not copy it again.
				work += int(min(gate.Capacity, store.MaxLogEntries)) / logEntriesPerUnit
				if openLogs == nil {
					openLogs = map[string]store.Quota{}
				}
				openLogs[gate.Key] = gate.Quota
			}
		}
		if work > maxWorkPerScript && i > 0 {
			return i
		}
	}
	return len(ops)
}
