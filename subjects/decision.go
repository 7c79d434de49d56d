package subjects

import (
	"encoding/json"
	"slices"
	"strconv"
)

// Reason says why a check was refused.
type Reason string

// The reasons for a refusal.
const (
	Limited          Reason = "limited"           // a limit is spent for now
	Blocked          Reason = "blocked"           // a rule's block or cooldown, or an operator's block, is in force
	Forbidden        Reason = "forbidden"         // a rule's require is unmet, or the model has no price
	InvalidKey       Reason = "invalid_key"       // the API key is revoked, has expired, or is not one that Weir issued
	NotInPlan        Reason = "not_in_plan"       // the caller's tier has no use of a rule, so there is no retry time
	OverCapacity     Reason = "over_capacity"     // the amount can never fit, so there is no retry time
	StoreUnavailable Reason = "store_unavailable" // the store failed and a rule fails closed
	Overloaded       Reason = "overloaded"        // Weir has no room for the check
)

// Decision answers a [Check]. A refusal is a decision, not an error.
//
// Rule, Limit, Remaining and Reset describe one rule: when allowed, the one that would refuse
// repeats of the check first; when refused, the one with the longest wait. Reset is zero when no
// rule counted the check, or only an unlimited one.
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
	// DelayMS comes from a leaky bucket or a rule with a wait: go ahead after this wait.
	DelayMS int64 `json:"delay_ms,omitempty"`
	// Turn is set under a rule with a wait. Settling the check with this as its ID, and a cost of 0, gives the turn back.
	Turn string `json:"turn,omitempty"`
	// Pace is set if the check asked for it, and a rule limits it.
	Pace *Pace `json:"pace,omitempty"`
	// LeaseTTLMS is how long an acquired lease lasts unless it is renewed.
	LeaseTTLMS int64 `json:"lease_ttl_ms,omitempty"`
	// Recipients is how many distinct recipients an admitted broadcast goes to.
	Recipients int `json:"recipients,omitempty"`
	// Duplicate marks the repeat of an admitted check. It was not charged.
	Duplicate bool `json:"duplicate,omitempty"`
	// Degraded marks a decision made while the store of counters, Redis, was failing.
	Degraded bool `json:"degraded,omitempty"`
	// Adapted says that Limit is lower than usual, because a service reports that it is slow or failing.
	Adapted bool `json:"adapted,omitempty"`
	// Action is "challenge" if a rule that refused asks for one, such as a CAPTCHA.
	Action string `json:"action,omitempty"`
	// Message says why a call is forbidden, if that is for want of a price. It names the model.
	Message string `json:"message,omitempty"`
	// Bypass names the entry of the policy that let the check skip every rule.
	Bypass string `json:"bypass,omitempty"`
	// Shadow lists the rules that would have refused, but are only being tried out.
	Shadow  []string          `json:"shadow,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
	Gates   []Gate            `json:"gates,omitempty"`
	// About describes Rule. It is set on a refusal, if the check asked for Detail.
	About *RuleSummary `json:"about,omitempty"`
	// Room answers a check with a Stage. It is nil if no rule limits the output, or more than room is lacking.
	Room *Room `json:"room,omitempty"`
	// Key is set if the check asked for Headers or Detail, and its api_key is one that Weir issued.
	Key *Key `json:"key,omitempty"`
}

// Key says which issued key a caller has, and to whom that was issued.
type Key struct {
	ID     string `json:"id"`
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
}

// Pace says how far apart such calls can go for ever, under the rule that holds them back the most.
type Pace struct {
	// Counter is the same for the calls that share this pace.
	Counter   string `json:"counter"`
	GapMicros int64  `json:"gap_us"`
}

// RuleSummary says what a rule counts, so that a refusal can be explained to whoever made the call.
type RuleSummary struct {
	// Unit is what the rule counts, such as "tokens". It is empty for a rule that counts calls.
	Unit string `json:"unit,omitempty"`
	// Period is the limit's window in words, such as "day" or "15 minutes".
	Period string `json:"period,omitempty"`
	// Per lists the fields that the rule keeps a separate count for.
	Per []string `json:"per,omitempty"`
	// Covers is the rule's conditions on resource, service and operation, in words.
	Covers string `json:"covers,omitempty"`
	// Requires is what a forbidden check lacks: a field's name, such as "intent", or "the scope NAME".
	Requires string `json:"requires,omitempty"`
}

// Gate is one rule as it applied to a check, with what is left of its limit.
type Gate struct {
	Rule      string `json:"rule"`
	Allowed   bool   `json:"allowed"`
	Limit     int64  `json:"limit"`
	Remaining int64  `json:"remaining"`
	Reset     int64  `json:"reset"`
	// Used is what the rule's counter holds, with this check if it was charged.
	Used int64 `json:"used"`
	// Waiting is how many calls, or units, were waiting for their turns before this check.
	Waiting int64 `json:"waiting,omitempty"`
	// Unit is what the rule counts. It is empty for a rule that counts calls.
	Unit string `json:"unit,omitempty"`
	// Unlimited marks a rule that only counts for this caller. Limit and Remaining are then 0.
	Unlimited bool `json:"unlimited,omitempty"`
	// Adapted says that Limit is lower than usual.
	Adapted bool `json:"adapted,omitempty"`
}

// MarshalJSON leaves out limit, remaining and reset together when no rule counted the check, and
// keeps a remaining of 0 otherwise, which struct tags cannot express.
func (d Decision) MarshalJSON() ([]byte, error) {
	return d.AppendJSON(nil), nil
}

// AppendJSON appends what [Decision.MarshalJSON] returns.
func (d *Decision) AppendJSON(to []byte) []byte {
	o := object(strconv.AppendBool(append(to, `{"allowed":`...), d.Allowed))
	o = o.text("reason", string(d.Reason)).text("rule", d.Rule).text("resource", d.Resource)
	if d.Reset != 0 {
		o = o.number("limit", d.Limit).number("remaining", d.Remaining).number("reset", d.Reset)
	}
	o = o.nonZero("retry_after_ms", d.RetryAfterMS).nonZero("delay_ms", d.DelayMS)
	if o = o.text("turn", d.Turn); d.Pace != nil {
		o = o.value("pace", d.Pace)
	}
	o = o.nonZero("lease_ttl_ms", d.LeaseTTLMS).nonZero("recipients", int64(d.Recipients))
	o = o.flag("duplicate", d.Duplicate).flag("degraded", d.Degraded).flag("adapted", d.Adapted)
	o = o.text("action", d.Action).text("message", d.Message).text("bypass", d.Bypass)
	if len(d.Shadow) > 0 {
		o = o.value("shadow", d.Shadow)
	}
	if len(d.Headers) > 0 {
		o = o.texts("headers", d.Headers)
	}
	if len(d.Gates) > 0 {
		o = o.gates(d.Gates)
	}
	if d.Room != nil {
		o = o.value("room", d.Room)
	}
	if d.About != nil {
		o = o.value("about", d.About)
	}
	if d.Key != nil {
		o = append(o.key("key"), `{"id":`...)
		o = append(o.quoted(d.Key.ID).text("tenant", d.Key.Tenant).text("user", d.Key.User), '}')
	}
	return append(o, '}')
}

// object is an unfinished JSON object that already has a member, so each further one starts with a
// comma. Decisions are encoded by hand because there is one for every check.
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
	return o.key(name).quoted(s)
}

// texts writes a map that is not empty, in the order of its keys.
func (o object) texts(name string, values map[string]string) object {
	keys := make([]string, 0, 8)
	for key := range values {
		keys = append(keys, key)
	}
	slices.Sort(keys)
	o = append(o.key(name), '{')
	for _, key := range keys {
		o = append(append(o.quoted(key), ':').quoted(values[key]), ',')
	}
	o[len(o)-1] = '}' // This replaces the last comma.
	return o
}

// gates writes a list that is not empty.
func (o object) gates(gates []Gate) object {
	o = append(o.key("gates"), '[')
	for i := range gates {
		g := &gates[i]
		o = strconv.AppendBool(append(o, `{"rule":`...).quoted(g.Rule).key("allowed"), g.Allowed)
		o = o.number("limit", g.Limit).number("remaining", g.Remaining).number("reset", g.Reset).number("used", g.Used)
		o = append(o.nonZero("waiting", g.Waiting).text("unit", g.Unit).flag("unlimited", g.Unlimited).flag("adapted", g.Adapted), '}', ',')
	}
	o[len(o)-1] = ']' // This replaces the last comma.
	return o
}

func (o object) quoted(s string) object {
	start := len(o)
	o = append(o, '"')
	for _, b := range []byte(s) {
		switch {
		case b < ' ' || b > '~':
			encoded, _ := json.Marshal(s) // A string always encodes.
			return append(o[:start], encoded...)
		case b == '"' || b == '\\':
			o = append(o, '\\')
		}
		o = append(o, b)
	}
	return append(o, '"')
}

func (o object) value(name string, v any) object {
	encoded, _ := json.Marshal(v) // Strings and collections of plain fields always encode.
	return append(o.key(name), encoded...)
}
