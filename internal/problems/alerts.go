package problems

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
)

// maxAbout is how many callers one item names. It has room for all that one alert pages singly.
const maxAbout = 20

// summaryParts splits a summary before its command. Callers' text is in double quotes, and is stepped
// over, so that a name cannot pass for the command.
var summaryParts = regexp.MustCompile(`^((?:[^"]|"(?:[^"\\]|\\.)*")*?:) (weir .*)$`)

// addAlerts adds the firing alerts that are not listed yet. A storm is one item, with all the subjects of its alert.
func (l *list) addAlerts() {
	status := l.Alerts.Current()
	if status == nil {
		return
	}
	unlisted, storms := status.FiringTotal-len(status.Firing), map[string]bool{}
	for _, alert := range status.Firing {
		if len(alert.Group) > 0 {
			storms[alert.Name] = true
			l.addStorm(alert, status.Firing)
		}
	}
	for _, alert := range status.Firing {
		if !storms[alert.Name] && !l.has(alert.Name, alert.Subject) {
			l.add(l.OfAlert(alert))
		}
	}
	if unlisted > 0 && len(storms) == 0 {
		l.add(Problem{Name: MoreAlerts, Text: fmt.Sprintf("There are %d more.", unlisted)})
	}
}

func (l *list) addStorm(storm admin.Alert, firing []admin.Alert) {
	p := Problem{
		Name: storm.Name, Subject: storm.Subject, Since: storm.Since, Command: "weir alerts",
		Title: "A storm: " + strings.ToLower(kinds[storm.Name].title),
	}
	var single, grouped int64
	for _, alert := range firing {
		switch {
		case alert.Name != storm.Name || len(alert.Group) > 0:
			continue
		case alert.Held == admin.Grouped:
			grouped++
		default:
			single++
		}
		if len(p.About) < maxAbout {
			p.About = append(p.About, about(alert))
		}
	}
	p.Text = fmt.Sprintf("It is firing for at least %d subjects. To list them:", single+max(grouped, storm.Count))
	l.add(p)
}

// about returns what the dashboard is searched for to find an alert's subject.
func about(alert admin.Alert) string {
	if alert.Tenant != "" && alert.Name != admin.TokenHits {
		return "tenant:" + alert.Tenant
	}
	return alert.Subject
}

// OfAlert returns the item of one firing alert.
func (f *Facts) OfAlert(alert admin.Alert) Problem {
	p := Problem{
		Name: alert.Name, Subject: alert.Subject, Severity: alert.Severity, Title: kinds[alert.Name].title, Text: alert.Summary,
		Since: alert.Since, Firing: true, SilencedUntil: alert.SilencedUntil,
	}
	if !kinds[alert.Name].own && alert.Name != admin.TestAlert {
		p.About = []string{about(alert)}
	}
	if parts := summaryParts.FindStringSubmatch(alert.Summary); parts != nil {
		p.Text, p.Command = parts[1], parts[2]
	}
	change := f.changeFor(alert)
	switch {
	case alert.Name == admin.DeadLettersAlert && slices.Contains(f.Cleared, alert.Subject):
		p.DealtWith = "None is left: they were replayed or purged."
	case change == nil && p.Command != "weir status": // That would only lead back to this list.
		return p
	case change == nil:
	case change.Kind == overrides.Block:
		p.DealtWith = "It is blocked" + termsOf(change)
	case change.Since.After(alert.Since) && isRaise(alert.Limit, change.Limit):
		p.DealtWith = "Its limit is raised to " + change.Limit + termsOf(change)
	}
	// The command is of no use, or would replace a change by a shorter one. It goes with the sentence that leads up to it.
	if p.Command != "" {
		p.Text, p.Command = p.Text[:strings.LastIndex(p.Text, ". ")+1], ""
	}
	if change != nil && p.DealtWith == "" {
		p.Text += " It has a live limit of " + change.Limit + termsOf(change)
	}
	return p
}

// changeFor returns a live change of the kind that an alert's command makes: a block on its subject, or a
// limit for its tenant and rule.
func (f *Facts) changeFor(alert admin.Alert) *overrides.Change {
	blocks := alert.Name == admin.TokenHits || alert.Name == admin.AnonymousIPHits || alert.Name == admin.SubnetSurge
	if f.ChangesOf == nil || (!blocks && alert.Name != admin.TenantBudget) {
		return nil
	}
	for _, change := range f.ChangesOf(about(alert)) {
		if blocks || (change.Kind == overrides.Limit && change.Rule == alert.Rule) {
			return &change
		}
	}
	return nil
}

func termsOf(change *overrides.Change) (terms string) {
	if !change.Until.IsZero() {
		terms = " until " + change.Until.UTC().Format(time.RFC3339)
	}
	if change.By != "" {
		terms += ", by " + admin.Quoted(change.By)
	}
	return terms + "."
}

// isRaise says whether one limit allows more over time than another did.
func isRaise(from, to string) bool {
	before, beforeErr := policy.ParseLimit(from)
	after, afterErr := policy.ParseRuleLimit(to)
	if beforeErr != nil || afterErr != nil {
		return false
	}
	return after.Unlimited || float64(after.Count)*before.Window.Seconds() > float64(before.Count)*after.Window.Seconds()
}
