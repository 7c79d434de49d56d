// Package events defines what Weir reports on JetStream, and publishes it without making a reply wait.
//
// An emitted event is first counted in a table (table.go), where identical events share a row and a
// flood is folded (fold.go). Once a second the rows are encoded into a buffer (outbox.go), from which
// they are published until JetStream acknowledges them (publisher.go).
package events

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/subjects"
)

// Type is an event's kind, and the last token of its subject.
type Type string

// The event types.
const (
	Hit     Type = "hit"     // a rule refused a check, or a shadow rule would have
	Block   Type = "block"   // an operator's block refused a check
	Bypass  Type = "bypass"  // a check skipped every rule
	Agent   Type = "agent"   // an AI agent made a call, allowed or not
	Budget  Type = "budget"  // how much of its budget a tenant is using
	Store   Type = "store"   // Redis went down, is still down, or is up
	Admin   Type = "admin"   // an operator changed something
	Webhook Type = "webhook" // what became of a webhook
	Backlog Type = "backlog" // a tenant's oldest webhook in a queue has waited too long
	Quota   Type = "quota"   // a counter reached one of its rule's notify thresholds

	Cooldown Type = "cooldown" // a rule shut out a caller that ignored its waits, or a shadow rule would have
	Adaptive Type = "adaptive" // limits were lowered for a service's load, or are back to normal
)

// Subject is where events of this type are published.
func (t Type) Subject() string { return subjects.EventPrefix + string(t) }

// Values of [Event.Status] for an Agent event.
const (
	Allowed = "allowed"
	Refused = "refused"
)

// Values of [Event.Status] for a Store event.
const (
	Down = "down" // repeated every [DownReminder]
	Up   = "up"   // also sent when a replica starts
)

// Values of [Event.Status] for a Webhook event.
const (
	Delivered = "delivered"
	Retrying  = "retrying"
	Dead      = "dead"
)

// Values of [Event.Status] for an Adaptive event.
const (
	Lowered  = "lowered"
	Restored = "restored"
)

// DownReminder is how often a replica repeats that its store is down. A replica that has gone quiet
// for several of these has stopped.
const DownReminder = 5 * time.Second

// LevelInterval is how often Budget and Backlog events are sent while there is something to report.
const LevelInterval = 10 * time.Second

// Event is one message of the event stream. Its JSON names are stored and read by other programs, so
// they never change. It must stay comparable, because equal events are counted as one.
type Event struct {
	ID   string    `json:"id"`
	Type Type      `json:"type"`
	Time time.Time `json:"time"`
	// Count is how many occurrences this event stands for. On a Budget event it is the amount that
	// the replica has charged since its last one, after settlements.
	Count int64 `json:"count"`
	// Folded says that the occurrences were not identical. The event has only the fields that they
	// had in common.
	Folded bool `json:"folded,omitempty"`

	Resource string `json:"resource,omitempty"`
	Service  string `json:"service,omitempty"`
	Tenant   string `json:"tenant,omitempty"`
	User     string `json:"user,omitempty"`
	// Principal is "user:ID", "token:FINGERPRINT" or "api_key:FINGERPRINT"; empty if anonymous.
	Principal string `json:"principal,omitempty"`
	// KeyName is the name of an issued key, whose id is the fingerprint in Principal.
	KeyName string `json:"key_name,omitempty"`
	// IP is an IPv4 address or an IPv6 /64. Only an anonymous caller's hit or cooldown has it.
	IP string `json:"ip,omitempty"`

	// From is the address that a refused check came from, whoever it claimed to be. It is never published,
	// and only shows a flood for what it is.
	From string `json:"-"`

	Rule   string          `json:"rule,omitempty"`
	Reason subjects.Reason `json:"reason,omitempty"`
	Limit  int64           `json:"limit,omitempty"`
	Shadow bool            `json:"shadow,omitempty"`
	Bypass string          `json:"bypass,omitempty"`
	Intent string          `json:"intent,omitempty"`
	Status string          `json:"status,omitempty"`

	// Used is what the tenant's counter, which all replicas share, held at the time of a Budget event.
	Used     int64 `json:"used,omitempty"`
	WindowMS int64 `json:"window_ms,omitempty"`
	// Refunded is by how much settlements gave back more than the replica admitted. Count is then
	// zero, since no count is negative.
	Refunded int64 `json:"refunded,omitempty"`

	// Threshold is the percentage that a Quota event's counter has reached, of Included if that is set and
	// otherwise of Limit. Used is what the counter held then, and Reset is when its period ends, in Unix
	// seconds. Detail has any fields besides the tenant and the principal that its rule counts per.
	Threshold float64 `json:"threshold,omitempty"`
	Included  int64   `json:"included,omitempty"`
	Unit      string  `json:"unit,omitempty"`
	Reset     int64   `json:"reset,omitempty"`

	// Adaptive names an entry of the policy's adaptive section, and Factor is the share of its limits that is
	// now in force. Detail is the cause, and Since is when they were first lowered.
	Adaptive string  `json:"adaptive,omitempty"`
	Factor   float64 `json:"factor,omitempty"`

	// Replica is the limiter that sent a Store event. Since is when its store went down.
	Replica string    `json:"replica,omitempty"`
	Since   time.Time `json:"since,omitzero"`
	Error   string    `json:"error,omitempty"`

	// Act is what an operator did, named as its subject is after "admin.", such as "tier.set". Detail
	// is what was set, and never holds an address, account or token. By is the name that the request
	// gave for its sender, which Weir cannot verify. Reason, above, is then the operator's own text.
	Act    string `json:"act,omitempty"`
	Detail string `json:"detail,omitempty"`
	By     string `json:"by,omitempty"`
	// These name the address or network, and the account, that an operator acted on.
	AddressFingerprint string `json:"address_fingerprint,omitempty"`
	AccountFingerprint string `json:"account_fingerprint,omitempty"`

	// Webhook is the id that the sender was given. Host is its receiver, without path or credentials.
	Webhook    string `json:"webhook,omitempty"`
	Queue      string `json:"queue,omitempty"`
	Host       string `json:"host,omitempty"`
	Attempts   int    `json:"attempts,omitempty"`
	HTTPStatus int    `json:"http_status,omitempty"`
	// Pending is how many webhooks a Backlog holds. Since is when the oldest was accepted.
	Pending int64 `json:"pending,omitempty"`
}

// StreamName is the stream that holds every event.
var StreamName = streams.Events.Name

// Stream is how the event stream is created. When it is full, the oldest events go.
func Stream(replicas int) jetstream.StreamConfig {
	return streams.Events.With(jetstream.StreamConfig{
		Description: "Weir: hits and other events",
		Subjects:    []string{subjects.EventPrefix + ">"},
		MaxAge:      7 * 24 * time.Hour,
		Replicas:    replicas,
	})
}

const (
	// maxCount keeps sums of counts far from overflow.
	maxCount = 1e15
	// maxBytes is twice the size of an event in which every value is as long as it may be, and escaped.
	maxBytes = 32 << 10
)

// TypeOf is the type of the events on a subject.
func TypeOf(subject string) Type { return Type(strings.TrimPrefix(subject, subjects.EventPrefix)) }

// Decode reads an event from the stream. It ignores fields that a later release may add.
func Decode(subject string, data []byte) (Event, error) {
	var event Event
	if len(data) > maxBytes {
		return event, fmt.Errorf("is larger than %d bytes", maxBytes)
	}
	if err := json.Unmarshal(data, &event); err != nil {
		return event, errors.New("not the JSON of an event") // The parser's error might quote an address.
	}
	switch year := event.Time.UTC().Year(); {
	case event.ID == "":
		return event, errors.New("id: is required")
	case event.Type != TypeOf(subject):
		return event, fmt.Errorf("type: %.40q does not match the subject", event.Type)
	case year < 1970 || year > 2200:
		return event, errors.New("time: is missing or out of range")
	case event.Count < 0 || event.Count > maxCount || (event.Count == 0 && event.Type != Budget):
		return event, errors.New("count: is missing or out of range")
	case event.Refunded < 0 || event.Refunded > maxCount:
		return event, errors.New("refunded: is out of range")
	}
	return event, nil
}
