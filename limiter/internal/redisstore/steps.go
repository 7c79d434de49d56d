package redisstore

import (
	"context"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	// stepWorkers is enough to keep Redis busy: one prepares its batch while the other's script runs.
	stepWorkers = 2
	// maxStepsTaken parts go to a partition together.
	maxStepsTaken = 512
	// maxOpening parts may wait for one partition, and maxOpeningForOne of them may be one tenant's. That
	// is half of what the pipeline lets in, so a slow partition leaves room for the checks of the others.
	maxOpening       = 10_240
	maxOpeningForOne = 8192
)

// stepQueue holds the parts of spanning operations that wait for one partition, and sends those of all
// callers together. Nobody waits here for any other partition, so a slow one delays only its own parts.
type stepQueue struct {
	partition *partition

	mu sync.Mutex
	// opening holds the parts that may be shed. The rest go first, since they finish what has been begun.
	opening, rest []waitingPart
	// shares counts the opening parts.
	shares  *fair.Shares
	workers int
}

func newStepQueue(p *partition) *stepQueue {
	return &stepQueue{partition: p, shares: fair.NewShares(maxOpeningForOne, maxOpening)}
}

// waitingPart is a part with what its caller said of it.
type waitingPart struct {
	*part
	// at is the time that the store was given, and queued is when the part began to wait.
	at, queued time.Time
	answered   *sync.WaitGroup
}

// put queues the parts, and counts each in answered until it has its result.
func (q *stepQueue) put(parts []*part, at time.Time, answered *sync.WaitGroup) {
	answered.Add(len(parts))
	now := time.Now()
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, p := range parts {
		switch waiting := (waitingPart{p, at, now, answered}); {
		case !p.mayBeShed:
			q.rest = append(q.rest, waiting)
		case q.shares.Take(p.owner, 1):
			q.opening = append(q.opening, waiting)
		default:
			waiting.answer(store.Result{Err: store.ErrBusy})
		}
	}
	if q.workers < stepWorkers {
		q.workers++
		go q.work()
	}
}

// work runs until the queue is empty. Its scripts serve many callers, so no caller's context ends them,
// and only the partition's time-out does.
func (q *stepQueue) work() {
	for batch := q.take(); len(batch) > 0; batch = q.take() {
		ops := make([]store.Op, len(batch))
		for i := range batch {
			ops[i] = batch[i].op
		}
		for i, result := range q.partition.Apply(context.Background(), batch[0].at, ops) {
			batch[i].answer(result)
		}
	}
}

func (w waitingPart) answer(result store.Result) {
	w.result = result
	w.answered.Done()
}

// take returns the next parts that have the same time. If there are none, its worker must stop.
func (q *stepQueue) take() (batch []waitingPart) {
	q.mu.Lock()
	defer q.mu.Unlock()
	// A wait behind a partition that has hung is no overload. Those parts go on, and fail at once.
	for len(q.opening) > 0 && q.partition.outage.Load() == nil && time.Since(q.opening[0].queued) > q.partition.timeout {
		q.takeFirst(&q.opening).answer(store.Result{Err: store.ErrBusy})
	}
	for _, list := range []*[]waitingPart{&q.rest, &q.opening} {
		for len(*list) > 0 && len(batch) < maxStepsTaken && (len(batch) == 0 || (*list)[0].at.Equal(batch[0].at)) {
			batch = append(batch, q.takeFirst(list))
		}
	}
	if len(batch) == 0 {
		q.workers--
	}
	return batch
}

func (q *stepQueue) takeFirst(list *[]waitingPart) waitingPart {
	first := (*list)[0]
	(*list)[0] = waitingPart{}
	*list = (*list)[1:]
	if first.mayBeShed {
		q.shares.Release(first.owner, 1)
	}
	return first
}
