package checker

import "github.com/weir/weir/cmd/dev/soak/internal/history"

// checkIDs holds that once a check with an id is admitted for good, Redis answers each repeat of it as a
// duplicate. That no repeat was charged in silence is for checkCounters to see.
func checkIDs(h *history.History, result *Result) {
	redis := failoversOf(h)
	var repeats, excused int64
	for _, check := range h.Checks {
		admitted, admittedForGood := false, false
		for _, attempt := range check.Attempts {
			decidedByRedis := !attempt.Degraded && (attempt.Outcome == history.Accepted || attempt.Outcome == history.Limited)
			switch {
			case !admitted || !decidedByRedis:
			case !admittedForGood || !redis.kept(attempt.Span):
				excused++
			case attempt.Duplicate:
				repeats++
			default:
				result.violate("check %s of %s had been admitted, and at %v its repeat was %s as a new check", check.ID, check.User, attempt.From, attempt.Outcome)
			}
			admitted = admitted || attempt.AcceptedExactly()
			admittedForGood = admittedForGood || redis.acceptedForGood(attempt)
		}
	}
	result.Figures = []Figure{{repeats, "repeats known as duplicates"}, {excused, "excused by a failover"}}
}
