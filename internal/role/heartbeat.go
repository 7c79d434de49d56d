package role

import (
	"errors"
	"fmt"
	"time"

	"github.com/go-json-experiment/json"
)

// HeartbeatSubject is where heartbeats are published. It is under _WEIR.alerts because docker/nats.conf's permissions
// let each role publish there, let the alerts role subscribe, and let no caller do either.
const HeartbeatSubject = "_WEIR.alerts.heartbeat.v1"

// Format is the version of what this release stores.
const Format = 3

// HeartbeatInterval is the time between two heartbeats of one replica.
const HeartbeatInterval = 2 * time.Second

const (
	// MaxFull is how many full things one heartbeat may list.
	MaxFull = 32
	// maxTextBytes bounds each text of a heartbeat.
	maxTextBytes = 512
	// maxMessageBytes has room for a heartbeat whose texts are all at their bound, and escaped.
	maxMessageBytes = 6 * maxTextBytes * (3*MaxFull + 8)
)

// Heartbeat is how a replica says that it is alive, and what is wrong with it. Package roster listens.
//
// It holds the replica's whole state, so losing one does no harm. It is a plain NATS message and not an
// event, because it matters most when JetStream or the event buffer is full.
type Heartbeat struct {
	// Role is the name that --roles takes, such as "limiter".
	Role string `json:"role"`
	// Replica names one run of the role. A restart gets a new name.
	Replica string `json:"replica"`
	// Process is HOST:PID. The roles that run in one process share it.
	Process string    `json:"process"`
	Started time.Time `json:"started"`
	// Format is the replica's [Format]. It is 0 for the first two.
	Format int `json:"format,omitempty"`
	// Stopping is set on the last heartbeat of a replica that stops cleanly.
	Stopping bool `json:"stopping,omitempty"`
	// Problem says why the replica cannot work. It is empty while it can.
	Problem string `json:"problem,omitempty"`
	// Policy is the digest of a limiter's policy. PolicyProblem says why the process's policy file is not in force.
	Policy        string `json:"policy,omitempty"`
	PolicyProblem string `json:"policy_problem,omitempty"`
	// Full lists the shared things that the replica has lately found full.
	Full []Full `json:"full,omitempty"`
	// FailingTargets says why on-call targets take no pages, by target. Only the alerts role sets it.
	FailingTargets map[string]string `json:"failing_targets,omitempty"`
}

// Full says that something which tenants share has run out of room.
type Full struct {
	// What names the thing, such as "events" or "queue/default". With the role it is the subject of
	// the alert, so it must be the same on every replica, and must hold no caller's text.
	What string `json:"what"`
	// Holder is whoever holds the most of it, such as "tenant acme" or "user:ada". It may be empty.
	Holder string `json:"holder,omitempty"`
	// Effect tells on-call, in a sentence, what Weir does about it. It must hold no caller's text.
	Effect string `json:"effect,omitempty"`
}

// TenantHolder returns the [Full.Holder] that names a tenant. It is empty if the tenant is.
func TenantHolder(tenant string) string {
	if tenant == "" {
		return ""
	}
	return "tenant " + tenant
}

// DecodeHeartbeat reads a heartbeat. It ignores fields that a later release may add.
func DecodeHeartbeat(data []byte) (Heartbeat, error) {
	var message Heartbeat
	if len(data) > maxMessageBytes {
		return message, fmt.Errorf("a heartbeat is at most %d bytes", maxMessageBytes)
	}
	if err := json.Unmarshal(data, &message); err != nil {
		return message, err
	}
	if message.Role == "" || message.Replica == "" || message.Process == "" {
		return message, errors.New("a heartbeat needs a role, a replica and a process")
	}
	message.Full = message.Full[:min(len(message.Full), MaxFull)]
	return message, nil
}
