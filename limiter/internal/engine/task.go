package engine

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// Task is one request on its way to an answer. It is planned, then run if it needs a store, and then
// asked for its answer.
type Task struct {
	// Kind is what the caller asked for. The store may be asked for less, such as only to look.
	Kind store.Kind
	policy.Resolution
	// Policy is the policy that the task was planned under.
	Policy *policy.Policy
	// Degraded says that the task was decided without the store.
	Degraded bool
	// Doubts is set if the store may have carried out a degraded task all the same.
	Doubts []*store.Doubt

	planned time.Time
	// refusal is a reason to refuse that does not depend on any counter, such as an operator's block
	// or overload. refusedBy is the rule behind it, if there is one.
	refusal      subjects.Reason
	refusedBy    *policy.Rule
	blockedUntil time.Time
	// action is what the rules behind that refusal ask for.
	action string

	// op is what the store is asked. Its gates are those of the Resolution, in the same order.
	op     store.Op
	result store.Result
	// open holds, for an opening, the state of the open reservations under each budget.
	open []store.Usage
	// turn is the id by which the check can give its turn back. It is empty unless a rule has a wait.
	turn string
	// group is nil unless the task is charged together with others.
	group *Group
	// storeless and unsentGates are empty unless the task was decided without the store.
	storeless   []storelessUse
	unsentGates []store.Gate
	// denied says that the store failed for lack of a permission.
	denied bool
	// cooldowns holds the end of each cooldown that the task meets, and adaptations each limit that was
	// adapted. Both are nil for nearly every task.
	cooldowns   map[*policy.Rule]time.Time
	adaptations map[*policy.Rule]Adaptation
}

var spareTasks = sync.Pool{New: func() any { return new(Task) }}

// Recycle lets a later task use this one's memory, so nothing may refer to the task or its gates
// afterwards. A task that is not recycled is collected as usual.
func (t *Task) Recycle() {
	// The pipeline bounds memory by the gates that a task has, so it must not hold room for many more.
	const maxSpareGates = 8
	gates, storeGates, usage := t.Gates[:0], t.op.Gates[:0], t.result.Usage[:0]
	*t = Task{}
	if max(cap(gates), cap(storeGates), cap(usage)) <= maxSpareGates {
		t.Gates, t.op.Gates, t.op.SpareUsage = gates, storeGates, usage
	}
	spareTasks.Put(t)
}

func badRequest(message string) error {
	return &subjects.Error{Code: subjects.BadRequest, Message: message}
}

// Plan resolves a check, a peek or an operation on a lease. Its error is a [*subjects.Error].
func (e *Engine) Plan(kind store.Kind, request *check.Request) (*Task, error) {
	switch {
	case kind.OnLeases() && request.ID == "":
		return nil, badRequest("id: is required for a lease")
	case kind.OnLeases() && request.Cost != 1:
		return nil, badRequest("cost: a lease always counts as 1")
	}
	t, err := e.resolve(kind, request, policy.Purpose{Lease: kind.OnLeases()})
	if err != nil || kind == store.Release { // Anyone may give a lease up, even a caller who is blocked.
		return t, err
	}
	if e.RefusesKey(t.Policy, request, t.planned) {
		t.refusal = subjects.InvalidKey
	} else if until, blocked := e.Overrides.Blocked(request, t.planned); blocked {
		t.refusal, t.blockedUntil = subjects.Blocked, until
	} else if at := slices.IndexFunc(t.Unmet, enforced); at >= 0 {
		t.refusal, t.refusedBy = subjects.Forbidden, t.Unmet[at]
		for _, rule := range t.Unmet {
			if enforced(rule) {
				t.action = cmp.Or(t.action, rule.Action)
			}
		}
	} else if at := slices.IndexFunc(t.Gates, notInPlan); at >= 0 {
		t.refusal, t.refusedBy = subjects.NotInPlan, t.Gates[at].Rule
	}
	t.applyStage()
	switch {
	case t.refusal != "" && kind == store.Renew:
		t.op.Kind = store.Release // A holder who is now refused loses the lease.
	case t.refusal != "":
		t.Bypass, t.Gates, t.op.Gates = nil, nil, nil
	case kind == store.Check && slices.ContainsFunc(t.op.Gates, refusesForever):
		t.op.Kind = store.Peek // A check that can never be admitted must not start a block.
	}
	e.findCooldowns(t)
	return t, nil
}

// PlanShed refuses a check as overloaded without looking at the rules, which costs far less than planning
// it. A check that has a bypass, such as a health check, is still admitted.
func (e *Engine) PlanShed(request *check.Request) (*Task, error) {
	t := &Task{Kind: store.Check, Policy: e.Policy(), planned: e.Now()}
	e.Identify(t.Policy, request)
	var err error
	if t.Resolution, err = t.Policy.ResolveBypass(request, e.Overrides, t.planned); err != nil || t.Bypass != nil {
		return e.Plan(store.Check, request)
	}
	if t.Shed(); e.RefusesKey(t.Policy, request, t.planned) {
		t.refusal = subjects.InvalidKey
	}
	return t, nil
}

func enforced(rule *policy.Rule) bool { return !rule.Shadow }

func notInPlan(gate policy.Gate) bool { return gate.Limit.NotInPlan && enforced(gate.Rule) }

func refusesForever(gate store.Gate) bool { return !gate.Shadow && gate.NeverFits() }

// PlanSettle resolves a settlement, or a void if the kind says so. Its error is a [*subjects.Error].
func (e *Engine) PlanSettle(kind store.Kind, s check.Settlement) (*Task, error) {
	if s.Reserved.ID == "" {
		return nil, badRequest("check.id: is required to settle")
	}
	// The id of a turn, unlike any other, does not vouch that the check is the one that was charged.
	keepsCost := kind == store.Settle && len(s.Given) > 0 && s.Real.Cost == s.Reserved.Cost && !strings.HasPrefix(s.Reserved.ID, turnPrefix)
	sent := *s.Reserved
	t, err := e.planSettle(kind, s, keepsCost)
	if keepsCost && err == nil && !t.NeedsStore() {
		*s.Reserved = sent // The receipt must be found and closed all the same, which takes a gate.
		return e.planSettle(kind, s, false)
	}
	return t, err
}

func (e *Engine) planSettle(kind store.Kind, s check.Settlement, keepsCost bool) (*Task, error) {
	t, err := e.resolve(kind, s.Reserved, policy.Purpose{Settlement: true, KeepsCost: keepsCost})
	if err != nil {
		return nil, err
	}
	kept := 0
	for i, gate := range t.Gates {
		amount, known := int64(0), true
		if kind == store.Settle {
			amount, known = t.Call.SettledAmount(gate.Rule, s)
		}
		if known { // Otherwise the charge stays as it is.
			t.Gates[kept], t.op.Gates[kept] = gate, t.op.Gates[i]
			t.op.Gates[kept].Amount = amount
			kept++
		}
	}
	t.Gates, t.op.Gates = t.Gates[:kept], t.op.Gates[:kept]
	t.applyStage()
	return t, nil
}

func (e *Engine) resolve(kind store.Kind, request *check.Request, purpose policy.Purpose) (*Task, error) {
	t := spareTasks.Get().(*Task)
	t.Kind, t.Policy, t.planned = kind, e.Policy(), e.Now()
	var digest [sha256.Size]byte
	if request.ID != "" { // It is that of the check as it was sent, which a key that is registered later does not change.
		digest = request.Digest()
	}
	e.Identify(t.Policy, request)
	var err error
	if t.Resolution, err = t.Policy.ResolveInto(t.Gates, request, purpose, e.Overrides, t.planned); err != nil {
		return nil, err
	}
	e.prepareOp(t)
	e.adaptLimits(t)
	if request.ID != "" {
		// The store's id is a digest of the whole check, so an id cannot be reused for a different check.
		t.op.ID, t.op.KeepMS = base64.RawURLEncoding.EncodeToString(digest[:18]), t.Policy.IDs.Keep.Milliseconds()
		if len(request.Units) > 0 {
			t.op.KeepMS, t.op.Reserves = t.Policy.IDs.KeepWithUnits.Milliseconds(), true
		}
	}
	t.prepareTurn()
	return t, nil
}

// prepareOp turns the task's gates into the operation that the store is asked.
func (e *Engine) prepareOp(t *Task) {
	tenant := t.Call.Tenant
	t.result = store.Result{OK: true, Now: t.planned.UnixMilli()}
	t.op = store.Op{
		Kind: t.Kind, Tenant: tenant, ReceiptTenant: tenant,
		Gates: slices.Grow(t.op.Gates[:0], len(t.Gates)), SpareUsage: t.op.SpareUsage,
	}
	for i := range t.Gates {
		t.op.Gates = append(t.op.Gates, store.Gate{})
		e.fillStoreGate(&t.op.Gates[i], t.Policy, &t.Gates[i], tenant, t.planned)
		if rule := t.Gates[i].Rule; rule.Meter && t.Kind != store.Peek {
			t.op.Gates[i].Bill = billOf(rule, t.Call)
		}
	}
}

// KeepID makes the check's receipt last at least as long as given.
func (t *Task) KeepID(atLeast time.Duration) { t.op.KeepMS = max(t.op.KeepMS, atLeast.Milliseconds()) }

// NeedsStore says whether the task has to be run before it has an answer.
func (t *Task) NeedsStore() bool { return len(t.op.Gates) > 0 }

// Shed refuses the task as overloaded.
func (t *Task) Shed() {
	t.refusal, t.refusedBy, t.Gates, t.op.Gates = subjects.Overloaded, nil, nil, nil
	t.result = store.Result{Now: t.planned.UnixMilli()}
}

func (t *Task) isSettlement() bool { return t.Kind == store.Settle || t.Kind == store.Void }

// keepLocalGates prepares the task to be decided without the store. It refuses the task if a rule fails
// closed or could never admit it. Otherwise it keeps only the gates whose rules fail local, and those
// in a cooldown, which needs no store.
func (t *Task) keepLocalGates() {
	if t.op.Kind == store.Check || t.op.Kind == store.Peek || t.op.Kind == store.Acquire {
		for i, gate := range t.Gates {
			switch closed := gate.Rule.OnStoreFailure == policy.FailClosed && !t.op.Gates[i].Shadow; {
			case closed && t.refusal == "":
				t.refusal, t.refusedBy = subjects.StoreUnavailable, gate.Rule
			case refusesForever(t.op.Gates[i]):
				t.refusal, t.refusedBy = subjects.OverCapacity, gate.Rule
			case !closed:
				continue
			}
			t.action = cmp.Or(t.action, gate.Rule.Action)
		}
	}
	t.noteMeteredGates()
	kept := 0
	for i, gate := range t.Gates {
		if (t.countsLocally(gate.Rule) || t.refusesByCooldown(gate.Rule)) && t.refusal == "" {
			t.Gates[kept], t.op.Gates[kept] = gate, t.op.Gates[i]
			kept++
		}
	}
	t.Gates, t.op.Gates = t.Gates[:kept], t.op.Gates[:kept]
}

// countsLocally says whether a rule counts in memory while the store fails. A missing permission lasts until
// someone notices, so it does not switch off even a rule that fails open.
func (t *Task) countsLocally(rule *policy.Rule) bool {
	return rule.OnStoreFailure == policy.FailLocal || (t.denied && rule.OnStoreFailure != policy.FailClosed)
}

// MayBeChargedElsewhere says that a settlement or a void found no receipt in the shared store. Its check
// may have been admitted during an outage, and charged to another replica's local counters.
func (t *Task) MayBeChargedElsewhere() bool {
	return t.isSettlement() && (t.NeedsStore() || len(t.storeless) > 0) && (t.Degraded || !t.result.OK)
}

// ChangedCharges says that the task settled or voided a check, and so may have refunded its counters.
func (t *Task) ChangedCharges() bool { return t.isSettlement() && len(t.result.Charges) > 0 }

// Correction is what a settlement or a void changed in one gate.
type Correction struct {
	Gate *policy.Gate
	// Reserved is what the check was charged, and Real is what it is charged now.
	Reserved, Real int64
	// ChargedAt is when the check was charged or, in a leaky bucket, when its slot came. It is the
	// zero time if Reserved is 0.
	ChargedAt time.Time
	// Used is what the gate's counter holds after the correction.
	Used int64
}

// Corrections lists what a settlement or a void changed. It is empty for any other task, and for a
// settlement that is a repeat or whose check is unknown. A degraded one lists only local counters.
func (t *Task) Corrections() []Correction {
	if !t.ChangedCharges() {
		return nil
	}
	var corrections []Correction
	charges := store.ChargesByTag(t.result.Charges)
	for i := range t.op.Gates {
		gate := &t.op.Gates[i]
		charge, found := charges[gate.Tag()]
		if !found || charge.Amount == gate.Amount {
			continue
		}
		correction := Correction{Gate: &t.Gates[i], Reserved: charge.Amount, Real: gate.Amount, Used: t.result.Usage[i].Used}
		if charge.Amount > 0 {
			correction.ChargedAt = time.UnixMilli(charge.At)
		}
		corrections = append(corrections, correction)
	}
	return corrections
}

// Receipt returns the name under which the store remembers the task's check, and for how many
// milliseconds. A settlement has the same name as its check. It is empty if the check has no id.
func (t *Task) Receipt() (name string, keepMS int64) { return t.op.ID, t.op.KeepMS }

// DecidedAt is when the task was decided, to the millisecond and by the clock of the store that did so.
func (t *Task) DecidedAt() time.Time { return time.UnixMilli(t.result.Now) }

// WindowEnd returns the end of the gate's window that holds a moment. An algorithm without fixed
// windows is given windows of its length that follow the clock.
func (t *Task) WindowEnd(gate int, at time.Time) time.Time {
	_, end := t.op.Gates[gate].WindowAt(at.UnixMilli())
	return time.UnixMilli(end)
}
