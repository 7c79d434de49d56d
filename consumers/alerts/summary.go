package alerts

import (
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/consumers/alerts/internal/oncall"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/subjects"
)

// This file writes the summary of each alert. Every summary of a firing alert ends with a command,
// so that on-call can copy from "weir" to the end of the line. Ids and names come from callers, so
// they pass through displayed when they are in the text, and through shellWord when in the command.

func principalSummary(a *admin.Alert, within time.Duration) string {
	who, flag := displayed(a.Subject), "--fingerprint"
	if a.KeyName != "" {
		who += " (" + displayed(a.KeyName) + ")"
	}
	if a.Tenant != "" {
		who += " of tenant " + displayed(a.Tenant)
	}
	kind, id, _ := strings.Cut(a.Subject, ":")
	if kind == check.User {
		flag = "--user"
	}
	return fmt.Sprintf("%s had %s in %s, most recently on rule %s. To shut it out: weir block add %s --for 1h",
		who, plural(a.Count, "hit"), duration(within), displayed(a.Rule), flagWithValue(flag, id))
}

func addressSummary(a *admin.Alert, within time.Duration) string {
	return fmt.Sprintf("Address %s had %s in %s, most recently on rule %s. To shut it out: %s",
		displayed(a.Subject), plural(a.Count, "anonymous hit"), duration(within), displayed(a.Rule), blockCommand(a.Subject))
}

func surgeSummary(a *admin.Alert, within time.Duration, addresses int, blockedByOperator bool, now time.Time) string {
	next := "Add it to the firewall, or shut it out here: " + blockCommand(a.Subject)
	if blockedByOperator {
		next = "An operator has blocked it already, and Weir leaves that block as it is. Next: weir block list"
	} else if a.BlockedUntil.After(now) {
		next = fmt.Sprintf("Its anonymous traffic is blocked until %s. To lift that: weir block remove %s --anonymous",
			a.BlockedUntil.UTC().Format(time.RFC3339), flagWithValue("--ip", a.Subject))
	}
	return fmt.Sprintf("Subnet %s had %s in %s from %d or more addresses, most recently on rule %s. %s",
		a.Subject, plural(a.Count, "anonymous hit"), duration(within), addresses, displayed(a.Rule), next)
}

func blockCommand(network string) string {
	return "weir block add " + flagWithValue("--ip", network) + " --anonymous --for 1h"
}

func budgetSummary(a *admin.Alert, over time.Duration, level *budgetLevel) string {
	command := "weir limit set --for 2h "
	if strings.HasPrefix(a.Tenant, "-") {
		command += "-- " // Otherwise the tenant would be read as a flag.
	}
	limit := func(amount int64) string {
		return subjects.FormatAmount(amount, level.unit) + "/" + duration(level.ruleWindow)
	}
	return fmt.Sprintf("Tenant %s used %d%% of rule %s (%s) over %s. To give it room: %s%s %s %s",
		displayed(a.Tenant), a.Count, a.Rule, limit(level.limit), duration(over),
		command, shellWord(a.Tenant), a.Rule, shellWord(limit(min(2*level.limit, policy.MaxLimit))))
}

func storeSummary(a *admin.Alert, age time.Duration, cause string) string {
	return fmt.Sprintf("Redis has been failing for %s on %s: %s. Each rule follows its on_store_failure until it is back. Next: weir status",
		duration(age.Round(time.Second)), plural(a.Count, "replica"), quoteUnlessPlain(oncall.Truncate(cause, 200)))
}

func backlogSummary(a *admin.Alert, age time.Duration) string {
	whose := ""
	if a.Tenant != "" {
		whose = " for tenant " + displayed(a.Tenant)
	}
	return fmt.Sprintf("Queue %s holds %s%s, and the oldest has waited %s. Next: weir webhook queues",
		displayed(a.Rule), plural(a.Count, "webhook"), whose, duration(age.Round(time.Second)))
}

func deadLetterSummary(a *admin.Alert, within time.Duration) string {
	return fmt.Sprintf("Tenant %s had %s given up on in %s, most recently in queue %s. Next: weir webhook dead %s",
		displayed(a.Subject), plural(a.Count, "webhook"), duration(within), displayed(a.Rule), flagWithValue("--tenant", a.Subject))
}

func failingRoleSummary(a *admin.Alert, oldest roster.Report, age time.Duration) string {
	return fmt.Sprintf("The %s role has been unable to work for %s on %s: %s. Next: weir status",
		displayed(a.Subject), duration(age.Round(time.Second)), plural(a.Count, "replica"), quoteUnlessPlain(oncall.Truncate(oldest.Cause, 300)))
}

func failingTargetSummary(a *admin.Alert, oldest roster.Report, _ time.Duration) string {
	return fmt.Sprintf("Pages are not reaching %s: %s. Once it is mended, try it: weir alerts test",
		displayed(a.Subject), quoteUnlessPlain(oncall.Truncate(oldest.Cause, 300)))
}

func fullSummary(a *admin.Alert, oldest roster.Report, _ time.Duration) string {
	text := displayed(a.Subject) + " is full"
	if holder := oldest.Full.Holder; holder != "" {
		text += ", and " + displayed(holder) + " holds the most"
	}
	return strings.TrimSpace(text+". "+oldest.Full.Effect) + " Next: weir alerts"
}

func groupSummary(a *admin.Alert) string {
	return fmt.Sprintf("A storm of %s: at least %d more are firing than were paged one by one, such as %s. Next: weir alerts",
		a.Name, a.Count, strings.Join(a.Group[:min(len(a.Group), 3)], ", "))
}

func resolvedSummary(a *admin.Alert) string {
	what := a.Name + " for " + displayed(a.Subject)
	if len(a.Group) > 0 {
		what = "The storm of " + a.Name
	}
	return fmt.Sprintf("%s has cleared after %s.", what, duration(a.Until.Sub(a.Since).Round(time.Second)))
}

func duration(length time.Duration) string { return policy.FormatDuration(length) }

func plural(count int64, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}

// plainWord matches a text that needs no quoting, either for a reader or for a shell.
var plainWord = regexp.MustCompile(`^[\pL\pN_@%+:,./-]+$`)

// displayed shortens a caller's text, and quotes it if it could pass for a part of the summary.
func displayed(text string) string { return quoteUnlessPlain(oncall.Truncate(text, 80)) }

func quoteUnlessPlain(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	return strconv.Quote(text)
}

// flagWithValue writes a flag whose value is a caller's text. A value that starts with a dash is
// joined to the flag, so that it is not read as another flag.
func flagWithValue(flag, value string) string {
	if strings.HasPrefix(value, "-") {
		return flag + "=" + shellWord(value)
	}
	return flag + " " + shellWord(value)
}

// shellWord writes a caller's text as one argument, on one line, in which a shell expands nothing.
func shellWord(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	// Single quotes do for printable text. A backslash needs the $'…' form below, because the fish
	// shell takes it as an escape even within single quotes.
	if !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) || r == '\\' }) {
		return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
	}
	var word strings.Builder
	for _, b := range []byte(text) {
		fmt.Fprintf(&word, `\x%02x`, b)
	}
	return "$'" + word.String() + "'"
}

// dashboardLink returns the address of the dashboard's page for an alert's subject, or "" if the
// dashboard's URL is not known. A group page and a test page are about nobody, so they lead to the front page.
func dashboardLink(dashboardURL string, alert *admin.Alert) string {
	switch {
	case dashboardURL == "":
		return ""
	case len(alert.Group) > 0 || alert.Name == admin.TestAlert:
		return dashboardURL + "/"
	}
	// QueryEscape leaves no character that could end a link in a chat message. It writes a space as a
	// plus, which only a query string reads as a space.
	return dashboardURL + "/#/find/" + strings.ReplaceAll(url.QueryEscape(alert.Subject), "+", "%20")
}
