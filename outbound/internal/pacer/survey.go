package pacer

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/webhookadmin"
	"github.com/weir/weir/outbound/internal/lease"
	"github.com/weir/weir/outbound/internal/queue"
)

const (
	surveyInterval = 2 * time.Second
	// maxBacklogEvents are sent by one worker in one interval, for the buckets that have waited longest.
	maxBacklogEvents = 1000
)

// level is how much one of this worker's buckets holds.
type level struct {
	queue.Key
	webhookadmin.Counts
	parked int64
	oldest instant
}

// keepSurveying finds the webhooks that no notice told of, and reports the backlogs.
func (w *Worker) keepSurveying(ctx context.Context) {
	tick, report := time.NewTicker(surveyInterval), time.NewTicker(events.LevelInterval)
	defer tick.Stop()
	defer report.Stop()
	for {
		reporting := false
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-w.resurvey:
		case <-report.C:
			reporting = true
		}
		p := w.Policy.Current()
		levels, err := w.survey(ctx, p)
		if err == nil {
			w.metrics.show(p, levels, w.now())
		} else if ctx.Err() == nil {
			w.complain(err)
		}
		if reporting {
			for _, event := range backlogEvents(p.Alerts.WebhookBacklog, levels, w.now()) {
				w.Events.Emit(event)
			}
		}
	}
}

// survey counts what is stored in this worker's shards, and tells each bucket. It does what it can
// with the streams that answer.
func (w *Worker) survey(ctx context.Context, p *policy.Policy) ([]level, error) {
	followErr := w.Queues.Follow(ctx, p)
	census, err := w.Queues.Census(ctx, queue.Key{}, func(key queue.Key) queue.Key { return BucketOf(p, key) })
	var levels []level
	for key, counts := range census {
		if stored := counts.Pending + counts.Retrying; stored > 0 {
			w.post(key, func(n *news) { n.surveyed = stored })
		}
		if l := (level{Key: key, Counts: counts, oldest: never}); w.measure(&l) {
			levels = append(levels, l)
		}
	}
	return levels, errors.Join(followErr, err)
}

// measure adds what only the bucket knows, and says whether the bucket is this worker's.
func (w *Worker) measure(l *level) bool {
	shard := lease.ShardOf(l.Tokens())
	w.mu.Lock()
	defer w.mu.Unlock()
	if b := w.buckets[l.Key]; b != nil {
		l.oldest, l.parked = instant(b.oldest.Load()), b.parked.Load()
	}
	return w.shards[shard] != nil
}

func backlogEvents(alert *policy.LastingAlert, levels []level, now instant) (backlogs []events.Event) {
	if alert == nil {
		return nil
	}
	slices.SortFunc(levels, func(a, b level) int { return cmp.Compare(a.oldest, b.oldest) })
	for _, l := range levels {
		if l.oldest < now.add(-alert.For) && l.Pending > 0 && len(backlogs) < maxBacklogEvents {
			backlogs = append(backlogs, events.Event{
				Type: events.Backlog, Tenant: l.Tenant, Queue: l.Queue, Pending: l.Pending, Since: time.UnixMilli(int64(l.oldest)).UTC(),
			})
		}
	}
	return backlogs
}
