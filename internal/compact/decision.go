package compact

import (
	"time"

	"github.com/weir/weir/subjects"
)

// HeaderFacts are what a caller needs, besides a decision, to write its headers. They take far less to send.
type HeaderFacts struct {
	// Wanted says that the check asked for headers. If not, the other fields are not sent.
	Wanted bool
	// Unit and Window are those of the decision's limit.
	Unit   string
	Window time.Duration
	// Now is the time of the decision, in Unix seconds.
	Now int64
}

// AppendDecision appends a decision. If that has one of the rarer fields, which go only as JSON, it reports
// false and appends nothing.
func AppendDecision(to []byte, d *subjects.Decision, headers HeaderFacts) (_ []byte, ok bool) {
	if d.Message != "" || d.About != nil || d.Room != nil || d.Turn != "" || d.Pace != nil ||
		d.LeaseTTLMS != 0 || d.Recipients != 0 || len(d.Shadow)+len(d.Headers) > 0 {
		return to, false
	}
	to = appendFlags(append(to, decision), d.Allowed, d.Duplicate, d.Degraded, d.Adapted, d.Key != nil, headers.Wanted)
	for _, text := range [...]string{string(d.Reason), d.Rule, d.Resource, d.Action, d.Bypass} {
		to = appendSized(to, text)
	}
	to = appendNumbers(to, d.Limit, d.Remaining, d.Reset, d.RetryAfterMS, d.DelayMS, int64(len(d.Gates)))
	for i := range d.Gates {
		gate := &d.Gates[i]
		to = appendSized(appendSized(appendFlags(to, gate.Allowed, gate.Unlimited, gate.Adapted), gate.Rule), gate.Unit)
		to = appendNumbers(to, gate.Limit, gate.Remaining, gate.Reset, gate.Used, gate.Waiting)
	}
	if key := d.Key; key != nil {
		to = appendSized(appendSized(appendSized(to, key.ID), key.Tenant), key.User)
	}
	if headers.Wanted {
		to = appendNumbers(appendSized(to, headers.Unit), int64(headers.Window), headers.Now)
	}
	return to, true
}

// ReadDecision sets an empty decision, which keeps none of the text's memory. It reports false if the text is
// no well-formed decision.
func ReadDecision(text []byte, d *subjects.Decision) (headers HeaderFacts, ok bool) {
	r := newReader(decision, text)
	var hasKey bool
	r.flags(&d.Allowed, &d.Duplicate, &d.Degraded, &d.Adapted, &hasKey, &headers.Wanted)
	d.Reason, d.Rule, d.Resource, d.Action, d.Bypass = subjects.Reason(r.text()), r.text(), r.text(), r.text(), r.text()
	d.Limit, d.Remaining, d.Reset, d.RetryAfterMS, d.DelayMS = r.number(), r.number(), r.number(), r.number(), r.number()
	if count := r.count(); count > 0 {
		d.Gates = make([]subjects.Gate, count)
	}
	for i := range d.Gates {
		gate := &d.Gates[i]
		r.flags(&gate.Allowed, &gate.Unlimited, &gate.Adapted)
		gate.Rule, gate.Unit = r.text(), r.text()
		gate.Limit, gate.Remaining, gate.Reset, gate.Used, gate.Waiting = r.number(), r.number(), r.number(), r.number(), r.number()
	}
	if hasKey {
		d.Key = &subjects.Key{ID: r.text(), Tenant: r.text(), User: r.text()}
	}
	if headers.Wanted {
		headers.Unit, headers.Window, headers.Now = r.text(), time.Duration(r.number()), r.number()
	}
	return headers, r.finished()
}

// AppendSettled appends the reply to a settlement that was made.
func AppendSettled(to []byte, s subjects.Settled) []byte {
	return appendFlags(append(to, settled), s.Settled, s.Degraded)
}
