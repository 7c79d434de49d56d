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
	// failurePause is how long a bucket sleeps after a call to JetStream has failed.
	failurePause = 500 * time.Millisecond
	// prepareAhead is how long before a slot the bucket begins the calls to JetStream that the start needs.
	prepareAhead = time.Second
	// blockedPause is how long a bucket sleeps while its shard's lease is not valid, or while there is
	// no room for another attempt in flight.
	blockedPause = 100 * time.Millisecond
	// inFlightElsewherePause is how long a webhook is put off while an earlier attempt at it may be running.
	inFlightElsewherePause = time.Second
	// rememberFailuresFor is how long an empty bucket keeps running so as not to forget its failing URLs.
	rememberFailuresFor = time.Minute
)

// bucket is a goroutine that starts the webhooks of one key at their rate. Other goroutines touch
// only its inbox and its atomic fields.
type bucket struct {
	worker *Worker
	shard  *ownedShard
	key    queue.Key
	inbox  inbox
	// oldestAccepted and delay are copies of what the scheduler knows, for reports. delay is never nil.
	oldestAccepted atomic.Int64
	delay          atomic.Pointer[Delay]
	// sleepsOn is nil unless the bucket is in a long sleep.
	sleepsOn atomic.Pointer[premises]

	reader
	// newestPendingSeq is the highest sequence number of a pending webhook that the bucket has read.
	// It is not part of the reader, because it must outlast the reader's being reset.
	newestPendingSeq uint64
	// lastStart is when the bucket's latest attempt counts as started, and lastPace is the pace that it had
	// then. Both are zero before the first.
	lastStart time.Time
	lastPace  pace
	// inheritedStart is what a slow bucket found in JetStream about earlier starts, once it has looked.
	inheritedStart *time.Time
	// storedStart is the time that a slow bucket has stored for its next start. It is zero if it has stored none.
	storedStart time.Time
	// storedUntil is the time in its latest record. That record stands for every start until then.
	storedUntil time.Time
	// readPendingAt is when it may read its next pending webhook, or zero if it may now.
	readPendingAt time.Time
	// readyAt is when the scheduler will have a webhook to send, if it has none now. Otherwise it is never.
	readyAt unixMS
	// inFlight counts the bucket's running attempts, and inFlightBytes is the memory they are charged.
	inFlight, inFlightBytes int
	// withdrawals are the requests to cancel or requeue a webhook that it has still to answer.
	withdrawals []withdrawal
}

// run works until the shard is given up or the bucket has nothing left to do.
func (b *bucket) run(ctx context.Context) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		p := b.worker.Policy.Current()
		b.applyUpdates(p.Outbound.Retry)
		if queue.Shared(p, b.key.Queue) != (b.key.Tenant == "") {
			return // The policy has changed the queue's "per", so other buckets take these webhooks over.
		}
		b.answerOneWithdrawal(ctx, p)
		rate := b.worker.Queues.Rate(p, b.key)
		wait, err := b.step(ctx, p, rate)
		if err != nil && ctx.Err() == nil {
			b.worker.Reporter.JetStreamFailed(err)
			wait = failurePause
		}
		b.shareOldestAccepted()
		b.shareDelay()
		if wait <= 0 || len(b.withdrawals) > 0 {
			continue
		}
		untilIdle := b.untilIdle(rate)
		if untilIdle <= 0 && b.worker.removeIdleBucket(b) {
			return
		}
		b.sleep(ctx, timer, min(wait, untilIdle), p, rate)
	}
}

// untilIdle returns how long the bucket has at least to run before it can stop without losing anything. It can
// once it has no webhooks, no recent knowledge of a failing URL, and no gap to wait out before its next start.
func (b *bucket) untilIdle(rate policy.Limit) time.Duration {
	if !b.hasReadEverything() || b.scheduler.size() > 0 || b.inFlight > 0 {
		return longestSleep
	}
	if len(b.scheduler.failing) > 0 && (time.Since(b.lastStart) < rememberFailuresFor || b.scheduler.waitsForRetryAfter(b.worker.now())) {
		return longestSleep
	}
	if rate.Count == 0 {
		return 0
	}
	// A start may have been stored and then not made. A bucket that began afresh would wait a gap for it.
	return time.Until(paceOf(rate).slotAfter(latest(b.lastStart, b.storedUntil)))
}

// step does a little of each of the bucket's jobs, and returns how long the bucket may then sleep.
func (b *bucket) step(ctx context.Context, p *policy.Policy, rate policy.Limit) (wait time.Duration, err error) {
	b.readyAt = never
	if !b.shard.lease.Valid() {
		return blockedPause, nil
	}
	if wait := time.Until(b.lastPace.readAfter(b.lastStart)); wait > 0 && b.inFlight > 0 {
		return wait, nil
	}
	b.putOffReading(rate)
	if err := b.readMore(ctx); err != nil {
		return 0, err
	}
	if err := b.giveUpOneOverdue(ctx); err != nil {
		return 0, err
	}
	now := b.worker.now()
	switch next, found, readyAt := b.scheduler.next(now); {
	case !found:
		b.readyAt, wait = readyAt, min(readyAt, now.add(longestSleep)).since(now)
	case rate.Count == 0: // The bucket is paused.
		wait = longestSleep
	default:
		wait, err = b.startWhenDue(ctx, p, next, paceOf(rate))
	}
	b.dropLoadedIfStaleAt(time.Now())
	if b.needsPending() || b.needsMark() || len(b.marks.spent) > 0 || b.retryCursor.mayHaveMore || len(b.scheduler.overdue) > 0 {
		return 0, err
	}
	if b.pendingCursor.mayHaveMore && !b.readPendingAt.IsZero() {
		wait = min(wait, time.Until(b.readPendingAt))
	}
	if !b.hasRoomForRetries() { // Nothing tells the bucket when there is room again.
		wait = min(wait, watchInterval)
	}
	return wait, err
}

// startWhenDue starts the chosen webhook if its slot has come, and otherwise returns how long to wait.
// It makes its calls to JetStream shortly before the slot, so that the start is on time.
func (b *bucket) startWhenDue(ctx context.Context, p *policy.Policy, next choice, pace pace) (time.Duration, error) {
	lastStart, err := b.findLastStart(ctx, pace)
	if err != nil {
		return 0, err
	}
	slot := pace.slotAfter(lastStart)
	switch wait := time.Until(slot); {
	case wait > prepareAhead:
		return wait - prepareAhead, nil
	case wait > 0 && b.needsPending(): // The choice may still change, so loading would be wasted.
		return wait, nil
	}
	if b.inFlightElsewhere(next.entry) {
		b.scheduler.remove(next)
		b.scheduler.postpone(next.entry, b.worker.now().add(inFlightElsewherePause))
		return 0, nil
	}
	b.dropLoadedIfStaleAt(slot)
	hook, err := b.load(ctx, next.entry)
	if errors.Is(err, store.ErrNotFound) {
		b.scheduler.remove(next)
		b.marks.release(next.entry)
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	attempt, err := b.worker.Deliverer.Prepare(ctx, hook, &p.Outbound)
	if wait := time.Until(slot); err != nil || (wait > 0 && !pace.storesAhead()) {
		return wait, err
	}
	if hook.ExpiredAt(b.worker.Now()) {
		b.scheduler.remove(next)
		b.scheduler.overdue = append(b.scheduler.overdue, next.entry)
		return 0, nil
	}
	if !b.hasRoomInFlight() {
		return blockedPause, nil
	}
	if b.mustStoreStart(pace, slot) {
		// A start that is due follows its write at once. While JetStream is overloaded, the calls of another
		// step could outlast the stored time again and again.
		if err := b.storeStart(ctx, pace, slot); err != nil || b.mustStoreStart(pace, slot) {
			return 0, err
		}
	}
	if wait := time.Until(slot); wait > 0 {
		return wait, nil
	}
	// The calls to JetStream above took time, so the lease is checked again at the last moment.
	if !b.shard.lease.Valid() {
		return blockedPause, nil
	}
	b.scheduler.takeForAttempt(next)
	b.marks.release(next.entry)
	b.loaded = nil
	b.startAttempt(next, attempt)
	// A slow bucket that had nothing to send at its slot was not late, so it catches up only from the stored time.
	b.lastStart = pace.countedStart(latest(slot, b.storedStart), time.Now())
	b.lastPace, b.storedStart = pace, time.Time{}
	return 0, nil
}

// giveUpOneOverdue makes a dead letter of one webhook that has expired or was parked for too long.
// That sends nothing, so it needs no slot.
func (b *bucket) giveUpOneOverdue(ctx context.Context) error {
	if len(b.scheduler.overdue) == 0 {
		return nil
	}
	e := b.scheduler.overdue[0]
	if b.inFlightElsewhere(e) { // That attempt may yet deliver it.
		e.expires = b.worker.now().add(inFlightElsewherePause)
		b.scheduler.postpone(e, e.expires)
	} else {
		if err := b.giveUp(ctx, e); err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		b.marks.release(e)
	}
	b.scheduler.overdue = b.scheduler.overdue[1:]
	return nil
}

func (b *bucket) giveUp(ctx context.Context, e entry) error {
	hook, err := b.load(ctx, e)
	if err != nil {
		return err
	}
	if hook.ExpiredAt(b.worker.Now()) {
		return b.worker.Deliverer.GiveUp(ctx, hook, deliver.Expired)
	}
	return b.worker.Deliverer.GiveUp(ctx, hook, deliver.ParkedTooLong)
}
