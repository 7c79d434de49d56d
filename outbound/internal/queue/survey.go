package queue

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/outbound/internal/store"
)

// Waiting counts each tenant's pending and retrying webhooks in each queue, the most first. It only reads
// JetStream, so it needs no worker and no policy.
func Waiting(ctx context.Context, js jetstream.JetStream) ([]admin.Bucket, error) {
	counts := map[Key]admin.Counts{}
	for _, state := range []State{Pending, Retrying} {
		filter := state.subject(Key{})
		names := js.StreamNames(ctx, jetstream.WithStreamListSubject(filter))
		for name := range names.Name() {
			stream, err := js.Stream(ctx, name)
			if err != nil {
				return nil, err
			}
			info, err := stream.Info(ctx, jetstream.WithSubjectFilter(filter))
			if err != nil {
				return nil, err
			}
			for subject, count := range info.State.Subjects {
				counts[keyOf(subject)] = counts[keyOf(subject)].Plus(state.counts(int64(count)))
			}
		}
		if err := names.Err(); err != nil {
			return nil, err
		}
	}
	buckets := []admin.Bucket{}
	for _, key := range slices.SortedFunc(maps.Keys(counts), func(a, b Key) int {
		x, y := counts[a], counts[b]
		return cmp.Or(cmp.Compare(y.Pending+y.Retrying, x.Pending+x.Retrying), cmp.Compare(a.Tokens(), b.Tokens()))
	}) {
		buckets = append(buckets, admin.Bucket{Queue: key.Queue, Tenant: key.Tenant, Counts: counts[key]})
	}
	return buckets, nil
}

// OthersAhead counts the other tenants' pending webhooks that leave a shared queue before a tenant's last one.
// Some that were cancelled after the queue's oldest may be counted too.
func (q *Queues) OthersAhead(ctx context.Context, key Key, own int64) (int64, error) {
	stream := q.stream(Pending, key.Queue)
	if stream == nil {
		return 0, nil
	}
	last, err := stream.Last(ctx, Pending.subject(key))
	var oldest *jetstream.RawStreamMsg
	if err == nil {
		oldest, err = stream.Next(ctx, Pending.subject(Key{Queue: key.Queue}), 0)
	}
	if errors.Is(err, store.ErrNotFound) {
		return 0, nil // They have left meanwhile.
	} else if err != nil {
		return 0, err
	}
	info, err := stream.Info(ctx, Pending.subject(key))
	if err != nil {
		return 0, err
	}
	return max(min(int64(last.Sequence-oldest.Sequence)+1, int64(info.State.Msgs))-own, 0), nil
}
