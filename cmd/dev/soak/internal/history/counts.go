package history

import (
	"slices"
	"strings"
	"time"
)

// checkGateway holds that both of the gateway's doors admitted something. Their requests share users with those
// over NATS, so every other property holds them too, but would pass if they all failed.
func checkGateway(h *History, result *Result) {
	for _, door := range []Door{API, Proxy} {
		outcomes := map[Outcome]int64{}
		for _, check := range h.Checks {
			for _, attempt := range check.Attempts {
				if attempt.Door == door {
					outcomes[attempt.Outcome]++
				}
			}
		}
		if outcomes[Accepted] == 0 {
			result.violate("the %s admitted nothing: %v", door, outcomes)
		}
		result.Figures = append(result.Figures, Figure{outcomes[Accepted], "admitted by the " + string(door)}, Figure{outcomes[Limited], "limited"})
	}
}

// checkDegraded holds each rule to its on_store_failure: without Redis, a closed rule admits nothing, an
// open one refuses nothing, and a local one admits its limit once in each process.
func checkDegraded(h *History, result *Result) {
	var decisions int64
	for _, user := range usersOf(h) {
		var admitted, limited int64
		active := user.checks[0].Attempts[0].Span
		for _, check := range user.checks {
			wasAdmitted := false
			for _, attempt := range check.Attempts {
				active = Span{From: min(active.From, attempt.From), To: max(active.To, attempt.To)}
				if !attempt.Degraded {
					continue
				}
				decisions++
				wasAdmitted = wasAdmitted || accepted(attempt)
				if attempt.Outcome == Limited {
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
func weirProcessesDuring(h *History, span Span) int64 {
	restarts := slices.DeleteFunc(slices.Clone(h.Faults), func(fault Fault) bool {
		return fault.Kind != Kill || !strings.HasPrefix(fault.Part, "weir") || !fault.Overlaps(span)
	})
	return int64(len(h.Buffers) + len(restarts))
}

// checkIDs holds that once a check with an id is admitted for good, and for as long as the policy keeps the id, Redis
// answers each repeat of it as a duplicate, and can settle it. That no repeat was charged in silence is for checkCounters to see.
func checkIDs(h *History, result *Result) {
	redis := failoversOf(h)
	var repeats, settlements, late, excused int64
	for _, check := range h.Checks {
		admitted, admittedForGood := false, false
		for i, attempt := range slices.Concat(check.Attempts, check.Settlements) {
			isSettlement := i >= len(check.Attempts)
			forgotten := attempt.Detail == unknownID
			decidedByRedis := !attempt.Degraded && (attempt.Outcome == Accepted || attempt.Outcome == Limited || forgotten)
			switch {
			case !admitted || !decidedByRedis:
				admitted = admitted || attempt.AcceptedExactly()
			case !admittedForGood || !redis.kept(attempt.Span) || attempt.To >= h.keptUntil(check):
				excused++
			case forgotten:
				result.violate("check %s of %s had been admitted, and at %v its settlement found no such id", check.ID, check.User, attempt.From)
			case !isSettlement && !attempt.Duplicate:
				result.violate("check %s of %s had been admitted, and at %v its repeat was %s as a new check", check.ID, check.User, attempt.From, attempt.Outcome)
			default:
				if isSettlement {
					settlements++
				} else {
					repeats++
				}
				if attempt.From-check.Attempts[0].From > lateAfter {
					late++
				}
			}
			admittedForGood = admittedForGood || redis.acceptedForGood(attempt)
		}
	}
	result.Figures = []Figure{
		{repeats, "repeats known as duplicates"}, {settlements, "settlements"}, {late, "of both over 5 s late"}, {excused, "excused by a failover or by age"},
	}
}

const (
	// unknownID is the Detail of a settlement whose check Weir does not know.
	unknownID = "unknown_id"
	lateAfter = 5 * time.Second
)

// keptUntil returns the time before which Weir must remember a check's id.
func (h *History) keptUntil(check Check) time.Duration {
	keep := h.IDs.Keep
	if h.Rules[check.Rule].Unit != "" {
		keep = h.IDs.KeepWithUnits
	}
	return check.Attempts[0].From + keep - clockTolerance
}

// chargesAfterExpiry returns how many more times than once a check may have been charged because its id had expired.
func (h *History) chargesAfterExpiry(check Check) int64 {
	var charging, expired int64
	for _, attempt := range check.Attempts {
		if !mayStillRun(attempt) && !admittedAnew(attempt) {
			continue
		}
		if mayStillRun(attempt) {
			attempt.To = h.Ended
		}
		charging++
		if attempt.To >= h.keptUntil(check) {
			expired++
		}
	}
	return max(0, min(expired, charging-1))
}

// checkCounters holds that each counter ends at the sum of its checks, each charged once and settled
// once, that a limit which refused was full, and that two rules on the same checks were always charged together.
func checkCounters(h *History, result *Result) {
	redis := failoversOf(h)
	type bounds struct{ least, most int64 }
	expected := map[string]bounds{}
	full := map[string]bool{}
	var certain, doubtful, exactCounters int64
	for _, check := range h.Checks {
		if h.Rules[check.Rule].Window > 0 {
			continue
		}
		charges := possibleCharges(redis, check, h.keptUntil(check))
		least, most := slices.Min(charges), slices.Max(charges)+h.chargesAfterExpiry(check)*max(check.Amount, check.SettledAmount)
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
func limitedForGood(redis failovers, check Check) bool {
	return check.ID != "" && slices.ContainsFunc(check.Attempts, func(attempt Attempt) bool {
		return attempt.Outcome == Limited && !attempt.Degraded && redis.kept(attempt.Span)
	})
}

// possibleCharges returns every amount that a check may have left in its counter under one id.
func possibleCharges(redis failovers, check Check, keptUntil time.Duration) []int64 {
	mayHaveCharged := func(attempt Attempt) bool { return accepted(attempt) || mayStillRun(attempt) }
	// Had an earlier attempt been charged, a later one would be its duplicate, and not be refused.
	remembered := check.Attempts[len(check.Attempts)-1].To < keptUntil
	charged := slices.ContainsFunc(check.Attempts, redis.acceptedForGood)
	if check.Recipients != nil {
		// A repeated broadcast gets the first decision back from JetStream, which says nothing about Redis.
		charged = redis.acceptedForGood(check.Attempts[0])
	}
	switch {
	case !slices.ContainsFunc(check.Attempts, mayHaveCharged), !charged && remembered && limitedForGood(redis, check):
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
