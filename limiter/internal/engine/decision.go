package engine

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// overloadedRetryAfter is how long a caller is told to wait after a check is shed.
	overloadedRetryAfter = time.Second
	// unlimitedLeaseTTL is the lifetime that a caller is told for a lease that no rule counts.
	unlimitedLeaseTTL = time.Minute
)

// Usage is the state of each of the task's gates, once it has run.
func (t *Task) Usage() []store.Usage { return t.result.Usage }

// Decision answers a check, a peek or an acquire. For a refusal that is given again from memory, age is
// how long ago the store gave it, and the wait is shorter by that much.
func (t *Task) Decision(age time.Duration) subjects.Decision {
	var d subjects.Decision
	quota := t.Decide(&d, age)
	if t.Call.Headers {
		d.Headers = advice.Headers(&d, quota, t.DecidedAt().Add(age))
	}
	return d
}

// Decide is [Task.Decision] for a caller that writes the headers itself, from the quota. It replaces d, and uses the
// memory of its gates again.
func (t *Task) Decide(d *subjects.Decision, age time.Duration) advice.Quota {
	request, now := t.Call.Request, t.result.Now+age.Milliseconds()
	*d = subjects.Decision{
		Allowed: t.refusal == "" && t.result.OK, Reason: t.refusal, Resource: request.Resource,
		Duplicate: t.result.Duplicate, Degraded: t.Degraded, Action: t.action, Gates: d.Gates[:0],
	}
	var quota advice.Quota
	switch deciding := t.DecidingGate(); {
	case t.refusedBy != nil:
		d.Rule, d.Message = t.refusedBy.Name, t.refusedBy.MissingPrice(t.Call)
	case t.refusal == subjects.Overloaded:
		d.RetryAfterMS = overloadedRetryAfter.Milliseconds()
	case !t.blockedUntil.IsZero():
		d.RetryAfterMS = t.blockedUntil.UnixMilli() - now
	case t.Bypass != nil:
		d.Bypass = t.Bypass.Name
	case deciding >= 0:
		gate := t.gate(deciding)
		d.Rule, d.Limit, d.Remaining, d.Reset = gate.Rule, gate.Limit, gate.Remaining, gate.Reset
		d.Adapted = gate.Adapted
		rule := t.Gates[deciding].Rule
		quota = advice.Quota{Window: t.Gates[deciding].Limit.Window, Unit: rule.Unit, Concurrent: t.Kind.OnLeases()}
		if !d.Allowed {
			d.Reason = t.Reason(deciding)
		}
		if wait := t.result.Usage[deciding].WaitMS; wait > 0 {
			d.RetryAfterMS = max(1, wait-age.Milliseconds())
		}
	}
	t.addFromEveryGate(d)
	if d.Room = t.room(); request.Stage == subjects.Step {
		d.DelayMS = 0
	}
	t.addTurnAndPace(d)
	if request.Headers || request.Detail {
		d.Key = keyOf(request)
	}
	if request.Detail && !d.Allowed {
		d.About = t.summary()
	}
	return quota
}

// addFromEveryGate fills in the fields of a decision to which any gate can contribute.
func (t *Task) addFromEveryGate(d *subjects.Decision) {
	for _, rule := range t.Unmet {
		if rule.Shadow {
			d.Shadow = append(d.Shadow, rule.Name)
		}
	}
	if t.Call.Detail {
		d.Gates = slices.Grow(d.Gates, len(t.Gates))
	}
	var ttl time.Duration
	for i := range t.Gates {
		rule, usage := t.Gates[i].Rule, &t.result.Usage[i]
		switch {
		case t.Gates[i].Limit.Unlimited:
			if d.Allowed && d.Rule == "" && !rule.Shadow {
				d.Rule = rule.Name // It has counted the check, but has no limit to report.
			}
		case rule.Shadow && !usage.Allowed:
			d.Shadow = append(d.Shadow, rule.Name)
		case !usage.Allowed && rule.Action != "":
			d.Action = rule.Action
		case d.Allowed && !rule.Shadow:
			d.DelayMS = max(d.DelayMS, usage.DelayMS)
		}
		if ttl == 0 || rule.TTL < ttl {
			ttl = rule.TTL
		}
		if t.Call.Detail {
			d.Gates = append(d.Gates, t.gate(i))
		}
	}
	if t.Kind == store.Acquire && d.Allowed {
		d.LeaseTTLMS = cmp.Or(ttl, unlimitedLeaseTTL).Milliseconds()
	}
}

// DecidingGate returns the index of the enforced gate that the decision describes, or -1 if there is
// none. For a refusal it is the gate with the longest wait. Otherwise it is the gate that would be the
// first to refuse if the same check were sent again and again.
func (t *Task) DecidingGate() int {
	deciding, best := -1, int64(math.MinInt64)
	for i := range t.op.Gates {
		gate, usage := &t.op.Gates[i], &t.result.Usage[i]
		var urgency int64
		switch {
		case gate.Shadow, usage.Allowed != t.result.OK:
			continue
		case !usage.Allowed && gate.NeverFits():
			urgency = math.MaxInt64
		case !usage.Allowed:
			urgency = usage.WaitMS
		case gate.Amount == 0:
			urgency = math.MinInt64/2 - usage.Remaining // No repeat would use it up, so it comes last.
		default:
			urgency = -(usage.Remaining / gate.Amount)
		}
		if urgency > best {
			deciding, best = i, urgency
		}
	}
	return deciding
}

// Reason is why a gate refused.
func (t *Task) Reason(gate int) subjects.Reason {
	switch {
	case t.Gates[gate].Limit.NotInPlan:
		return subjects.NotInPlan
	case t.op.Gates[gate].NeverFits():
		return subjects.OverCapacity
	case t.result.Usage[gate].Blocked:
		return subjects.Blocked
	default:
		return subjects.Limited
	}
}

func (t *Task) gate(i int) subjects.Gate {
	usage := &t.result.Usage[i]
	reset := usage.ResetAt
	if usage.WaitMS > 0 {
		reset = t.result.Now + usage.WaitMS
	}
	gate := subjects.Gate{
		Rule: t.Gates[i].Rule.Name, Unit: t.Gates[i].Rule.Unit, Allowed: usage.Allowed, Used: usage.Used, Waiting: usage.Waiting, Adapted: t.lowered(&t.Gates[i]),
		Limit: t.Gates[i].Limit.Count, Remaining: usage.Remaining, Reset: (reset + 999) / 1000,
	}
	if t.Gates[i].Limit.Unlimited {
		gate.Allowed, gate.Unlimited, gate.Remaining = true, true, 0
	}
	return gate
}

// RefusalHoldsFor is how long the same check is sure to get the same refusal, unless a counter is refunded
// or a limit is changed. It is zero for anything but a check without an id that the store refused.
func (t *Task) RefusalHoldsFor() time.Duration {
	if t.Kind != store.Check || t.Call.ID != "" || t.group != nil || t.Degraded || t.refusal != "" || t.result.OK {
		return 0
	}
	holdsMS := int64(math.MaxInt64 / time.Millisecond)
	for i, usage := range t.result.Usage {
		if usage.Allowed || t.op.Gates[i].NeverFits() {
			continue
		}
		if t.op.Gates[i].BlockMS > 0 && !usage.Blocked {
			return 0 // It has just started a block, so the next refusal has another reason.
		}
		holdsMS = min(holdsMS, usage.WaitMS)
	}
	return time.Duration(holdsMS) * time.Millisecond
}

// ErrOverloaded answers a request that was shed, and has no decision to say so in.
var ErrOverloaded = &subjects.Error{Code: subjects.Unavailable, Message: "Weir is overloaded; send it again"}

// Settled answers a settlement or a void.
func (t *Task) Settled() (subjects.Settled, error) {
	switch {
	case t.refusal == subjects.Overloaded:
		return subjects.Settled{}, ErrOverloaded
	case !t.result.OK && !t.Degraded:
		return subjects.Settled{}, &subjects.Error{
			Code:    subjects.UnknownID,
			Message: "check.id: no admitted check is known with this id and these fields; it was refused, differs, or has expired",
		}
	}
	return subjects.Settled{Settled: true, Degraded: t.Degraded}, nil
}

// Held answers a lease's renewal or release.
func (t *Task) Held() (subjects.Held, error) {
	if t.refusal == subjects.Overloaded {
		return subjects.Held{}, ErrOverloaded
	}
	return subjects.Held{Held: t.refusal == "" && (t.result.OK || t.Degraded), Degraded: t.Degraded}, nil
}

// MaxReplyBytes is more than the task's decision can take as JSON, whatever it turns out to be.
func (t *Task) MaxReplyBytes() int {
	// These are the most bytes that each part takes besides the names in it.
	const plain, perHeaders, perGate, perShadow = 275, 330, 190, 3
	request, longestName := t.Call.Request, 0
	size := plain
	if request.Stage != "" {
		size += len(`,"room":{"now":1000000000000,"later":1000000000000,"lasting":1000000000000}`)
	}
	if t.refusedBy != nil {
		longestName = len(t.refusedBy.Name)
		size += len(t.refusedBy.MissingPrice(t.Call)) * len(`\u0000`)
	}
	for _, rule := range t.Unmet {
		size, longestName = size+len(rule.Name)+perShadow, max(longestName, len(rule.Name))
	}
	for i := range t.Gates {
		gate := &t.Gates[i]
		longestName = max(longestName, len(gate.Rule.Name))
		if gate.Rule.Shadow {
			size += len(gate.Rule.Name) + perShadow
		}
		if request.Detail {
			size += len(gate.Rule.Name) + len(gate.Rule.Unit) + perGate
		}
	}
	if t.Bypass != nil {
		longestName = len(t.Bypass.Name)
	}
	resource := len(request.Resource)
	// Any of these bytes might be escaped in JSON, and then every byte is counted as if it were.
	if slices.ContainsFunc([]byte(request.Resource), func(b byte) bool { return b < '(' || b > '~' || b == '\\' || b == '<' || b == '>' }) {
		resource *= len(`\u0000`)
	}
	size += t.maxRuleTextBytes() + t.maxTurnAndPaceBytes(longestName) + maxKeyBytes(request)
	size += longestName + resource
	if request.Headers {
		size += perHeaders + 2*longestName + resource
	}
	return size
}

// summary describes the rule that refused the task. It is nil if the refusal is not a rule's.
func (t *Task) summary() *subjects.RuleSummary {
	if t.refusedBy != nil {
		return t.refusedBy.Summary(t.Call, t.refusedBy.Limit)
	}
	deciding := t.DecidingGate()
	if deciding < 0 {
		return nil
	}
	return t.Gates[deciding].Rule.Summary(t.Call, t.Gates[deciding].Limit)
}

// maxRuleTextBytes is more than the description of any one of the task's rules can add to its
// decision: the unit in the headers, and the summary.
func (t *Task) maxRuleTextBytes() int {
	const (
		escapedByte   = len(`\u0000`)
		summaryFrame  = 120
		summaryFields = 2 // Covers and Requires
	)
	if !t.Call.Headers && !t.Call.Detail {
		return 0
	}
	longestNames := 0
	measure := func(rule *policy.Rule) {
		names := len(rule.Unit)
		if t.Call.Detail {
			names += len(rule.Unit)
			for _, field := range rule.Per {
				names += len(field.Name) + 1
			}
		}
		longestNames = max(longestNames, names)
	}
	if t.refusedBy != nil {
		measure(t.refusedBy)
	}
	for _, rule := range t.Unmet {
		measure(rule)
	}
	for i := range t.Gates {
		measure(t.Gates[i].Rule)
	}
	if !t.Call.Detail {
		return longestNames * escapedByte
	}
	return summaryFrame + (longestNames+summaryFields*policy.MaxSummaryTextBytes)*escapedByte
}
