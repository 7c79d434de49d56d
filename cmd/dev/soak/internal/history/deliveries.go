package history

import (
	"maps"
	"slices"
)

// checkBroadcasts holds that the stream has one notification for each recipient of an allowed broadcast,
// and none for a refused one. A broadcast that got no answer reaches all or none.
func checkBroadcasts(h *History, result *Result) {
	notified := map[string][]string{}
	for _, notification := range h.Notifications {
		notified[notification.Broadcast] = append(notified[notification.Broadcast], notification.Recipient)
	}
	var allowed, unanswered int64
	for _, check := range h.Checks {
		if check.Recipients == nil {
			continue
		}
		got, want := slices.Sorted(slices.Values(notified[check.ID])), slices.Sorted(slices.Values(check.Recipients))
		switch {
		case slices.ContainsFunc(check.Attempts, accepted):
			allowed++
		case slices.ContainsFunc(check.Attempts, unknown):
			unanswered++
			if len(got) == 0 {
				want = nil
			}
		default:
			want = nil
		}
		if !slices.Equal(got, want) {
			result.violate("broadcast %s notified %v, and should have notified %v", check.ID, got, want)
		}
	}
	result.Figures = []Figure{{allowed, "allowed"}, {unanswered, "never answered"}, {int64(len(h.Notifications)), "notifications"}}
}

// checkWebhooks holds that every acknowledged webhook was delivered. Delivery is at least once, so
// further deliveries are only counted.
func checkWebhooks(h *History, result *Result) {
	delivered := map[string]bool{}
	var acknowledged, again int64
	for _, delivery := range h.Deliveries {
		if delivered[delivery.ID] {
			again++
		}
		delivered[delivery.ID] = delivered[delivery.ID] || delivery.Succeeded
	}
	for _, webhook := range h.Webhooks {
		if !slices.ContainsFunc(webhook.Attempts, accepted) {
			continue
		}
		acknowledged++
		if !delivered[webhook.ID] {
			result.violate("webhook %s of %s was acknowledged and never delivered", webhook.ID, webhook.Tenant)
		}
	}
	result.Figures = []Figure{{acknowledged, "acknowledged"}, {again, "sent again after a delivery"}}
}

// checkPace holds that no run of seconds has more attempts at a tenant's webhooks than the rate allows.
//
// It goes by the attempts' own timestamps, because a receiver that is held up sees arrivals bunched
// together. A worker takes the timestamp just after it has taken the slot, and can be frozen in between.
// So a run, however long, may hold one attempt whose slot was before it.
func checkPace(h *History, result *Result) {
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
