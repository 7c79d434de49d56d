package service

import (
	"encoding/json"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// broadcastKeep is how long a broadcast can be sent again without a second charge.
const broadcastKeep = time.Hour

// job is one NATS request.
type job struct {
	msg      *nats.Msg
	received time.Time
	batch    bool
	items    []item
	// only backs items for a request that is no batch.
	only  [1]item
	reply []byte
}

// item is one check of a job. It has a task or an error.
type item struct {
	text []byte
	task *engine.Task
	err  error
	// version is that of the live changes when the task was planned.
	version uint64
	// recalled marks a known refusal, whose task ran age ago and is shared with other items.
	recalled bool
	age      time.Duration
	// refusedBefore says that the store refused this very check a moment ago.
	refusedBefore bool
}

func (i *item) waiting() bool { return i.err == nil && !i.recalled && i.task.NeedsStore() }

func (j *job) appendWaiting(tasks []*engine.Task) []*engine.Task {
	for i := range j.items {
		if j.items[i].waiting() {
			tasks = append(tasks, j.items[i].task)
		}
	}
	return tasks
}

func (j *job) shed() {
	for _, task := range j.appendWaiting(nil) {
		task.Shed()
	}
}

func (s *service) requestHandlers() map[string]nats.MsgHandler {
	planned := func(kind store.Kind) nats.MsgHandler {
		return s.single(func(text []byte) item { return s.plan(kind, text) })
	}
	return map[string]nats.MsgHandler{
		subjects.CheckSubject:        s.single(func(text []byte) item { return s.planCheck(text, s.unreadChecks.next()) }),
		subjects.BatchSubject:        s.batch,
		subjects.SettleSubject:       s.single(s.planSettle),
		subjects.PeekSubject:         planned(store.Peek),
		subjects.LeaseAcquireSubject: planned(store.Acquire),
		subjects.LeaseRenewSubject:   planned(store.Renew),
		subjects.LeaseReleaseSubject: planned(store.Release),
		rpc.ChargeSubject:            s.single(s.planCharge),
		rpc.VoidSubject:              s.single(s.planVoid),
	}
}

func (s *service) single(plan func([]byte) item) nats.MsgHandler {
	return func(msg *nats.Msg) {
		j := &job{msg: msg, received: time.Now()}
		j.only[0] = plan(msg.Data)
		j.items = j.only[:]
		s.submit(j)
	}
}

func (s *service) batch(msg *nats.Msg) {
	j := &job{msg: msg, received: time.Now(), batch: true}
	overdue := s.unreadBatches.next()
	checks, err := check.SplitBatch(msg.Data)
	j.items = make([]item, len(checks))
	replyBytes := len("[]")
	for i := 0; err == nil && i < len(checks); i++ {
		if j.items[i] = s.planCheck(checks[i], overdue); j.items[i].err != nil {
			replyBytes += len(rpc.EncodeError(j.items[i].err)) + len(",")
		} else {
			replyBytes += j.items[i].task.MaxReplyBytes()
		}
		if int64(replyBytes) > s.NATS.MaxPayload() {
			err = rpc.Errorf(subjects.TooLarge, "batch: its reply might not fit the max_payload of NATS; send at most %d of these checks at once", i)
		}
	}
	if err != nil {
		j.batch, j.items = false, []item{{err: err}}
	}
	s.submit(j)
}

func (s *service) plan(kind store.Kind, text []byte) item {
	it := item{text: text, version: s.Overrides.Version()}
	request, err := check.Parse(text)
	if it.err = err; err == nil {
		it.task, it.err = s.Engine.Plan(kind, request)
	}
	return it
}

func (s *service) planCheck(text []byte, overdue bool) item {
	known := s.refusals.find(text)
	if age, stands := s.refusals.stands(known, s.Engine, s.Overrides.Version()); stands {
		return item{task: known.task, recalled: true, age: age}
	}
	if overdue {
		return s.planShed(text)
	}
	it := s.plan(store.Check, text)
	it.refusedBefore = known != nil
	return it
}

func (s *service) planShed(text []byte) (it item) {
	request, err := check.Parse(text)
	if it.err = err; err == nil {
		it.task, it.err = s.Engine.PlanShed(request)
	}
	return it
}

func (s *service) planCharge(text []byte) item {
	it := s.plan(store.Check, text)
	if it.err == nil {
		it.task.KeepID(broadcastKeep)
	}
	return it
}

func (s *service) planSettle(text []byte) (it item) {
	settlement, err := check.ParseSettlement(text)
	if it.err = err; err == nil {
		it.task, it.err = s.Engine.PlanSettle(store.Settle, settlement)
	}
	return it
}

func (s *service) planVoid(text []byte) (it item) {
	request, err := check.Parse(text)
	if it.err = err; err == nil {
		it.task, it.err = s.Engine.PlanSettle(store.Void, check.Settlement{Reserved: request})
	}
	return it
}

// submit queues a job, or answers it at once if it needs no store or there is no room.
func (s *service) submit(j *job) {
	for i := range j.items {
		if j.items[i].waiting() {
			if s.queue.put(j) {
				return
			}
			j.shed()
			break
		}
	}
	s.compose(j)
	s.send(j)
}

func (s *service) compose(j *job) {
	if !j.batch {
		j.reply = s.conclude(j, &j.items[0])
		return
	}
	const typicalDecision = 160
	j.reply = append(make([]byte, 0, typicalDecision*len(j.items)+2), '[')
	for i := range j.items {
		if i > 0 {
			j.reply = append(j.reply, ',')
		}
		j.reply = append(j.reply, s.conclude(j, &j.items[i])...)
	}
	j.reply = append(j.reply, ']')
}

func (s *service) send(j *job) {
	if j.msg.Reply != "" {
		if err := s.NATS.Publish(j.msg.Reply, j.reply); err != nil {
			s.sampled.Warn("cannot reply", zap.Error(err))
		}
	}
	s.metrics.latency.Observe(time.Since(j.received).Seconds())
}

// conclude reports an item's outcome and returns its reply.
func (s *service) conclude(j *job, it *item) []byte {
	var reply []byte
	err := it.err
	if err == nil {
		switch task := it.task; task.Kind {
		case store.Settle, store.Void:
			s.afterSettling(j.msg, task)
			reply, err = encode(task.Settled())
		case store.Renew, store.Release:
			reply, err = encode(task.Held())
		default:
			decision := task.Decision(it.age)
			if task.Kind != store.Peek {
				s.report(task, &decision)
			}
			reply, err = decision.MarshalJSON()
		}
	}
	if err != nil {
		s.metrics.countError(err)
		return rpc.EncodeError(err)
	}
	return reply
}

func encode[T subjects.Settled | subjects.Held](reply T, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return json.Marshal(reply)
}
