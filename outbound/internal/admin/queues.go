package admin

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/pacer"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

// maxLookups is how many buckets have their oldest webhook read at once.
const maxLookups = 8

// survey is what is known of the buckets that one request selects.
type survey struct {
	*Service
	policy *policy.Policy
	filter queue.Key
	counts map[queue.Key]admin.Counts

	answers pacer.Delays
	delays  map[queue.Key]pacer.Delay
	oldest  map[queue.Key]*time.Time
	// ahead is [admin.Bucket.Ahead].
	ahead map[queue.Key]int64
}

func (s *Service) queues(ctx context.Context, r admin.QueuesRequest) (reply admin.Queues, err error) {
	filter, filterErr := s.parseFilter(r.Filter)
	limit, limitErr := parseLimit(r.Limit)
	if err := cmp.Or(filterErr, limitErr); err != nil {
		return reply, err
	}
	v := &survey{Service: s, policy: s.Policy.Current(), filter: filter}
	if v.counts, err = s.Queues.Count(ctx, filter); err != nil {
		return reply, err
	}
	for _, c := range v.counts {
		reply.Total = reply.Total.Plus(c)
	}
	largest := slices.SortedFunc(maps.Keys(v.counts), func(a, b queue.Key) int {
		x, y := v.counts[a], v.counts[b]
		return cmp.Or(cmp.Compare(y.Pending+y.Retrying, x.Pending+x.Retrying), cmp.Compare(y.Dead, x.Dead),
			cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Tenant, b.Tenant))
	})
	listed := largest[:min(len(largest), limit)]
	paused, dead := rank(largest, v.pausedWebhooks), rank(largest, func(key queue.Key) int64 { return v.counts[key].Dead })
	if reply.Total.Pending+reply.Total.Retrying > 0 {
		if err := v.askWorkers(ctx, slices.Concat(listed, worst(paused), worst(dead))); err != nil {
			return reply, err
		}
	}
	parked := rank(largest, func(key queue.Key) int64 { return v.delays[key].Parked.Webhooks })

	if err := v.findOldest(ctx, slices.Concat(listed, worst(paused), worst(dead), worst(parked))); err != nil {
		return reply, err
	}
	if err := v.countAhead(ctx); err != nil {
		return reply, err
	}
	problem := func(keys []queue.Key, count int) admin.WebhookProblem {
		if len(keys) == 0 {
			return admin.WebhookProblem{}
		}
		return admin.WebhookProblem{Count: count, Buckets: v.rows(worst(keys))}
	}
	reply.Buckets, reply.Omitted = v.rows(listed), len(largest)-len(listed)
	reply.Problems = admin.WebhookProblems{
		Paused: problem(paused, len(paused)), Dead: problem(dead, len(dead)), Parked: problem(parked, max(len(parked), v.answers.ParkedBuckets)),
	}
	return reply, nil
}

// rank returns the buckets that have affected webhooks, those with the most first.
func rank(keys []queue.Key, affected func(queue.Key) int64) (ranked []queue.Key) {
	amounts := map[queue.Key]int64{}
	for _, key := range keys {
		if amount := affected(key); amount > 0 {
			ranked, amounts[key] = append(ranked, key), amount
		}
	}
	slices.SortStableFunc(ranked, func(a, b queue.Key) int { return cmp.Compare(amounts[b], amounts[a]) })
	return ranked
}

func worst(ranked []queue.Key) []queue.Key {
	return ranked[:min(len(ranked), admin.MaxProblemBuckets)]
}

func (v *survey) pausedWebhooks(key queue.Key) int64 {
	if v.Queues.Rate(v.policy, key).Count > 0 {
		return 0
	}
	return v.counts[key].Pending + v.counts[key].Retrying
}

func (v *survey) askWorkers(ctx context.Context, wanted []queue.Key) (err error) {
	v.answers, err = pacer.AskDelays(ctx, v.NATS, pacer.DelaysRequest{Filter: v.filter, Wanted: wanted})
	v.delays = map[queue.Key]pacer.Delay{}
	for _, delay := range v.answers.Buckets {
		v.delays[delay.Key] = delay
	}
	return err
}

func (v *survey) rows(keys []queue.Key) []admin.Bucket {
	rows := make([]admin.Bucket, len(keys))
	for i, key := range keys {
		rows[i] = v.describe(key)
	}
	return rows
}

func (v *survey) describe(key queue.Key) admin.Bucket {
	rate, delay := v.Queues.Rate(v.policy, key), v.delays[key]
	row := admin.Bucket{Queue: key.Queue, Tenant: key.Tenant, Counts: v.counts[key], Paused: rate.Count == 0, Parked: delay.Parked, Oldest: *v.oldest[key]}
	if rate.Window > 0 {
		row.Rate = rate.String()
	}
	row.Ahead = v.ahead[key]
	backlog := row.Pending + row.Retrying + row.Ahead
	if row.Paused || backlog == 0 {
		return row
	}
	row.DrainMS = int64(math.Ceil(float64(backlog) * float64(rate.Window.Milliseconds()) / float64(rate.Count)))
	// The delays of a shared bucket may be those of another tenant's webhooks.
	partOfShared := key.Tenant == "" && v.filter.Tenant != ""
	if !partOfShared {
		row.DrainMS = max(row.DrainMS, delay.Parked.Until.Sub(v.Now()).Milliseconds(), delay.FirstRetry.Sub(v.Now()).Milliseconds())
	}
	row.DrainAtLeast = row.Retrying > 0 || row.Parked.Webhooks > 0 || !v.answers.Covers(key)
	return row
}

// countAhead finds how long a line one tenant stands in, in each queue that all tenants share.
func (v *survey) countAhead(ctx context.Context) (err error) {
	v.ahead = map[queue.Key]int64{}
	for key, counts := range v.counts {
		if key.Tenant == "" && v.filter.Tenant != "" && counts.Pending > 0 && err == nil {
			v.ahead[key], err = v.Queues.OthersAhead(ctx, queue.Key{Queue: key.Queue, Tenant: v.filter.Tenant}, counts.Pending)
		}
	}
	return err
}

// findOldest reads the oldest pending webhook of each bucket once, however often the bucket is listed.
func (v *survey) findOldest(ctx context.Context, keys []queue.Key) error {
	var lookups errgroup.Group
	lookups.SetLimit(maxLookups)
	v.oldest = map[queue.Key]*time.Time{}
	for _, key := range keys {
		if v.oldest[key] != nil {
			continue
		}
		oldest := new(time.Time)
		if v.oldest[key] = oldest; v.counts[key].Pending == 0 {
			continue
		}
		lookups.Go(func() error {
			hook, err := v.Queues.Next(ctx, queue.Pending, queue.Key{Queue: key.Queue, Tenant: cmp.Or(key.Tenant, v.filter.Tenant)}, 0)
			if err == nil {
				*oldest = hook.Accepted
			} else if !errors.Is(err, store.ErrNotFound) && !errors.Is(err, store.ErrUnreadable) {
				return err
			}
			return nil
		})
	}
	return lookups.Wait()
}
