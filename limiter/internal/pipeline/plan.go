package pipeline

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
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
	// Batch is a JSON array of checks, or a compact list of checks and groups.
	Batch
	Peek
	// Settle is one settlement, or an array or a compact list of them.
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
	// ReplyTo is passed to [Config.Reply] with the reply.
	ReplyTo string
	// Reply, if set, takes the place of [Config.Reply] for a caller in this process. That reply may have any size.
	Reply func(reply []byte)
	// Patience is how long a caller in this process will wait for that reply.
	Patience time.Duration
	// Overdue says that a Check or a Batch has already waited too long to be read.
	Overdue bool
	// Trace is passed to the observers. It is nil unless the request is traced.
	Trace *trace.Request
}

// job is a request on its way through the pipeline.
type job struct {
	replyTo  string
	deliver  func([]byte)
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
	// groups are the sets of items that are charged all or none.
	groups []*engine.Group
}

// leaveQueue notes that one queue is done with the job, and says whether that was the last.
func (j *job) leaveQueue() bool { return j.unfinishedQueues.Add(-1) == 0 }

// item is one check or other operation of a job. It has either a task or an error.
type item struct {
	text []byte
	// part is the item's place in its batch. The members of a group share one.
	part int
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
	j := &job{replyTo: request.ReplyTo, deliver: request.Reply, received: time.Now(), trace: request.Trace}
	j.items = j.only[:]
	switch kind := request.Kind; {
	case kind == Check:
		j.only[0] = p.planCheck(request.Text, request.Overdue, false)
	case kind == Batch, kind == Settle && isList(request.Text):
		if err := p.planBatch(j, request); err != nil {
			j.items, j.groups, j.only[0] = j.only[:], nil, item{text: request.Text, err: err}
		} else {
			j.isBatch, j.compactReply = true, compact.Is(request.Text)
		}
	case kind == Usage:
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
		settlement, err := check.ParseSettlementInAnyForm(text)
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

func isList(text []byte) bool {
	return compact.Is(text) || bytes.HasPrefix(bytes.TrimSpace(text), []byte("["))
}

// planBatch gives the job an item for each check or settlement of the request.
func (p *Pipeline) planBatch(j *job, request Request) error {
	parts, err := check.SplitAnyForm(request.Text)
	if err != nil {
		return err
	}
	j.items = slices.Grow(j.only[:0], len(parts))
	replyBytes, maxReplyBytes, gates := len("[]"), p.maxReplyBytes(j), 0
	for index, text := range parts {
		first, mustShed := len(j.items), gates >= maxBatchGates
		switch {
		case request.Kind == Settle:
			j.items = append(j.items, p.planSettlement(text, mustShed))
		case compact.IsGroup(text):
			room := subjects.MaxBatch - first - (len(parts) - index - 1)
			if err := p.planGroup(j, text, room, request.Overdue, maxBatchGates-gates); err != nil {
				return err
			}
		default:
			j.items = append(j.items, p.planCheck(text, request.Overdue, mustShed))
		}
		for i := first; i < len(j.items); i++ {
			it := &j.items[i]
			if it.part = index; it.err == nil {
				gates += len(it.task.Gates)
			}
			if replyBytes += it.maxReplyBytes(); int64(replyBytes) > maxReplyBytes {
				return rpc.Errorf(subjects.TooLarge, "batch: its reply might not fit the max_payload of NATS; send at most %d of these checks at once", i)
			}
		}
	}
	return nil
}

func (p *Pipeline) maxReplyBytes(j *job) int64 {
	if j.deliver != nil {
		return math.MaxInt64
	}
	return p.cfg.MaxReplyBytes()
}

// maxReplyBytes is more than the item adds to its batch's reply. No compact reply is longer than its JSON.
func (it *item) maxReplyBytes() int {
	if it.err != nil {
		return compact.MaxPartOverhead + len(rpc.EncodeError(it.err))
	}
	return compact.MaxPartOverhead + it.task.MaxReplyBytes()
}

func (p *Pipeline) planSettlement(text []byte, mustShed bool) item {
	if mustShed {
		return item{text: text, err: engine.ErrOverloaded}
	}
	task, err := PlanTask(p.cfg.Engine, Settle, text)
	return item{text: text, task: task, err: err}
}

// planGroup gives the job an item for each check of a group. Once they have spareGates, the rest are shed.
func (p *Pipeline) planGroup(j *job, text []byte, room int, overdue bool, spareGates int) error {
	terms, checks, err := check.SplitGroup(text, room)
	if err != nil {
		return err
	}
	if len(checks) == 1 && terms == (check.Group{}) { // This is any other check, and its refusal can be remembered.
		j.items = append(j.items, p.planCheck(checks[0], overdue, spareGates <= 0))
		return nil
	}
	j.items = slices.Grow(j.items, len(checks))
	tasks := make([]*engine.Task, len(checks))
	for i, text := range checks {
		it := item{text: text}
		if p.planAfresh(&it, overdue, spareGates <= 0); it.err == nil && it.task.Call.ID != "" {
			it.task, it.err = nil, rpc.BadRequest("id: a check in a group cannot have one")
		}
		if it.err == nil {
			tasks[i], spareGates = it.task, spareGates-len(it.task.Gates)
		}
		j.items = append(j.items, it)
	}
	j.groups = append(j.groups, p.cfg.Engine.Join(tasks, terms))
	return nil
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
	if int64(len(reply)) > p.maxReplyBytes(j) {
		return rpc.EncodeError(rpc.Errorf(subjects.TooLarge, "the usage of %d rules does not fit the max_payload of NATS", len(usage.Usage)))
	}
	return reply
}
