// Package events defines what Weir reports on JetStream, and publishes it without making a reply wait.
package events

import (
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/subjects"
)

// Type is an event's kind, and the last token of its subject.
type Type string

// The event types.
const (
	Hit     Type = "hit"     // a limit or a rule's block refused a check; Shadow if it only would have
	Block   Type = "block"   // an operator's block refused a check
	Bypass  Type = "bypass"  // a check skipped every rule
	Agent   Type = "agent"   // an AI agent made a call, allowed or not
	Budget  Type = "budget"  // how much of its budget a tenant is using
	Store   Type = "store"   // Redis went down, is still down, or is up
	Admin   Type = "admin"   // an operator changed something
	Webhook Type = "webhook" // what became of a webhook
	Backlog Type = "backlog" // a bucket's oldest webhook has waited past the alert's threshold
)

// Subject is where events of this type are published.
func (t Type) Subject() string { return subjects.EventPrefix + string(t) }

// Values of [Event.Status].
const (
	Allowed = "allowed" // Agent
	Refused = "refused" // Agent
	Down    = "down"    // Store; repeated every [DownReminder]
	Up      = "up"      // Store; also sent when a replica starts
)

// DownReminder is how often a replica repeats that its store is down. A replica that has gone quiet
// for several of these has stopped.
const DownReminder = 5 * time.Second

// LevelInterval is how often Budget and Backlog events are sent while there is something to report.
const LevelInterval = 10 * time.Second

// Event is one message of the event stream. It stays comparable, since equal events fold into one.
type Event struct {
	ID   string    `json:"id"`
	Type Type      `json:"type"`
	Time time.Time `json:"time"`
	// Count is how many identical occurrences this event stands for. On a Budget event it is the
	// amount that the replica admitted since its last one.
	Count int64 `json:"count"`

	Resource string `json:"resource,omitempty"`
	Service  string `json:"service,omitempty"`
	Tenant   string `json:"tenant,omitempty"`
	User     string `json:"user,omitempty"`
	// Principal is "user:ID", "token:FINGERPRINT" or "api_key:FINGERPRINT"; empty if anonymous.
	Principal string `json:"principal,omitempty"`
	// IP is an IPv4 address or an IPv6 /64. Only an anonymous hit has it.
	IP string `json:"ip,omitempty"`

	Rule   string          `json:"rule,omitempty"`
	Reason subjects.Reason `json:"reason,omitempty"`
	Limit  int64           `json:"limit,omitempty"`
	Shadow bool            `json:"shadow,omitempty"`
	Bypass string          `json:"bypass,omitempty"`
	Intent string          `json:"intent,omitempty"`
	Status string          `json:"status,omitempty"`

	// Used is a budget's level at the replica's latest check, over all replicas.
	Used     int64 `json:"used,omitempty"`
	WindowMS int64 `json:"window_ms,omitempty"`

	Replica string    `json:"replica,omitempty"`
	Since   time.Time `json:"since,omitzero"`
	Error   string    `json:"error,omitempty"`

	// Act is an admin subject's tail, such as "tier.set". Detail is what was set, and never holds an
	// address, account or token. By is who says they did it.
	Act    string `json:"act,omitempty"`
	Detail string `json:"detail,omitempty"`
	By     string `json:"by,omitempty"`

	// Webhook is the id that the sender was given. Host is its receiver, without path or credentials.
	Webhook    string `json:"webhook,omitempty"`
	Queue      string `json:"queue,omitempty"`
	Host       string `json:"host,omitempty"`
	Attempts   int    `json:"attempts,omitempty"`
	HTTPStatus int    `json:"http_status,omitempty"`
	// Pending is how many webhooks a Backlog holds. Since is when the oldest was accepted.
	Pending int64 `json:"pending,omitempty"`
}

// Values of [Event.Status] for a Webhook event.
const (
	Delivered = "delivered"
	Retrying  = "retrying"
	Dead      = "dead"
)

// StreamName is the stream that holds every event.
const StreamName = "WEIR_EVENTS"

// Stream is how the event stream is created. When it is full, the oldest events go.
func Stream(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name:        StreamName,
		Description: "Weir: hits and other events",
		Subjects:    []string{subjects.EventPrefix + ">"},
		MaxAge:      7 * 24 * time.Hour,
		MaxBytes:    1 << 30,
		Replicas:    replicas,
	}
}
