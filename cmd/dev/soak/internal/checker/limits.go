package checker

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// clockTolerance covers the whole milliseconds in which Redis tells the time.
const clockTolerance = 2 * time.Millisecond

// checkLimits holds that no window has more admissions than its limit, apart from those that a failover
// may have forgotten.
func checkLimits(h *history.History, result *Result) {
	redis := failoversOf(h)
	var held, excused int64
	for _, user := range usersOf(h) {
		if user.rule.Unit != "" {
			continue
		}
		var admissions []history.Span
		for _, check := range user.checks {
			if span, kept := keptAdmission(redis, check); kept {
				admissions = append(admissions, span)
				held++
			} else if slices.ContainsFunc(check.Attempts, admittedAnew) {
				excused++
			}
		}
		if most := mostInOneWindow(admissions, user.rule.Window); most > user.rule.Limit {
			result.violate("%s was admitted %d times in one window, and the limit is %d", user.name, most, user.rule.Limit)
		}
	}
	result.Figures = []Figure{{int64(len(h.Checks)), "checks"}, {held, "admissions held to the limit"}, {excused, "excused by a failover"}}
}

// keptAdmission returns a span in which the check was charged for good. A duplicate shows a charge at any
// time since the first attempt.
func keptAdmission(redis failovers, check history.Check) (span history.Span, kept bool) {
	i := slices.IndexFunc(check.Attempts, redis.acceptedForGood)
	switch {
	case i < 0:
		return span, false
	case check.Attempts[i].Duplicate:
		return history.Span{From: check.Attempts[0].From, To: check.Attempts[i].To}, true
	}
	return check.Attempts[i].Span, true
}

// mostInOneWindow returns the most spans that lie wholly within one window. A window of zero has no end.
func mostInOneWindow(spans []history.Span, window time.Duration) (most int64) {
	if window == 0 {
		return int64(len(spans))
	}
	slices.SortFunc(spans, func(a, b history.Span) int { return cmp.Compare(a.From, b.From) })
	for i, first := range spans {
		var inside int64
		for _, span := range spans[i:] {
			if span.To < first.From+window-clockTolerance {
				inside++
			}
		}
		most = max(most, inside)
	}
	return most
}
