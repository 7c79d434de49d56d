package service

import (
	"slices"
	"sync"
	"time"
)

const (
	// maxWaiting checks may wait for the store. More are refused as overloaded.
	maxWaiting = 16_384
	// maxQueueWait is how long a check may wait for its turn. After that it is refused as overloaded,
	// while its caller is still listening; a caller that times out would fail open.
	maxQueueWait = 500 * time.Millisecond
	// maxTaken checks go to the store together, unless one request alone holds more.
	maxTaken = 512
)

// queue holds the jobs that wait for a worker, oldest first.
type queue struct {
	mu      sync.Mutex
	filled  sync.Cond
	jobs    []*job
	waiting int
	closed  bool
}

func newQueue() *queue {
	q := new(queue)
	q.filled.L = &q.mu
	return q
}

// put says whether there was room.
func (q *queue) put(j *job) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || q.waiting+len(j.items) > maxWaiting {
		return false
	}
	q.jobs, q.waiting = append(q.jobs, j), q.waiting+len(j.items)
	q.filled.Signal()
	return true
}

// take waits for jobs and appends them. It adds none once the queue is closed and empty.
func (q *queue) take(into []*job) []*job {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.jobs) == 0 && !q.closed {
		q.filled.Wait()
	}
	count, checks := 0, 0
	for ; count < len(q.jobs) && checks < maxTaken; count++ {
		checks += len(q.jobs[count].items)
	}
	into = append(into, q.jobs[:count]...)
	q.jobs, q.waiting = slices.Delete(q.jobs, 0, count), q.waiting-checks
	return into
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.filled.Broadcast()
}

func (q *queue) length() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waiting
}
