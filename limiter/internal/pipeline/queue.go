package pipeline

import (
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
)

const (
	// maxWaiting checks may wait for the store, and maxWaitingForOne of them may have one owner.
	maxWaiting       = 20_480
	maxWaitingForOne = 16_384
	// A check that has waited for maxWait is shed while its caller is still listening, because a
	// caller that times out fails open. While the store is slow, the wait is cut to as little as
	// minWait, so that the wait and the store's time together stay within replyWithin.
	maxWait     = 500 * time.Millisecond
	minWait     = 250 * time.Millisecond
	replyWithin = 750 * time.Millisecond
	// A worker stops taking requests once it has maxTaken checks. It never splits a request, so the
	// last one can take it past that.
	maxTaken = 512
)

// queue holds the jobs that wait for a worker, oldest first. A job can be in several queues, each of
// which touches only the items that name it.
type queue struct {
	engine *engine.Engine

	mu       sync.Mutex
	notEmpty sync.Cond
	jobs     []*job
	shares   *fair.Shares
	waiting  int
	closed   bool
	// resting counts the workers that wait for a job.
	resting int
	// own is the batch of a caller that runs its own job, while ownIsRunning.
	own          batch
	ownIsRunning bool
}

// newQueues returns a queue for each partition of the store. They divide one queue's space, but each has at
// least an eighth, because a tenant's checks may all need one partition, and two full batches must fit.
func newQueues(e *engine.Engine) []*queue {
	queues := make([]*queue, e.Store.Partitions())
	divisor := min(len(queues), 8)
	for i := range queues {
		q := &queue{engine: e, shares: fair.NewShares(maxWaitingForOne/divisor, maxWaiting/divisor)}
		q.notEmpty.L = &q.mu
		queues[i] = q
	}
	return queues
}

// put queues the job's items, and sheds those whose owner has no room. It says whether any was queued.
// If the caller may run the job and nothing else is under way, it returns the job as a batch, and the caller must
// run that and then call [queue.endOwnBatch].
func (q *queue) put(j *job, mayRun bool) (queued bool, own *batch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	before := q.waiting
	for i := range j.items {
		switch it := &j.items[i]; {
		case it.queue != q:
		case !q.closed && q.shares.Take(it.owner, weight(it.task)):
			q.waiting++
		default:
			it.task.Shed()
		}
	}
	if q.waiting == before {
		return false, nil
	}
	if mayRun && len(q.jobs) == 0 && q.resting == workersPerQueue && !q.ownIsRunning {
		q.ownIsRunning = true
		q.takeJob(j, &q.own, 0, maxWait)
		return true, &q.own
	}
	q.jobs = append(q.jobs, j)
	q.notEmpty.Signal()
	return true, nil
}

func (q *queue) endOwnBatch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.own.reset()
	if q.ownIsRunning = false; q.closed {
		q.notEmpty.Broadcast()
	}
}

// batch is what a worker takes from its queue at once.
type batch struct {
	// items are to go to the store, tasks holds the task of each, and jobs are the jobs they are from.
	items  []*item
	tasks  []*engine.Task
	jobs   []*job
	weight int
	// shedJobs have nothing left for the store, so they can be answered first.
	shedJobs []*job
}

// reset empties the batch for its next use, and lets go of what it pointed to.
func (b *batch) reset() {
	clear(b.items)
	clear(b.tasks)
	clear(b.jobs)
	clear(b.shedJobs)
	*b = batch{items: b.items[:0], tasks: b.tasks[:0], jobs: b.jobs[:0], shedJobs: b.shedJobs[:0]}
}

// take waits for jobs and moves the oldest into an empty batch. lastRun is how long the store took
// over the worker's previous batch. It returns false once the queue is closed and empty, and no caller runs a job.
func (q *queue) take(into *batch, lastRun time.Duration) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.jobs) == 0 {
		if q.closed && !q.ownIsRunning {
			return false
		}
		q.resting++
		q.notEmpty.Wait()
		q.resting--
	}
	now, longestWait := time.Now(), min(maxWait, max(minWait, replyWithin-lastRun))
	// Late jobs are taken by themselves, so that their replies do not wait for the store as well.
	firstIsLate := now.Sub(q.jobs[0].received) > longestWait
	count := 0
	for ; count < len(q.jobs) && into.weight < maxTaken; count++ {
		waited := now.Sub(q.jobs[count].received)
		if firstIsLate && waited <= longestWait {
			break
		}
		q.takeJob(q.jobs[count], into, waited, longestWait)
	}
	q.jobs = slices.Delete(q.jobs, 0, count)
	return true
}

func (q *queue) takeJob(j *job, into *batch, waited, longestWait time.Duration) {
	before := len(into.items)
	for i := range j.items {
		it := &j.items[i]
		if it.queue != q || !it.needsStore() {
			continue
		}
		// Those who fill the queue are shed a little sooner, which lets the others be served in time.
		late := waited > longestWait || (waited > longestWait*3/4 && q.shares.AboveAverage(it.owner))
		q.shares.Release(it.owner, weight(it.task))
		q.waiting--
		// A wait behind a partition that has hung is no overload. That partition now fails at once,
		// and the task is decided as its rules say for a failure of the store.
		if late && !q.engine.StoreIsDownFor(it.task) {
			it.task.Shed()
			continue
		}
		into.items = append(into.items, it)
		into.tasks = append(into.tasks, it.task)
		into.weight += weight(it.task)
	}
	if len(into.items) == before {
		into.shedJobs = append(into.shedJobs, j)
	} else {
		into.jobs = append(into.jobs, j)
	}
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.notEmpty.Broadcast()
}

func (q *queue) length() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waiting
}
