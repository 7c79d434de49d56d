package checker

import (
	"maps"
	"slices"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// checkPace holds that no run of seconds has more attempts at a tenant's webhooks than the rate allows.
//
// It goes by the attempts' own timestamps, because a receiver that is held up sees arrivals bunched
// together. A worker takes the timestamp just after it has taken the slot, and can be frozen in between.
// So a run, however long, may hold one attempt whose slot was before it.
func checkPace(h *history.History, result *Result) {
	attempts := map[string]map[int64]int{}
	for _, delivery := range h.Deliveries {
		if attempts[delivery.Tenant] == nil {
			attempts[delivery.Tenant] = map[int64]int{}
		}
		attempts[delivery.Tenant][delivery.Timestamp]++
	}
	var full, late int64
	for _, tenant := range slices.Sorted(maps.Keys(attempts)) {
		// excess is how far over the rate the worst run is that ends with the second at hand.
		var excess int
		seconds := slices.Sorted(maps.Keys(attempts[tenant]))
		for second := seconds[0]; second <= seconds[len(seconds)-1]; second++ {
			count := attempts[tenant][second]
			excess = max(0, excess+count-h.WebhooksPerSecond)
			switch {
			case excess > 1:
				result.violate("by Unix second %d, %s had %d attempts more than %d a second allow", second, tenant, excess, h.WebhooksPerSecond)
				excess = 0
			case count > h.WebhooksPerSecond:
				late++
			case count == h.WebhooksPerSecond:
				full++
			}
		}
	}
	result.Figures = []Figure{{int64(len(h.Deliveries)), "attempts"}, {full, "seconds at the full rate"}, {late, "with one late attempt"}}
}
