package overrides

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// Set is a replica's copy of the changes. Its zero value has none, and answers from the policy alone.
type Set struct {
	version atomic.Uint64
	// notesPolicyDays says that this replica writes the policy's cycle days to the bucket.
	notesPolicyDays atomic.Bool

	mu sync.RWMutex
	contents
}

// contents holds the changes, indexed for each way in which they are looked up.
type contents struct {
	byKey     map[string]*parsedChange
	byTarget  map[target]*parsedChange
	byNetwork map[blockedNetwork]*parsedChange
	// prefixLengths counts the blocked networks of each prefix length, so that a lookup tries only
	// the lengths in use.
	prefixLengths map[int]int
	// fingerprints counts the blocks on tokens. While there is none, no token needs to be hashed.
	fingerprints int
	// ownLimits counts each tenant's limits. One that has none needs no lookup for each rule.
	ownLimits map[string]int
	// sortedKeys lets a page of a listing start where the last one ended. A key begins with its kind.
	sortedKeys []string
	// automatic counts the automatic blocks, and operatorsByKind all other changes.
	automatic       int
	operatorsByKind map[Kind]int
	// lagging holds the tenants whose cycleHistory has yet to follow the day that was given with their tier.
	lagging map[string]bool
	// unaudited holds the entries that have events in them.
	unaudited map[*parsedChange]bool
}

type blockedNetwork struct {
	network       netip.Prefix
	anonymousOnly bool
}

// parsedChange is a stored change whose limit, network or cycle has been parsed.
type parsedChange struct {
	entry
	revision uint64
	cycle    *calendar.Cycle
	limit    policy.Limit
	network  netip.Prefix
}

// Version returns a number that differs after every change, so that a cache can tell when it is stale.
func (s *Set) Version() uint64 { return s.version.Load() }

// find returns the change in force for the target, or nil.
func (s *Set) find(t target, now time.Time) *parsedChange {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if found := s.byTarget[t]; found != nil && found.inForce(now) {
		return found
	}
	return nil
}

// Tier returns the tier that an operator gave the tenant, or else the one in the policy, or else "".
// It ignores an operator's tier that the policy no longer has.
func (s *Set) Tier(p *policy.Policy, tenant string, now time.Time) string {
	if live := s.find(target{kind: Tier, by: byTenant, name: tenant}, now); live != nil {
		if _, known := p.Tiers[live.Tier]; known {
			return live.Tier
		}
	}
	return p.Tenants[tenant].Tier
}

// Limit returns the tenant's own limit for a rule or queue: an operator's, or else the one in the
// policy. It ignores an operator's limit that no longer suits the rule.
func (s *Set) Limit(p *policy.Policy, tenant, name string, now time.Time) (policy.Limit, bool) {
	live := s.find(target{kind: Limit, by: byTenant, name: tenant, rule: name}, now)
	if live != nil && p.CheckLimit(name, live.limit) == nil {
		return live.limit, true
	}
	limit, ok := p.Tenants[tenant].Limits[name]
	return limit, ok
}

// HasOwnLimits says whether an operator or the policy has given the tenant any limit, even one that has lapsed.
func (s *Set) HasOwnLimits(p *policy.Policy, tenant string) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.ownLimits[tenant] > 0 || len(p.Tenants[tenant].Limits) > 0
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
	tier := cmp.Or(s.Tier(p, tenant, now), policy.DefaultTier)
	rate.Count = p.Tiers[tier].Scale(rate.Count)
	return rate
}

// Blocked says whether an operator's block stops the check, and until when the longest one does.
// A zero time means until it is lifted.
func (s *Set) Blocked(r *check.Request, now time.Time) (until time.Time, blocked bool) {
	s.eachBlock(r, now, func(block *Change) {
		if !blocked || block.Until.IsZero() || (!until.IsZero() && block.Until.After(until)) {
			until, blocked = block.Until, true
		}
	})
	return until, blocked
}

// BlocksOn returns the blocks that stop the check.
func (s *Set) BlocksOn(r *check.Request, now time.Time) (blocks []Change) {
	s.eachBlock(r, now, func(block *Change) { blocks = append(blocks, *block) })
	return blocks
}

func (s *Set) eachBlock(r *check.Request, now time.Time, visit func(*Change)) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	if len(s.byKey) == 0 {
		return
	}
	consider := func(block *parsedChange) {
		if block != nil && block.inForce(now) {
			visit(&block.Change)
		}
	}
	consider(s.byTarget[target{kind: Block, by: byUser, name: r.User}])
	consider(s.byTarget[target{kind: Block, by: byTenant, name: r.Tenant}])
	if r.Anonymous() {
		consider(s.byTarget[target{kind: Block, by: byTenant, name: r.Tenant, anonymous: true}])
	}
	if s.fingerprints > 0 {
		for _, fingerprint := range r.Fingerprints() {
			consider(s.byTarget[target{kind: Block, by: byFingerprint, name: fingerprint}])
		}
	}
	for bits := range s.prefixLengths {
		network := netip.PrefixFrom(r.Addr, bits).Masked()
		consider(s.byNetwork[blockedNetwork{network: network}])
		if r.Anonymous() {
			consider(s.byNetwork[blockedNetwork{network: network, anonymousOnly: true}])
		}
	}
}

// pageSize is how many changes a page has. So many of the largest still fit NATS's default max_payload.
const pageSize = 150

// List returns a page of the changes of one kind that are in force.
func (s *Set) List(kind Kind, after string, now time.Time) Listing {
	s.mu.RLock()
	defer s.mu.RUnlock()
	prefix := string(kind) + "."
	start, found := slices.BinarySearch(s.sortedKeys, max(after, prefix))
	if found {
		start++
	}
	listing := Listing{Changes: []Change{}}
	for _, key := range s.sortedKeys[start:] {
		change := s.byKey[key]
		if change.Kind != kind {
			break
		}
		if !change.inForce(now) {
			continue
		}
		if len(listing.Changes) == pageSize {
			listing.Next = listing.Changes[pageSize-1].key()
			break
		}
		listed := change.Change
		if kind == Tier {
			listed.CycleDay = s.ownCycleDay(listed.Tenant)
		}
		listing.Changes = append(listing.Changes, listed)
	}
	return listing
}

// newContents indexes the changes. It adds them in the order of their keys, so that none has to be
// moved in sortedKeys.
func newContents(byKey map[string]*parsedChange) contents {
	c := contents{
		byKey: map[string]*parsedChange{}, byTarget: map[target]*parsedChange{}, byNetwork: map[blockedNetwork]*parsedChange{},
		prefixLengths: map[int]int{}, ownLimits: map[string]int{}, operatorsByKind: map[Kind]int{}, lagging: map[string]bool{}, unaudited: map[*parsedChange]bool{},
	}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		c.put(key, byKey[key])
	}
	return c
}

// put adds a change to every index, in place of any under its key. A nil change removes the key.
func (c *contents) put(key string, change *parsedChange) {
	at, present := slices.BinarySearch(c.sortedKeys, key)
	if present && change == nil {
		c.sortedKeys = slices.Delete(c.sortedKeys, at, at+1)
	} else if !present && change != nil {
		c.sortedKeys = slices.Insert(c.sortedKeys, at, key)
	}
	if about := cmp.Or(change, c.byKey[key]); about != nil && (about.Kind == Tier || about.Kind == cycle) {
		defer c.noteLag(about.Tenant)
	}
	if old := c.byKey[key]; old != nil {
		delete(c.byKey, key)
		delete(c.unaudited, old)
		delete(c.byTarget, old.target())
		delete(c.byNetwork, blockedNetwork{old.network, old.Anonymous})
		c.count(old, -1)
	}
	if change == nil {
		return
	}
	c.byKey[key], c.byTarget[change.target()] = change, change
	if change.network.IsValid() {
		c.byNetwork[blockedNetwork{change.network, change.Anonymous}] = change
	}
	if len(change.Unaudited) > 0 {
		c.unaudited[change] = true
	}
	c.count(change, 1)
}

// count adds step, which is 1 or -1, to each total that includes the change.
func (c *contents) count(change *parsedChange, step int) {
	if change.Automatic {
		c.automatic += step
	} else {
		c.operatorsByKind[change.Kind] += step
	}
	if change.Kind == Limit {
		if c.ownLimits[change.Tenant] += step; c.ownLimits[change.Tenant] == 0 {
			delete(c.ownLimits, change.Tenant)
		}
	}
	if change.Fingerprint != "" {
		c.fingerprints += step
	}
	if change.network.IsValid() {
		bits := change.network.Bits()
		c.prefixLengths[bits] += step
		if c.prefixLengths[bits] == 0 {
			delete(c.prefixLengths, bits)
		}
	}
}

// LimitSince is when an operator gave the tenant its limit for a rule. It is the zero time if no
// such change is in force.
func (s *Set) LimitSince(tenant, rule string, now time.Time) time.Time {
	if live := s.find(target{kind: Limit, by: byTenant, name: tenant, rule: rule}, now); live != nil {
		return live.Since
	}
	return time.Time{}
}

// OwnLimits lists the limits that tenants have of their own, from the policy and from live changes,
// by the name of the rule or queue.
func (s *Set) OwnLimits(p *policy.Policy) map[string][]policy.Limit {
	limits := map[string][]policy.Limit{}
	for _, tenant := range p.Tenants {
		for rule, limit := range tenant.Limits {
			limits[rule] = append(limits[rule], limit)
		}
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for about, live := range s.byTarget {
		if about.kind == Limit {
			limits[about.rule] = append(limits[about.rule], live.limit)
		}
	}
	return limits
}
