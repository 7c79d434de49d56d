package pacer

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// pollInterval is the longest a bucket sleeps, and so how soon it notices a new rate.
	pollInterval = 500 * time.Millisecond
	// failurePause is the wait after JetStream fails, or while the lease or a connection is lacking.
	failurePause = 100 * time.Millisecond
	// linger is how long an empty bucket that knows of failing URLs stays.
	linger = time.Minute
)

// bucket is one leaky bucket: a goroutine that reads a key's webhooks and starts them at its pace.
type bucket struct {
	worker *Worker
	shard  *shard
	key    queue.Key
	inbox  inbox
	// oldest and parked are what the bucket last knew, for reports.
	oldest, parked atomic.Int64

	reader
	// newest is the last pending webhook that was read, by this reader or by one before it.
	newest uint64
	// last is when the latest start counted as made. It is zero until this bucket has made one.
	last time.Time
	// inherited is the latest start that a slow bucket found stamped, once it has looked.
	inherited *time.Time
	flying    int
}

func (b *bucket) run(ctx context.Context) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		p := b.worker.Policy.Current()
		b.absorb(p)
		if shared(p, b.key.Queue) != (b.key.Tenant == "") {
			return // The queue's "per" has changed, and other buckets take over.
		}
		wait, err := b.step(ctx, p)
		if err != nil && ctx.Err() == nil {
			b.worker.complain(err)
			wait = pollInterval
		}
		b.oldest.Store(int64(b.line.oldest()))
		b.parked.Store(int64(b.line.parked))
		if wait <= 0 {
			continue
		}
		if b.idle(p) && b.worker.retire(b) {
			return
		}
		timer.Reset(min(wait, pollInterval))
		select {
		case <-ctx.Done():
		case <-timer.C:
		case <-b.inbox.signal:
		}
	}
}

// idle says whether a new bucket would do just as this one.
func (b *bucket) idle(p *policy.Policy) bool {
	if !b.caughtUp() || b.line.size() > 0 || b.flying > 0 {
		return false
	}
	if len(b.line.failing) > 0 && (time.Since(b.last) < linger || b.line.held(b.worker.now())) {
		return false
	}
	rate := b.worker.Rate(p, b.key)
	return rate.Count == 0 || time.Now().After(paceOf(rate).slot(b.last))
}

// step does one round of work, and says how long there is then nothing to do.
func (b *bucket) step(ctx context.Context, p *policy.Policy) (time.Duration, error) {
	if !b.shard.tenure.Valid() {
		return failurePause, nil
	}
	if err := b.read(ctx); err != nil {
		return 0, err
	}
	if err := b.buryOverdue(ctx); err != nil {
		return 0, err
	}
	now := b.worker.now()
	next, ok, ready := b.line.next(now)
	wait := pollInterval
	var err error
	if rate := b.worker.Rate(p, b.key); ok && rate.Count > 0 {
		wait, err = b.serve(ctx, p, next, paceOf(rate))
	} else if !ok {
		wait = min(ready, now.add(pollInterval)).since(now)
	}
	if b.wantsFirst() || b.retries.unread || len(b.line.overdue) > 0 {
		wait = 0
	}
	b.dropStale()
	return wait, err
}

// serve gets the turn's webhook ready ahead of its slot, and starts it if the slot has come.
func (b *bucket) serve(ctx context.Context, p *policy.Policy, next turn, pace pace) (time.Duration, error) {
	last, err := b.lastStart(ctx, pace)
	slot := pace.slot(last)
	if wait := time.Until(slot); err != nil || wait > pollInterval || (wait > 0 && b.wantsFirst()) {
		return wait, err
	}
	if b.underWay(next.entry) {
		b.line.remove(next)
		b.line.postpone(next.entry, b.worker.now().add(time.Second))
		return 0, nil
	}
	m, err := b.load(ctx, next.entry)
	if errors.Is(err, store.ErrNotFound) {
		b.line.remove(next)
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	keys, err := b.worker.Secrets.Cached(ctx, m.Tenant)
	if wait := time.Until(slot); err != nil || wait > 0 {
		return wait, err
	}
	if m.ExpiredAt(b.worker.Now()) {
		b.line.remove(next)
		b.line.overdue = append(b.line.overdue, next.entry)
		return 0, nil
	}
	if !b.worker.flights.hasRoom(b.flying) {
		return failurePause, nil
	}
	if err := b.stamp(ctx, pace); err != nil || !b.shard.tenure.Valid() {
		return failurePause, err
	}
	b.line.spend(next)
	b.held = nil
	b.flying++
	b.worker.launch(b, next, deliver.Attempt{Message: m, Keys: keys, Settings: &p.Outbound})
	b.last = pace.counted(slot, time.Now())
	return 0, nil
}

// underWay says whether an attempt that this bucket did not start may still be running.
func (b *bucket) underWay(e entry) bool {
	return b.shard.tenure.Unfinished(e.seq) || b.worker.flights.has(flight{b.key.Queue, e.retry, e.seq})
}

// buryOverdue makes one overdue webhook a dead letter, which takes no slot.
func (b *bucket) buryOverdue(ctx context.Context) error {
	if len(b.line.overdue) == 0 {
		return nil
	}
	e := b.line.overdue[0]
	if b.underWay(e) {
		e.expires = b.worker.now().add(time.Second)
		b.line.postpone(e, e.expires)
	} else if m, err := b.load(ctx, e); err == nil {
		reason := deliver.Parked
		if m.ExpiredAt(b.worker.Now()) {
			reason = deliver.Expired
		}
		if err := b.worker.bury(ctx, m, reason); err != nil {
			return err
		}
	} else if !errors.Is(err, store.ErrNotFound) {
		return err
	}
	b.line.overdue = b.line.overdue[1:]
	return nil
}
