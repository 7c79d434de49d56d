// Package overrides keeps the changes that operators make while Weir runs: tenants' tiers and limits,
// and blocks. They live in a NATS key-value bucket, and every replica holds a copy.
package overrides

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/subjects"
)

// Kind is what a change changes.
type Kind string

// The kinds of change.
const (
	Tier  Kind = "tier"
	Limit Kind = "limit"
	Block Kind = "block"
)

// SetSubject takes a [Request] and answers with the [Change].
func (k Kind) SetSubject() string { return subjects.AdminPrefix + string(k) + ".set" }

// UnsetSubject takes a [Request] and answers with the [Change] that was removed.
func (k Kind) UnsetSubject() string { return subjects.AdminPrefix + string(k) + ".unset" }

// ListSubject takes a [ListRequest] and answers with a [Listing].
func (k Kind) ListSubject() string { return subjects.AdminPrefix + string(k) + ".list" }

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

	// By is who says they made the change.
	By string `json:"by,omitempty"`
}

// Request asks for a change, or for its removal.
type Request struct {
	Setting
	// Token is the id of a token or an API key to block. Only its fingerprint is kept.
	Token string `json:"token,omitempty"`
	// For is how long the change lasts, such as "2h". Without it, it lasts until it is unset.
	For string `json:"for,omitempty"`
}

// Change is a change in force, as it is stored and listed.
type Change struct {
	Kind Kind `json:"kind"`
	Setting
	Since time.Time `json:"since"`
	Until time.Time `json:"until,omitzero"`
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
	kind      Kind
	by, name  string
	rule      string
	anonymous bool
}

// What a target names.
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

func badRequest(format string, args ...any) error {
	return rpc.Errorf(subjects.BadRequest, format, args...)
}

// Target checks the fields that say what a request is about, which is all that a removal needs.
func (r Request) Target(kind Kind) (Change, error) {
	change := Change{Kind: kind, Setting: r.Setting}
	change.Tier, change.Rule = check.Name(r.Tier), check.Name(r.Rule)
	if len(r.Tenant) > check.MaxIDBytes || len(r.By) > check.MaxIDBytes || len(r.User) > check.MaxValueBytes {
		return change, rpc.Errorf(subjects.TooLarge, "tenant and by are up to %d bytes, and user up to %d", check.MaxIDBytes, check.MaxValueBytes)
	}
	if kind == Block {
		return change, change.aimBlock(r.Token)
	}
	switch {
	case r.Tenant == "":
		return change, badRequest("tenant: is required")
	case r.IP+r.User+r.Fingerprint+r.Token != "" || r.Anonymous:
		return change, badRequest("ip, user, token, fingerprint and anonymous belong to a block")
	case kind == Tier && r.Rule+r.Limit != "":
		return change, badRequest("rule and limit do not belong to a tier")
	case kind == Limit && r.Tier != "":
		return change, badRequest("tier: does not belong to a limit")
	case kind == Limit && r.Rule == "":
		return change, badRequest("rule: is required")
	}
	return change, nil
}

func (c *Change) aimBlock(token string) error {
	named := 0
	for _, name := range []string{c.IP, c.User, c.Tenant, c.Fingerprint, token} {
		if name != "" {
			named++
		}
	}
	switch {
	case named != 1:
		return badRequest("a block names exactly one of ip, user, tenant, token and fingerprint")
	case c.Tier+c.Rule+c.Limit != "":
		return badRequest("tier, rule and limit do not belong to a block")
	case c.Anonymous && c.IP+c.Tenant == "":
		return badRequest("anonymous: goes only with ip or tenant")
	case token != "":
		c.Fingerprint = check.Fingerprint(token)
	case c.Fingerprint != "":
		// Alerts show it as token:… or api_key:…
		c.Fingerprint = check.Name(c.Fingerprint[strings.LastIndex(c.Fingerprint, ":")+1:])
		if _, err := hex.DecodeString(c.Fingerprint); err != nil || len(c.Fingerprint) != check.FingerprintLength {
			return badRequest("fingerprint: must be %d hex digits", check.FingerprintLength)
		}
	case c.IP != "":
		network, err := check.ParseNetwork(c.IP)
		if err != nil {
			return badRequest("ip: %v", err)
		}
		c.IP = network.String()
	}
	return nil
}

// Change checks a request against the policy, and returns the change that it asks for.
func (r Request) Change(kind Kind, p *policy.Policy, now time.Time) (Change, error) {
	change, err := r.Target(kind)
	if err != nil {
		return change, err
	}
	change.Since = now.UTC().Truncate(time.Millisecond)
	if r.For != "" {
		length, err := policy.ParseDuration(r.For)
		if err != nil || length == 0 {
			return change, badRequest("for: %.64q is not a length of time such as 30m or 2h, up to 366 days", r.For)
		}
		change.Until = change.Since.Add(length)
	}
	switch kind {
	case Tier:
		if err := p.CheckTier(change.Tier); err != nil {
			return change, badRequest("tier: %v", err)
		}
	case Limit:
		limit, err := policy.ParseLimit(r.Limit)
		if err == nil {
			err = p.CheckLimit(change.Rule, limit)
		}
		if err != nil {
			return change, badRequest("limit: %.300v", err)
		}
		change.Limit = limit.String()
	}
	return change, nil
}
