package pacer

import (
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
)

// This file lets a bucket sleep until it has something to do. No message tells it that its rate has changed, since
// a live change can also just run out. So one goroutine looks on behalf of all, which costs far less than
// waking thousands to look for themselves.

const (
	// watchInterval is how soon a sleeping bucket notices a new rate.
	watchInterval = 500 * time.Millisecond
	// longestSleep is how out of date a bucket's report of its delays can be.
	longestSleep = 5 * time.Second
)

// premises are what a bucket went by when it chose how long to sleep.
type premises struct {
	policy *policy.Policy
	rate   policy.Limit
	// until is when a webhook falls due or expires. That goes by the wall clock, which can jump.
	until unixMS
	// known is how many webhooks a recount may find without news for the bucket.
	known int64
}

func (on *premises) hold(p *policy.Policy, rate policy.Limit, now unixMS, recounted int64) bool {
	return p == on.policy && rate == on.rate && now < on.until && recounted <= on.known
}

// sleep returns after the wait, or once there is news.
func (b *bucket) sleep(ctx context.Context, timer *time.Timer, wait time.Duration, p *policy.Policy, rate policy.Limit) {
	if wait > watchInterval {
		known := int64(math.MaxInt64)
		if b.hasReadEverything() {
			known = b.knownWebhooks()
		}
		b.sleepsOn.Store(&premises{p, rate, min(b.readyAt, b.scheduler.earliestDeadline), known})
		defer b.sleepsOn.Store(nil)
	}
	timer.Reset(min(wait, longestSleep))
	select {
	case <-ctx.Done():
	case <-timer.C:
	case <-b.inbox.arrived:
	}
}

// keepWatching wakes each bucket whose premises no longer hold.
func (w *Worker) keepWatching(ctx context.Context) {
	for retry.Sleep(ctx, watchInterval) == nil {
		w.mu.Lock()
		buckets := slices.AppendSeq(make([]*bucket, 0, len(w.buckets)), maps.Values(w.buckets))
		w.mu.Unlock()
		p, now := w.Policy.Current(), w.now()
		for _, b := range buckets {
			if on := b.sleepsOn.Load(); on != nil && !on.hold(p, w.Queues.Rate(p, b.key), now, b.inbox.recounted()) {
				wake(b.inbox.arrived)
			}
		}
	}
}
