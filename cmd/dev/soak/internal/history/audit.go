package history

import (
	"maps"
	"slices"
	"time"
)

// publishInterval is a little more than the second for which a process collects events.
const publishInterval = 1200 * time.Millisecond

// checkAudit holds that the copies of the audit log are the same, have no record twice, and count each
// user's refusals, less those that a killed process had not yet published.
func checkAudit(h *History, result *Result) {
	names := slices.Sorted(maps.Keys(h.AuditLogs))
	audited := map[string]int64{}
	for i, name := range names {
		if !slices.Equal(h.AuditLogs[name], h.AuditLogs[names[0]]) {
			result.violate("the audit logs of %s and %s differ", names[0], name)
		}
		if i > 0 {
			continue
		}
		written := map[string]bool{}
		for _, record := range h.AuditLogs[name] {
			if written[record.ID] {
				result.violate("%s wrote the record %s twice", name, record.ID)
			}
			written[record.ID] = true
			audited[record.User] += record.Count
		}
	}

	unpublished := unpublishedAtKills(h)
	var allCertain, allExcused, allUnanswered int64
	for _, user := range usersOf(h) {
		certain, excused, unanswered := countRefusals(user, unpublished)
		if got, most := audited[user.name], certain+excused+unanswered; got < certain || got > most {
			result.violate("the audit log has %d refusals of %s, who had between %d and %d", got, user.name, certain, most)
		}
		allCertain, allExcused, allUnanswered = allCertain+certain, allExcused+excused, allUnanswered+unanswered
	}
	result.Figures = []Figure{{allCertain, "refusals required in the log"}, {allExcused, "excused by a kill"}, {allUnanswered, "unanswered requests that may add one"}}
}

func countRefusals(user user, unpublished []Span) (certain, excused, unanswered int64) {
	for _, check := range user.checks {
		for _, attempt := range check.Attempts {
			switch {
			case unknown(attempt) && int64(len(user.checks))*check.Amount > user.rule.Limit:
				unanswered++
			case attempt.Outcome != Limited:
			case slices.ContainsFunc(unpublished, attempt.Overlaps):
				excused++
			default:
				certain++
			}
		}
	}
	return certain, excused, unanswered
}

// unpublishedAtKills returns, for each kill of a Weir, the time whose events may have died with it.
func unpublishedAtKills(h *History) (spans []Span) {
	for _, fault := range h.Faults {
		if readings, isWeir := h.Buffers[fault.Part]; isWeir && fault.Kind == Kill {
			spans = append(spans, Span{From: publishedUpTo(readings, fault.From), To: fault.From})
		}
	}
	return spans
}

// publishedUpTo returns a time before which a process had published all its events when it was killed.
// That takes two readings: one that shows it running at that time, and one of an empty buffer a whole
// interval later.
func publishedUpTo(readings []BufferReading, killed time.Duration) time.Duration {
	var emptyAt time.Duration
	for _, reading := range slices.Backward(readings) {
		switch {
		case reading.To > killed:
		case emptyAt == 0 && reading.Empty:
			emptyAt = reading.From
		case reading.To+publishInterval <= emptyAt:
			return reading.From
		}
	}
	return 0
}
