package pacer

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/shard"
	"github.com/weir/weir/outbound/internal/store"
)

// This file takes a waiting webhook out of its place, to cancel it or to queue it afresh. That is done by the
// goroutine of the webhook's bucket, on whichever worker that runs. As the same goroutine starts the attempts,
// none can start while the webhook is being withdrawn.

const (
	withdrawPrefix  = rpc.InternalPrefix + "webhook.withdraw."
	withdrawTimeout = 3 * time.Second
	// maxReadsToWithdraw is how many retries one request may read, so that it makes no start late.
	maxReadsToWithdraw = 16
)

var errNoOwner = errors.New("the worker that sends this tenant's webhooks is changing; try again")

// Withdrawal asks for a pending or retrying webhook to be cancelled.
type Withdrawal struct {
	queue.Key
	State queue.State `json:"state"`
	Seq   uint64      `json:"seq"`
	// Requeue puts it at the end of its queue instead, with the new URL if one is given.
	Requeue bool   `json:"requeue,omitempty"`
	URL     string `json:"url,omitempty"`
}

// WithdrawalResult says how a [Withdrawal] ended.
type WithdrawalResult string

// Only Withdrawn means that anything was changed.
const (
	Withdrawn WithdrawalResult = "withdrawn"
	InFlight  WithdrawalResult = "in_flight" // An attempt at the webhook is running.
	Moved     WithdrawalResult = "moved"     // The webhook is no longer in that place.
)

// Withdraw sends the request to the worker that owns the webhook's shard. After a
// [context.DeadlineExceeded] the webhook may or may not be withdrawn.
func Withdraw(ctx context.Context, nc *nats.Conn, p *policy.Policy, request Withdrawal) (WithdrawalResult, error) {
	ctx, cancel := context.WithTimeout(ctx, withdrawTimeout)
	defer cancel()
	result, err := rpc.Call[WithdrawalResult](ctx, nc, withdrawSubject(shard.Of(queue.BucketOf(p, request.Key).Tokens())), request)
	if errors.Is(err, nats.ErrNoResponders) {
		err = errNoOwner
	}
	return result, err
}

func withdrawSubject(shard int) string { return withdrawPrefix + strconv.Itoa(shard) }

// withdrawal is a request that waits for its bucket.
type withdrawal struct {
	Withdrawal
	msg      *nats.Msg
	received time.Time
}

// acceptWithdrawals passes a shard's requests to their buckets, for as long as the shard is owned.
func (w *Worker) acceptWithdrawals(owned *ownedShard) {
	sub, err := w.nc.Subscribe(withdrawSubject(owned.lease.Shard), func(msg *nats.Msg) {
		request := withdrawal{msg: msg, received: time.Now()}
		if json.Unmarshal(msg.Data, &request.Withdrawal) == nil {
			w.tellBucket(queue.BucketOf(w.Policy.Current(), request.Key), func(u *updates) { u.withdrawals = append(u.withdrawals, request) })
		}
	})
	if err == nil { // Subscribing and unsubscribing fail only on a closed connection.
		context.AfterFunc(owned.ctx, func() { _ = sub.Unsubscribe() })
	}
}

// answerOneWithdrawal answers only one, so that many of them make no start late. It drops a request whose
// sender has stopped waiting.
func (b *bucket) answerOneWithdrawal(ctx context.Context, p *policy.Policy) {
	if len(b.withdrawals) == 0 {
		return
	}
	request := b.withdrawals[0]
	b.withdrawals = b.withdrawals[1:]
	if time.Since(request.received) < withdrawTimeout {
		result, err := b.withdraw(ctx, p, request.Withdrawal)
		rpc.Reply(request.msg, result, err)
	}
}

func (b *bucket) withdraw(ctx context.Context, p *policy.Policy, request Withdrawal) (WithdrawalResult, error) {
	e := entry{seq: request.Seq, isRetry: request.State == queue.Retrying}
	if !b.shard.lease.Valid() {
		return "", errNoOwner
	}
	// Until the bucket has read the retries that it inherited, one of them may be a second copy of this webhook.
	for read := 0; !b.retryCursor.reachedEnd; read++ {
		if read == maxReadsToWithdraw {
			return "", errNoOwner
		}
		if err := b.readNext(ctx, queue.Retrying, &b.retryCursor); err != nil {
			return "", err
		}
	}
	if b.inFlightElsewhere(e) {
		return InFlight, nil
	}
	hook, err := b.worker.Queues.Get(ctx, e.state(), b.key.Queue, e.seq)
	if errors.Is(err, store.ErrNotFound) {
		return Moved, nil
	} else if err != nil {
		return "", err
	}
	if b.inFlightElsewhere(entry{seq: hook.From.Seq, isRetry: hook.From.State == queue.Retrying.Public()}) {
		return InFlight, nil
	}
	b.loaded = nil // It may be this webhook, and even a deletion that reports a failure may have happened.
	if request.Requeue {
		hook.URL = cmp.Or(request.URL, hook.URL)
		err = b.worker.Queues.Replay(ctx, p.Outbound.Queues[hook.Queue], hook)
	} else if err = b.worker.Queues.Cancel(ctx, hook); err == nil {
		b.worker.Reporter.Cancelled(hook)
	}
	if err != nil {
		return "", err
	}
	b.scheduler.forget(e)
	b.marks.release(e)
	return Withdrawn, nil
}
