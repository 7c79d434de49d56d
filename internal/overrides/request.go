package overrides

import (
	"encoding/hex"
	"strings"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// Request asks for a change, or for its removal.
type Request struct {
	Setting
	// Token is a token's id, or an API key or its id, to block. Only its fingerprint is kept.
	Token string `json:"token,omitempty"`
	// For is how long the change lasts, such as "2h". Without it, it lasts until it is unset.
	For string `json:"for,omitempty"`
	// CycleDay goes with a tier. Without it, the tenant keeps the day that it has.
	CycleDay *int `json:"cycle_day,omitempty"`
}

// Target validates the fields that say what the request is about, and returns a change that has them.
// That is all that a removal needs.
func (r Request) Target(kind Kind) (Change, error) {
	change := Change{Kind: kind, Setting: r.Setting}
	change.Tier, change.Rule = check.Name(r.Tier), check.Name(r.Rule)
	if err := events.CheckByAndReason(r.By, r.Reason); err != nil {
		return change, err
	}
	if len(r.Tenant) > check.MaxIDBytes || len(r.User) > check.MaxValueBytes {
		return change, rpc.Errorf(subjects.TooLarge, "tenant is up to %d bytes, and user up to %d", check.MaxIDBytes, check.MaxValueBytes)
	}
	if day := r.CycleDay; day != nil && (kind != Tier || *day < 1 || *day > calendar.LastCycleDay) {
		return change, rpc.BadRequest("cycle_day: is a day from 1 to 31, and goes only with a tier")
	}
	if kind == Block {
		err := change.normaliseBlock(r.Token)
		return change, err
	}
	switch {
	case r.Tenant == "":
		return change, rpc.BadRequest("tenant: is required")
	case r.IP+r.User+r.Fingerprint+r.Token != "" || r.Anonymous:
		return change, rpc.BadRequest("ip, user, token, fingerprint and anonymous belong to a block")
	case kind == Tier && r.Rule+r.Limit != "":
		return change, rpc.BadRequest("rule and limit do not belong to a tier")
	case kind == Limit && r.Tier != "":
		return change, rpc.BadRequest("tier: does not belong to a limit")
	case kind == Limit && r.Rule == "":
		return change, rpc.BadRequest("rule: is required")
	}
	return change, nil
}

// normaliseBlock makes sure that a block names exactly one caller or network, and writes that in its
// stored form: a token as its fingerprint, and an address as a CIDR.
func (c *Change) normaliseBlock(token string) error {
	named := 0
	for _, name := range []string{c.IP, c.User, c.Tenant, c.Fingerprint, token} {
		if name != "" {
			named++
		}
	}
	switch {
	case named != 1:
		return rpc.BadRequest("a block names exactly one of ip, user, tenant, token and fingerprint")
	case c.Tier+c.Rule+c.Limit != "":
		return rpc.BadRequest("tier, rule and limit do not belong to a block")
	case c.Anonymous && c.IP+c.Tenant == "":
		return rpc.BadRequest("anonymous: goes only with ip or tenant")
	case token != "":
		c.Fingerprint = check.Fingerprint(token)
	case c.Fingerprint != "":
		// It may be pasted from an alert, which puts "token:" or "api_key:" before it.
		c.Fingerprint = check.Name(c.Fingerprint[strings.LastIndex(c.Fingerprint, ":")+1:])
		if _, err := hex.DecodeString(c.Fingerprint); err != nil || len(c.Fingerprint) != check.FingerprintLength {
			return rpc.BadRequest("fingerprint: must be %d hex digits", check.FingerprintLength)
		}
	case c.IP != "":
		network, err := check.ParseNetwork(c.IP)
		if err != nil {
			return rpc.BadRequest("ip: %v", err)
		}
		c.IP = network.String()
	}
	return nil
}

// Change validates a request against the policy, and returns the change that it asks for.
func (r Request) Change(kind Kind, p *policy.Policy, now time.Time) (Change, error) {
	change, err := r.Target(kind)
	if err != nil {
		return change, err
	}
	if r.Automatic && (kind != Block || r.For == "") {
		return change, rpc.BadRequest("automatic: goes only with a block that has a for")
	}
	change.Since = now.UTC().Truncate(time.Millisecond)
	if r.For != "" {
		length, err := policy.ParseDuration(r.For)
		if err != nil || length == 0 {
			return change, rpc.BadRequest("for: %.64q is not a length of time such as 30m or 2h, up to 366 days", r.For)
		}
		change.Until = change.Since.Add(length)
	}
	switch kind {
	case Tier:
		if r.CycleDay != nil {
			change.CycleDay = *r.CycleDay
		}
		if err := p.CheckTier(change.Tier); err != nil {
			return change, rpc.BadRequest("tier: %v", err)
		}
	case Limit:
		limit, err := policy.ParseRuleLimit(r.Limit)
		if err == nil {
			err = p.CheckLimit(change.Rule, limit)
		}
		if err != nil {
			return change, rpc.BadRequest("limit: %.300v", err)
		}
		rule := p.Rule(change.Rule) // It is nil for a queue.
		limit.Dollars = rule != nil && rule.Unit == subjects.MicroUSD
		change.Limit = limit.String()
	}
	return change, nil
}
