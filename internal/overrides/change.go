// Package overrides keeps the changes that operators make while Weir runs: tenants' tiers, limits, cycle
// days and grants, and blocks. They live in a NATS key-value bucket, and every replica holds a copy.
package overrides

import (
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/weir/weir/internal/check"
)

// Kind is what a change changes.
type Kind string

// The kinds of change.
const (
	Tier  Kind = "tier"
	Limit Kind = "limit"
	Block Kind = "block"

	// These have no subjects to set, unset and list them. See cycle.go and grant.go.
	cycle Kind = "cycle"
	grant Kind = "grant"
)

// Setting is what a change says. A tier has Tenant and Tier; a limit has Tenant, Rule and Limit; a
// block has one of IP, User, Tenant and Fingerprint.
type Setting struct {
	Tenant string `json:"tenant,omitempty"`
	Tier   string `json:"tier,omitempty"`
	// Rule is the name of a rule or of a queue.
	Rule  string `json:"rule,omitempty"`
	Limit string `json:"limit,omitempty"`

	// IP is an address or a CIDR.
	IP   string `json:"ip,omitempty"`
	User string `json:"user,omitempty"`
	// Fingerprint is that of a token or an API key.
	Fingerprint string `json:"fingerprint,omitempty"`
	// Anonymous confines a block to checks that have no principal.
	Anonymous bool `json:"anonymous,omitempty"`

	// Automatic marks a block that Weir set by itself. It never shortens another, and takes no room from operators.
	Automatic bool `json:"automatic,omitempty"`

	// By is who made the change. Weir does not verify it.
	By string `json:"by,omitempty"`
	// Reason is why, in the operator's words.
	Reason string `json:"reason,omitempty"`
}

// Change is a change in force, as it is stored and listed.
type Change struct {
	Kind Kind `json:"kind"`
	Setting
	// CycleDay is the day that an operator gave the tenant. It is shown with a tier, but stored apart.
	CycleDay int       `json:"cycle_day,omitempty"`
	Since    time.Time `json:"since"`
	Until    time.Time `json:"until,omitzero"`
}

// ListRequest asks for the page of changes that follows After, a [Listing.Next].
type ListRequest struct {
	After string `json:"after,omitempty"`
}

// Listing is one page of the changes in force.
type Listing struct {
	Changes []Change `json:"changes"`
	Next    string   `json:"next,omitempty"`
}

// target is what a change is about. A new change replaces the one with the same target.
type target struct {
	kind Kind
	// by says what name is: a tenant, a network, a user or a fingerprint.
	by, name  string
	rule      string
	anonymous bool
}

// The values of target.by. They are part of the stored keys.
const (
	byTenant      = "tenant"
	byNetwork     = "ip"
	byUser        = "user"
	byFingerprint = "fingerprint"
)

func (c *Change) target() target {
	t := target{kind: c.Kind, by: byTenant, name: c.Tenant, rule: c.Rule, anonymous: c.Anonymous}
	switch {
	case c.IP != "":
		t.by, t.name = byNetwork, c.IP
	case c.User != "":
		t.by, t.name = byUser, c.User
	case c.Fingerprint != "":
		t.by, t.name = byFingerprint, c.Fingerprint
	}
	return t
}

// key is the change's key in the bucket. It is a hash, since ids may be long and hold any byte.
// Stored changes are found by it, so it must stay the same in every release.
func (c *Change) key() string {
	t := c.target()
	var framed []byte
	for _, part := range []string{t.by, t.name, t.rule} {
		framed = check.AppendFramed(framed, part)
	}
	if t.anonymous {
		framed = append(framed, 1)
	}
	sum := sha256.Sum256(framed)
	return string(c.Kind) + "." + hex.EncodeToString(sum[:16])
}

func (c *Change) inForce(now time.Time) bool { return c.Until.IsZero() || now.Before(c.Until) }
