package checker

import (
	"slices"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// checkBroadcasts holds that the stream has one notification for each recipient of an allowed broadcast,
// and none for a refused one. A broadcast that got no answer reaches all or none.
func checkBroadcasts(h *history.History, result *Result) {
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
