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

// batcher lets concurrent checks share a message. Under a light load, a check is sent at once. Under a
// heavy one, it is held back until others have joined it or the batches before it have been answered.
//
// A batch is also sent when it is full, or has been held back for a twentieth of the time-out. So at
// most 1000 checks wait here, and waiting here never takes enough of their time to make them fail open.
type batcher struct {
	sender  sender
	timeout time.Duration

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

	checks []*pendingCheck
	// started says that a goroutine is on its way to send the batch.
	started       bool
	holdBackTimer *time.Timer
}

// pendingCheck is a check whose caller is waiting for the reply.
type pendingCheck struct {
	ctx context.Context
	// request is compact if the check has that form, and otherwise JSON.
	request []byte
	reply   outcome[*checkReply]
	// decoded is what reply points to, so that the two are used again together.
	decoded checkReply
}

// spareChecks lets a check use the memory of an earlier one, which spares the caller's garbage collector.
var spareChecks = sync.Pool{New: func() any { return new(pendingCheck) }}

// ask sends one check, and returns Weir's decision.
func (b *batcher) ask(ctx context.Context, request *subjects.Check) (subjects.Decision, error) {
	if err := ctx.Err(); err != nil {
		return subjects.Decision{}, err
	}
	check := spareChecks.Get().(*pendingCheck)
	*check = pendingCheck{ctx: ctx, request: appendAnyForm(check.request[:0], request)}
	select {
	case <-b.join(check).ctx.Done():
	case <-ctx.Done():
		return subjects.Decision{}, ctx.Err()
	}
	decision, err := decisionOf(check.reply.get())
	if err == nil { // After a time-out, the batch's sender may still be using the check.
		spareChecks.Put(check)
	}
	return decision, err
}

// join adds a check to the open batch, makes sure that the batch will be sent, and returns it.
func (b *batcher) join(check *pendingCheck) *batch {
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

	stillWanted := slices.DeleteFunc(started.checks, func(check *pendingCheck) bool { return check.ctx.Err() != nil })
	b.sender.send(started.ctx, stillWanted)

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
