package compact

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"slices"
	"time"

	"github.com/weir/weir/subjects"
)

func textsOf(c *subjects.Check) [14]*string {
	return [...]*string{
		&c.Resource, &c.Service, &c.Operation, &c.User, &c.Token, &c.APIKey, &c.Tenant,
		&c.Node, &c.IP, &c.Account, &c.Tier, &c.Intent, &c.ID, (*string)(&c.Stage),
	}
}

// AppendCheck appends a check. A Cost of 0 is written as 1, which is what it means.
func AppendCheck(to []byte, c *subjects.Check) []byte {
	return appendFields(append(to, check), c, cmp.Or(c.Cost, 1))
}

func appendFields(to []byte, c *subjects.Check, cost int64) []byte {
	to = appendFlags(to, c.Headers, c.Detail, c.Pace, c.Retry)
	for _, text := range textsOf(c) {
		to = appendSized(to, *text)
	}
	to = appendNumbers(to, cost, int64(len(c.Scopes)))
	for _, scope := range c.Scopes {
		to = appendSized(to, scope)
	}
	to = appendNumbers(to, int64(len(c.Attrs)))
	for _, name := range sortedNames(make([]string, 0, 8), c.Attrs) {
		to = appendSized(appendSized(to, name), c.Attrs[name])
	}
	return appendUnits(to, c.Units)
}

func appendUnits(to []byte, units map[string]int64) []byte {
	to = appendNumbers(to, int64(len(units)))
	for _, name := range sortedNames(make([]string, 0, 8), units) {
		to = appendNumbers(appendSized(to, name), units[name])
	}
	return to
}

// sortedNames gives a map one order, because Weir knows a repeated refusal by its text.
func sortedNames[V any](names []string, entries map[string]V) []string {
	if len(entries) == 0 {
		return nil
	}
	for name := range entries {
		names = append(names, name)
	}
	slices.Sort(names)
	return names
}

// ReadCheck sets every field of a check, and returns the length of its longest text. It reports false if
// the message is no well-formed check. It validates no value.
func ReadCheck(text []byte, into *subjects.Check) (longest int, ok bool) {
	r := newReader(check, text)
	r.fields(into)
	return r.longest, r.finished()
}

func (r *reader) fields(c *subjects.Check) {
	r.flags(&c.Headers, &c.Detail, &c.Pace, &c.Retry)
	for _, text := range textsOf(c) {
		*text = r.text()
	}
	c.Cost, c.Scopes, c.Attrs = r.number(), nil, nil
	if count := r.count(); count > 0 {
		c.Scopes = make([]string, count)
		for i := range c.Scopes {
			c.Scopes[i] = r.text()
		}
	}
	if count := r.count(); count > 0 {
		c.Attrs = map[string]string{}
		for range count {
			name := r.text()
			c.Attrs[name] = r.text()
		}
	}
	c.Units = r.units()
}

func (r *reader) units() (units map[string]int64) {
	if count := r.count(); count > 0 {
		units = map[string]int64{}
		for range count {
			name := r.text()
			units[name] = r.number()
		}
	}
	return units
}

// AppendSettlement appends the settlement of a check that [AppendCheck] has written. The cost may be nil.
func AppendSettlement(to, reserved []byte, cost *int64, units map[string]int64) []byte {
	if to = appendFlags(append(to, settlement), cost != nil); cost != nil {
		to = appendNumbers(to, *cost)
	}
	return append(appendUnits(to, units), reserved[1:]...)
}

// ReadSettlement is [ReadCheck] for a settlement.
func ReadSettlement(text []byte, into *subjects.Settle) (longest int, ok bool) {
	r := newReader(settlement, text)
	var hasCost bool
	r.flags(&hasCost)
	if into.Cost = nil; hasCost {
		into.Cost = new(r.number())
	}
	into.Units = r.units()
	r.fields(&into.Check)
	return r.longest, r.finished()
}

// Terms are those on which a group of checks is charged, all or none.
type Terms struct {
	// Spent says that the amounts have been used already, so they are charged even if they do not fit.
	Spent bool
	// MaxDelay, if set, is the longest that the caller can wait for its turn in a leaky bucket.
	MaxDelay time.Duration
}

// AppendGroup appends a group, which is one part of a batch. Its reply has a part for each of the checks.
// Here a Cost of 0 stays 0, and asks whether any room is left.
func AppendGroup(to []byte, terms Terms, checks []subjects.Check) []byte {
	to = StartList(appendNumbers(appendFlags(append(to, group), terms.Spent), int64(terms.MaxDelay)))
	part := make([]byte, 0, 256)
	for i := range checks {
		part = appendFields(append(part[:0], check), &checks[i], checks[i].Cost)
		to = AppendPart(to, part)
	}
	return to
}

// IsGroup says whether a part of a batch is a group.
func IsGroup(text []byte) bool { return is(group, text) }

// ReadGroup returns a group's terms, and up to most of its checks. It reports false if the group is malformed.
func ReadGroup(text []byte, most int) (terms Terms, checks [][]byte, ok bool) {
	if !IsGroup(text) || len(text) < 2 {
		return terms, nil, false
	}
	maxDelay, size := binary.Uvarint(text[2:])
	checks, ok = Parts(text[2+max(size, 0):], most)
	return Terms{Spent: text[1] != 0, MaxDelay: time.Duration(maxDelay)}, checks, ok && size > 0
}

// jsonCheck can say that its cost is 0, which a [subjects.Check] cannot.
type jsonCheck struct {
	subjects.Check
	Cost *int64 `json:"cost,omitempty"`
}

func jsonCheckOf(c subjects.Check) jsonCheck {
	if c.Cost == 1 {
		return jsonCheck{Check: c}
	}
	return jsonCheck{c, &c.Cost}
}

// AsJSON returns the JSON of a compact check or settlement, and nil for anything else.
func AsJSON(text []byte) []byte {
	var s subjects.Settle
	var message any
	if _, ok := ReadCheck(text, &s.Check); ok {
		message = jsonCheckOf(s.Check)
	} else if _, ok := ReadSettlement(text, &s); ok {
		message = struct {
			subjects.Settle
			Check jsonCheck `json:"check"`
		}{s, jsonCheckOf(s.Check)}
	} else {
		return nil
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false) // Escaping could make a check of legal size too large.
	_ = encoder.Encode(message)  // Strings, numbers and collections of them always encode.
	return bytes.TrimSpace(out.Bytes())
}
