package mcpcall

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/weir/weir/subjects"
)

// The TypeScript client writes the same texts. The tests of both read testdata/refusals.json.

// Explain tells a model why its call was refused and what it can do about it. The text says the most
// when the check asked for Detail, since the decision then describes its rule.
func Explain(c *subjects.Check, d *subjects.Decision) string {
	switch {
	case d.Reason == subjects.Overloaded, d.Reason == subjects.StoreUnavailable:
		return "The service is unavailable. " + whenToRetry(d)
	case d.Reason == subjects.InvalidKey:
		return "The API key is not valid. Waiting will not help; tell the user."
	case d.Reason == subjects.Forbidden:
		return explainForbidden(c, d)
	case d.Reason == subjects.NotInPlan:
		return explainNotInPlan(d)
	case d.Reason == subjects.OverCapacity:
		return explainOverCapacity(c, d)
	case d.Reason == subjects.Blocked && d.Rule == "" && d.RetryAfterMS == 0:
		return "An operator has blocked your calls. Waiting will not help; tell the user."
	case d.Reason == subjects.Blocked && d.Rule == "":
		return "An operator has blocked your calls. " + whenToRetry(d)
	}
	sentences := []string{"Rate limit exceeded for " + d.Resource + ".", whatIsSpent(c, d)}
	if d.About != nil {
		sentences = append(sentences, whatItCovers(d.About))
	}
	if d.Action == "challenge" {
		sentences = append(sentences, "The user can pass a challenge instead of waiting.")
	}
	return strings.Join(append(sentences, whenToRetry(d)), " ")
}

// CannotCheck tells a model why Weir rejected its check, so that it can correct an intent in prose.
func CannotCheck(rejection *subjects.Error) string {
	return "Cannot check the rate limit: " + rejection.Message
}

func explainForbidden(c *subjects.Check, d *subjects.Decision) string {
	howToGiveIntent := "with _meta.intent set to a short code for your purpose, such as fix.typo."
	if IsAgent(c) {
		howToGiveIntent = `with the argument "intent": a short code for your purpose, such as fix.typo.`
	}
	forbidden := "Forbidden by rule " + d.Rule
	switch {
	case d.Message != "":
		return forbidden + ": " + d.Message + ". Waiting will not help; tell the user."
	case d.About != nil && d.About.Requires == Intent:
		return forbidden + ": the call must say what it is for. Call again " + howToGiveIntent
	case d.About != nil && d.About.Requires != "":
		return forbidden + ": it requires " + d.About.Requires + ". Waiting will not help."
	default:
		return forbidden + ". Waiting will not help."
	}
}

func explainNotInPlan(d *subjects.Decision) string {
	excluded := fmt.Sprintf("The user's plan does not include this call to %s (rule %s).", d.Resource, d.Rule)
	if d.About != nil && d.About.Covers != "" {
		excluded += " " + whatItCovers(d.About)
	}
	return excluded + " Waiting will not help. Do the task another way, or tell the user that it needs another plan."
}

func explainOverCapacity(c *subjects.Check, d *subjects.Decision) string {
	if d.Reset != 0 && d.Limit == 0 {
		return fmt.Sprintf("Rule %s allows no such calls. Waiting will not help.", d.Rule)
	}
	asked := ""
	if d.About != nil && d.About.Unit != "" {
		asked = fmt.Sprintf(" The limit is %s.", allowance(d))
		if amount, given := c.Units[d.About.Unit]; given {
			asked = fmt.Sprintf(" It asks for %s, and the limit is %s.", subjects.FormatWithUnit(amount, d.About.Unit), allowance(d))
		}
	}
	return fmt.Sprintf("The call asks for more than rule %s ever allows.%s Waiting will not help; ask for less.", d.Rule, asked)
}

func whatIsSpent(c *subjects.Check, d *subjects.Decision) string {
	if d.About == nil {
		return fmt.Sprintf("Rule %s allows %d, with %d left.", d.Rule, d.Limit, d.Remaining)
	}
	spent := fmt.Sprintf("Rule %s allows %s %s", d.Rule, whoShares(d.About.Per), allowance(d))
	if d.Reason == subjects.Blocked {
		return spent + ", and blocks for a while after that."
	}
	spent += ", with " + subjects.FormatAmount(d.Remaining, d.About.Unit) + " left"
	if amount, given := c.Units[d.About.Unit]; given { // The caller does not know an amount that the limiter worked out.
		spent += "; this call needs " + subjects.FormatAmount(max(1, amount), d.About.Unit)
	}
	return spent + "."
}

// allowance is the limit in words, such as "60 calls per minute".
func allowance(d *subjects.Decision) string {
	amount := count(d.Limit, "call")
	if d.About.Unit != "" {
		amount = subjects.FormatWithUnit(d.Limit, d.About.Unit)
	}
	if d.About.Period == "" {
		return amount
	}
	return amount + " per " + d.About.Period
}

// whoShares names those who share a counter, given the fields that its rule counts per.
func whoShares(per []string) string {
	who := ""
	for _, field := range per {
		switch field {
		case "principal", "user", "token", "api_key", "account":
			return "you"
		case "tenant":
			who = "your whole tenant"
		case "ip", "subnet":
			who = "your network address"
		}
	}
	return cmp.Or(who, "all callers together")
}

func whatItCovers(rule *subjects.RuleSummary) string {
	covers := "It covers every call"
	if rule.Covers != "" {
		covers += " with " + rule.Covers
	}
	if rule.Unit == subjects.MicroUSD {
		covers += " that costs money"
	} else if rule.Unit != "" {
		covers += " that uses " + rule.Unit
	}
	return covers + "."
}

func whenToRetry(d *subjects.Decision) string {
	if d.RetryAfterMS <= 0 {
		return "Try again later."
	}
	return "Try again in " + waitInWords(d.RetryAfterMS) + "."
}

// waitInWords writes a wait in the units that a person would use. It always rounds up, so that a
// model which waits as long as it is told is not refused again.
func waitInWords(ms int64) string {
	seconds := (ms + 999) / 1000
	minutes := (seconds + 59) / 60
	hours := (minutes + 59) / 60
	switch {
	case seconds < 120:
		return count(seconds, "second")
	case minutes < 60:
		return count(minutes, "minute")
	case hours < 48:
		return countWithRest(minutes/60, "hour", minutes%60, "minute")
	default:
		return countWithRest(hours/24, "day", hours%24, "hour")
	}
}

func countWithRest(whole int64, unit string, rest int64, smallerUnit string) string {
	if rest == 0 {
		return count(whole, unit)
	}
	return count(whole, unit) + " " + count(rest, smallerUnit)
}

func count(n int64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
