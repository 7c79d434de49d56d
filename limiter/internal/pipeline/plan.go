package pipeline

import (
	"encoding/json"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// broadcastIDLifetime is how long a broadcast can be sent again without a second charge.
	broadcastIDLifetime = time.Hour
	// maxBatchGates bounds the time and memory that one request can take. Once the checks of a batch
	// have this many gates between them, the rest of its checks are shed.
	maxBatchGates = 32_768
	// Overdue checks are shed, except for maxOverdue a second, of which one owner may have
	// maxOverdueForOne. That spares a quiet tenant whose checks are caught in another's flood.
	maxOverdue       = 4096
	maxOverdueForOne = 100
)

// Kind says what a request asks for.
type Kind uint8

// The kinds of request.
const (
	Check Kind = iota
	// Batch is a JSON array of checks, or a compact list of them.
	Batch
	Peek
	Settle
	Acquire
	Renew
	Release
	// Charge is a broadcast's check, whose id is kept for at least an hour.
	Charge
	// Void refunds a Charge and forgets its id.
	Void
	// Usage asks how much a caller has used.
	Usage
)

var operations = [...]store.Kind{
	Check: store.Check, Peek: store.Peek, Settle: store.Settle, Acquire: store.Acquire,
	Renew: store.Renew, Release: store.Release, Charge: store.Check, Void: store.Void,
}

// Request is one message from a caller.
type Request struct {
	Kind Kind
	// Text is the request's JSON, or its compact form.
	Text []byte
	// Group, if set, makes the checks of a Batch one group.
	Group *check.Group
	// ReplyTo is passed to [Config.Reply] with the reply.
	ReplyTo string
	// Overdue says that a Check or a Batch has already waited too long to be read.
	Overdue bool
	// Trace is passed to the observers. It is nil unless the request is traced.
	Trace *trace.Request
}

// job is a request on its way through the pipeline.
type job struct {
	replyTo  string
	received time.Time
	trace    *trace.Request
	isBatch  bool
	// compactReply says that the job is a batch whose reply is a compact list.
	compactReply bool
	// unfinishedQueues counts the queues that still hold some of the items.
	unfinishedQueues atomic.Int32
	items            []item
	// only holds the item of a request that is not a batch, which saves an allocation.
	only  [1]item
	reply []byte
	// usage is set for a question about usage, whose tasks are the items.
	usage *engine.UsageQuery
	// group is set for a batch that is charged all or none.
	group *engine.Group
}

// leaveQueue notes that one queue is done with the job, and says whether that was the last.
func (j *job) leaveQueue() bool { return j.unfinishedQueues.Add(-1) == 0 }

// item is one check or other operation of a job. It has either a task or an error.
type item struct {
	text []byte
	task *engine.Task
	err  error
	// queue is where the item waits. It is nil for an item that needs no store, or several partitions.
	queue *queue
	// overridesVersion is the version of the live changes under which the task was planned.
	overridesVersion uint64
	// age is how long ago the store gave a remembered refusal.
	age   time.Duration
	owner fair.Owner
	// remembered marks a refusal from the cache. Its task has already run, and other items share it.
	remembered bool
	// refusedBefore says that the store refused this very check a moment ago.
	refusedBefore bool
}

func (it *item) needsStore() bool { return it.err == nil && !it.remembered && it.task.NeedsStore() }

// weight is the space that a task takes in a queue or in the refusal cache. An ordinary check
// weighs 1, and one that meets many rules weighs as much as several.
func weight(task *engine.Task) int {
	const gatesPerCheck = 8
	return 1 + len(task.Gates)/gatesPerCheck
}

func (p *Pipeline) plan(request Request) *job {
	j := &job{replyTo: request.ReplyTo, received: time.Now(), trace: request.Trace}
	j.items = j.only[:]
	switch request.Kind {
	case Check:
		j.only[0] = p.planCheck(request.Text, request.Overdue, false)
	case Batch:
		compactReply := compact.Is(request.Text)
		items, err := p.planBatch(request, compactReply)
		if err != nil {
			j.only[0] = item{text: request.Text, err: err}
		} else {
			j.items, j.isBatch, j.compactReply = items, true, compactReply
			if request.Group != nil {
				j.group = p.join(items, *request.Group)
			}
		}
	case Usage:
		p.planUsage(j, request.Text)
	default:
		task, err := PlanTask(p.cfg.Engine, request.Kind, request.Text)
		j.only[0] = item{text: request.Text, task: task, err: err}
	}
	return j
}

// PlanTask parses and plans a request of any kind but Batch and Usage, without running it.
func PlanTask(e *engine.Engine, kind Kind, text []byte) (*engine.Task, error) {
	if kind == Settle {
		settlement, err := check.ParseSettlement(text)
		if err != nil {
			return nil, err
		}
		return e.PlanSettle(store.Settle, settlement)
	}
	request, err := check.Parse(text)
	if err != nil {
		return nil, err
	}
	if kind == Void {
		return e.PlanSettle(store.Void, check.Settlement{Reserved: request})
	}
	task, err := e.Plan(operations[kind], request)
	if err == nil && kind == Charge {
		task.KeepID(broadcastIDLifetime)
	}
	return task, err
}

func (p *Pipeline) planBatch(request Request, compactReply bool) ([]item, error) {
	checks, err := check.SplitAnyForm(request.Text)
	if err != nil {
		return nil, err
	}
	items := make([]item, len(checks))
	replyBytes, maxReplyBytes, gates := len("[]"), p.cfg.MaxReplyBytes(), 0
	for i, text := range checks {
		it := &items[i]
		if it.text = text; request.Group == nil {
			*it = p.planCheck(text, request.Overdue, gates >= maxBatchGates)
		} else { // A remembered refusal may not hold under the group's terms.
			p.planAfresh(it, request.Overdue, gates >= maxBatchGates)
		}
		if it.err != nil {
			replyBytes += len(rpc.EncodeError(it.err)) + len(",")
		} else {
			replyBytes += it.task.MaxReplyBytes()
			gates += len(it.task.Gates)
		}
		if compactReply { // No compact decision is longer than its JSON.
			replyBytes += compact.MaxPartOverhead
		}
		if int64(replyBytes) > maxReplyBytes {
			return nil, rpc.Errorf(subjects.TooLarge, "batch: its reply might not fit the max_payload of NATS; send at most %d of these checks at once", i)
		}
	}
	return items, nil
}

// planCheck looks in the refusal cache before it parses, since that is what makes a flood cheap.
func (p *Pipeline) planCheck(text []byte, overdue, mustShed bool) item {
	it := item{text: text, overridesVersion: p.cfg.Engine.Overrides.Version()}
	if known := p.refusals.find(text); known != nil && !mustShed {
		if age, holds := p.refusals.stillHolds(known, it.overridesVersion); holds {
			return item{text: text, task: known.task, remembered: true, age: age}
		}
		it.refusedBefore = true
	}
	p.planAfresh(&it, overdue, mustShed)
	return it
}

func (p *Pipeline) planAfresh(it *item, overdue, mustShed bool) {
	request, err := check.ParseAnyForm(it.text)
	switch {
	case err != nil:
		it.err = err
	case mustShed, overdue && !p.spareOverdue(request):
		it.task, it.err = p.cfg.Engine.PlanShed(request)
	default:
		it.task, it.err = p.cfg.Engine.Plan(store.Check, request)
	}
}

func (p *Pipeline) join(items []item, terms check.Group) *engine.Group {
	tasks := make([]*engine.Task, len(items))
	for i := range items {
		it := &items[i]
		if it.err == nil && it.task.Call.ID != "" {
			it.task, it.err = nil, rpc.BadRequest("id: a check in a group cannot have one")
		}
		if it.err == nil {
			tasks[i] = it.task
		}
	}
	return p.cfg.Engine.Join(tasks, terms)
}

func (p *Pipeline) spareOverdue(request *check.Request) bool {
	p.overdueMu.Lock()
	defer p.overdueMu.Unlock()
	return p.overdue.Take(fair.OwnerOf(request), 1)
}

// planUsage makes the job of a question about usage. It waits in the same queues as checks do, so that
// one tenant's questions cannot crowd out another's checks.
func (p *Pipeline) planUsage(j *job, text []byte) {
	identity, err := check.ParseIdentity(text)
	if err == nil {
		j.usage, err = p.cfg.Engine.PlanUsage(identity)
	}
	if err != nil {
		j.only[0] = item{text: text, err: err}
		return
	}
	j.items = []item{{text: text, task: j.usage.Counters}, {text: text, task: j.usage.Leases}}
}

// usageReply answers a question about usage. The observers are not told, since nothing was decided.
func (p *Pipeline) usageReply(j *job) []byte {
	usage, err := j.usage.Reply()
	if err != nil {
		return rpc.EncodeError(err)
	}
	reply, _ := json.Marshal(usage) // Plain fields always encode.
	if int64(len(reply)) > p.cfg.MaxReplyBytes() {
		return rpc.EncodeError(rpc.Errorf(subjects.TooLarge, "the usage of %d rules does not fit the max_payload of NATS", len(usage.Usage)))
	}
	return reply
}
