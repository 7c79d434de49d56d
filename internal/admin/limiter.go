package admin

import (
	"encoding/json"
	"time"

	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// Reset asks to clear a caller's counters, with their blocks and leases. It covers each rule for which
// Check has all the fields that the rule counts per.
type Reset struct {
	// Rule confines the reset to one rule. It is the only way to reset a counter that all callers share.
	Rule   string `json:"rule,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Check holds the fields. It needs no resource.
	Check subjects.Check `json:"check"`
}

// ResetDone lists the rules under which a counter was reset.
type ResetDone struct {
	Rules []string `json:"rules"`
	// Skipped lists the rules that count by a field of the request, but also by some that it lacks.
	Skipped []SkippedRule `json:"skipped,omitempty"`
}

// SkippedRule is a rule whose counter a reset could not find.
type SkippedRule struct {
	Rule string `json:"rule"`
	// Needs has the fields of the rule's per that the request lacked.
	Needs []string `json:"needs"`
}

// Explain asks which rules apply to a check, or to a lease.
type Explain struct {
	Check json.RawMessage `json:"check"`
	Lease bool            `json:"lease,omitempty"`
	// After is the Next of the previous page.
	After string `json:"after,omitempty"`
}

// Explained says for every rule whether it applies, with operators' changes taken into account.
type Explained struct {
	policy.Explanation
	// Decision is what a peek gives, with its gates. Blocks has the operators' blocks that stop the check.
	Decision *subjects.Decision `json:"decision,omitempty"`
	Blocks   []overrides.Change `json:"blocks,omitempty"`
	Source   Source             `json:"source,omitzero"`
	// Next is set if more rules follow on another page.
	Next string `json:"next,omitempty"`
}

// LimiterStatus is one replica's state.
type LimiterStatus struct {
	// Replica is the host's name and a suffix that differs at every start.
	Replica string `json:"replica"`
	// Process is HOST:PID, as alerts and the roster name it.
	Process string    `json:"process"`
	Started time.Time `json:"started"`
	// Policy is a digest of the policy in force. Replicas that agree have the same.
	Policy string      `json:"policy"`
	Store  StoreStatus `json:"store"`
	// Services counts the decisions since the start, by service. The names are those of the metrics'
	// service label, so their number is bounded.
	Services map[string]Tally `json:"services"`
	// Adaptive has the state of each entry of the policy's adaptive section, and Cooldowns is how many
	// cooldowns are in force. Replicas agree on both.
	Adaptive  []Adaptation `json:"adaptive,omitempty"`
	Cooldowns int          `json:"cooldowns,omitempty"`
	// Waiting has up to [MaxWaiters] of the callers that this replica has told to wait, the longest wait first.
	Waiting []Waiter `json:"waiting,omitempty"`
}

// StoreStatus is the health of a replica's counter store.
type StoreStatus struct {
	// Kind is "redis" or "memory".
	Kind  string    `json:"kind"`
	Up    bool      `json:"up"`
	Since time.Time `json:"since,omitzero"`
	Error string    `json:"error,omitempty"`
	// Effect says, while Redis is down, what the rules do without it.
	Effect string `json:"effect,omitempty"`
	// Layout gives the settings that decide where in Redis the counts are.
	Layout string `json:"layout,omitempty"`
	// Format is the version of what the limiter writes in Redis.
	Format int   `json:"format,omitempty"`
	Split  Split `json:"split,omitzero"`
}

// Tally counts decisions. Degraded ones are among the allowed or the refused.
type Tally struct {
	Allowed  int64 `json:"allowed"`
	Refused  int64 `json:"refused"`
	Degraded int64 `json:"degraded"`
}

// Adaptation is the state of one entry of the policy's adaptive section.
type Adaptation struct {
	Name    string   `json:"name"`
	Service string   `json:"service"`
	Rules   []string `json:"rules"`
	// Factor is the share of the rules' limits that is in force. It is 1 while they are not lowered.
	Factor float64 `json:"factor"`
	// Since is when the limits were first lowered. Cause says why they last were, such as
	// "latency 840ms is above 300ms". Both are empty while the factor is 1.
	Since time.Time `json:"since,omitzero"`
	Cause string    `json:"cause,omitempty"`
}

// Cooldown is a time for which a rule shuts out one counter, whose caller ignored its waits.
type Cooldown struct {
	// Counter is the rule's name and a hash of the fields that it counts per.
	Counter string `json:"counter"`
	Rule    string `json:"rule,omitempty"`
	// These describe a call that was refused on the counter, as events do. Only an anonymous one has IP.
	Resource  string `json:"resource,omitempty"`
	Tenant    string `json:"tenant,omitempty"`
	User      string `json:"user,omitempty"`
	Principal string `json:"principal,omitempty"`
	IP        string `json:"ip,omitempty"`
	// Step is 1 for the counter's first cooldown, 2 for the next, and so on.
	Step  int       `json:"step,omitempty"`
	Since time.Time `json:"since"`
	Until time.Time `json:"until,omitzero"`
	// Shadow says that the cooldown is only reported.
	Shadow bool `json:"shadow,omitempty"`
}

// CooldownsRequest asks for the page of cooldowns that follows After, a [Cooldowns.Next].
type CooldownsRequest struct {
	After string `json:"after,omitempty"`
}

// Cooldowns is one page of the cooldowns in force.
type Cooldowns struct {
	Cooldowns []Cooldown `json:"cooldowns"`
	Next      string     `json:"next,omitempty"`
}

func (c *Cooldowns) addPage(page Cooldowns) { c.Cooldowns = append(c.Cooldowns, page.Cooldowns...) }

// LiftRequest asks to end a cooldown and to forget its steps. What the counter has used stays.
type LiftRequest struct {
	Counter string `json:"counter"`
	By      string `json:"by,omitempty"`
	Reason  string `json:"reason,omitempty"`
}

// RecordingLifetime is how long a replica goes on recording for a recorder that has stopped asking.
const RecordingLifetime = 5 * time.Second

// Record asks for the calls that were recorded since the last request.
//
// A recorder sends it again and again with the same reply subject. The first request starts a
// recording, and each later one fetches what was recorded since. Replicas send nothing unasked, so a
// slow recorder cannot make NATS hold up their replies to callers.
type Record struct {
	// Stop ends the recording.
	Stop bool `json:"stop,omitempty"`
}

// Recorded is a part of one replica's recording.
type Recorded struct {
	Replica string `json:"replica"`
	// Started says that this request began a recording.
	Started bool `json:"started,omitempty"`
	// Stopped marks the last part.
	Stopped bool `json:"stopped,omitempty"`
	// Seen counts the calls since the recording began. Those that the recorder has not received by its
	// end were dropped, whether by the replica or on the way.
	Seen int64 `json:"seen"`
	// Lines holds a [RecordedCall] in each entry.
	Lines []json.RawMessage `json:"lines,omitempty"`
	// Refusal says why the replica does not record.
	Refusal string `json:"refusal,omitempty"`
}

// RecordedCall is one line of a recording. It has either a check or a settlement, in which a token or
// an API key is replaced by its fingerprint.
type RecordedCall struct {
	Time   time.Time       `json:"time"`
	Check  json.RawMessage `json:"check,omitempty"`
	Settle json.RawMessage `json:"settle,omitempty"`
	// TenantTier is the tier that an operator had given the check's tenant, if it was not the policy's.
	TenantTier string `json:"tenant_tier,omitempty"`
	// Turn is the id by which a check that has none of its own can give its turn back.
	Turn string `json:"turn,omitempty"`
}
