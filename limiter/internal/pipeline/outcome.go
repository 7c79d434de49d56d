package pipeline

import (
	"encoding/json"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// Observer is told the outcome of every request but a question about usage, and of every check in a
// batch, just before the reply is sent.
type Observer interface {
	// Observe is called from several goroutines at once, and the reply waits for it, so it must not
	// block. It must not change the outcome, nor keep it or its task, gates or check, since their
	// memory is used again. A string of the check keeps the whole request in memory, so clone any
	// that is to be kept.
	Observe(outcome *Outcome)
}

// Outcome is what became of one check, settlement, void or operation on a lease.
type Outcome struct {
	// Text is what the caller sent. For a check in a batch it is that check's alone, and may be compact.
	Text []byte
	// Task holds the kind of operation, the parsed check and its gates. It is nil if the request
	// could not be read or planned. What a settlement or a void changed is in [engine.Task.Corrections].
	Task *engine.Task
	// Err is the error that the caller was sent, if any.
	Err error
	// Decision is the answer to a check, a peek or an acquire, and is nil for anything else. It tells
	// of duplicates, bypasses, shedding and degraded answers too. It has no Headers.
	Decision *subjects.Decision
	// Remembered says that the refusal was answered from memory, without asking the store.
	Remembered bool
	// Age is how long ago the store gave such a refusal. The waits in the usage of its task are that much too long.
	Age time.Duration
	// At is the engine's time at which the reply is made. It is read once for all that are answered together.
	At time.Time
	// Trace is that of the request, or nil. Index is the check's place in a batch, and otherwise 0.
	Trace *trace.Request
	Index int

	// decision is what Decision points to, so that telling observers allocates nothing.
	decision subjects.Decision
	// part is room for the reply to one item of a compact batch.
	part []byte
}

// IsAttempt says whether the outcome is the decision on a check or an acquire. Those are the
// requests that ask to be admitted; a peek only asks what would happen, and so does a refused trial.
// A refused retry is not one either: the refusal before it has been counted.
func (o *Outcome) IsAttempt() bool {
	return o.Decision != nil && o.Task.Kind != store.Peek && !o.Task.IsTrial() && (o.Decision.Allowed || !o.Task.Call.Retry)
}

// Continues says whether an attempt is a further step or a new turn of a call that had been admitted already.
func (o *Outcome) Continues() bool {
	stage := o.Task.Call.Stage
	return o.Decision.Allowed && (stage == subjects.Step || stage == subjects.NewTurn)
}

// Charged says whether the request was admitted for the first time, and so was charged to each of
// its gates whose usage is Allowed.
func (o *Outcome) Charged() bool { return o.IsAttempt() && o.Decision.Allowed && !o.Decision.Duplicate }

// conclude tells the observers about each of a job's items, and appends the job's reply to text.
func (p *Pipeline) conclude(text []byte, j *job, outcome *Outcome) []byte {
	if j.usage != nil {
		return append(text, p.usageReply(j)...)
	}
	outcome.Trace = j.trace
	if !j.isBatch {
		return p.concludeItem(text, &j.items[0], outcome, false)
	}
	for _, group := range j.groups {
		group.Conclude()
	}
	if j.compactReply {
		text = compact.StartList(text)
		for i := range j.items {
			outcome.part = p.concludeItem(outcome.part[:0], &j.items[i], outcome, true)
			text = compact.AppendPart(text, outcome.part)
		}
		return text
	}
	text = append(text, '[')
	for i := range j.items {
		if i > 0 {
			text = append(text, ',')
		}
		text = p.concludeItem(text, &j.items[i], outcome, false)
	}
	return append(text, ']')
}

// concludeItem tells the observers about an item, and appends its reply to text.
func (p *Pipeline) concludeItem(text []byte, it *item, outcome *Outcome, mayBeCompact bool) []byte {
	outcome.Text, outcome.Task, outcome.Err, outcome.Index = it.text, it.task, it.err, it.part
	outcome.Decision, outcome.Remembered, outcome.Age = nil, it.remembered, it.age
	if it.err == nil {
		switch it.task.Kind {
		case store.Settle, store.Void:
			text, outcome.Err = appendSettled(text, it.task, mayBeCompact)
		case store.Renew, store.Release:
			text, outcome.Err = appendHeld(text, it.task)
		default:
			quota := it.task.Decide(&outcome.decision, it.age)
			outcome.Decision = &outcome.decision
			text = appendDecision(text, it, outcome.Decision, quota, mayBeCompact)
		}
	}
	for _, observer := range p.cfg.Observers {
		observer.Observe(outcome)
	}
	if outcome.Err != nil {
		return append(text, rpc.EncodeError(outcome.Err)...)
	}
	if outcome.Decision == nil || outcome.Decision.Allowed { // A refusal's task may live on in the refusal cache.
		it.task.Call.Recycle()
		it.task.Recycle()
		it.task = nil
	}
	return text
}

func appendDecision(text []byte, it *item, decision *subjects.Decision, quota advice.Quota, mayBeCompact bool) []byte {
	now := it.task.DecidedAt().Add(it.age)
	if mayBeCompact {
		headers := compact.HeaderFacts{Wanted: it.task.Call.Headers, Unit: quota.Unit, Window: quota.Window, Now: now.Unix()}
		if text, ok := compact.AppendDecision(text, decision, headers); ok {
			return text
		}
	}
	if it.task.Call.Headers {
		decision.Headers = advice.Headers(decision, quota, now)
	}
	text, decision.Headers = decision.AppendJSON(text), nil
	return text
}

func appendSettled(text []byte, task *engine.Task, mayBeCompact bool) ([]byte, error) {
	settled, err := task.Settled()
	if err == nil && mayBeCompact {
		return compact.AppendSettled(text, settled), nil
	}
	return appendJSON(text, settled, err)
}

func appendHeld(text []byte, task *engine.Task) ([]byte, error) {
	held, err := task.Held()
	return appendJSON(text, held, err)
}

func appendJSON[T subjects.Settled | subjects.Held](text []byte, reply T, err error) ([]byte, error) {
	if err != nil {
		return text, err
	}
	encoded, err := json.Marshal(reply)
	return append(text, encoded...), err
}
