package admin

import (
	"time"

	"github.com/weir/weir/subjects"
)

// A replica answers these only once its policy has had a cooldown.
const (
	// CooldownListSubject takes a [ListCooldowns] and answers with [Cooldowns].
	CooldownListSubject = subjects.AdminPrefix + "cooldown.list"
	// CooldownLiftSubject takes a [LiftCooldown] and answers with the [Cooldown] that was lifted.
	CooldownLiftSubject = subjects.AdminPrefix + "cooldown.lift"
)

// Cooldown is a time for which a rule shuts out one counter, whose caller ignored its waits.
type Cooldown struct {
	// Counter is the rule's name and a hash of the fields that it counts per.
	Counter string `json:"counter"`
	Rule    string `json:"rule,omitempty"`
	// These describe a call that was refused on the counter, as events do. Only an anonymous one has IP.
	Resource  string `json:"resource,omitempty"`
	Tenant    string `json:"tenant,omitempty"`
	User      string `json:"user,omitempty"`
	Principal string `json:"principal,omitempty"`
	IP        string `json:"ip,omitempty"`
	// Step is 1 for the counter's first cooldown, 2 for the next, and so on.
	Step  int       `json:"step,omitempty"`
	Since time.Time `json:"since"`
	Until time.Time `json:"until,omitzero"`
	// Shadow says that the cooldown is only reported.
	Shadow bool `json:"shadow,omitempty"`
}

// ListCooldowns asks for the page of cooldowns that follows After, a [Cooldowns.Next].
type ListCooldowns struct {
	After string `json:"after,omitempty"`
}

// Cooldowns is one page of the cooldowns in force.
type Cooldowns struct {
	Cooldowns []Cooldown `json:"cooldowns"`
	Next      string     `json:"next,omitempty"`
}

// LiftCooldown asks to end a cooldown and to forget its steps. What the counter has used stays.
type LiftCooldown struct {
	Counter string `json:"counter"`
	By      string `json:"by,omitempty"`
	Reason  string `json:"reason,omitempty"`
}
