package checker

import (
	"slices"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// checkCounters holds that each counter ends at the sum of its checks, each charged once and settled
// once, that a limit which refused was full, and that two rules on the same checks were always charged together.
func checkCounters(h *history.History, result *Result) {
	redis := failoversOf(h)
	type bounds struct{ least, most int64 }
	expected := map[string]bounds{}
	full := map[string]bool{}
	var certain, doubtful, exactCounters int64
	for _, check := range h.Checks {
		if h.Rules[check.Rule].Window > 0 {
			continue
		}
		charges := possibleCharges(redis, check)
		least, most := slices.Min(charges), slices.Max(charges)
		expected[check.User] = bounds{expected[check.User].least + least, expected[check.User].most + most}
		full[check.User] = full[check.User] || limitedForGood(redis, check)
		if least == most {
			certain++
		} else {
			doubtful++
		}
	}
	for _, counter := range h.Counters {
		want, limit := expected[counter.User], h.Rules[counter.Rule].Limit
		want.most = min(want.most, limit)
		if full[counter.User] {
			want.least = max(want.least, limit)
		}
		if counter.Used < want.least || counter.Used > want.most {
			result.violate("%s has used %d, and its checks call for at least %d and at most %d", counter.User, counter.Used, want.least, want.most)
		}
		if counter.Used != counter.UsedInTwin {
			result.violate("%s has used %d under one rule, and %d under another on the same checks", counter.User, counter.Used, counter.UsedInTwin)
		}
		if want.least == want.most {
			exactCounters++
		}
	}
	result.Figures = []Figure{
		{int64(len(h.Counters)), "counters"}, {exactCounters, "held to one value"}, {certain, "checks with one possible charge"}, {doubtful, "with several"},
	}
}

// limitedForGood says that the Redis whose data survived refused the check. Its counter is then full for
// the rest of the seed. A check without an id shows no such thing, since it can be refused from memory.
func limitedForGood(redis failovers, check history.Check) bool {
	return check.ID != "" && slices.ContainsFunc(check.Attempts, func(attempt history.Attempt) bool {
		return attempt.Outcome == history.Limited && !attempt.Degraded && redis.kept(attempt.Span)
	})
}

// possibleCharges returns every amount that a check may have left in its counter.
func possibleCharges(redis failovers, check history.Check) []int64 {
	// A degraded reply can follow a script that timed out, and that may still have run.
	mayHaveCharged := func(attempt history.Attempt) bool { return accepted(attempt) || unknown(attempt) || attempt.Degraded }
	charged := slices.ContainsFunc(check.Attempts, redis.acceptedForGood)
	if check.Recipients != nil {
		// A repeated broadcast gets the first decision back from JetStream, which says nothing about Redis.
		charged = redis.acceptedForGood(check.Attempts[0])
	}
	switch {
	case !slices.ContainsFunc(check.Attempts, mayHaveCharged), !charged && limitedForGood(redis, check):
		return []int64{0}
	case slices.ContainsFunc(check.Settlements, redis.acceptedForGood):
		return []int64{check.SettledAmount}
	}
	charges := []int64{check.Amount}
	if !charged {
		charges = append(charges, 0)
	}
	if slices.ContainsFunc(check.Settlements, mayHaveCharged) {
		charges = append(charges, check.SettledAmount)
	}
	return charges
}
