package alerts

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/consumers/internal/oncall"
	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// Each summary ends with a command, so that on-call can copy to the end of the line.

func principalSummary(a *alertadmin.Alert, within time.Duration) string {
	who, flag := shown(a.Subject), "--fingerprint"
	if a.Tenant != "" {
		who += " of tenant " + shown(a.Tenant)
	}
	kind, id, _ := strings.Cut(a.Subject, ":")
	if kind == check.User {
		flag = "--user"
	}
	return fmt.Sprintf("%s had %s in %s, most recently on rule %s. To shut it out: weir block add %s --for 1h",
		who, counted(a.Count, "hit"), span(within), shown(a.Rule), option(flag, id))
}

func addressSummary(a *alertadmin.Alert, within time.Duration) string {
	return fmt.Sprintf("Address %s had %s in %s, most recently on rule %s. To shut it out: %s",
		shown(a.Subject), counted(a.Count, "anonymous hit"), span(within), shown(a.Rule), blockNetwork(a.Subject))
}

func surgeSummary(a *alertadmin.Alert, within time.Duration, addresses int, now time.Time) string {
	next := "Add it to the firewall, or shut it out here: " + blockNetwork(a.Subject)
	if a.BlockedUntil.After(now) {
		next = fmt.Sprintf("Its anonymous traffic is blocked until %s. To lift that: weir block remove %s --anonymous",
			a.BlockedUntil.UTC().Format(time.RFC3339), option("--ip", a.Subject))
	}
	return fmt.Sprintf("Subnet %s had %s in %s from %d or more addresses, most recently on rule %s. %s",
		a.Subject, counted(a.Count, "anonymous hit"), span(within), addresses, shown(a.Rule), next)
}

func blockNetwork(network string) string {
	return "weir block add " + option("--ip", network) + " --anonymous --for 1h"
}

func budgetSummary(a *alertadmin.Alert, over time.Duration, l *level) string {
	command := "weir limit set --for 2h "
	if strings.HasPrefix(a.Tenant, "-") {
		command += "-- "
	}
	return fmt.Sprintf("Tenant %s used %d%% of rule %s (%d/%s) over %s. To give it room: %s%s %s %d/%s",
		shown(a.Tenant), a.Count, a.Rule, l.limit, span(l.window), span(over),
		command, shellWord(a.Tenant), a.Rule, min(2*l.limit, policy.MaxLimit), span(l.window))
}

func storeSummary(a *alertadmin.Alert, age time.Duration, cause string) string {
	return fmt.Sprintf("Redis has been failing for %s on %s: %s. Each rule follows its on_store_failure until it is back. Next: weir status",
		span(age.Round(time.Second)), counted(a.Count, "replica"), quoted(oncall.Clip(cause, 200)))
}

func backlogSummary(a *alertadmin.Alert, age time.Duration) string {
	whose := ""
	if a.Tenant != "" {
		whose = " for tenant " + shown(a.Tenant)
	}
	return fmt.Sprintf("Queue %s holds %s%s, and the oldest has waited %s. Next: weir webhook queues",
		shown(a.Rule), counted(a.Count, "webhook"), whose, span(age.Round(time.Second)))
}

func deadLetterSummary(a *alertadmin.Alert, within time.Duration) string {
	return fmt.Sprintf("Tenant %s had %s given up on in %s, most recently in queue %s. Next: weir webhook dead %s",
		shown(a.Subject), counted(a.Count, "webhook"), span(within), shown(a.Rule), option("--tenant", a.Subject))
}

func groupSummary(a *alertadmin.Alert) string {
	return fmt.Sprintf("A storm of %s: at least %d more are firing than were paged one by one, such as %s. Next: weir alerts",
		a.Name, a.Count, strings.Join(a.Group[:min(len(a.Group), 3)], ", "))
}

func resolvedSummary(a *alertadmin.Alert) string {
	what := a.Name + " for " + shown(a.Subject)
	if len(a.Group) > 0 {
		what = "The storm of " + a.Name
	}
	return fmt.Sprintf("%s has cleared after %s.", what, span(a.Until.Sub(a.Since).Round(time.Second)))
}

func span(length time.Duration) string { return policy.FormatDuration(length) }

func counted(count int64, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// plainWord needs no quoting, for a reader or for a shell.
var plainWord = regexp.MustCompile(`^[\pL\pN_@%+:,./-]+$`)

// shown is a caller's text, short, and unable to pass for a part of the summary.
func shown(text string) string { return quoted(oncall.Clip(text, 80)) }

func quoted(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}

// option is a flag with a caller's text as its value.
func option(flag, value string) string {
	if strings.HasPrefix(value, "-") {
		return flag + "=" + shellWord(value)
	}
	return flag + " " + shellWord(value)
}

// shellWord is a caller's text as one argument, on one line, in which a shell expands nothing.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	// A backslash is left to the second form, since fish takes it as an escape within single quotes.
	if !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == '\\' }) {
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var word strings.Builder
	for _, b := range []byte(text) {
		fmt.Fprintf(&word, `\x%02x`, b)
	}
	return "$'" + word.String() + "'"
}
