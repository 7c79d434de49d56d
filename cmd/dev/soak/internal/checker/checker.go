// Package checker holds a history to Weir's guarantees. It is a pure function of the history.
//
// Each property has a file of its own and a line in the list below. A property must be sound however
// slow the machine was: it may rely on the order of recorded times, but never on a request being quick.
package checker

import (
	"fmt"
	"maps"
	"slices"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

var properties = []struct {
	name  string
	check func(*history.History, *Result)
}{
	{"limits", checkLimits},
	{"degraded", checkDegraded},
	{"ids", checkIDs},
	{"counters", checkCounters},
	{"broadcasts", checkBroadcasts},
	{"webhooks", checkWebhooks},
	{"pace", checkPace},
	{"audit", checkAudit},
	{"usage", checkUsage},
	{"recovery", checkRecovery},
}

// Result is what the checker found about one property.
type Result struct {
	Property   string
	Violations []string
	// Figures say how much was checked, and how much slack the faults allowed. They add up over seeds.
	Figures []Figure
}

// Figure is a number of things, such as 12 "admitted".
type Figure struct {
	Count int64
	Of    string
}

// Check returns a result for each property, always in the same order and with the same figures.
func Check(h *history.History) []Result {
	results := make([]Result, len(properties))
	for i, property := range properties {
		results[i].Property = property.name
		property.check(h, &results[i])
	}
	return results
}

func (r *Result) violate(format string, args ...any) {
	r.Violations = append(r.Violations, fmt.Sprintf(format, args...))
}

// user is the checks of one user, who is only ever seen under one rule.
type user struct {
	name   string
	rule   history.Rule
	checks []history.Check
}

// usersOf groups the checks by user, in the order of the users' names.
func usersOf(h *history.History) (users []user) {
	checks := map[string][]history.Check{}
	for _, check := range h.Checks {
		checks[check.User] = append(checks[check.User], check)
	}
	for _, name := range slices.Sorted(maps.Keys(checks)) {
		users = append(users, user{name, h.Rules[checks[name][0].Rule], checks[name]})
	}
	return users
}

func accepted(attempt history.Attempt) bool { return attempt.Outcome == history.Accepted }

func unknown(attempt history.Attempt) bool { return attempt.Outcome == history.Unknown }

// admittedAnew says that Redis admitted the attempt as a check that it had not seen.
func admittedAnew(attempt history.Attempt) bool {
	return attempt.AcceptedExactly() && !attempt.Duplicate
}
