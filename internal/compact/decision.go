package compact

import (
	"encoding/binary"

	"github.com/weir/weir/subjects"
)

// A compact decision is one that simply allows a check. It is the marker, the limit, the remainder and
// the reset time as varints, and then the rule and the resource, each after its length.

// AppendDecision appends a decision. It reports false, and appends nothing, if that has no compact form.
func AppendDecision(to []byte, d *subjects.Decision) (_ []byte, ok bool) {
	if !simplyAllows(d) {
		return to, false
	}
	to = append(to, marker)
	for _, number := range [...]int64{d.Limit, d.Remaining, d.Reset} {
		to = binary.AppendUvarint(to, uint64(number))
	}
	return appendSized(appendSized(to, d.Rule), d.Resource), true
}

func simplyAllows(d *subjects.Decision) bool {
	return d.Allowed && d.Reset != 0 && !d.Duplicate && !d.Degraded && !d.Adapted &&
		d.Reason == "" && d.Action == "" && d.Message == "" && d.Bypass == "" &&
		d.RetryAfterMS == 0 && d.DelayMS == 0 && d.LeaseTTLMS == 0 && d.Recipients == 0 &&
		len(d.Shadow)+len(d.Headers)+len(d.Gates) == 0 && d.About == nil && d.Key == nil
}

// DecisionReader reads the compact decisions of one reply. Its zero value is ready for use.
type DecisionReader struct {
	// rule and resource are those of the previous decision, which the next one usually repeats.
	rule, resource string
}

// Read says whether the part was well formed. The decision keeps none of the part's memory.
func (last *DecisionReader) Read(part []byte, into *subjects.Decision) bool {
	r := newReader(part)
	limit, remaining, reset := int64(r.number()), int64(r.number()), int64(r.number())
	if rule := r.sized(); string(rule) != last.rule {
		last.rule = string(rule)
	}
	if resource := r.sized(); string(resource) != last.resource {
		last.resource = string(resource)
	}
	*into = subjects.Decision{Allowed: true, Rule: last.rule, Resource: last.resource, Limit: limit, Remaining: remaining, Reset: reset}
	return r.finished()
}
