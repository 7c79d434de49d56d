package overrides

import (
	"time"

	"github.com/weir/weir/internal/policy"
)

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
