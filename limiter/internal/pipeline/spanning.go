package pipeline

import (
	"sync"

	"github.com/weir/weir/limiter/internal/fair"
)

// spanningTasks runs the tasks that need several partitions of the store. In a queue, they would wait for
// each other's partitions too. So those of each job go to the store at once, from a goroutine of their
// own. The store gathers what all jobs ask of each partition, and sheds what that cannot take in time.
type spanningTasks struct {
	running sync.WaitGroup

	mu     sync.Mutex
	shares *fair.Shares
	count  int
	closed bool
}

func newSpanningTasks() *spanningTasks {
	return &spanningTasks{shares: fair.NewShares(maxWaitingForOne, maxWaiting)}
}

// start passes a job's items to run, on a new goroutine, and then calls done. It sheds the items whose
// owner has no room. If that leaves none, it calls neither and returns false.
func (s *spanningTasks) start(items []*item, run func(*batch), done func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	var admitted batch
	var weights []int // They are noted now, because running a task may drop its gates.
	for _, it := range items {
		if s.closed || !s.shares.Take(it.owner, weight(it.task)) {
			it.task.Shed()
			continue
		}
		admitted.items, admitted.tasks = append(admitted.items, it), append(admitted.tasks, it.task)
		weights = append(weights, weight(it.task))
	}
	if len(admitted.items) == 0 {
		return false
	}
	s.count += len(admitted.items)
	s.running.Go(func() {
		run(&admitted)
		s.release(admitted.items, weights)
		done()
	})
	return true
}

func (s *spanningTasks) release(items []*item, weights []int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count -= len(items)
	for i, it := range items {
		s.shares.Release(it.owner, weights[i])
	}
}

// close sheds all later tasks, and waits for those that have started.
func (s *spanningTasks) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.running.Wait()
}

func (s *spanningTasks) length() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.count
}
