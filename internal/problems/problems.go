// Package problems makes the one list of what is wrong with a deployment, which the dashboard and `weir status` show.
//
// Every firing alert is in it, as the pager has it. So is each condition that will fire an alert if it lasts, under
// that alert's name and severity, and each that pages nobody. The list also says what could not be found out.
package problems

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

// The names of the problems that are not alerts.
const (
	NATSDown        = "nats_down"
	RoleUnanswered  = "role_unanswered"
	NotAllowed      = "not_allowed"
	Starting        = "starting"
	RosterUnknown   = "roster_unknown"
	PolicyWrong     = "policy_wrong"
	PoliciesDiffer  = "policies_differ"
	LimitersSplit   = "limiters_split"
	UpstreamFailing = "upstream_failing"
	KeySetFailing   = "key_set_failing"
	WebhooksStuck   = "webhooks_stuck"
	WebhooksPaused  = "webhooks_paused"
	WebhooksParked  = "webhooks_parked"
	LettersKept     = "letters_kept"
	LimitsLowered   = "limits_lowered"
	MoreAlerts      = "more_alerts"
)

type kind struct {
	title string
	// severity is that of a problem that is not an alert. The policy gives an alert's.
	severity policy.Severity
	// own marks trouble of Weir itself, as against that of a caller, a tenant or an app.
	own bool
}

var kinds = map[string]kind{
	admin.StoreDown:        {title: "Redis is failing", own: true},
	admin.ReplicaSilent:    {title: "A process is missing", own: true},
	admin.RoleFailing:      {title: "A role cannot work", own: true},
	admin.TargetFailing:    {title: "Pages are not reaching on-call", own: true},
	admin.CapacityFull:     {title: "Something shared is full", own: true},
	admin.SubnetSurge:      {title: "A subnet is flooding the service"},
	admin.AnonymousIPHits:  {title: "An address keeps being refused"},
	admin.TokenHits:        {title: "A principal keeps being refused"},
	admin.TenantBudget:     {title: "A tenant is near its budget"},
	admin.WebhookBacklog:   {title: "Webhooks are backing up"},
	admin.DeadLettersAlert: {title: "Webhooks were given up"},
	admin.TestAlert:        {title: "A test page"},

	NATSDown:        {"NATS does not answer", policy.Critical, true},
	LimitersSplit:   {"The limiters do not work as one", policy.Critical, true},
	RoleUnanswered:  {"A role does not answer", policy.High, true},
	WebhooksStuck:   {"Webhooks are stuck", policy.High, true},
	PolicyWrong:     {"An edit of the policy is not in force", policy.Medium, true},
	PoliciesDiffer:  {"Limiters have different policies", policy.Medium, true},
	KeySetFailing:   {"The gateway cannot fetch its token keys", policy.Medium, true},
	RosterUnknown:   {"Processes are not being watched", policy.Medium, true},
	NotAllowed:      {"Not all of the deployment can be seen", policy.Low, true},
	Starting:        {"A role is starting", policy.Low, true},
	UpstreamFailing: {"The app behind the proxy is failing", policy.High, false},
	WebhooksPaused:  {"Webhooks are paused", policy.Medium, false},
	MoreAlerts:      {"More alerts are firing than can be listed", policy.Medium, false},
	WebhooksParked:  {"Webhooks are parked", policy.Low, false},
	LettersKept:     {"There are dead letters", policy.Low, false},
	LimitsLowered:   {"Limits are lowered", policy.Low, false},
}

// Problem is one item of the list.
type Problem struct {
	// Name and Subject are an alert's, if it is or will be one.
	Name     string          `json:"name"`
	Subject  string          `json:"subject,omitempty"`
	Severity policy.Severity `json:"severity"`
	Title    string          `json:"title"`
	// Text leads up to Command, if there is one.
	Text    string `json:"text"`
	Command string `json:"command,omitempty"`
	// About has whom it concerns, as the dashboard is searched: "tenant:acme", a principal or an address.
	About []string  `json:"about,omitempty"`
	Since time.Time `json:"since,omitzero"`
	// Firing says that the pager has it.
	Firing        bool      `json:"firing,omitempty"`
	SilencedUntil time.Time `json:"silenced_until,omitzero"`
	// DealtWith says what has been done about an alert that has not cleared yet.
	DealtWith string `json:"dealt_with,omitempty"`
}

// List returns the problems in order: those that are neither silenced nor dealt with come first, and of them
// Weir's own, and then the most severe.
func List(f *Facts) []Problem {
	l := &list{Facts: f, problems: []Problem{}}
	if f.Limiters.Trouble == NoNATS {
		l.add(Problem{Name: NATSDown, Text: "This process cannot reach it. Check the NATS servers and the way to them."})
		return l.problems
	}
	l.addProcesses()
	l.addLimiters()
	l.addAlerts()
	l.addUnanswered()
	l.addGateways()
	l.addWebhooks()
	severities := []policy.Severity{policy.Critical, policy.High, policy.Medium, policy.Low}
	slices.SortStableFunc(l.problems, func(a, b Problem) int {
		return cmp.Or(
			falseFirst(a.DealtWith != "", b.DealtWith != ""), falseFirst(!a.SilencedUntil.IsZero(), !b.SilencedUntil.IsZero()),
			OwnFirst(a.Name, b.Name), slices.Index(severities, a.Severity)-slices.Index(severities, b.Severity),
		)
	})
	return l.problems
}

// OwnFirst compares the names of two problems, so that Weir's own trouble comes before that of its callers.
func OwnFirst(a, b string) int { return falseFirst(!kinds[a].own, !kinds[b].own) }

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	default:
		return 1
	}
}

type list struct {
	*Facts
	problems []Problem
}

// add completes a problem from its kind, and from what the pager says of it.
func (l *list) add(p Problem) {
	var pagers policy.Severity
	if status := l.Alerts.Data; status != nil {
		pagers = status.Severities[p.Name]
		for _, silence := range status.Silences {
			if silence.Alert == p.Name && (silence.Subject == "" || silence.Subject == p.Subject) && silence.Until.After(p.SilencedUntil) {
				p.SilencedUntil = silence.Until
			}
		}
	}
	if alert := l.firing(p.Name, p.Subject); alert != nil {
		p.Firing, pagers = true, alert.Severity
	}
	p.Severity = cmp.Or(p.Severity, pagers, kinds[p.Name].severity, policy.DefaultSeverity(p.Name))
	p.Title = cmp.Or(p.Title, kinds[p.Name].title, p.Name)
	l.problems = append(l.problems, p)
}

func (l *list) has(name, subject string) bool {
	return slices.ContainsFunc(l.problems, func(p Problem) bool { return p.Name == name && p.Subject == subject })
}

// firing returns nil if the alert is not firing for the subject.
func (l *list) firing(name, subject string) *admin.Alert {
	if status := l.Alerts.Current(); status != nil {
		for i, alert := range status.Firing {
			if alert.Name == name && alert.Subject == subject {
				return &status.Firing[i]
			}
		}
	}
	return nil
}
