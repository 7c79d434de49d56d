package history

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// A property must be sound however slow the machine was: it may rely on the order of recorded times, but never
// on a request being quick.
var properties = []struct {
	name  string
	check func(*History, *Result)
}{
	{"limits", checkLimits},
	{"refusals", checkRefusals},
	{"gateway", checkGateway},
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

// Result is what was found about one property.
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

// Judge holds the history to Weir's guarantees. It returns a result for each property, always in the same order and with the same figures.
func (h *History) Judge() []Result {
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
	rule   Rule
	checks []Check
}

// usersOf groups the checks by user, in the order of the users' names.
func usersOf(h *History) (users []user) {
	checks := map[string][]Check{}
	for _, check := range h.Checks {
		checks[check.User] = append(checks[check.User], check)
	}
	for _, name := range slices.Sorted(maps.Keys(checks)) {
		users = append(users, user{name, h.Rules[checks[name][0].Rule], checks[name]})
	}
	return users
}

func accepted(attempt Attempt) bool { return attempt.Outcome == Accepted }

func unknown(attempt Attempt) bool { return attempt.Outcome == Unknown }

// mayStillRun says that Redis may have charged the attempt at any later time. A degraded reply can follow a script that timed out.
func mayStillRun(attempt Attempt) bool { return unknown(attempt) || attempt.Degraded }

// admittedAnew says that Redis admitted the attempt as a check that it had not seen.
func admittedAnew(attempt Attempt) bool {
	return attempt.AcceptedExactly() && !attempt.Duplicate
}

// checkRecovery holds that no process ended by itself, and that all was healthy again with no help.
func checkRecovery(h *History, result *Result) {
	result.Violations = slices.Concat(h.Crashes, h.Unhealthy)
	result.Figures = []Figure{{int64(len(h.Faults)), "faults"}, {int64(h.Recovery.Round(time.Second).Seconds()), "seconds until healthy"}}
}

// failovers tells which replies of Redis a failover may have undone. It is what keeps the bounds tight:
// a fault excuses only the requests that the markers cannot vouch for.
type failovers []redisServer

type redisServer struct {
	// doubtful holds the times in which a write to this server may have been lost.
	doubtful []Span
	// replies holds the times at which it answered a Weir, in order.
	replies []time.Duration
}

func failoversOf(h *History) (servers failovers) {
	for name, markers := range h.Markers {
		server := redisServer{replies: h.RedisReplies[name]}
		for i := 1; i < len(markers); i++ {
			if !nothingLostBetween(markers[i-1], markers[i]) {
				server.doubtful = append(server.doubtful, Span{From: markers[i-1].From, To: markers[i].To})
			}
		}
		servers = append(servers, server)
	}
	return servers
}

// nothingLostBetween says that a server either took no writes between two markers in a row, or that all
// of them were kept.
func nothingLostBetween(first, second Marker) bool {
	if second.To-first.From >= FailoverDelay {
		return false // The server may have changed its role twice, unseen.
	}
	if !second.Written {
		return !first.Written
	}
	return second.Survived && (first.Survived || !first.Written)
}

// kept says that whatever Redis wrote for a request, between its sending and its reply, is still there.
func (f failovers) kept(request Span) bool {
	for _, server := range f {
		next, _ := slices.BinarySearch(server.replies, request.From)
		mayHaveAnswered := next < len(server.replies) && server.replies[next] <= request.To
		if mayHaveAnswered && slices.ContainsFunc(server.doubtful, request.Overlaps) {
			return false
		}
	}
	return true
}

// acceptedForGood says that Redis accepted the attempt, and that no failover undid it.
func (f failovers) acceptedForGood(attempt Attempt) bool {
	return attempt.AcceptedExactly() && f.kept(attempt.Span)
}
