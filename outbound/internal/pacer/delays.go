package pacer

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/shard"
)

// This file tells operators what holds a bucket's webhooks up besides its rate. Only the worker that
// runs the bucket knows that, so whichever worker answers the operator asks all the others.

const (
	delaysSubject = rpc.InternalPrefix + "webhook.delays"
	// delaysTimeout is how long to wait for the owners of all shards. A shard can be without an owner.
	delaysTimeout = 500 * time.Millisecond
)

// Delay is what holds up one bucket's webhooks.
type Delay struct {
	queue.Key
	Parked admin.Parking `json:"parked,omitzero"`
	// FirstRetry is when the first of its retries falls due.
	FirstRetry time.Time `json:"first_retry,omitzero"`
}

// DelaysRequest asks for the delays of the wanted buckets, and for those of the buckets within the
// filter that have the most webhooks parked.
type DelaysRequest struct {
	Filter queue.Key   `json:"filter"`
	Wanted []queue.Key `json:"wanted"`
}

// Delays is the answer of one worker, or of all together.
type Delays struct {
	// Shards are those that the answer covers.
	Shards  []int   `json:"shards"`
	Buckets []Delay `json:"buckets"`
	// ParkedBuckets counts all the buckets within the filter that have parked webhooks.
	ParkedBuckets int `json:"parked_buckets"`
}

// Covers says whether the bucket's worker has answered.
func (d Delays) Covers(bucket queue.Key) bool {
	return slices.Contains(d.Shards, shard.Of(bucket.Tokens()))
}

// AskDelays collects the answers of the workers that give one in time.
func AskDelays(ctx context.Context, nc *nats.Conn, request DelaysRequest) (all Delays, err error) {
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return all, err
	}
	defer inbox.Unsubscribe()        //nolint:errcheck // It fails only on a closed connection.
	data, _ := json.Marshal(request) // Plain fields always encode.
	if err := nc.PublishRequest(delaysSubject, inbox.Subject, data); err != nil {
		return all, err
	}
	ctx, cancel := context.WithTimeout(ctx, delaysTimeout)
	defer cancel()
	for len(all.Shards) < shard.Count && ctx.Err() == nil {
		var one Delays
		if msg, err := inbox.NextMsgWithContext(ctx); err != nil || json.Unmarshal(msg.Data, &one) != nil {
			break
		}
		all = Delays{append(all.Shards, one.Shards...), append(all.Buckets, one.Buckets...), all.ParkedBuckets + one.ParkedBuckets}
	}
	return all, nil
}

// AnswerDelays answers [AskDelays] until the returned function is called.
func (w *Worker) AnswerDelays() (stop func(), err error) {
	sub, err := w.nc.Subscribe(delaysSubject, func(msg *nats.Msg) {
		var request DelaysRequest
		if json.Unmarshal(msg.Data, &request) == nil {
			rpc.Reply(msg, w.delays(request), nil)
		}
	})
	return func() { _ = sub.Unsubscribe() }, err // Unsubscribing fails only on a closed connection.
}

func (w *Worker) delays(request DelaysRequest) (reply Delays) {
	w.mu.Lock()
	for number, owned := range w.shards {
		if owned != nil {
			reply.Shards = append(reply.Shards, number)
		}
	}
	for _, key := range request.Wanted {
		if b := w.buckets[key]; b != nil {
			reply.Buckets = append(reply.Buckets, *b.delay.Load())
		}
	}
	var parked []Delay
	for key, b := range w.buckets {
		if delay := b.delay.Load(); delay.Parked.Webhooks > 0 && request.Filter.Covers(key) {
			parked = append(parked, *delay)
		}
	}
	w.mu.Unlock()
	slices.SortFunc(parked, func(a, b Delay) int {
		return cmp.Or(cmp.Compare(b.Parked.Webhooks, a.Parked.Webhooks), cmp.Compare(a.Queue, b.Queue), cmp.Compare(a.Tenant, b.Tenant))
	})
	reply.Buckets = append(reply.Buckets, parked[:min(len(parked), admin.MaxProblemBuckets)]...)
	reply.ParkedBuckets = len(parked)
	return reply
}

// shareDelay lets other goroutines see what the scheduler now knows.
func (b *bucket) shareDelay() {
	delay := Delay{Key: b.key, Parked: b.scheduler.describeParking(b.worker.now())}
	if due := b.scheduler.firstRetryDue(); due != never {
		delay.FirstRetry = due.time()
	}
	if delay != *b.delay.Load() {
		b.delay.Store(new(delay))
	}
}

func (s *scheduler) describeParking(now unixMS) (parking admin.Parking) {
	if s.parked == 0 {
		return parking
	}
	most := 0
	for _, url := range s.failing {
		waiting := len(url.untried) + len(url.retries)
		if waiting > 0 {
			parking.URLs++
		}
		if waiting > most || (waiting == most && url.host < parking.Host) {
			most = waiting
			parking.Host, parking.Error, parking.RetryAfter, parking.Until = url.host, url.lastError, url.retryAfterEnds > now, url.nextProbeAt.time()
		}
	}
	parking.Webhooks = int64(s.parked)
	return parking
}
