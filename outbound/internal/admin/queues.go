package admin

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/webhookadmin"
	"github.com/weir/weir/outbound/internal/pacer"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

// lookups of a bucket's oldest webhook run at once.
const lookups = 8

func (d *desk) queues(ctx context.Context, r webhookadmin.QueuesRequest) (reply webhookadmin.Queues, err error) {
	key, keyErr := d.key(r.Filter)
	limit, limitErr := rows(r.Limit)
	if err := cmp.Or(keyErr, limitErr); err != nil {
		return reply, err
	}
	p := d.Policy.Current()
	counts, err := d.Queues.Census(ctx, key, func(k queue.Key) queue.Key { return pacer.BucketOf(p, k) })
	if err != nil {
		return reply, err
	}
	keys := slices.SortedFunc(maps.Keys(counts), func(a, b queue.Key) int {
		x, y := counts[a], counts[b]
		return cmp.Or(cmp.Compare(y.Pending+y.Retrying, x.Pending+x.Retrying), cmp.Compare(y.Dead, x.Dead),
			cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Tenant, b.Tenant))
	})
	for _, c := range counts {
		reply.Total.Pending += c.Pending
		reply.Total.Retrying += c.Retrying
		reply.Total.Dead += c.Dead
	}
	reply.Buckets, reply.Omitted = make([]webhookadmin.Bucket, min(len(keys), limit)), max(len(keys)-limit, 0)
	var all errgroup.Group
	all.SetLimit(lookups)
	for i := range reply.Buckets {
		row := &reply.Buckets[i]
		if *row = d.describe(p, keys[i], counts[keys[i]]); row.Pending > 0 {
			all.Go(func() error { return d.findOldest(ctx, row, cmp.Or(row.Tenant, key.Tenant)) })
		}
	}
	return reply, all.Wait()
}

func (d *desk) describe(p *policy.Policy, key queue.Key, counts webhookadmin.Counts) webhookadmin.Bucket {
	rate := d.Rate(p, key)
	row := webhookadmin.Bucket{Queue: key.Queue, Tenant: key.Tenant, Counts: counts, Paused: rate.Count == 0}
	if rate.Window > 0 {
		row.Rate = rate.String()
	}
	if !row.Paused {
		row.DrainMS = int64(math.Ceil(float64(counts.Pending+counts.Retrying) * float64(rate.Window.Milliseconds()) / float64(rate.Count)))
	}
	return row
}

func (d *desk) findOldest(ctx context.Context, row *webhookadmin.Bucket, tenant string) error {
	m, err := d.Queues.Next(ctx, queue.Pending, queue.Key{Queue: row.Queue, Tenant: tenant}, 0)
	if err == nil {
		row.Oldest = m.Accepted
	} else if !errors.Is(err, store.ErrNotFound) && !errors.Is(err, store.ErrUnreadable) {
		return err
	}
	return nil
}
