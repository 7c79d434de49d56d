package engine

import (
	"cmp"
	"encoding/base64"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// Task is one request on its way to an answer.
type Task struct {
	Kind store.Kind
	policy.Resolution
	// Policy is the policy that the task was planned under.
	Policy *policy.Policy
	// Degraded says that the task was decided without the store.
	Degraded bool

	planned time.Time
	// refusal is a reason to refuse that no counter has a say in.
	refusal      subjects.Reason
	refusedBy    *policy.Rule
	blockedUntil time.Time
	// action is what the rules behind that refusal ask for.
	action string

	// op has a gate for each of the resolution's.
	op     store.Op
	result store.Result
}

var algorithms = map[policy.Algorithm]store.Algorithm{
	policy.FixedWindow: store.FixedWindow, policy.SlidingWindow: store.SlidingWindow, policy.SlidingLog: store.SlidingLog,
	policy.TokenBucket: store.TokenBucket, policy.LeakyBucket: store.LeakyBucket, policy.Concurrency: store.Leases,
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
	t, err := e.resolve(kind, request)
	if err != nil || kind == store.Release {
		return t, err
	}
	if until, blocked := e.Overrides.Blocked(request, t.planned); blocked {
		t.refusal, t.blockedUntil = subjects.Blocked, until
	} else if at := slices.IndexFunc(t.Unmet, enforced); at >= 0 {
		t.refusal, t.refusedBy = subjects.Forbidden, t.Unmet[at]
		for _, rule := range t.Unmet {
			if enforced(rule) {
				t.action = cmp.Or(t.action, rule.Action)
			}
		}
	}
	switch {
	case t.refusal != "" && kind == store.Renew:
		t.op.Kind = store.Release
	case t.refusal != "":
		t.Bypass, t.Gates, t.op.Gates = nil, nil, nil
	case kind == store.Check && slices.ContainsFunc(t.op.Gates, hopeless):
		t.op.Kind = store.Peek // What can never fit starts no block.
	}
	return t, nil
}

// PlanShed refuses a check as overloaded, at a fraction of the cost of planning it. A bypass still holds.
func (e *Engine) PlanShed(request *check.Request) (*Task, error) {
	t := &Task{Kind: store.Check, Policy: e.Policy(), planned: e.Now()}
	var err error
	if t.Resolution, err = t.Policy.Screen(request, e.Overrides, t.planned); err != nil || t.Bypass != nil {
		return e.Plan(store.Check, request)
	}
	t.Shed()
	return t, nil
}

func enforced(rule *policy.Rule) bool { return !rule.Shadow }

func hopeless(gate store.Gate) bool { return !gate.Shadow && gate.NeverFits() }

// PlanSettle resolves a settlement, or a void if the kind says so. Its error is a [*subjects.Error].
func (e *Engine) PlanSettle(kind store.Kind, s check.Settlement) (*Task, error) {
	if s.Reserved.ID == "" {
		return nil, badRequest("check.id: is required to settle")
	}
	t, err := e.resolve(kind, s.Reserved)
	if err != nil {
		return nil, err
	}
	for i, gate := range t.Gates {
		if t.op.Gates[i].Amount = 0; kind == store.Settle {
			t.op.Gates[i].Amount, _ = gate.Rule.Amount(s.Real)
		}
	}
	return t, nil
}

func (e *Engine) resolve(kind store.Kind, request *check.Request) (*Task, error) {
	t := &Task{Kind: kind, Policy: e.Policy(), planned: e.Now()}
	var err error
	if t.Resolution, err = t.Policy.Resolve(request, kind.OnLeases(), e.Overrides, t.planned); err != nil {
		return nil, err
	}
	t.result = store.Result{OK: true, Now: t.planned.UnixMilli()}
	t.op = store.Op{Kind: kind, Gates: make([]store.Gate, len(t.Gates))}
	for i := range t.Gates {
		gate := &t.Gates[i]
		t.op.Gates[i] = store.Gate{Key: gate.Counter, Amount: gate.Amount, Quota: quotaOf(gate, t.Policy.Zone)}
	}
	if request.ID != "" {
		digest := request.Digest()
		t.op.ID, t.op.Keep = base64.RawURLEncoding.EncodeToString(digest[:18]), t.Policy.IDs.Keep.Milliseconds()
		if len(request.Units) > 0 {
			t.op.Keep = t.Policy.IDs.KeepWithUnits.Milliseconds()
		}
	}
	return t, nil
}

func quotaOf(gate *policy.Gate, zone *time.Location) store.Quota {
	const day, month = 24 * time.Hour, 30 * 24 * time.Hour
	rule, limit := gate.Rule, gate.Limit
	q := store.Quota{
		Algorithm: algorithms[rule.Algorithm], Shadow: rule.Shadow, Block: rule.Block.Milliseconds(),
		Limit: limit.Count, Capacity: gate.Capacity,
		Window: cmp.Or(limit.Window, rule.Limit.Window, rule.TTL).Milliseconds(), // A limit of 0 needs no window.
	}
	if q.Algorithm == store.FixedWindow && limit.Calendar == policy.Days {
		q.Calendar = store.Calendar{Zone: zone, Days: int32(limit.Window / day)}
	} else if q.Algorithm == store.FixedWindow && limit.Calendar == policy.Months {
		q.Calendar = store.Calendar{Zone: zone, Months: int32(limit.Window / month)}
	}
	return q
}

// KeepID makes the check's id last at least so long.
func (t *Task) KeepID(atLeast time.Duration) { t.op.Keep = max(t.op.Keep, atLeast.Milliseconds()) }

// NeedsStore says whether the task has to be run before it has an answer.
func (t *Task) NeedsStore() bool { return len(t.op.Gates) > 0 }

// Shed refuses the task as overloaded.
func (t *Task) Shed() {
	t.refusal, t.refusedBy, t.Gates, t.op.Gates = subjects.Overloaded, nil, nil, nil
	t.result = store.Result{Now: t.planned.UnixMilli()}
}

func (t *Task) settles() bool { return t.Kind == store.Settle || t.Kind == store.Void }

// keepLocalGates drops the gates that fail open, and refuses the task if one fails closed.
func (t *Task) keepLocalGates() {
	if t.op.Kind == store.Check || t.op.Kind == store.Peek || t.op.Kind == store.Acquire {
		for i, gate := range t.Gates {
			switch closed := gate.Rule.OnStoreFailure == policy.FailClosed && enforced(gate.Rule); {
			case closed && t.refusal == "":
				t.refusal, t.refusedBy = subjects.StoreUnavailable, gate.Rule
			case hopeless(t.op.Gates[i]):
				t.refusal, t.refusedBy = subjects.OverCapacity, gate.Rule
			case !closed:
				continue
			}
			t.action = cmp.Or(t.action, gate.Rule.Action)
		}
	}
	kept := 0
	for i, gate := range t.Gates {
		if gate.Rule.OnStoreFailure == policy.FailLocal && t.refusal == "" {
			t.Gates[kept], t.op.Gates[kept] = gate, t.op.Gates[i]
			kept++
		}
	}
	t.Gates, t.op.Gates = t.Gates[:kept], t.op.Gates[:kept]
}

// MissedStore says that a settlement found no receipt in the shared store, so some other replica's
// local counters may hold its charge.
func (t *Task) MissedStore() bool {
	return t.settles() && t.NeedsStore() && (t.Degraded || !t.result.OK)
}

// Refunds says that the task may have given something back to its gates' counters.
func (t *Task) Refunds() bool { return t.settles() && len(t.result.Charges) > 0 }
