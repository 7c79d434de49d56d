package overrides

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"slices"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

const (
	// maxGrants is how many grants are kept for one tenant and rule.
	maxGrants = 1000
	// grantIDLifetime is the least time for which a grant's id is known after its period.
	grantIDLifetime = 35 * 24 * time.Hour
)

// GrantRequest adds to a tenant's quota until its period ends.
type GrantRequest struct {
	Tenant string        `json:"tenant"`
	Rule   string        `json:"rule"`
	Amount policy.Amount `json:"amount"`
	// ID makes the request safe to send again.
	ID     string `json:"id,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Granted answers a [GrantRequest].
type Granted struct {
	Tenant string `json:"tenant"`
	Rule   string `json:"rule"`
	Amount int64  `json:"amount"`
	// Unit is what the rule counts. It is empty for a rule that counts calls.
	Unit string `json:"unit,omitempty"`
	// Granted is the sum of the grants of the running period, which ends at Until.
	Granted int64     `json:"granted"`
	Until   time.Time `json:"until"`
	// Duplicate means that the id was known, so nothing was added.
	Duplicate bool `json:"duplicate,omitempty"`
}

func (r *GrantRequest) validate(p *policy.Policy) error {
	if err := events.CheckByAndReason(r.By, r.Reason); err != nil {
		return err
	}
	switch {
	case max(len(r.Tenant), len(r.ID)) > check.MaxIDBytes:
		return rpc.Errorf(subjects.TooLarge, "tenant and id are up to %d bytes", check.MaxIDBytes)
	case r.Tenant == "":
		return rpc.BadRequest("tenant: is required")
	case r.Rule == "":
		return rpc.BadRequest("rule: is required")
	case r.Amount.Count < 1 || r.Amount.Count > policy.MaxLimit:
		return rpc.BadRequest("amount: must be a whole number from 1 to 10^12")
	}
	if err := p.CheckRule(r.Rule); err != nil {
		return rpc.BadRequest("rule: %v", err)
	}
	if !p.Rule(r.Rule).TakesGrants() {
		return rpc.BadRequest(`rule: %q takes no grant, which needs "algorithm: fixed_window" and "per: [tenant]"`, r.Rule)
	}
	if err := p.Rule(r.Rule).CheckDollars(); err != nil && r.Amount.Dollars {
		return rpc.BadRequest("amount: %v", err)
	}
	return nil
}

// Grants returns a tenant's recent grants under a rule. The caller must not change them.
func (s *Set) Grants(tenant, rule string, now time.Time) []policy.Grant {
	if live := s.find(target{kind: grant, by: byTenant, name: tenant, rule: rule}, now); live != nil {
		return live.Grants
	}
	return nil
}

// Grant stores a grant, unless its id is known. It returns once the grant is in force on this replica.
func (l *Live) Grant(ctx context.Context, p *policy.Policy, r GrantRequest) (Granted, error) {
	r.Rule = check.Name(r.Rule)
	reply := Granted{Tenant: r.Tenant, Rule: r.Rule, Amount: r.Amount.Count}
	if err := r.validate(p); err != nil {
		return reply, err
	}
	reply.Unit = p.Rule(r.Rule).Unit
	about := Change{Kind: grant, Setting: Setting{Tenant: r.Tenant, Rule: r.Rule}}
	if err := l.checkRoom(about); err != nil {
		return reply, err
	}
	// A grant without an id is given one, so that it is found again if NATS stores it and does not say so.
	digest := sha256.Sum256([]byte(cmp.Or(r.ID, rand.Text())))
	added := policy.Grant{Amount: r.Amount.Count, ID: base64.RawURLEncoding.EncodeToString(digest[:12])}
	err := l.act(ctx, about, func(d *draft) (verdict, error) {
		start, end := p.Period(p.Rule(r.Rule), r.Tenant, l, d.Since)
		if !d.inDoubt {
			added.At = d.Since
		}
		isOwnWork := d.inDoubt && slices.ContainsFunc(d.Grants, func(g policy.Grant) bool { return g.ID == added.ID && g.At.Equal(added.At) })
		known, err := d.addGrant(added, reply.Unit, start)
		reply.Duplicate, reply.Granted, reply.Until = known && !isOwnWork, policy.GrantedSince(d.Grants, start), end
		if d.act = reply.act(r); reply.Duplicate {
			d.act = events.Event{}
		}
		if known {
			return leave, nil
		}
		// A new cycle day can make the period longer, by up to the length of one.
		d.Until = end.Add(end.Sub(start) + grantIDLifetime).UTC()
		return replace, err
	})
	return reply, err
}

// addGrant adds a grant unless it is a duplicate. To make room it drops the oldest, if that one is
// from before the running period.
func (e *entry) addGrant(added policy.Grant, unit string, periodStart time.Time) (duplicate bool, err error) {
	if at := slices.IndexFunc(e.Grants, func(g policy.Grant) bool { return g.ID != "" && g.ID == added.ID }); at >= 0 {
		if earlier := e.Grants[at].Amount; earlier != added.Amount {
			return false, rpc.BadRequest("id: was used for a grant of %s; give another grant another id", subjects.FormatAmount(earlier, unit))
		}
		return true, nil
	}
	if len(e.Grants) >= maxGrants {
		if !e.Grants[0].At.Before(periodStart) {
			return false, rpc.Errorf(subjects.TooLarge, "the tenant has had %d grants in this period, which is the most allowed", maxGrants)
		}
		e.Grants = e.Grants[1:]
	}
	e.Grants = append(slices.Clone(e.Grants), added)
	slices.SortStableFunc(e.Grants, func(a, b policy.Grant) int { return a.At.Compare(b.At) }) // Replicas' clocks differ.
	return false, nil
}
