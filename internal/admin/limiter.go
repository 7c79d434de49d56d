// Package admin holds what operators can ask of Weir's roles: each request's subject and messages.
package admin

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// The subjects.
const (
	// ResetSubject takes a [Reset] and answers with a [ResetDone].
	ResetSubject = subjects.AdminPrefix + "reset"
	// PolicySubject takes a [PolicyRequest] and answers with a [PolicyPage] of the policy in force.
	PolicySubject = subjects.AdminPrefix + "policy"
	// ExplainSubject takes an [Explain] and answers with an [Explained]. Nothing is charged.
	ExplainSubject = subjects.AdminPrefix + "explain"
	// LimiterStatusSubject is answered by every replica, each with its [LimiterStatus].
	LimiterStatusSubject = subjects.AdminPrefix + "status"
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
	// Decision is what a peek gives, with its gates. A lease has none.
	Decision *subjects.Decision `json:"decision,omitempty"`
	// Next is set if more rules follow on another page.
	Next string `json:"next,omitempty"`
}

// LimiterStatus is one replica's state.
type LimiterStatus struct {
	// Replica is the host's name and a suffix that differs at every start.
	Replica string    `json:"replica"`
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
}

// StoreStatus is the health of a replica's counter store.
type StoreStatus struct {
	// Kind is "redis" or "memory".
	Kind  string    `json:"kind"`
	Up    bool      `json:"up"`
	Since time.Time `json:"since,omitzero"`
	Error string    `json:"error,omitempty"`
}

// Tally counts decisions. Degraded ones are among the allowed or the refused.
type Tally struct {
	Allowed  int64 `json:"allowed"`
	Refused  int64 `json:"refused"`
	Degraded int64 `json:"degraded"`
}

// LimiterStatuses collects the replicas that answer before ctx ends, in the order of their names.
func LimiterStatuses(ctx context.Context, nc *nats.Conn) ([]LimiterStatus, error) {
	statuses, err := rpc.Gather[LimiterStatus](ctx, nc, LimiterStatusSubject)
	slices.SortFunc(statuses, func(a, b LimiterStatus) int { return strings.Compare(a.Replica, b.Replica) })
	return statuses, err
}
