package pacer

import (
	"context"
	"errors"
	"hash/maphash"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// maxRetries is how many retries may wait in one bucket. With that many, it makes no first attempts.
	maxRetries = 100_000
	// trustLoadedFor is how long a webhook in memory may be sent without reading it again. After that
	// it may have been purged without the bucket's hearing of it.
	trustLoadedFor = 2 * time.Second
)

var urlSeed = maphash.MakeSeed()

// reader is everything that a bucket has learned by reading its stored webhooks. Replacing it with a
// new one makes the bucket read them all again.
//
// It reads every retry, because the one that is due first can be anywhere among them. It reads pending
// webhooks only until it has one that may be sent, so a long backlog costs no memory. The exception
// is a parked backlog, which it must read past, keeping a small entry for each webhook.
type reader struct {
	scheduler                  *scheduler
	pendingCursor, retryCursor cursor
	marks                      highMarks
	// unreadSince is about when the first pending webhook past the cursor was accepted, at the earliest.
	unreadSince unixMS
	// hasMetTTL says that the last pending webhook that was read can expire.
	hasMetTTL bool
	// loaded is the one webhook whose body is in memory, waiting for its slot.
	loaded   *queue.Webhook
	loadedAt time.Time
	// lastRecountWasHigher says that a recount found more webhooks than the bucket knew of, and that
	// the bucket has neither read one nor finished an attempt since.
	lastRecountWasHigher bool
	// unreadable counts the webhooks that were skipped, and left for a release that can decode them.
	unreadable int
}

// cursor is how far a bucket has read its webhooks in one stream.
type cursor struct {
	lastSeq     uint64
	mayHaveMore bool
	// announced is the last webhook that a notice has told of. Any later one will have a notice of its own, so the
	// bucket need not ask whether there is one.
	announced uint64
	// reachedEnd says that it has read all that was stored before the bucket began.
	reachedEnd bool
}

func newReader() reader {
	return reader{scheduler: newScheduler(), pendingCursor: cursor{mayHaveMore: true}, retryCursor: cursor{mayHaveMore: true}, unreadSince: never}
}

// readAgain forgets all that the bucket has read.
func (r *reader) readAgain() {
	*r = newReader()
	r.marks.mayHaveMore = true
}

func (r *reader) hasReadEverything() bool {
	return !r.pendingCursor.mayHaveMore && !r.retryCursor.mayHaveMore
}

// needsPending says whether the bucket should read another pending webhook.
func (b *bucket) needsPending() bool {
	return b.pendingCursor.mayHaveMore && b.scheduler.untried.Len() == 0 && b.readPendingAt.IsZero() && b.hasRoomForRetries()
}

// putOffReading has a slow bucket read its next pending webhook just before its slot. One that was read sooner would
// be stale by then, and be read again. It does not if it may have to read past many that are parked or have expired.
func (b *bucket) putOffReading(rate policy.Limit) {
	b.readPendingAt = time.Time{}
	if rate.Count == 0 || len(b.scheduler.failing) > 0 || b.hasMetTTL {
		return
	}
	pace := paceOf(rate)
	if at := pace.slotAfter(b.lastStart).Add(-prepareAhead); pace.storesAhead() && time.Now().Before(at) {
		b.readPendingAt = at
	}
}

// knownWebhooks is how many of its stored webhooks the bucket knows of.
func (b *bucket) knownWebhooks() int64 { return int64(b.scheduler.size() + b.inFlight + b.unreadable) }

// hasRoomForRetries says whether the bucket may make first attempts, each of which could add a retry.
func (b *bucket) hasRoomForRetries() bool {
	retries := b.scheduler.retryCount()
	return retries == 0 || (retries < maxRetries && !b.worker.Queues.TooManyRetries(b.key))
}

// readMore reads at most one webhook of each kind, so that a long read makes no start late.
func (b *bucket) readMore(ctx context.Context) error {
	b.followMarks(ctx)
	if b.needsPending() {
		if err := b.readNext(ctx, queue.Pending, &b.pendingCursor); err != nil {
			return err
		}
	}
	if b.retryCursor.mayHaveMore {
		return b.readNext(ctx, queue.Retrying, &b.retryCursor)
	}
	return nil
}

// readNext gives the scheduler the webhook that follows the cursor.
func (b *bucket) readNext(ctx context.Context, state queue.State, c *cursor) error {
	hook, err := b.worker.Queues.Next(ctx, state, b.key, c.lastSeq)
	switch {
	case errors.Is(err, store.ErrNotFound):
		c.mayHaveMore, c.reachedEnd = false, true
		return nil
	case errors.Is(err, store.ErrUnreadable):
		b.worker.Reporter.Logger.Error("passing over a stored webhook", zap.String("queue", hook.Queue), zap.Uint64("seq", hook.Seq), zap.Error(err))
		c.lastSeq = hook.Seq
		b.unreadable++
		return nil
	case err != nil:
		return err
	}
	if !c.reachedEnd { // An earlier owner may have stored it.
		if err := b.finishMove(ctx, hook); err != nil {
			return err
		}
	}
	c.lastSeq, b.lastRecountWasHigher = hook.Seq, false
	c.mayHaveMore = hook.Seq != c.announced
	e := entryOf(hook)
	if !e.isRetry {
		b.unreadSince, b.hasMetTTL = e.due, e.expires != never
	}
	if e.isHigh && !e.isRetry {
		b.addHigh(e)
		return nil
	}
	if !e.isRetry && e.seq > b.newestPendingSeq {
		b.newestPendingSeq = e.seq
		// Keeping the body saves reading it again at its slot. That is safe only if no attempt at it can
		// have begun, since such an attempt may have delivered and deleted it during this read.
		if !b.shard.inFlightAtStart[e.seq] && !b.inFlightElsewhere(e) {
			b.loaded, b.loadedAt = hook, time.Now()
		}
	}
	b.scheduler.add(e, b.worker.now())
	return nil
}

// finishMove makes a retry the only copy of its webhook.
func (b *bucket) finishMove(ctx context.Context, retry *queue.Webhook) error {
	left, err := b.worker.Queues.FinishMove(ctx, retry)
	if left != nil {
		b.loaded = nil // It may be that copy.
		b.scheduler.forget(entryOf(left))
		b.marks.release(entryOf(left))
	}
	return err
}

// shareOldestAccepted lets other goroutines see how long the backlog has waited. The scheduler alone would show no
// backlog while the bucket reads none, as when it has too many retries.
func (b *bucket) shareOldestAccepted() {
	oldest := b.scheduler.oldestAccepted()
	if b.pendingCursor.mayHaveMore {
		oldest = min(oldest, b.unreadSince)
	} else {
		b.unreadSince = b.worker.now()
	}
	b.oldestAccepted.Store(int64(oldest))
}

func entryOf(hook *queue.Webhook) entry {
	e := entry{
		seq: hook.Seq, urlHash: maphash.String(urlSeed, hook.URL), due: toUnixMS(hook.Accepted), expires: never,
		isRetry: hook.State == queue.Retrying, isHigh: hook.IsHigh(),
	}
	if hook.TTLMS != 0 {
		e.expires = toUnixMS(hook.Expires())
	}
	if e.isRetry {
		e.due = toUnixMS(hook.Due) + 1 // Rounded up, so that no retry is early.
	}
	return e
}

// load returns an entry's whole webhook, or [store.ErrNotFound] if it has been deleted.
func (b *bucket) load(ctx context.Context, e entry) (*queue.Webhook, error) {
	b.dropLoadedIfStaleAt(time.Now())
	if b.loaded == nil || b.loaded.Seq != e.seq || b.loaded.State != e.state() {
		hook, err := b.worker.Queues.Get(ctx, e.state(), b.key.Queue, e.seq)
		if err != nil {
			return nil, err
		}
		b.loaded, b.loadedAt = hook, time.Now()
	}
	return b.loaded, nil
}

func (r *reader) dropLoadedIfStaleAt(then time.Time) {
	if r.loaded != nil && then.Sub(r.loadedAt) > trustLoadedFor {
		r.loaded = nil
	}
}

// state says which stream holds the entry's webhook.
func (e entry) state() queue.State {
	if e.isRetry {
		return queue.Retrying
	}
	return queue.Pending
}
