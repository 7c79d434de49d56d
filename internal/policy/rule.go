package policy

import (
	"crypto/sha256"
	"encoding/base64"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
)

// Algorithm is how a rule counts.
type Algorithm string

// The algorithms.
const (
	SlidingWindow Algorithm = "sliding_window"
	SlidingLog    Algorithm = "sliding_log"
	FixedWindow   Algorithm = "fixed_window"
	TokenBucket   Algorithm = "token_bucket"
	LeakyBucket   Algorithm = "leaky_bucket"
	Concurrency   Algorithm = "concurrency"
)

// FailureMode is what a rule does while the store is failing.
type FailureMode string

// The failure modes.
const (
	FailOpen   FailureMode = "open"
	FailLocal  FailureMode = "local"
	FailClosed FailureMode = "closed"
)

// Rule limits the checks that it matches.
type Rule struct {
	Name                   string
	Match, Unless, Require Matcher
	Per                    []Field
	// Limited is false for a rule that only has a Require.
	Limited   bool
	Limit     Limit
	Algorithm Algorithm
	// Capacity is a token bucket's burst or a leaky bucket's queue. If nil, it is the limit.
	Capacity *int64
	// TTL is how long a lease lasts unless it is renewed.
	TTL time.Duration
	// Unit names the entry of a check's units that is charged instead of its cost.
	Unit           string
	Block          time.Duration
	Scale          bool
	Shadow         bool
	Action         string
	OnStoreFailure FailureMode

	position int
}

func (r *Rule) exempts(call Call) bool { return len(r.Unless) > 0 && r.Unless.Fits(call) }

// PerTenant says whether each tenant has counters of its own.
func (r *Rule) PerTenant() bool { return r.countsBy(tenantField) }

func (r *Rule) countsBy(names ...string) bool {
	return slices.ContainsFunc(r.Per, func(field Field) bool { return slices.Contains(names, field.Name) })
}

// Amount is what a check costs under this rule. It is false when the check lacks the rule's unit.
func (r *Rule) Amount(request *check.Request) (int64, bool) {
	if r.Unit == "" {
		return request.Cost, true
	}
	amount, ok := request.Units[r.Unit]
	return amount, ok
}

// Counter names the counter that a call is charged to: the rule's name and 96 bits of a hash, so
// that the store holds no address or e-mail. If the call lacks a field of Per, it names that instead.
//
// The hash covers the algorithm and the unit, since counts mean nothing under another, but not the
// limit, so that changing it keeps what was used. Stored counters depend on every byte of this.
func (r *Rule) Counter(call Call) (key, lacking string) {
	var scratch [256]byte
	framed := check.AppendFramed(check.AppendFramed(scratch[:0], string(r.Algorithm)), r.Unit)
	for i := range r.Per {
		field := &r.Per[i]
		name, value := field.Name, field.value(call)
		if value == "" {
			return "", name
		}
		if name == principalField {
			name, _ = call.Principal()
		}
		framed = check.AppendFramed(check.AppendFramed(framed, name), value)
	}
	sum := sha256.Sum256(framed)
	named := append(append(scratch[:0], r.Name...), ':')
	return string(base64.RawURLEncoding.AppendEncode(named, sum[:12])), ""
}

// CountsCallers says whether the rule's counters tell callers apart, rather than serving all of them.
func (r *Rule) CountsCallers() bool {
	return r.countsBy(principalField, "user", "token", "api_key", "account", tenantField, nodeField, ipField, subnetField)
}
