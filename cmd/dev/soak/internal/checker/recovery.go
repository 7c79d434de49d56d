package checker

import (
	"slices"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// checkRecovery holds that no process ended by itself, and that all was healthy again with no help.
func checkRecovery(h *history.History, result *Result) {
	result.Violations = slices.Concat(h.Crashes, h.Unhealthy)
	result.Figures = []Figure{{int64(len(h.Faults)), "faults"}, {int64(h.Recovery.Round(time.Second).Seconds()), "seconds until healthy"}}
}
