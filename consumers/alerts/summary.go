package alerts

import (
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/weir/weir/consumers/alerts/internal/oncall"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/subjects"
)

// This file writes the summary of each alert. Every summary of a firing alert ends with a command,
// so that on-call can copy from "weir" to the end of the line. Ids and names come from callers, so
// they pass through displayed when they are in the text, and through admin.Flag or admin.Argument when in the command.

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
		who, admin.Plural(a.Count, "hit"), duration(within), displayed(a.Rule), admin.Flag(flag, id))
}

func addressSummary(a *admin.Alert, within time.Duration) string {
	return fmt.Sprintf("Address %s had %s in %s, most recently on rule %s. To shut it out: %s",
		displayed(a.Subject), admin.Plural(a.Count, "anonymous hit"), duration(within), displayed(a.Rule), blockCommand(a.Subject))
}

func surgeSummary(a *admin.Alert, within time.Duration, addresses int, blockedByOperator bool, now time.Time) string {
	next := "Add it to the firewall, or shut it out here: " + blockCommand(a.Subject)
	if blockedByOperator {
		next = "An operator has blocked it already, and Weir leaves that block as it is. Next: weir block list"
	} else if a.BlockedUntil.After(now) {
		next = fmt.Sprintf("Its anonymous traffic is blocked until %s. To lift that: weir block remove %s --anonymous",
			a.BlockedUntil.UTC().Format(time.RFC3339), admin.Flag("--ip", a.Subject))
	}
	return fmt.Sprintf("Subnet %s had %s in %s from %d or more addresses, most recently on rule %s. %s",
		a.Subject, admin.Plural(a.Count, "anonymous hit"), duration(within), addresses, displayed(a.Rule), next)
}

func blockCommand(network string) string {
	return "weir block add " + admin.Flag("--ip", network) + " --anonymous --for 1h"
}

func budgetSummary(a *admin.Alert, over time.Duration, level *budgetLevel) string {
	limit := func(amount int64) string {
		return subjects.FormatAmount(amount, level.unit) + "/" + duration(level.ruleWindow)
	}
	return fmt.Sprintf("Tenant %s used %d%% of rule %s (%s) over %s. To give it room: weir limit set --for 2h %s %s %s",
		displayed(a.Tenant), a.Count, a.Rule, limit(level.limit), duration(over),
		admin.Argument(a.Tenant), a.Rule, admin.Argument(limit(min(2*level.limit, policy.MaxLimit))))
}

func storeSummary(a *admin.Alert, age time.Duration, cause, effect string) string {
	return fmt.Sprintf("Redis has been failing for %s on %s: %s. %s Next: weir status",
		duration(age.Round(time.Second)), admin.Plural(a.Count, "replica"), admin.Quoted(oncall.Truncate(cause, 200)), effect)
}

func backlogSummary(a *admin.Alert, age time.Duration) string {
	whose := ""
	if a.Tenant != "" {
		whose = " for tenant " + displayed(a.Tenant)
	}
	return fmt.Sprintf("Queue %s holds %s%s, and the oldest has waited %s. Next: weir webhook queues",
		displayed(a.Rule), admin.Plural(a.Count, "webhook"), whose, duration(age.Round(time.Second)))
}

func deadLetterSummary(a *admin.Alert, within time.Duration) string {
	return fmt.Sprintf("Tenant %s had %s given up on in %s, most recently in queue %s. Next: weir webhook dead %s",
		displayed(a.Subject), admin.Plural(a.Count, "webhook"), duration(within), displayed(a.Rule), admin.Flag("--tenant", a.Subject))
}

func failingRoleSummary(a *admin.Alert, oldest roster.Report, age time.Duration) string {
	return fmt.Sprintf("The %s role has been unable to work for %s on %s: %s. Next: weir status",
		displayed(a.Subject), duration(age.Round(time.Second)), admin.Plural(a.Count, "replica"), admin.Quoted(oncall.Truncate(oldest.Cause, 300)))
}

func failingTargetSummary(a *admin.Alert, oldest roster.Report, _ time.Duration) string {
	return fmt.Sprintf("Pages are not reaching %s: %s. Once it is mended, try it: weir alerts test",
		displayed(a.Subject), admin.Quoted(oncall.Truncate(oldest.Cause, 300)))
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

// displayed shortens a caller's text, and quotes it if it could pass for a part of the summary.
func displayed(text string) string { return admin.Quoted(oncall.Truncate(text, 80)) }

// dashboardLink returns the address of the dashboard's page for an alert's subject, or "" if the
// dashboard's URL is not known. A group page and a test page are about nobody, so they lead to the front page.
func dashboardLink(dashboardURL string, alert *admin.Alert) string {
	switch {
	case dashboardURL == "":
		return ""
	case len(alert.Group) > 0 || alert.Name == admin.TestAlert:
		return dashboardURL + "/"
	}
	search := alert.Subject
	if alert.Tenant != "" && alert.Name != admin.TokenHits {
		search = "tenant:" + alert.Tenant // A tenant's id may look like anything.
	}
	// QueryEscape leaves no character that could end a link in a chat message. It writes a space as a
	// plus, which only a query string reads as a space.
	return dashboardURL + "/#/find/" + strings.ReplaceAll(url.QueryEscape(search), "+", "%20")
}
