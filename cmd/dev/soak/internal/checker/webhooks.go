package checker

import (
	"slices"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// checkWebhooks holds that every acknowledged webhook was delivered. Delivery is at least once, so
// further deliveries are only counted.
func checkWebhooks(h *history.History, result *Result) {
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
