// Package history holds all that one seed of the soak test did and saw, and judges it. The rig and the load
// write it, and the judgement reads nothing else.
package history

import (
	"encoding/json"
	"fmt"
	"os"
	"time"
)

// FailoverDelay is how long a primary must be silent before Sentinel replaces it.
const FailoverDelay = 2 * time.Second

// History is the record of one seed.
type History struct {
	Seed uint64
	// Began is the time of day from which all other times count, for reading the logs beside them.
	Began time.Time
	// Ended is when the last of the results had been read.
	Ended  time.Duration
	Faults []Fault
	IDs    IDs
	// Rules are the limits of the policy, by name.
	Rules map[string]Rule
	// WebhooksPerSecond is the pace of each tenant's webhooks.
	WebhooksPerSecond int

	Checks     []Check
	Webhooks   []Webhook
	Deliveries []Delivery
	// Markers holds the writes to each Redis, in order.
	Markers map[string][]Marker
	// RedisReplies holds, for each Redis and in order, the times at which a reply of it went to a Weir.
	RedisReplies map[string][]time.Duration
	// Buffers holds the readings of each Weir's buffer of events, in order.
	Buffers map[string][]BufferReading

	// The remaining fields are read at the end, when the faults are over.
	Counters      []Counter
	Notifications []Notification
	// AuditLogs holds each Weir's own copy of the audit log.
	AuditLogs map[string][]AuditRecord
	// Usage holds what the report of use says of each user, under the rules that are metered.
	Usage map[string]int64
	// Recovery is the time from the end of the last fault until every part was seen to be healthy.
	Recovery time.Duration
	// Unhealthy lists what was still wrong when the wait for recovery ran out.
	Unhealthy []string
	// Crashes lists the processes that ended without being killed.
	Crashes []string
}

// Clock tells the time since a seed began. All times in a history come from one Clock.
type Clock struct{ Start time.Time }

// Now reads the monotonic clock.
func (c Clock) Now() time.Duration { return time.Since(c.Start) }

// Span is a stretch of time. The span of a request begins before it was sent and ends after its reply was
// read, so a slow machine can only widen it.
type Span struct{ From, To time.Duration }

// Overlaps says whether the spans share a moment.
func (s Span) Overlaps(other Span) bool { return s.From <= other.To && other.From <= s.To }

// FaultKind is what is done to a part.
type FaultKind string

// The kinds of fault.
const (
	Kill   FaultKind = "kill"   // SIGKILL, and later a start with the same files.
	Freeze FaultKind = "freeze" // SIGSTOP, and later SIGCONT.
	Stall  FaultKind = "stall"  // No bytes pass to or from the part, and later they all arrive.
	Sever  FaultKind = "sever"  // No bytes pass to or from the part, and later its connections are closed.
)

// Fault is a fault of one part. In a history, the fault was in force throughout its span.
type Fault struct {
	Span
	Kind FaultKind
	Part string
}

// IDs says how long the policy keeps the id of a check without units, and of one with them.
type IDs struct{ Keep, KeepWithUnits time.Duration }

// Rule is a limit for each user. It applies to the resource of the same name.
type Rule struct {
	Algorithm string
	Limit     int64
	// Window is zero for a rule whose window is so long that nothing expires during a seed.
	Window         time.Duration
	Unit           string
	OnStoreFailure string
	// Metered says that a further rule, which refuses nothing, keeps the history of the same checks.
	Metered bool
}

// Outcome is what a caller learnt from one request.
type Outcome string

// The outcomes of a request.
const (
	Accepted Outcome = "accepted" // The check was allowed, the settlement made or the webhook queued.
	Limited  Outcome = "limited"  // A limit refused the check.
	Refused  Outcome = "refused"  // Weir refused it for another reason.
	NotSent  Outcome = "not sent" // It never reached Weir.
	Unknown  Outcome = "unknown"  // It timed out or Weir was unavailable, so it may have taken effect.
)

// Door is a way to the limiter.
type Door string

// The doors that the load uses.
const (
	NATS  Door = ""
	API   Door = "api"
	Proxy Door = "proxy"
)

// Attempt is one request and its reply.
type Attempt struct {
	Span
	Door      Door `json:",omitzero"`
	Outcome   Outcome
	Duplicate bool   `json:",omitzero"`
	Degraded  bool   `json:",omitzero"`
	Detail    string `json:",omitzero"`
}

// AcceptedExactly says that the request was accepted, and not by a limiter that had lost Redis.
func (a Attempt) AcceptedExactly() bool { return a.Outcome == Accepted && !a.Degraded }

// Check is a check or a broadcast, with every attempt to send it. One without an ID has one attempt.
type Check struct {
	Rule, User string
	ID         string `json:",omitzero"`
	Amount     int64
	Attempts   []Attempt
	// Settlements are the attempts to replace Amount by SettledAmount.
	Settlements   []Attempt `json:",omitzero"`
	SettledAmount int64     `json:",omitzero"`
	// Recipients is set for a broadcast.
	Recipients []string `json:",omitzero"`
}

// Webhook is a webhook, with every attempt to hand it to Weir.
type Webhook struct {
	Tenant, ID string
	Attempts   []Attempt
}

// Delivery is a request that reached the webhooks' receiver.
type Delivery struct {
	Tenant, ID string
	Arrived    time.Duration
	// Timestamp is the Unix second in which Weir says that it made the attempt.
	Timestamp int64
	// Succeeded says that the receiver answered 200.
	Succeeded bool
}

// Marker is a write that the rig sent straight to one Redis, and that Redis answered. Redis replicates
// in order, so a marker that is still there at the end shows that the charges just before it are too.
type Marker struct {
	Span
	// Written is false if this Redis was a replica, and refused the write.
	Written bool `json:",omitzero"`
	// Survived says that the last primary had the marker.
	Survived bool `json:",omitzero"`
}

// BufferReading is one reading of the metrics weir_events_buffered and weir_usage_unpublished_seconds.
type BufferReading struct {
	Span
	Empty bool
	// UnpublishedUse is the age of the oldest metered use that JetStream did not have.
	UnpublishedUse time.Duration `json:",omitzero"`
}

// Counter is what Redis held for a user at the end.
type Counter struct {
	Rule, User string
	Used       int64
	// UsedInTwin is the count under a second rule, which applies to the same checks and refuses none.
	UsedInTwin int64
}

// Notification is a message in the stream of notifications.
type Notification struct{ Broadcast, Recipient string }

// AuditRecord is a record of refusals by a limit.
type AuditRecord struct {
	ID, User string
	Count    int64
}

// Save writes the history as JSON.
func (h *History) Save(path string) error {
	data, err := json.Marshal(h)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// Load reads a history that Save wrote.
func Load(path string) (*History, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var h History
	if err := json.Unmarshal(data, &h); err != nil {
		return nil, fmt.Errorf("%s is not a history: %w", path, err)
	}
	return &h, nil
}
