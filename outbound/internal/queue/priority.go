package queue

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/outbound/internal/store"
)

// A high-priority webhook is stored among the pending ones like any other. So its id and max_pending work as
// usual. What lets it go sooner is a mark in a stream of its own, which says where in the backlog it is.
// Losing a mark loses only the priority.

func markSubject(key Key) string { return prefix + "high." + key.Tokens() }

var markStream = streams.WebhookPriority.With(jetstream.StreamConfig{
	Description: "Weir: where the high-priority webhooks are in their queues",
	Subjects:    []string{markSubject(Key{})}, MaxAge: 7 * 24 * time.Hour,
})

// HighMark points at a pending webhook of high priority. Its JSON is a stored format.
type HighMark struct {
	// Pending is the webhook's sequence number, and Seq is that of the mark itself.
	Pending uint64 `json:"seq"`
	Seq     uint64 `json:"-"`
}

func (q *Queues) openMarks(ctx context.Context) error {
	stream, err := q.BestEffort.Open(ctx, markStream)
	holderOf := func(subject string) store.Holder {
		return store.Holder{Tenant: keyOf(subject).Tenant, Filter: subject}
	}
	q.marks = store.Share(stream, store.Layout{Filter: markSubject(Key{}), HolderOf: holderOf, Sample: true})
	return err
}

// markHigh stores a mark, and says whether it could.
func (q *Queues) markHigh(ctx context.Context, key Key, pendingSeq uint64) bool {
	return q.storeIfAble(ctx, q.marks, markSubject(key), store.Encode(HighMark{Pending: pendingSeq}, nil),
		"The oldest high-priority webhooks of the tenant that has the most become ordinary ones.") != 0
}

// NextMark reads the key's first mark after a sequence number. If there is none, or it cannot be read now,
// found is false.
func (q *Queues) NextMark(ctx context.Context, key Key, after uint64) (mark HighMark, found bool) {
	raw, err := q.marks.Next(ctx, markSubject(key), after)
	if err == nil {
		mark, _, err = store.Decode[HighMark](raw.Data)
		mark.Seq = raw.Sequence
	}
	if !errors.Is(err, store.ErrNotFound) {
		q.logBestEffort(ctx, err)
	}
	return mark, err == nil
}

// DeleteMark deletes a mark that NextMark returned. One that this leaves behind does no harm.
func (q *Queues) DeleteMark(ctx context.Context, seq uint64) {
	q.logBestEffort(ctx, q.marks.Delete(ctx, seq))
}

// MarkedBuckets returns the buckets that have marks.
func (q *Queues) MarkedBuckets(ctx context.Context) map[Key]bool {
	info, err := q.marks.Count(ctx)
	if err != nil {
		q.logBestEffort(ctx, err)
		return nil
	}
	marked, p := map[Key]bool{}, q.Policy.Current()
	for subject := range info.State.Subjects {
		marked[BucketOf(p, keyOf(subject))] = true
	}
	return marked
}
