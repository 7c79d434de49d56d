package admin

import (
	"time"
)

// ReplicaState is what is known of a replica.
type ReplicaState string

// The states.
const (
	Running ReplicaState = "running"
	Silent  ReplicaState = "silent"  // It has stopped sending heartbeats, and did not say that it would.
	Stopped ReplicaState = "stopped" // It stopped cleanly.
)

// Roster is the replicas that run, and those that should. No list in it is null.
type Roster struct {
	Replicas []Replica `json:"replicas"`
	// Problems has first the processes without which a role has no replica.
	Problems []ReplicaProblem `json:"problems"`
	// NotStored says why the roster cannot be read from or written to NATS. It may then lack replicas.
	NotStored string `json:"not_stored,omitempty"`
}

// Replica is one run of one role.
type Replica struct {
	Role    string `json:"role"`
	Replica string `json:"replica"`
	// Process is HOST:PID.
	Process   string       `json:"process"`
	Started   time.Time    `json:"started"`
	LastHeard time.Time    `json:"last_heard"`
	State     ReplicaState `json:"state"`
	// Problem says why a running replica cannot work.
	Problem string `json:"problem,omitempty"`
	// Policy is the digest of a running limiter's policy. PolicyProblem says why its process's policy file is not in force.
	Policy        string `json:"policy,omitempty"`
	PolicyProblem string `json:"policy_problem,omitempty"`
}

// ReplicaProblem is a process that should be started again, or else dismissed.
type ReplicaProblem struct {
	Process string   `json:"process"`
	Host    string   `json:"host"`
	Roles   []string `json:"roles"`
	// RolesDown has those of Roles that no other process runs.
	RolesDown []string `json:"roles_down"`
	// State is Silent or Stopped, and Since is when the process was last heard.
	State ReplicaState `json:"state"`
	Since time.Time    `json:"since"`
	// Summary says what happened and which process to restart. It offers no command for that: only
	// the process's own flags lead to the same NATS, Redis and policy.
	Summary string `json:"summary"`
	// Dismiss is the command that says that the process is gone on purpose.
	Dismiss string `json:"dismiss"`
}

// DismissRequest asks Weir to forget the silent and stopped replicas of a process or of a role.
type DismissRequest struct {
	// Name is a process, as HOST:PID, or a role.
	Name   string `json:"name"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Dismissed lists the replicas that were forgotten.
type Dismissed struct {
	Replicas []Replica `json:"replicas"`
}
