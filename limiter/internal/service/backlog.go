package service

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	// A request is overdue once it has lain unread from one look to the next, so for 200 to 400 ms.
	// With maxQueueWait that stays under the second for which the clients wait.
	backlogInterval = 200 * time.Millisecond
	// A backlog of up to smallBacklog bytes is a burst, which is soon read.
	smallBacklog = 1 << 20
)

// backlog finds the requests that have waited too long in a subscription, where a flood that comes
// faster than it can be planned piles up before the queue sees it. NATS does not say when a message
// arrived, so they are numbered instead.
type backlog struct {
	// read belongs to the subscription's handler.
	read        int64
	lastOverdue atomic.Int64
}

// next counts a request that the handler has reached.
func (b *backlog) next() (overdue bool) {
	b.read++
	return b.read <= b.lastOverdue.Load()
}

// watch looks at the subscription until ctx ends.
func (b *backlog) watch(ctx context.Context, sub *nats.Subscription) {
	var lastSeen int64
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(backlogInterval):
		}
		b.lastOverdue.Store(lastSeen)
		delivered, _ := sub.Delivered() // Pending reports a closed subscription too.
		if unread, bytes, err := sub.Pending(); err == nil && bytes > smallBacklog {
			lastSeen = delivered + int64(unread) - 1 // The one being handled counts as both.
		}
	}
}
