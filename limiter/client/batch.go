package client

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/subjects"
)

const (
	// maxBatchesInFlight is how many batches may await their replies before the next one is held back,
	// so that more checks can join it.
	maxBatchesInFlight = 3
	// holdBackDivisor limits how long a batch is held back, to the time-out divided by this.
	holdBackDivisor = 20
)

// batcher lets concurrent checks share a message, and a second one does so for settlements. Under a light load, a
// check is sent at once. Under a heavy one, it is held back until others have joined it or the batches before it
// have been answered.
//
// A batch is also sent when it is full, or has been held back for a twentieth of the time-out. So at
// most 1000 checks wait here, and waiting here never takes enough of their time to make them fail open.
type batcher struct {
	sender

	mu sync.Mutex
	// open is the batch that new checks join. It is nil until one arrives.
	open     *batch
	inFlight int
	// unanswered counts the checks that are in flight or in the open batch. recentPeak is the most
	// that it has lately been, and falls with each reply once the load has gone.
	unanswered, recentPeak int
}

// batch is a group of checks that are sent in one message.
type batch struct {
	// ctx ends when every check has its reply, or when the first to join has waited for the time-out.
	// The checks' callers all wait on it.
	ctx    context.Context
	finish context.CancelFunc

	checks []*pending
	// started says that a goroutine is on its way to send the batch.
	started       bool
	holdBackTimer *time.Timer
}

// pending is a check, a group of checks or a settlement whose caller is waiting.
type pending struct {
	ctx context.Context
	// text is the request in the compact form, and size is how many replies it gets.
	text []byte
	size int
	// mustBeSent keeps the request in its batch even if ctx has ended.
	mustBeSent bool
	replies    outcome[[][]byte]
}

// sparePendings lets a request use the memory of an earlier one, which spares the caller's garbage collector.
var sparePendings = sync.Pool{New: func() any { return new(pending) }}

// newPending returns a request with an empty text.
func newPending(ctx context.Context) *pending {
	request := sparePendings.Get().(*pending)
	*request = pending{ctx: ctx, text: request.text[:0], size: 1}
	return request
}

func (p *pending) isGivenUp() bool { return !p.mustBeSent && p.ctx.Err() != nil }

// ask sends a request, which the caller must not use again, and returns its replies. The caller reads them,
// so that a batch's are read on many processors.
func (b *batcher) ask(request *pending) (replies [][]byte, err error) {
	ctx := request.ctx
	switch {
	case request.isGivenUp():
		return nil, ctx.Err()
	case b.isDirect(b.together): // There is no message to share, and the limiter's queue makes the batches.
		replies, err = b.sendTogether(ctx, []*pending{request})
	default:
		select {
		case <-b.join(request).ctx.Done():
			replies, err = request.replies.get()
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err == nil { // After a time-out, the batch's sender may still be using the request.
		sparePendings.Put(request)
	}
	return replies, err
}

// join adds a check to the open batch, makes sure that the batch will be sent, and returns it.
func (b *batcher) join(check *pending) *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.open == nil {
		b.open = new(batch)
		b.open.ctx, b.open.finish = context.WithTimeout(context.Background(), b.timeout)
	}
	joined := b.open
	joined.checks = append(joined.checks, check)
	b.unanswered++
	switch {
	case len(joined.checks) == subjects.MaxBatch:
		b.open = nil
		b.start(joined)
	case b.mayLeave(joined):
		b.start(joined)
	case joined.holdBackTimer == nil && !joined.started:
		joined.holdBackTimer = time.AfterFunc(b.timeout/holdBackDivisor, func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.start(joined)
		})
	}
	return joined
}

// mayLeave says that a batch need not be held back any longer. The caller holds mu.
//
// While another is in flight, a batch waits until it has an even share of the recent peak. Otherwise the
// first caller to come back after a reply would leave alone, and a message costs far more than a check.
func (b *batcher) mayLeave(next *batch) bool {
	return b.inFlight == 0 || (b.inFlight < maxBatchesInFlight && len(next.checks) >= b.recentPeak/maxBatchesInFlight)
}

// start begins to send a batch, unless that has already begun. The caller holds mu.
func (b *batcher) start(next *batch) {
	if next.started {
		return
	}
	if next.holdBackTimer != nil {
		next.holdBackTimer.Stop()
	}
	next.started = true
	b.inFlight++
	go b.closeAndSend(next)
}

// closeAndSend closes a batch to new checks and sends it. When the reply has come, it starts the batch
// that was held back, if that may now leave.
func (b *batcher) closeAndSend(started *batch) {
	// Yielding lets callers that are ready to run join the batch. If there are none, it costs no time.
	runtime.Gosched()
	b.mu.Lock()
	if b.open == started {
		b.open = nil
	}
	b.mu.Unlock()

	stillWanted := slices.DeleteFunc(started.checks, (*pending).isGivenUp)
	b.send(started.ctx, stillWanted)

	b.mu.Lock()
	b.inFlight--
	b.recentPeak = max(b.unanswered, b.recentPeak*7/8)
	b.unanswered -= len(started.checks)
	if b.open != nil && b.mayLeave(b.open) {
		b.start(b.open)
	}
	b.mu.Unlock()
	started.finish()
}
