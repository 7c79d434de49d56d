package admin

import (
	"encoding/json"
	"time"

	"github.com/weir/weir/subjects"
)

// RecordSubject takes a [Record], and every replica answers with one or more [Recorded].
//
// A recorder sends it again and again with the same reply subject. The first request starts a
// recording, and each later one fetches what was recorded since. Replicas send nothing unasked, so a
// slow recorder cannot make NATS hold up their replies to callers.
const RecordSubject = subjects.AdminPrefix + "record"

// RecordingLifetime is how long a replica goes on recording for a recorder that has stopped asking.
const RecordingLifetime = 5 * time.Second

// Record asks for the calls that were recorded since the last request.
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
}
