package overrides

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// Set is a replica's copy of the changes. Its zero value has none, and answers from the policy alone.
type Set struct {
	version atomic.Uint64

	mu sync.RWMutex
	contents
}

type contents struct {
	byKey    map[string]*held
	byTarget map[target]*held
	// networks holds the blocks on addresses: everyone's, then the anonymous-only ones.
	networks [2]map[netip.Prefix]*held
	// lengths counts the blocked networks of each prefix length, so a lookup tries only those.
	lengths      map[int]int
	fingerprints int
}

// held is a change with its text parsed.
type held struct {
	Change
	revision uint64
	limit    policy.Limit
	network  netip.Prefix
}

// Version differs after every change.
func (s *Set) Version() uint64 { return s.version.Load() }

func (s *Set) find(t target, now time.Time) *held {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if found := s.byTarget[t]; found != nil && found.inForce(now) {
		return found
	}
	return nil
}

// Tier is the tenant's tier: the live one, else the file's, else "". A live tier that the policy no
// longer has is passed over.
func (s *Set) Tier(p *policy.Policy, tenant string, now time.Time) string {
	if live := s.find(target{kind: Tier, by: byTenant, name: tenant}, now); live != nil {
		if _, known := p.Tiers[live.Tier]; known {
			return live.Tier
		}
	}
	return p.Tenants[tenant].Tier
}

// Limit is the tenant's own limit for a rule or queue: the live one, else the file's. It is absolute.
func (s *Set) Limit(p *policy.Policy, tenant, name string, now time.Time) (policy.Limit, bool) {
	live := s.find(target{kind: Limit, by: byTenant, name: tenant, rule: name}, now)
	if live != nil && p.CheckLimit(name, live.limit) == nil {
		return live.limit, true
	}
	limit, ok := p.Tenants[tenant].Limits[name]
	return limit, ok
}

// Rate is the pace of a tenant's bucket in a queue: its own limit, else the queue's rate scaled by
// its tier. A queue with one bucket for all has one rate. A count of zero means paused.
func (s *Set) Rate(p *policy.Policy, queue policy.Queue, tenant string, now time.Time) policy.Limit {
	rate := queue.Rate
	if !queue.PerTenant {
		return rate
	}
	if own, ok := s.Limit(p, tenant, queue.Name, now); ok {
		return own
	}
	tier := s.Tier(p, tenant, now)
	if tier == "" {
		tier = policy.DefaultTier
	}
	rate.Count = p.Tiers[tier].Scale(rate.Count)
	return rate
}

// Blocked says whether an operator's block stops the check, and until when the longest one does.
// A zero time means until it is lifted.
func (s *Set) Blocked(r *check.Request, now time.Time) (until time.Time, blocked bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if len(s.byKey) == 0 {
		return until, false
	}
	consider := func(block *held) {
		if block == nil || !block.inForce(now) {
			return
		}
		if !blocked || block.Until.IsZero() || (!until.IsZero() && block.Until.After(until)) {
			until, blocked = block.Until, true
		}
	}
	consider(s.byTarget[target{kind: Block, by: byUser, name: r.User}])
	consider(s.byTarget[target{kind: Block, by: byTenant, name: r.Tenant}])
	if r.Anonymous() {
		consider(s.byTarget[target{kind: Block, by: byTenant, name: r.Tenant, anonymous: true}])
	}
	for _, id := range [...]string{r.Token, r.APIKey} {
		if id != "" && s.fingerprints > 0 {
			consider(s.byTarget[target{kind: Block, by: byFingerprint, name: check.Fingerprint(id)}])
		}
	}
	for bits := range s.lengths {
		network := netip.PrefixFrom(r.Addr, bits).Masked()
		if consider(s.networks[0][network]); r.Anonymous() {
			consider(s.networks[1][network])
		}
	}
	return until, blocked
}

// pageSize changes of the largest size still fit NATS's default max_payload.
const pageSize = 200

// List returns a page of the changes of one kind that are in force.
func (s *Set) List(kind Kind, after string, now time.Time) Listing {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var keys []string
	for key, change := range s.byKey {
		if change.Kind == kind && change.inForce(now) && key > after {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	listing := Listing{Changes: []Change{}}
	if len(keys) > pageSize {
		keys, listing.Next = keys[:pageSize], keys[pageSize-1]
	}
	for _, key := range keys {
		listing.Changes = append(listing.Changes, s.byKey[key].Change)
	}
	return listing
}

// put files a change under its key. A nil change removes the key.
func (c *contents) put(key string, change *held) {
	if c.byKey == nil {
		*c = contents{
			byKey: map[string]*held{}, byTarget: map[target]*held{}, lengths: map[int]int{},
			networks: [2]map[netip.Prefix]*held{{}, {}},
		}
	}
	if old := c.byKey[key]; old != nil {
		delete(c.byKey, key)
		delete(c.byTarget, old.target())
		delete(c.networksLike(old), old.network)
		c.count(old, -1)
	}
	if change == nil {
		return
	}
	c.byKey[key], c.byTarget[change.target()] = change, change
	if change.network.IsValid() {
		c.networksLike(change)[change.network] = change
	}
	c.count(change, 1)
}

func (c *contents) networksLike(change *held) map[netip.Prefix]*held {
	if change.Anonymous {
		return c.networks[1]
	}
	return c.networks[0]
}

func (c *contents) count(change *held, step int) {
	if change.Fingerprint != "" {
		c.fingerprints += step
	}
	if bits := change.network.Bits(); change.network.IsValid() {
		if c.lengths[bits] += step; c.lengths[bits] == 0 {
			delete(c.lengths, bits)
		}
	}
}
