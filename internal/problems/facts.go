package problems

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
)

// startingFor is how long after its start a role that does not answer is taken to be starting.
const startingFor = 20 * time.Second

// Trouble is the reason why a request went unanswered.
type Trouble string

// The troubles.
const (
	NoNATS Trouble = "no_nats"
	NoRole Trouble = "no_role"
	Denied Trouble = "not_allowed"
	Failed Trouble = "failed"
)

// Answer is a role's last answer, together with whatever has gone wrong since.
type Answer[T any] struct {
	// Data is nil until the first answer.
	Data    *T        `json:"data,omitempty"`
	At      time.Time `json:"at,omitzero"`
	Trouble Trouble   `json:"trouble,omitempty"`
	Error   string    `json:"error,omitempty"`
}

// Current returns the answer, or nil if there is none or something has gone wrong since.
func (a Answer[T]) Current() *T {
	if a.Trouble != "" {
		return nil
	}
	return a.Data
}

// Awaited says that the first request has neither been answered nor failed.
func (a Answer[T]) Awaited() bool { return a.Data == nil && a.Trouble == "" }

// Facts is what the roles have answered.
type Facts struct {
	Now      time.Time
	Limiters Answer[[]admin.LimiterStatus]
	Roster   Answer[admin.Roster]
	Alerts   Answer[admin.AlertStatus]
	Gateways Answer[[]admin.GatewayStatus]
	Webhooks Answer[admin.Queues]
	// Stranded is what waits in JetStream, the largest backlog first. It is asked for only while no outbound role answers.
	Stranded Answer[[]admin.Bucket]
	// Cleared lists the tenants for which dead_letters is firing, but which have none left.
	Cleared []string
	// ChangesOf returns the live changes that concern one of [Problem.About]. It may be nil.
	ChangesOf func(about string) []overrides.Change
}

// Complete says that no role's first answer is still awaited. Until then, an empty list means nothing.
func (f *Facts) Complete() bool {
	return !f.Limiters.Awaited() && !f.Roster.Awaited() && !f.Alerts.Awaited() && !f.Gateways.Awaited() && !f.Webhooks.Awaited() &&
		(f.Webhooks.Trouble == "" || !f.Stranded.Awaited())
}

// Absence says why a role does not answer, and what to do.
type Absence struct {
	Title  string `json:"title"`
	Advice string `json:"advice"`

	starting bool
}

// AbsenceOf explains that nobody is subscribed to a role's requests. It offers no command to start the role,
// because only a process's own flags lead to the same NATS, Redis and policy.
func (f *Facts) AbsenceOf(role string) Absence {
	var gone []string
	var running, starting bool
	for _, replica := range f.replicasOf(role) {
		if replica.State == admin.Running {
			running, starting = true, starting || f.Now.Sub(replica.Started) < startingFor
		} else {
			gone = append(gone, replica.Process)
		}
	}
	const how = " with the flags and environment that it had."
	switch {
	case starting:
		return Absence{"The " + role + " role is starting", "It should answer in a few seconds.", true}
	case running:
		return Absence{Title: "The " + role + " role does not answer", Advice: "It may have just died. See its log."}
	case len(gone) > 0:
		return Absence{Title: "The " + role + " role is not running", Advice: "Restart process " + strings.Join(gone, " and ") + "," + how}
	default:
		return Absence{Title: "The " + role + " role is not running", Advice: "If a process ran it, restart that process" + how}
	}
}

func (f *Facts) replicasOf(role string) []admin.Replica {
	known := cmp.Or(f.Roster.Data, new(admin.Roster))
	return slices.DeleteFunc(slices.Clone(known.Replicas), func(r admin.Replica) bool { return r.Role != role })
}
