package history

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// clockTolerance covers the whole milliseconds in which Redis tells the time.
const clockTolerance = 2 * time.Millisecond

// checkLimits holds that no window has more admissions than its limit, apart from those that a failover
// may have forgotten.
func checkLimits(h *History, result *Result) {
	redis := failoversOf(h)
	var held, excused int64
	for _, user := range usersOf(h) {
		if user.rule.Unit != "" {
			continue
		}
		var admissions []Span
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
func keptAdmission(redis failovers, check Check) (span Span, kept bool) {
	i := slices.IndexFunc(check.Attempts, redis.acceptedForGood)
	switch {
	case i < 0:
		return span, false
	case check.Attempts[i].Duplicate:
		return Span{From: check.Attempts[0].From, To: check.Attempts[i].To}, true
	}
	return check.Attempts[i].Span, true
}

// mostInOneWindow returns the most spans that lie wholly within one window. A window of zero has no end.
func mostInOneWindow(spans []Span, window time.Duration) (most int64) {
	if window == 0 {
		return int64(len(spans))
	}
	slices.SortFunc(spans, func(a, b Span) int { return cmp.Compare(a.From, b.From) })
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

// checkIDs holds that once a check with an id is admitted for good, Redis answers each repeat of it as a
// duplicate. That no repeat was charged in silence is for checkCounters to see.
func checkIDs(h *History, result *Result) {
	redis := failoversOf(h)
	var repeats, excused int64
	for _, check := range h.Checks {
		admitted, admittedForGood := false, false
		for _, attempt := range check.Attempts {
			decidedByRedis := !attempt.Degraded && (attempt.Outcome == Accepted || attempt.Outcome == Limited)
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
func limitedForGood(redis failovers, check Check) bool {
	return check.ID != "" && slices.ContainsFunc(check.Attempts, func(attempt Attempt) bool {
		return attempt.Outcome == Limited && !attempt.Degraded && redis.kept(attempt.Span)
	})
}

// possibleCharges returns every amount that a check may have left in its counter.
func possibleCharges(redis failovers, check Check) []int64 {
	// A degraded reply can follow a script that timed out, and that may still have run.
	mayHaveCharged := func(attempt Attempt) bool { return accepted(attempt) || unknown(attempt) || attempt.Degraded }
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
