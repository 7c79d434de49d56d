// Package limiteradmin names what operators can ask of the limiter role, besides the live changes
// of package overrides.
package limiteradmin

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// The subjects.
const (
	// ResetSubject takes a [Reset] and answers with a [ResetDone].
	ResetSubject = subjects.AdminPrefix + "reset"
	// PolicySubject answers with the [policy.Document] in force.
	PolicySubject = subjects.AdminPrefix + "policy"
	// ExplainSubject takes an [Explain] and answers with an [Explained]. Nothing is charged.
	ExplainSubject = subjects.AdminPrefix + "explain"
	// StatusSubject is answered by every replica, each with its [Status].
	StatusSubject = subjects.AdminPrefix + "status"
)

// Reset forgets the counters that are kept by nothing but the given fields, with their blocks and leases.
type Reset struct {
	// Rule confines the reset to one rule. It is the only way to reset a counter that all callers share.
	Rule string `json:"rule,omitempty"`
	By   string `json:"by,omitempty"`
	// Check holds the fields. It needs no resource.
	Check subjects.Check `json:"check"`
}

// ResetDone lists the rules under which a counter was reset.
type ResetDone struct {
	Rules []string `json:"rules"`
}

// Explain asks which rules apply to a check, or to a lease.
type Explain struct {
	Check json.RawMessage `json:"check"`
	Lease bool            `json:"lease,omitempty"`
}

// Explained accounts for every rule, with live changes in force.
type Explained struct {
	policy.Explanation
	// Decision is what a peek gives, with its gates. A lease has none.
	Decision *subjects.Decision `json:"decision,omitempty"`
}

// Status is one replica's state.
type Status struct {
	// Replica is the host's name and a suffix that differs at every start.
	Replica string    `json:"replica"`
	Started time.Time `json:"started"`
	// Policy is a digest of the policy in force. Replicas that agree have the same.
	Policy string      `json:"policy"`
	Store  StoreStatus `json:"store"`
	// Services holds the decisions since the start, under the bounded service label of the metrics.
	Services map[string]Tally `json:"services"`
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

// Statuses collects the replicas that answer before ctx ends, in the order of their names.
func Statuses(ctx context.Context, nc *nats.Conn) ([]Status, error) {
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return nil, err
	}
	defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if err := nc.PublishRequest(StatusSubject, inbox.Subject, nil); err != nil {
		return nil, err
	}
	statuses := []Status{}
	for {
		msg, err := inbox.NextMsgWithContext(ctx)
		if ctx.Err() != nil || errors.Is(err, nats.ErrNoResponders) {
			slices.SortFunc(statuses, func(a, b Status) int { return strings.Compare(a.Replica, b.Replica) })
			return statuses, nil
		}
		var status Status
		if err == nil {
			err = json.Unmarshal(msg.Data, &status)
		}
		if err != nil {
			return nil, err
		}
		statuses = append(statuses, status)
	}
}
