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
	FailOpen   FailureMode = "open"   // The rule lets every check pass.
	FailLocal  FailureMode = "local"  // Each replica counts in its own memory.
	FailClosed FailureMode = "closed" // The rule refuses every check.
)

// Rule limits the checks that it matches.
type Rule struct {
	Name string
	// The rule applies to a check that fits Match and does not fit Unless. Such a check is forbidden
	// if it does not also fit Require.
	Match, Unless AnyOf
	Require       Matcher
	// Per holds the fields that tell one counter from another, in the order of their names.
	Per []Field
	// Limited says whether the rule has a limit. One that has only a Require counts nothing.
	Limited bool
	Limit   Limit
	// ByTier, unless it is nil, gives tiers limits of their own. They all have the same window. Its
	// entry for the default tier, which is also Limit, serves the tiers that it does not list.
	ByTier    map[string]Limit
	Algorithm Algorithm
	// Capacity is a token bucket's burst or a leaky bucket's queue. If nil, it is the limit.
	Capacity *int64
	// Wait, if set, is how far ahead a bucket gives turns to the calls that are over its limit.
	Wait time.Duration
	// TTL is how long a lease lasts unless it is renewed.
	TTL time.Duration
	// Unit names the entry of a check's units that is charged instead of its cost.
	Unit string
	// Block is the least time for which a counter keeps refusing once it has refused.
	Block time.Duration
	// Cooldown is nil unless the rule shuts out callers that ignore their waits.
	Cooldown *Cooldown
	// Adaptive holds the entries that can lower the rule's limit.
	Adaptive []*Adaptive
	// Scale says whether the tier's multiplier applies to the limit.
	Scale bool
	// Shadow makes the rule count and report as usual, but refuse nothing.
	Shadow bool
	// Action is passed on in the decision whenever the rule refuses.
	Action         string
	OnStoreFailure FailureMode

	// Meter says whether the history of what the rule admits is kept.
	Meter bool
	// Included is, by tier, how much can be used in a period before the rest is overage.
	Included map[string]int64
	// Notify holds the shares of the included amount, or else of the limit, at which a notice is
	// sent. They are in ascending order, and 80% is 0.8.
	Notify []float64

	// position is the rule's index in Policy.Rules.
	position int
}

// matches is true of every call if the rule has no Match.
func (r *Rule) matches(call Call) bool { return len(r.Match) == 0 || r.Match.Fits(call) }

// mayMatch is matches for a call of which only some fields are known. The others might have any value.
func (r *Rule) mayMatch(call Call, known func(Field) bool) bool {
	return len(r.Match) == 0 || slices.ContainsFunc(r.Match, func(m Matcher) bool {
		return !slices.ContainsFunc(m, func(c condition) bool { return known(c.field) && !c.fits(call) })
	})
}

func (r *Rule) exempts(call Call) bool { return r.Unless.Fits(call) }

// PerTenant says whether each tenant has counters of its own.
func (r *Rule) PerTenant() bool {
	return slices.ContainsFunc(r.Per, func(field Field) bool { return field.Name == tenantField })
}

func (r *Rule) perNames() []string {
	return convertEach(r.Per, func(field Field) string { return field.Name })
}

// countsBy says whether Per has any of the named fields.
func (r *Rule) countsBy(names ...string) bool {
	for i := range r.Per {
		if slices.Contains(names, r.Per[i].Name) {
			return true
		}
	}
	return false
}

// Amount returns what a check costs under this rule, or false if the check lacks the rule's unit.
func (r *Rule) Amount(call Call) (int64, bool) {
	if r.Unit == "" {
		return call.Cost, true
	}
	return call.Unit(r.Unit)
}

// Counter returns the key of the counter that a call is charged to. If the call lacks one of the
// fields in Per, it returns the name of that field instead.
//
// The key is the rule's name and 96 bits of a hash, so that the store holds no address or e-mail.
// The hash covers the algorithm and the unit, because a count means nothing once either changes. It
// does not cover the limit, so that changing a limit keeps what was used. Counters in Redis are found
// by this key, so it must stay the same in every release.
func (r *Rule) Counter(call Call) (key, lacking string) { return r.counterBy((*Field).counted, call) }

// FormerCounter returns the key that the call's counter has in stored formats 1 and 2, whose names are in lower
// case but not folded. It is empty unless that differs from the present key, as for a name with a ß.
func (r *Rule) FormerCounter(call Call) (key string) {
	for i := range r.Per {
		if field := &r.Per[i]; field.comparedAsName && field.unfolded(call) != field.counted(call) {
			key, _ = r.counterBy((*Field).unfolded, call)
		}
	}
	return key
}

func (r *Rule) counterBy(valueOf func(*Field, Call) string, call Call) (key, lacking string) {
	var scratch [256]byte
	framed := check.AppendFramed(check.AppendFramed(scratch[:0], string(r.Algorithm)), r.Unit)
	if r.Wait > 0 {
		framed = check.AppendFramed(framed, "wait") // Its counter is a timetable, not a level.
	}
	for i := range r.Per {
		field := &r.Per[i]
		name, value := field.Name, valueOf(field, call)
		if value == "" {
			return "", name
		}
		if name == principalField {
			name, _ = call.Principal() // A user and an API key with the same id are different callers.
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

// Lacking returns the names of the fields in Per that a call does not have.
func (r *Rule) Lacking(call Call) (names []string) {
	for _, field := range r.Per {
		if field.value(call) == "" {
			names = append(names, field.Name)
		}
	}
	return names
}

// CountsCallerOf says whether a call has any of the fields by which the rule tells callers apart.
func (r *Rule) CountsCallerOf(call Call) bool {
	given := Rule{Per: slices.DeleteFunc(slices.Clone(r.Per), func(field Field) bool { return field.value(call) == "" })}
	return given.CountsCallers()
}
