package engine

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/internal/headers"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// overloadedAdvice is the retry time of an overloaded refusal.
	overloadedAdvice = time.Second
	// unlimitedLeaseTTL is given with a lease that no rule counts.
	unlimitedLeaseTTL = time.Minute
)

// Usage is the state of each of the task's gates, once it has run.
func (t *Task) Usage() []store.Usage { return t.result.Usage }

// Decision answers a check, a peek or an acquire. Age is how long ago the store gave its result.
func (t *Task) Decision(age time.Duration) subjects.Decision {
	request, now := t.Call.Request, t.result.Now+age.Milliseconds()
	d := subjects.Decision{
		Allowed: t.refusal == "" && t.result.OK, Reason: t.refusal, Resource: request.Resource,
		Duplicate: t.result.Duplicate, Degraded: t.Degraded, Action: t.action,
	}
	var window time.Duration
	switch lead := t.Lead(); {
	case t.refusedBy != nil:
		d.Rule = t.refusedBy.Name
	case t.refusal == subjects.Overloaded:
		d.RetryAfterMS = overloadedAdvice.Milliseconds()
	case !t.blockedUntil.IsZero():
		d.RetryAfterMS = t.blockedUntil.UnixMilli() - now
	case t.Bypass != nil:
		d.Bypass = t.Bypass.Name
	case lead >= 0:
		gate := t.gate(lead)
		d.Rule, d.Limit, d.Remaining, d.Reset = gate.Rule, gate.Limit, gate.Remaining, gate.Reset
		if window = t.Gates[lead].Limit.Window; !d.Allowed {
			d.Reason = t.Reason(lead)
		}
		if wait := t.result.Usage[lead].Wait; wait > 0 {
			d.RetryAfterMS = max(1, wait-age.Milliseconds())
		}
	}
	t.addFromEveryGate(&d)
	if request.Headers {
		d.Headers = headers.For(&d, window, time.UnixMilli(now))
	}
	return d
}

func (t *Task) addFromEveryGate(d *subjects.Decision) {
	for _, rule := range t.Unmet {
		if rule.Shadow {
			d.Shadow = append(d.Shadow, rule.Name)
		}
	}
	var ttl time.Duration
	for i := range t.Gates {
		rule, usage := t.Gates[i].Rule, &t.result.Usage[i]
		switch {
		case rule.Shadow && !usage.Allowed:
			d.Shadow = append(d.Shadow, rule.Name)
		case !usage.Allowed && rule.Action != "":
			d.Action = rule.Action
		case d.Allowed && !rule.Shadow:
			d.DelayMS = max(d.DelayMS, usage.Delay)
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

// Lead is the enforced gate that the decision describes, or -1 if there is none. On a refusal it
// is the one with the longest wait; otherwise, the one that would refuse repeats first.
func (t *Task) Lead() int {
	lead, best := -1, int64(math.MinInt64)
	for i := range t.op.Gates {
		gate, usage := &t.op.Gates[i], &t.result.Usage[i]
		var urgency int64
		switch {
		case gate.Shadow, usage.Allowed != t.result.OK:
			continue
		case !usage.Allowed && gate.NeverFits():
			urgency = math.MaxInt64
		case !usage.Allowed:
			urgency = usage.Wait
		case gate.Amount == 0:
			urgency = math.MinInt64/2 - usage.Remaining // Repeats take nothing, so it comes last.
		default:
			urgency = -(usage.Remaining / gate.Amount)
		}
		if urgency > best {
			lead, best = i, urgency
		}
	}
	return lead
}

// Reason is why a gate refused.
func (t *Task) Reason(gate int) subjects.Reason {
	switch {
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
	reset := usage.Reset
	if usage.Wait > 0 {
		reset = t.result.Now + usage.Wait
	}
	return subjects.Gate{
		Rule: t.Gates[i].Rule.Name, Allowed: usage.Allowed,
		Limit: t.Gates[i].Limit.Count, Remaining: usage.Remaining, Reset: (reset + 999) / 1000,
	}
}

// StandsFor is how long the same check is sure to get the same refusal, unless something is refunded
// or changed. It is zero for anything but a refusal by the shared counters.
func (t *Task) StandsFor() time.Duration {
	if t.Kind != store.Check || t.Call.ID != "" || t.Degraded || t.refusal != "" || t.result.OK {
		return 0
	}
	stands := int64(math.MaxInt64 / time.Millisecond)
	for i, usage := range t.result.Usage {
		if usage.Allowed || t.op.Gates[i].NeverFits() {
			continue
		}
		if t.op.Gates[i].Block > 0 && !usage.Blocked {
			return 0 // It has just started a block, so the next refusal has another reason.
		}
		stands = min(stands, usage.Wait)
	}
	return time.Duration(stands) * time.Millisecond
}

var errOverloaded = &subjects.Error{Code: subjects.Unavailable, Message: "Weir is overloaded; send it again"}

// Settled answers a settlement or a void.
func (t *Task) Settled() (subjects.Settled, error) {
	switch {
	case t.refusal == subjects.Overloaded:
		return subjects.Settled{}, errOverloaded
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
		return subjects.Held{}, errOverloaded
	}
	return subjects.Held{Held: t.refusal == "" && (t.result.OK || t.Degraded), Degraded: t.Degraded}, nil
}

// MaxReplyBytes is more than the task's decision can take as JSON, whatever it turns out to be.
func (t *Task) MaxReplyBytes() int {
	const plain, perHeaders, perGate, perShadow = 260, 300, 110, 3
	request, longestName := t.Call.Request, 0
	size := plain
	for _, rule := range t.Unmet {
		size, longestName = size+len(rule.Name)+perShadow, max(longestName, len(rule.Name))
	}
	for _, gate := range t.Gates {
		if longestName = max(longestName, len(gate.Rule.Name)); gate.Rule.Shadow {
			size += len(gate.Rule.Name) + perShadow
		}
		if request.Detail {
			size += len(gate.Rule.Name) + perGate
		}
	}
	if t.Bypass != nil {
		longestName = len(t.Bypass.Name)
	}
	resource := len(request.Resource)
	if slices.ContainsFunc([]byte(request.Resource), func(b byte) bool { return b < '(' || b > '~' || b == '\\' || b == '<' || b == '>' }) {
		resource *= len(`\u0000`)
	}
	if size += longestName + resource; request.Headers {
		size += perHeaders + 2*longestName + resource
	}
	return size
}
