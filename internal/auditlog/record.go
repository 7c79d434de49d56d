// Package auditlog defines the audit log's records, and how they are searched.
package auditlog

import (
	"cmp"
	"time"

	"github.com/weir/weir/internal/events"
)

// The actions.
const (
	RateLimited   = "rate_limited"
	ShadowLimited = "shadow_limited"
	Blocked       = "blocked"
	Bypassed      = "bypassed"
	AgentCall     = "agent_call"
	Admin         = "admin"
)

// Actions lists every action.
var Actions = []string{RateLimited, ShadowLimited, Blocked, Bypassed, AgentCall, Admin}

// actions has the types of event that are audited.
var actions = map[events.Type]string{
	events.Hit: RateLimited, events.Block: Blocked, events.Bypass: Bypassed, events.Agent: AgentCall, events.Admin: Admin,
}

// Record is one entry of the audit log. It has no field for an address, an account or a token.
// Its fields are stored, so they may be added to but never changed.
type Record struct {
	ID        string    `json:"id"`
	Action    string    `json:"action"`
	Resource  string    `json:"resource"`
	PersonID  string    `json:"personId,omitempty"`
	TenantID  string    `json:"tenantId,omitempty"`
	Timestamp time.Time `json:"timestamp"`
	// Rule is the rule that refused, the rule or queue that was changed, or the name of the bypass.
	Rule  string `json:"rule,omitempty"`
	Count int64  `json:"count"`

	ActorType string `json:"actor_type,omitempty"`
	Intent    string `json:"intent,omitempty"`
	Status    string `json:"status,omitempty"`

	Detail string `json:"detail,omitempty"`
	By     string `json:"by,omitempty"`
}

// Audited says whether the events on a subject become records.
func Audited(subject string) bool { return actions[events.TypeOf(subject)] != "" }

// Parse turns a message on an [Audited] subject into its record.
func Parse(subject string, data []byte) (Record, error) {
	event, err := events.Decode(subject, data)
	if err != nil {
		return Record{}, err
	}
	record := Record{
		ID: event.ID, Action: actions[event.Type], Resource: event.Resource, PersonID: event.User, TenantID: event.Tenant,
		Timestamp: event.Time.UTC().Truncate(time.Millisecond), Rule: event.Rule, Count: event.Count,
	}
	switch {
	case event.Type == events.Hit && event.Shadow:
		record.Action = ShadowLimited
	case event.Type == events.Bypass:
		record.Rule = event.Bypass
	case event.Type == events.Agent:
		record.ActorType, record.Intent, record.Status = "ai_agent", event.Intent, event.Status
	case event.Type == events.Admin:
		record.Resource, record.Rule = event.Act, cmp.Or(event.Rule, event.Queue)
		record.Detail, record.By = event.Detail, event.By
	}
	return record, nil
}
