package history

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// clockTolerance covers the whole milliseconds in which Redis tells the time.
const clockTolerance = 2 * time.Millisecond

// charge is an amount that was added to a counter at some moment of a span.
type charge struct {
	Span
	amount int64
}

// checkLimits holds that no counter was ever over its limit, apart from charges that a failover may have
// forgotten. It takes each charge as early and as small as it can have been.
func checkLimits(h *History, result *Result) {
	redis := failoversOf(h)
	var held, excused int64
	for _, user := range usersOf(h) {
		var admissions []charge
		for _, check := range user.checks {
			if admission, kept := keptAdmission(redis, check); kept {
				admissions = append(admissions, admission)
				held++
			} else if slices.ContainsFunc(check.Attempts, admittedAnew) {
				excused++
			}
		}
		slices.SortFunc(admissions, func(a, b charge) int { return cmp.Compare(a.To, b.To) })
		var made []timedAmount
		for _, admission := range admissions {
			made = append(made, timedAmount{admission.From - clockTolerance, admission.amount})
			if level := h.level(user.rule, made, admission.To+clockTolerance); level > float64(user.rule.Limit) {
				result.violate("at %v, %s had been admitted %g, and the limit is %d", admission.To, user.name, level, user.rule.Limit)
				break
			}
		}
	}
	result.Figures = []Figure{{int64(len(h.Checks)), "checks"}, {held, "admissions held to the limit"}, {excused, "excused by a failover"}}
}

// keptAdmission returns the least that a check was charged for good. A duplicate shows a charge at any
// time since the first attempt.
func keptAdmission(redis failovers, check Check) (admission charge, kept bool) {
	i := slices.IndexFunc(check.Attempts, redis.acceptedForGood)
	if i < 0 {
		return admission, false
	}
	admission = charge{check.Attempts[i].Span, check.Amount}
	if check.Attempts[i].Duplicate {
		admission.From = check.Attempts[0].From
	}
	if len(check.Settlements) > 0 {
		admission.amount = min(check.Amount, check.SettledAmount)
	}
	return admission, true
}

// checkRefusals holds that a rule with a short window refused only when it was full, so that charges expire and refunds
// arrive. It takes each charge as late and as large as it can have been.
func checkRefusals(h *History, result *Result) {
	redis := failoversOf(h)
	var refusals int64
	for _, user := range usersOf(h) {
		for _, check := range user.checks {
			for _, attempt := range check.Attempts {
				if user.rule.Window == 0 || attempt.Outcome != Limited || attempt.Degraded {
					continue
				}
				refusals++
				level := h.level(user.rule, mostCharged(redis, user, attempt.Span), attempt.From-clockTolerance)
				if level+float64(check.Amount) <= float64(user.rule.Limit) {
					result.violate("at %v, %s was refused %d, and had used at most %g of %d", attempt.From, user.name, check.Amount, level, user.rule.Limit)
				}
			}
		}
	}
	result.Figures = []Figure{{refusals, "by a short window that was full"}}
}

// mostCharged returns every charge that a request of the user may have met.
func mostCharged(redis failovers, user user, request Span) (charges []timedAmount) {
	for _, check := range user.checks {
		amount := max(check.Amount, check.SettledAmount)
		settledBefore := slices.ContainsFunc(check.Settlements, func(settlement Attempt) bool {
			return settlement.To < request.From && redis.acceptedForGood(settlement)
		})
		for _, attempt := range check.Attempts {
			switch {
			case attempt.From > request.To:
			case mayStillRun(attempt):
				charges = append(charges, timedAmount{math.MaxInt64, amount})
			case admittedAnew(attempt) && settledBefore && redis.kept(request) && redis.kept(attempt.Span) && !slices.ContainsFunc(check.Attempts[1:], admittedAnew):
				charges = append(charges, timedAmount{attempt.To + clockTolerance, check.SettledAmount})
			case admittedAnew(attempt):
				charges = append(charges, timedAmount{attempt.To + clockTolerance, amount})
			}
		}
	}
	return charges
}

type timedAmount struct {
	at     time.Duration
	amount int64
}

// level returns how much of a rule's limit the charges take up at a time, by the algorithms as docs/policy.md
// gives them. A later charge counts as made at that time. No charge takes up less for being later, and no level
// rises as time passes, which is what lets a caller bound a level that it cannot know.
func (h *History) level(rule Rule, charges []timedAmount, now time.Duration) (level float64) {
	// since adds up the charges from a time on.
	since := func(from time.Duration) (sum float64) {
		for _, charge := range charges {
			if charge.at >= from {
				sum += float64(charge.amount)
			}
		}
		return sum
	}
	if rule.Window == 0 {
		return since(math.MinInt64)
	}
	elapsed := time.Duration(h.Began.Add(now).UnixNano()) % rule.Window
	switch current := since(now - elapsed); rule.Algorithm {
	case "fixed_window":
		return current
	case "sliding_window":
		return current + (since(now-elapsed-rule.Window)-current)*float64(rule.Window-elapsed)/float64(rule.Window)
	case "token_bucket":
		for _, charge := range charges {
			from := min(charge.at, now)
			level = max(level, since(from)-float64(rule.Limit)*float64(now-from)/float64(rule.Window))
		}
		return level
	default:
		return since(now - rule.Window)
	}
}
