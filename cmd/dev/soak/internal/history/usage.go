package history

import (
	"slices"
)

// checkUsage holds that each user's metered total is the sum of the admissions and settlements that its
// callers were told of, less what a killed process had not published.
func checkUsage(h *History, result *Result) {
	redis, unpublished := failoversOf(h), unpublishedUseAtKills(h)
	var all usageBounds
	for _, user := range usersOf(h) {
		if !user.rule.Metered {
			continue
		}
		var bounds usageBounds
		for _, check := range user.checks {
			for _, attempt := range check.Attempts {
				if (accepted(attempt) && !attempt.Duplicate) || unknown(attempt) {
					bounds.add(check.Amount, accepted(attempt) && !slices.ContainsFunc(unpublished, attempt.Overlaps))
				}
			}
			settledForGood := false
			for i, attempt := range check.Settlements {
				// Redis knows a repeat of a settlement that it has kept, but the reply does not show one.
				if (accepted(attempt) || unknown(attempt)) && (!settledForGood || !attempt.AcceptedExactly()) {
					bounds.add(check.SettledAmount-check.Amount, i == 0 && accepted(attempt) && !slices.ContainsFunc(unpublished, attempt.Overlaps))
				}
				settledForGood = settledForGood || redis.acceptedForGood(attempt)
			}
		}
		if got := h.Usage[user.name]; got < bounds.least || got > bounds.most {
			result.violate("the report has %d for %s, who used between %d and %d", got, user.name, bounds.least, bounds.most)
		}
		all.certain, all.doubtful = all.certain+bounds.certain, all.doubtful+bounds.doubtful
	}
	result.Figures = []Figure{{all.certain, "checks and settlements required in the report"}, {all.doubtful, "that may be in it"}}
}

// usageBounds holds the least and the most that a total can be, and how many changes those come from.
type usageBounds struct{ least, most, certain, doubtful int64 }

func (b *usageBounds) add(change int64, certain bool) {
	if certain {
		b.least, b.most, b.certain = b.least+change, b.most+change, b.certain+1
	} else {
		b.least, b.most, b.doubtful = b.least+min(change, 0), b.most+max(change, 0), b.doubtful+1
	}
}

// unpublishedUseAtKills returns, for each kill of a Weir, the time whose metered use may have died with it.
// That goes back to the oldest use that was unpublished at the last reading.
func unpublishedUseAtKills(h *History) (spans []Span) {
	for _, fault := range h.Faults {
		readings, isWeir := h.Buffers[fault.Part]
		if !isWeir || fault.Kind != Kill {
			continue
		}
		lost := Span{To: fault.From}
		for _, reading := range readings {
			if reading.To <= fault.From {
				lost.From = reading.From - reading.UnpublishedUse
			}
		}
		spans = append(spans, lost)
	}
	return spans
}
