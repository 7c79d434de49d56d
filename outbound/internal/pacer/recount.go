package pacer

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/shard"
)

const recountInterval = 2 * time.Second

// keepRecounting regularly counts the stored webhooks. That finds the buckets of a shard that this
// worker has just taken, and the webhooks whose notice was lost. The counts also feed the reports.
func (w *Worker) keepRecounting(ctx context.Context) {
	recountTicks, eventTicks := time.Tick(recountInterval), time.Tick(events.LevelInterval)
	for {
		eventsDue := false
		select {
		case <-ctx.Done():
			return
		case <-recountTicks:
		case <-w.recountNow:
		case <-eventTicks:
			eventsDue = true
		}
		backlogs, err := w.recount(ctx)
		if ctx.Err() != nil {
			return
		}
		w.Reporter.Recounted(w.Policy.Current(), backlogs, w.Now(), err)
		if eventsDue {
			w.Reporter.OldBacklogs(w.Policy.Current(), backlogs, w.Now())
		}
	}
}

// recount tells each of this worker's buckets how many webhooks it has, and returns their backlogs.
// If a stream does not answer, it does so with the others and also returns the error.
func (w *Worker) recount(ctx context.Context) (backlogs []deliver.Backlog, err error) {
	ensureErr := w.Queues.EnsureStreams(ctx)
	byBucket, countErr := w.Queues.Count(ctx, queue.Key{})
	marked := w.Queues.MarkedBuckets(ctx)
	for key, counts := range byBucket {
		if toSend := counts.Pending + counts.Retrying; toSend > 0 {
			w.tellBucket(key, func(u *updates) { u.recounted, u.newMarks = toSend, u.newMarks || marked[key] })
		}
		if oldest, parked, owned := w.describeBucket(key); owned {
			backlogs = append(backlogs, deliver.Backlog{Key: key, Counts: counts, Parked: parked, Oldest: oldest.time()})
		}
	}
	return backlogs, errors.Join(ensureErr, countErr)
}

// describeBucket returns what only a running bucket knows, and whether this worker owns its shard.
func (w *Worker) describeBucket(key queue.Key) (oldestAccepted unixMS, parked int64, owned bool) {
	itsShard, oldestAccepted := shard.Of(key.Tokens()), w.now()
	w.mu.Lock()
	defer w.mu.Unlock()
	if b := w.buckets[key]; b != nil {
		oldestAccepted, parked = min(oldestAccepted, unixMS(b.oldestAccepted.Load())), b.delay.Load().Parked.Webhooks
	}
	return oldestAccepted, parked, w.shards[itsShard] != nil
}
