package subjects

import (
	"encoding/json"
	"strconv"
)

// Reason says why a check was refused.
type Reason string

// The reasons for a refusal.
const (
	Limited          Reason = "limited"           // a limit is spent for now
	Blocked          Reason = "blocked"           // a rule's block, or an operator's, is in force
	Forbidden        Reason = "forbidden"         // a rule's require is unmet
	OverCapacity     Reason = "over_capacity"     // the amount can never fit, so there is no retry time
	StoreUnavailable Reason = "store_unavailable" // the store failed and a rule fails closed
	Overloaded       Reason = "overloaded"        // Weir has no room for the check
)

// Decision answers a [Check]. A refusal is a decision, not an error.
//
// Rule, Limit, Remaining and Reset describe one rule: when allowed, the one that would refuse
// repeats of the check first; when refused, the one with the longest wait. Reset is zero when no
// rule counted the check.
type Decision struct {
	Allowed   bool   `json:"allowed"`
	Reason    Reason `json:"reason,omitempty"`
	Rule      string `json:"rule,omitempty"`
	Resource  string `json:"resource"`
	Limit     int64  `json:"limit"`
	Remaining int64  `json:"remaining"`
	// Reset is in Unix seconds: the retry time on a refusal, otherwise the end of the window or
	// when the bucket is full again.
	Reset int64 `json:"reset"`
	// RetryAfterMS is exact: with no other traffic the same check passes then, and not earlier.
	RetryAfterMS int64 `json:"retry_after_ms,omitempty"`
	// DelayMS comes from a leaky bucket: go ahead after this wait.
	DelayMS    int64 `json:"delay_ms,omitempty"`
	LeaseTTLMS int64 `json:"lease_ttl_ms,omitempty"`
	// Recipients is how many distinct recipients an admitted broadcast goes to.
	Recipients int `json:"recipients,omitempty"`
	// Duplicate marks the repeat of an admitted check. It was not charged.
	Duplicate bool `json:"duplicate,omitempty"`
	// Degraded marks a decision made without the store.
	Degraded bool   `json:"degraded,omitempty"`
	Action   string `json:"action,omitempty"`
	Bypass   string `json:"bypass,omitempty"`
	// Shadow lists the shadow rules that would have refused.
	Shadow  []string          `json:"shadow,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
	Gates   []Gate            `json:"gates,omitempty"`
}

// Gate is one rule's view of a check.
type Gate struct {
	Rule      string `json:"rule"`
	Allowed   bool   `json:"allowed"`
	Limit     int64  `json:"limit"`
	Remaining int64  `json:"remaining"`
	Reset     int64  `json:"reset"`
}

// MarshalJSON leaves out limit, remaining and reset together when no rule counted the check, and
// keeps a remaining of 0 otherwise, which struct tags cannot express.
func (d Decision) MarshalJSON() ([]byte, error) {
	o := object(strconv.AppendBool(append(make([]byte, 0, 192), `{"allowed":`...), d.Allowed))
	o = o.text("reason", string(d.Reason)).text("rule", d.Rule).text("resource", d.Resource)
	if d.Reset != 0 {
		o = o.number("limit", d.Limit).number("remaining", d.Remaining).number("reset", d.Reset)
	}
	o = o.nonZero("retry_after_ms", d.RetryAfterMS).nonZero("delay_ms", d.DelayMS)
	o = o.nonZero("lease_ttl_ms", d.LeaseTTLMS).nonZero("recipients", int64(d.Recipients))
	o = o.flag("duplicate", d.Duplicate).flag("degraded", d.Degraded)
	o = o.text("action", d.Action).text("bypass", d.Bypass)
	if len(d.Shadow) > 0 {
		o = o.value("shadow", d.Shadow)
	}
	if len(d.Headers) > 0 {
		o = o.value("headers", d.Headers)
	}
	if len(d.Gates) > 0 {
		o = o.value("gates", d.Gates)
	}
	return append(o, '}'), nil
}

// object is a JSON object under construction that already has a member.
type object []byte

func (o object) key(name string) object {
	return append(append(append(o, ',', '"'), name...), '"', ':')
}

func (o object) number(name string, n int64) object {
	return strconv.AppendInt(o.key(name), n, 10)
}

func (o object) nonZero(name string, n int64) object {
	if n == 0 {
		return o
	}
	return o.number(name, n)
}

func (o object) flag(name string, set bool) object {
	if !set {
		return o
	}
	return append(o.key(name), "true"...)
}

func (o object) text(name, s string) object {
	if s == "" {
		return o
	}
	for _, b := range []byte(s) {
		if b < ' ' || b > '~' || b == '"' || b == '\\' {
			return o.value(name, s)
		}
	}
	return append(append(append(o.key(name), '"'), s...), '"')
}

func (o object) value(name string, v any) object {
	encoded, _ := json.Marshal(v) // Strings and collections of plain fields always encode.
	return append(o.key(name), encoded...)
}
