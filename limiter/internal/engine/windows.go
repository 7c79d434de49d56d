package engine

import (
	"fmt"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// separateCounter returns the counter for a tenant's own limit whose window is not the rule's, or nil
// if the rule's usual counter will do.
//
// A user can call in several tenants. If one counter served 100 a minute in one tenant and 1,000 a day
// in another, each window would erase the other's count. A rule that counts per tenant needs no such
// care, since only one limit at a time applies to each of its counters.
func separateCounter(rule *policy.Rule, limit policy.Limit, usualKey string) *store.SeparateCounter {
	sameLength := limit.Window == rule.Limit.Window
	sameStart := rule.Algorithm != policy.FixedWindow || limit.Calendar == rule.Limit.Calendar
	if (sameLength && sameStart) || limit.Window == 0 || rule.PerTenant() {
		return nil
	}
	// Stored counters depend on the form of this key.
	separate := &store.SeparateCounter{Key: fmt.Sprintf("%s:%d", usualKey, limit.Window.Milliseconds())}
	if rule.Algorithm == policy.FixedWindow && limit.Calendar != policy.NoCalendar {
		separate.Key += map[policy.Calendar]string{policy.Days: "d", policy.Months: "m", policy.Years: "y"}[limit.Calendar]
	}
	if !sameLength {
		separate.InheritWindowMS = limit.Window.Milliseconds()
	}
	return separate
}
