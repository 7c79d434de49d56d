package service

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/retry"
)

const (
	// backlogInterval is the time between two looks at a subscription. A request is overdue if it is
	// unread at two looks in a row, which means for 200 to 400 ms. Together with the wait in the
	// pipeline's queue, that stays under the one second for which the clients wait.
	backlogInterval = 200 * time.Millisecond
	// A backlog of up to smallBacklogBytes is only a burst, which will soon be read.
	smallBacklogBytes = 1 << 20
)

// backlog finds the requests that have waited too long in a subscription. That is where a flood piles
// up if it comes faster than it can be parsed, before the pipeline's queue can see it. NATS does not say
// when a message arrived, so the requests are told apart by their number in the subscription.
type backlog struct {
	// read counts the requests that the subscription's handler has reached. Only the handler uses it.
	read int64
	// lastOverdue is the number of the newest request that is overdue.
	lastOverdue atomic.Int64
}

// nextIsOverdue counts a request that the handler has reached, and says whether it waited too long.
func (b *backlog) nextIsOverdue() bool {
	b.read++
	return b.read <= b.lastOverdue.Load()
}

// watch looks at the subscription until ctx ends.
func (b *backlog) watch(ctx context.Context, sub *nats.Subscription) {
	var lastSeen int64
	for retry.Sleep(ctx, backlogInterval) == nil {
		b.lastOverdue.Store(lastSeen)
		delivered, _ := sub.Delivered() // It fails only on a closed subscription, and then Pending does too.
		if unread, bytes, err := sub.Pending(); err == nil && bytes > smallBacklogBytes {
			lastSeen = delivered + int64(unread) - 1 // The request being handled is in both counts.
		}
	}
}
