// Package auditlog defines the audit log's records, and how they are searched.
package auditlog

import (
	"cmp"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
)

// Values of [Record.Action].
const (
	RateLimited    = "rate_limited"
	ShadowLimited  = "shadow_limited"
	Blocked        = "blocked"
	Bypassed       = "bypassed"
	AgentCall      = "agent_call"
	Admin          = "admin"
	Cooldown       = "cooldown"
	ShadowCooldown = "shadow_cooldown"
)

// Actions lists every action.
var Actions = []string{RateLimited, ShadowLimited, Blocked, Bypassed, AgentCall, Admin, Cooldown, ShadowCooldown}

// actionOf has an entry for each type of event that is audited.
var actionOf = map[events.Type]string{
	events.Hit: RateLimited, events.Block: Blocked, events.Bypass: Bypassed, events.Agent: AgentCall, events.Admin: Admin,
	events.Cooldown: Cooldown,
}

// Record is one entry of the audit log. It names an address, an account or a token only by fingerprint.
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
	// Folded says that the record stands for part of a flood, and has only the fields that all of its
	// occurrences had in common.
	Folded bool `json:"folded,omitzero" bson:"folded,omitempty"`

	ActorType string `json:"actor_type,omitempty"`
	Intent    string `json:"intent,omitempty"`
	Status    string `json:"status,omitempty"`

	Detail string `json:"detail,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`

	// Principal is who called, or whom an operator acted on, as alerts show it. Records of the first
	// release have none.
	Principal string `json:"principal,omitempty"`
	// KeyName is the name of an issued key, whose id is the fingerprint in Principal.
	KeyName string `json:"keyName,omitempty" bson:"keyName,omitempty"`
	// These name the address or network, and the account, that an operator acted on.
	AddressFingerprint string `json:"addressFingerprint,omitempty"`
	AccountFingerprint string `json:"accountFingerprint,omitempty"`
}

// Caller returns the record's principal. For a record of the first release, it is the user if there is one.
func (r *Record) Caller() string {
	if r.Principal == "" && r.PersonID != "" {
		return check.User + ":" + r.PersonID
	}
	return r.Principal
}

// Audited says whether the events on a subject become records.
func Audited(subject string) bool { return actionOf[events.TypeOf(subject)] != "" }

// Parse turns a message on an [Audited] subject into its record.
func Parse(subject string, data []byte) (Record, error) {
	event, err := events.Decode(subject, data)
	if err != nil {
		return Record{}, err
	}
	record := Record{
		ID: event.ID, Action: actionOf[event.Type], Resource: event.Resource, PersonID: event.User, TenantID: event.Tenant,
		Timestamp: event.Time.UTC().Truncate(time.Millisecond), Rule: event.Rule, Count: event.Count, Folded: event.Folded,
		Principal: event.Principal, KeyName: event.KeyName,
	}
	switch {
	case event.Type == events.Hit && event.Shadow:
		record.Action = ShadowLimited
	case event.Type == events.Cooldown:
		record.Detail, record.AddressFingerprint = event.Detail, events.AddressFingerprint(event.IP)
		if event.Shadow {
			record.Action = ShadowCooldown
		}
	case event.Type == events.Bypass:
		record.Rule = event.Bypass
	case event.Type == events.Agent:
		record.ActorType, record.Intent, record.Status = "ai_agent", event.Intent, event.Status
	case event.Type == events.Admin:
		record.Resource, record.Rule = event.Act, cmp.Or(event.Rule, event.Queue)
		record.Detail, record.By, record.Reason = event.Detail, event.By, string(event.Reason)
		record.AddressFingerprint, record.AccountFingerprint = event.AddressFingerprint, event.AccountFingerprint
	}
	return record, nil
}
