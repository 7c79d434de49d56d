package pacer

import (
	"sync"

	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// maxInFlightPerBucket is enough for 80 webhooks a second to a receiver that takes 12 s to answer.
	maxInFlightPerBucket = 1024
	// maxInFlightBytes bounds the memory of a worker's attempts. It fits 8,192 small ones, or 900 of the largest.
	maxInFlightBytes = 256 << 20
	// attemptOverheadBytes is what an attempt is charged for its connection, buffers and goroutines.
	attemptOverheadBytes = 32 << 10
)

// attemptID names an attempt by where its webhook is stored.
type attemptID struct {
	queue string
	state queue.State
	seq   uint64
}

// attemptsInFlight is a worker's attempts that have started and whose result is not yet stored. An
// attempt can outlast the bucket that started it, and even the shard's lease.
type attemptsInFlight struct {
	running sync.WaitGroup

	mu      sync.Mutex
	shardOf map[attemptID]int
	bytes   int
}

// hasRoom says whether a bucket whose attempts hold this much memory may start another. One that has
// none in flight always may, so that hanging receivers stop no other tenant.
func (f *attemptsInFlight) hasRoom(bucketBytes int) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !store.Exceeded(int64(bucketBytes), int64(maxInFlightBytes-f.bytes))
}

// start runs an attempt in a new goroutine, and counts it until it returns.
func (f *attemptsInFlight) start(id attemptID, shard, bytes int, attempt func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.shardOf[id] = shard
	f.bytes += bytes
	f.running.Go(func() {
		attempt()
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.shardOf, id)
		f.bytes -= bytes
	})
}

func (f *attemptsInFlight) has(id attemptID) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, found := f.shardOf[id]
	return found
}

// inShard returns the sequence numbers of the shard's webhooks that are in flight.
func (f *attemptsInFlight) inShard(shard int) map[uint64]bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	seqs := map[uint64]bool{}
	for id, itsShard := range f.shardOf {
		if itsShard == shard {
			seqs[id.seq] = true
		}
	}
	return seqs
}

// hasRoomInFlight says whether the bucket may start another attempt, and tells on-call if what stops
// it is the memory that all buckets share.
func (b *bucket) hasRoomInFlight() bool {
	if !b.worker.inFlight.hasRoom(b.inFlightBytes) {
		b.worker.Reporter.Full("attempts in flight", b.key.Tenant, "The bucket with the most attempts in flight waits for some to end.")
		return false
	}
	return b.inFlight < maxInFlightPerBucket
}

// inFlightElsewhere says whether an attempt at the webhook may be running that the scheduler does not
// know of: one by the shard's previous owner, or one from before this bucket's reader was reset.
func (b *bucket) inFlightElsewhere(e entry) bool {
	return b.shard.lease.StillInFlight(e.seq) || b.worker.inFlight.has(attemptID{b.key.Queue, e.state(), e.seq})
}

// startAttempt returns as the request leaves, so that starts keep their order and their gaps. The
// attempt goes on in the background, and reports to the bucket's inbox when it has ended.
func (b *bucket) startAttempt(next choice, attempt deliver.Attempt) {
	w, leaving := b.worker, make(chan struct{})
	bytes := len(attempt.Webhook.Body) + attemptOverheadBytes
	b.inFlight++
	b.inFlightBytes += bytes
	w.inFlight.start(attemptID{b.key.Queue, next.state(), next.seq}, b.shard.lease.Shard, bytes, func() {
		w.Reporter.InFlight.Inc()
		defer w.Reporter.InFlight.Dec()
		outcome := w.Deliverer.Deliver(w.attemptsCtx, attempt, func() { close(leaving) })
		b.inbox.add(func(u *updates) {
			u.finished = append(u.finished, finishedAttempt{outcome, next.urlHash, next.isProbe(), bytes})
			u.newRetries = u.newRetries || outcome.Failed
		})
	})
	<-leaving
}
