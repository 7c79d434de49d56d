package checker

import (
	"slices"
	"strings"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// checkDegraded holds each rule to its on_store_failure: without Redis, a closed rule admits nothing, an
// open one refuses nothing, and a local one admits its limit once in each process.
func checkDegraded(h *history.History, result *Result) {
	var decisions int64
	for _, user := range usersOf(h) {
		var admitted, limited int64
		active := user.checks[0].Attempts[0].Span
		for _, check := range user.checks {
			wasAdmitted := false
			for _, attempt := range check.Attempts {
				active = history.Span{From: min(active.From, attempt.From), To: max(active.To, attempt.To)}
				if !attempt.Degraded {
					continue
				}
				decisions++
				wasAdmitted = wasAdmitted || accepted(attempt)
				if attempt.Outcome == history.Limited {
					limited++
				}
			}
			if wasAdmitted {
				admitted++
			}
		}
		mode, processes := user.rule.OnStoreFailure, weirProcessesDuring(h, active)
		if (mode == "closed" && admitted > 0) || (mode == "open" && limited > 0) || (mode == "local" && admitted > processes*user.rule.Limit) {
			result.violate("without Redis, %d processes admitted %d checks of %s and limited %d, under a %s rule with a limit of %d",
				processes, admitted, user.name, limited, mode, user.rule.Limit)
		}
	}
	result.Figures = []Figure{{decisions, "decisions made without Redis"}}
}

// weirProcessesDuring counts the replicas, and each restart of one within the span.
func weirProcessesDuring(h *history.History, span history.Span) int64 {
	restarts := slices.DeleteFunc(slices.Clone(h.Faults), func(fault history.Fault) bool {
		return fault.Kind != history.Kill || !strings.HasPrefix(fault.Part, "weir") || !fault.Overlaps(span)
	})
	return int64(len(h.Buffers) + len(restarts))
}
