// Package pipeline takes a request from its text to its reply. It plans the request, answers it from
// memory if it is a refusal that still holds, and otherwise queues it for a worker, which sends all
// that is waiting to the store as one batch. Work that cannot be done in time is shed, which means
// that it is answered as overloaded. Observers are told every outcome. The package knows no NATS.
package pipeline

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
)

// workersPerQueue is enough to keep Redis busy: one worker prepares or answers a batch while the
// other's script runs.
const workersPerQueue = 2

// Config is what a pipeline needs. Only Observers, Metrics and LongestRoundTrip may be left out.
type Config struct {
	Engine    *engine.Engine
	Observers []Observer
	// Reply delivers the reply to a request. It is called exactly once for each, from any goroutine.
	// It must not keep the reply, whose memory is used again.
	Reply func(to string, reply []byte)
	// MaxReplyBytes is the size of the largest reply that can be delivered.
	MaxReplyBytes func() int64
	Metrics       prometheus.Registerer
	// LongestRoundTrip is the most that the store can take over one check, or 0 if that is not known.
	LongestRoundTrip time.Duration
}

// Pipeline is safe for concurrent use.
type Pipeline struct {
	cfg Config
	// queues is indexed as [engine.Engine.PartitionOf] says, so that a slow partition of the store
	// delays only the requests that need it.
	queues   []*queue
	spanning *spanningTasks
	refusals *refusalCache

	// overdue counts the overdue checks that were let in during the present second.
	overdue   *fair.Shares
	overdueMu sync.Mutex

	latency, batchSize prometheus.Histogram
	stop               context.CancelFunc
	running            sync.WaitGroup
}

// Start returns a pipeline whose workers run until [Pipeline.Close].
func Start(cfg Config) *Pipeline {
	ctx, stop := context.WithCancel(context.Background())
	p := &Pipeline{
		cfg: cfg, stop: stop, queues: newQueues(cfg.Engine), refusals: newRefusalCache(cfg.Engine),
		spanning: newSpanningTasks(), overdue: fair.NewShares(maxOverdueForOne, maxOverdue),
	}
	p.registerMetrics()
	for _, q := range p.queues {
		for range workersPerQueue {
			p.running.Go(func() { p.work(q) })
		}
	}
	p.running.Go(func() { p.runPeriodicTasks(ctx) })
	return p
}

// Close answers the requests that are waiting, and stops the workers. Later requests are shed.
func (p *Pipeline) Close() {
	p.stop()
	for _, q := range p.queues {
		q.close()
	}
	p.spanning.close()
	p.running.Wait()
}

// Submit starts work on a request, and waits for the store only within the request's Patience. The pipeline
// keeps the request's text, so the caller must not change it.
func (p *Pipeline) Submit(request Request) {
	j := p.plan(request)
	var scratch [8]*queue
	var spanning []*item
	needed := scratch[:0]
	for i := range j.items {
		it := &j.items[i]
		if !it.needsStore() {
			continue
		}
		it.owner = fair.OwnerOf(it.task.Call.Request)
		partition := p.cfg.Engine.PartitionOf(it.task)
		if partition == len(p.queues) {
			spanning = append(spanning, it)
			continue
		}
		it.queue = p.queues[partition]
		if !slices.Contains(needed, it.queue) {
			needed = append(needed, it.queue)
		}
	}
	waitsIn := len(needed) + min(len(spanning), 1) // The items that span partitions count as one more queue.
	finished := waitsIn == 0
	j.unfinishedQueues.Store(int32(waitsIn))
	if len(spanning) > 0 && !p.spanning.start(spanning, p.run, func() { p.finish([]*job{j}) }) {
		finished = j.leaveQueue()
	}
	mayRunHere := waitsIn == 1 && p.endsInTime(j, &request)
	for _, q := range needed {
		switch queued, own := q.put(j, mayRunHere); {
		case !queued:
			finished = j.leaveQueue()
		case own != nil:
			p.runOwn(q, own)
		}
	}
	if finished {
		p.answer([]*job{j})
	}
}

// endsInTime says that a job is one check or group, whose round trip must end before its caller gives up. Such a caller
// can run the job itself, which is quicker than to wake a worker and then be woken by it.
func (p *Pipeline) endsInTime(j *job, request *Request) bool {
	return p.cfg.LongestRoundTrip > 0 && request.Patience > p.cfg.LongestRoundTrip &&
		(request.Kind == Check || request.Kind == Batch) && j.items[len(j.items)-1].part == 0
}

func (p *Pipeline) runOwn(q *queue, own *batch) {
	defer q.endOwnBatch()
	p.run(own)
	p.finish(own.jobs)
}

// ForgetRefusals makes every check go to the store again. It is for use after counters are reset.
func (p *Pipeline) ForgetRefusals() { p.refusals.invalidateAll() }

// work takes whatever is waiting, with no timer. A lone check therefore goes at once, and under
// load the checks that arrive during one round trip share the next.
func (p *Pipeline) work(q *queue) {
	var next batch
	var lastRun time.Duration
	for q.take(&next, lastRun) {
		p.finish(next.shedJobs)
		if len(next.tasks) > 0 {
			started := time.Now()
			p.run(&next)
			lastRun = time.Since(started)
			p.finish(next.jobs)
		}
		next.reset()
	}
}

func (p *Pipeline) run(b *batch) {
	call := p.refusals.beginStoreCall()
	p.cfg.Engine.Run(context.Background(), b.tasks)
	call.answered = p.cfg.Engine.Now()
	p.batchSize.Observe(float64(len(b.tasks)))
	for _, it := range b.items {
		p.refusals.learn(it, call)
	}
}

// finish takes the jobs out of one queue, and answers those that wait in no other.
func (p *Pipeline) finish(jobs []*job) {
	p.answer(slices.DeleteFunc(jobs, func(j *job) bool { return !j.leaveQueue() }))
}

// answers is the memory in which replies are made.
type answers struct {
	outcome Outcome
	text    []byte
}

var spareAnswers = sync.Pool{New: func() any { return new(answers) }}

// answer sends the replies back to back once all are ready, so that they can share one write to the network.
func (p *Pipeline) answer(jobs []*job) {
	if len(jobs) == 0 {
		return
	}
	a := spareAnswers.Get().(*answers)
	defer spareAnswers.Put(a)
	a.text, a.outcome.At = a.text[:0], p.cfg.Engine.Now()
	for _, j := range jobs {
		start := len(a.text)
		a.text = p.conclude(a.text, j, &a.outcome)
		j.reply = a.text[start:]
	}
	for _, j := range jobs {
		if j.deliver != nil {
			j.deliver(j.reply)
		} else {
			p.cfg.Reply(j.replyTo, j.reply)
		}
	}
	sent := time.Now()
	for _, j := range jobs {
		p.latency.Observe(sent.Sub(j.received).Seconds())
	}
}

func (p *Pipeline) runPeriodicTasks(ctx context.Context) {
	for retry.Sleep(ctx, time.Second) == nil {
		p.refusals.removeExpired()
		p.overdueMu.Lock()
		p.overdue.ReleaseAll()
		p.overdueMu.Unlock()
	}
}

func (p *Pipeline) registerMetrics() {
	with := promauto.With(p.cfg.Metrics)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "weir_queue_length", Help: "Checks waiting for the store."}, func() float64 {
		waiting := p.spanning.length()
		for _, q := range p.queues {
			waiting += q.length()
		}
		return float64(waiting)
	})
	p.latency = with.NewHistogram(prometheus.HistogramOpts{
		Name: "weir_request_duration_seconds", Help: "Time from a request's arrival to its reply.",
		Buckets: prometheus.ExponentialBuckets(0.000125, 2, 14),
	})
	p.batchSize = with.NewHistogram(prometheus.HistogramOpts{
		Name: "weir_store_batch_size", Help: "Checks that went to the store together.",
		Buckets: prometheus.ExponentialBuckets(1, 2, 11),
	})
}
