package pacer

import (
	"sync"
	"time"

	"github.com/weir/weir/outbound/internal/deliver"
)

// inbox is how other goroutines tell a bucket what has happened. Adding never blocks, because each
// update is merged into those that the bucket has not yet taken.
type inbox struct {
	// arrived wakes the bucket from its sleep.
	arrived chan struct{}

	mu      sync.Mutex
	waiting updates
	hasAny  bool
}

// updates is everything that has happened to a bucket since it last looked.
type updates struct {
	// newPending and newRetries say that webhooks were stored in those states.
	newPending, newRetries bool
	// announced is the highest sequence number in the notices of pending webhooks.
	announced uint64
	// newMarks says that there may be new marks of high-priority webhooks.
	newMarks    bool
	withdrawals []withdrawal
	// purged says that an operator has deleted some of the bucket's webhooks.
	purged bool
	// recounted is how many pending and retrying webhooks a recount found, or 0 if there was no recount.
	recounted int64
	finished  []finishedAttempt
}

// urgent is false for a recount alone, which seldom brings news (see [premises]). A recount reaches all
// of a worker's buckets at once. If it woke them, they would make each other's starts late.
func (u *updates) urgent() bool {
	return u.newPending || u.newRetries || u.newMarks || u.purged || len(u.withdrawals) > 0 || len(u.finished) > 0
}

type finishedAttempt struct {
	deliver.Outcome
	urlHash  uint64
	wasProbe bool
	// bytes is the memory that the attempt was charged while it was in flight.
	bytes int
}

func (i *inbox) add(update func(*updates)) {
	i.mu.Lock()
	defer i.mu.Unlock()
	update(&i.waiting)
	i.hasAny = true
	if i.waiting.urgent() {
		wake(i.arrived)
	}
}

func (i *inbox) take() updates {
	i.mu.Lock()
	defer i.mu.Unlock()
	taken := i.waiting
	i.waiting, i.hasAny = updates{}, false
	return taken
}

func (i *inbox) recounted() int64 {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.waiting.recounted
}

func (i *inbox) empty() bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return !i.hasAny
}

// wake signals on a channel that has room for one signal, unless one is waiting there already.
func wake(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

// applyUpdates empties the inbox, and acts on what was in it.
func (b *bucket) applyUpdates(retryPauses []time.Duration) {
	u := b.inbox.take()
	b.withdrawals = append(b.withdrawals, u.withdrawals...)
	b.marks.mayHaveMore = b.marks.mayHaveMore || u.newMarks
	for _, attempt := range u.finished {
		b.inFlight--
		b.inFlightBytes -= attempt.bytes
		b.lastRecountWasHigher = false
		b.scheduler.recordOutcome(attempt, retryPauses, toUnixMS(attempt.Ended))
	}
	// A recount may find more webhooks than the bucket knows of. The first time, a notice was probably
	// lost, and reading on will find them. If the next recount is still higher, a cursor has skipped
	// some, perhaps because an out-of-date NATS node answered. Then the bucket reads everything again.
	recountIsHigher := b.hasReadEverything() && u.recounted > b.knownWebhooks()
	if u.purged || (recountIsHigher && b.lastRecountWasHigher) {
		b.readAgain()
		return
	}
	if u.recounted > 0 {
		b.lastRecountWasHigher = recountIsHigher
	}
	b.pendingCursor.announced = max(b.pendingCursor.announced, u.announced)
	b.pendingCursor.mayHaveMore = b.pendingCursor.mayHaveMore || u.newPending || recountIsHigher
	b.retryCursor.mayHaveMore = b.retryCursor.mayHaveMore || u.newRetries || recountIsHigher
}
