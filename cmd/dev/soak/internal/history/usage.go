package history

import (
	"math"
	"slices"
	"time"
)

// checkUsage holds that each user's metered total is the sum of its admissions and settlements. A kill excuses
// nothing that Redis has kept: only use that Redis never had, or lost in a failover, can die with a process. What a
// failover lost is also excused if its limiter was cut off or frozen, since another then publishes what Redis has instead.
func checkUsage(h *History, result *Result) {
	bills := billing{failoversOf(h), unpublishedUseAt(h, Kill), unpublishedUseAt(h, Sever, Stall, Freeze), undoneFailoversEnd(h)}
	var certain, doubtful, exactUsers int64
	for _, user := range usersOf(h) {
		if !user.rule.Metered {
			continue
		}
		var least, most int64
		add := func(amount, fewest, mostTimes int64) {
			least, most = least+min(amount*fewest, amount*mostTimes), most+max(amount*fewest, amount*mostTimes)
			certain, doubtful = certain+fewest, doubtful+mostTimes-fewest
		}
		for _, check := range user.checks {
			again := h.chargesAfterExpiry(check)
			fewest, mostTimes := bills.timesBilled(check.Attempts, again, user.rule.OnStoreFailure != "closed")
			add(check.Amount, fewest, mostTimes)
			fewest, mostTimes = bills.timesBilled(check.Settlements, again, true)
			add(check.SettledAmount-check.Amount, fewest, mostTimes)
		}
		if got := h.Usage[user.name]; got < least || got > most {
			result.violate("the report has %d for %s, who used between %d and %d", got, user.name, least, most)
		}
		if least == most {
			exactUsers++
		}
	}
	result.Figures = []Figure{{certain, "checks and settlements required in the report"}, {doubtful, "that may be in it"}, {exactUsers, "users held to one total"}}
}

type billing struct {
	redis failovers
	// unpublished holds the times whose use a killed process had not published, and adopted those of one that was away.
	unpublished, adopted []Span
	// undoneUntil ends the last failover that another undid. Use that is in Redis at the end may have been missing until then.
	undoneUntil time.Duration
}

// timesBilled bounds how often the attempts at one request are billed. Redis bills it once, and again each time that a
// failover has made it forget or its id has expired. So does each process that accepts it without Redis, if the request is of
// a kind that it can.
func (b billing) timesBilled(attempts []Attempt, afterExpiry int64, acceptableWithoutRedis bool) (fewest, most int64) {
	var byRedis int64
	for _, attempt := range attempts {
		published := accepted(attempt) && !attempt.Duplicate && !slices.ContainsFunc(b.unpublished, attempt.Overlaps)
		published = published && (attempt.Degraded || !slices.ContainsFunc(b.adopted, attempt.Overlaps))
		leftToOthers := slices.ContainsFunc(slices.Concat(b.unpublished, b.adopted), func(left Span) bool {
			return attempt.Overlaps(left) && left.To < b.undoneUntil
		})
		if published || (b.redis.acceptedForGood(attempt) && !leftToOthers) {
			fewest = 1
		}
		if mayStillRun(attempt) {
			attempt.To = math.MaxInt64
			if acceptableWithoutRedis && attempt.Outcome != Limited {
				most++
			}
		} else if !accepted(attempt) || attempt.Duplicate {
			continue
		}
		if b.redis.kept(attempt.Span) {
			byRedis = 1
		} else {
			most++
		}
	}
	return fewest, min(most+byRedis+afterExpiry, int64(len(attempts)))
}

// unpublishedUseAt returns, for each such fault of a Weir, the time whose metered use it may not have published.
// That goes back to the oldest use that was unpublished at the last reading.
func unpublishedUseAt(h *History, kinds ...FaultKind) (spans []Span) {
	for _, fault := range h.Faults {
		readings, isWeir := h.Buffers[fault.Part]
		if !isWeir || !slices.Contains(kinds, fault.Kind) {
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

// undoneFailoversEnd returns when a replica last stopped being a primary of whose writes nothing survived, or 0.
func undoneFailoversEnd(h *History) (end time.Duration) {
	for _, markers := range h.Markers {
		promoted := false
		for _, marker := range markers {
			switch {
			case !marker.Written:
				promoted = true // Its next write, if there is one, is that of a new primary.
			case marker.Survived:
				promoted = false
			case promoted:
				end = max(end, marker.To+FailoverDelay)
			}
		}
	}
	return end
}
