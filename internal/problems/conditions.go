package problems

// This file finds the problems that show in the roles' answers before, or without, any alert.

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

// bucketsNamed is how many backlogs an item names.
const bucketsNamed = 5

func (l *list) addProcesses() {
	known := l.Roster.Current()
	if known == nil {
		if l.Roster.Trouble == NoRole || l.Roster.Trouble == Failed {
			l.add(Problem{Name: RosterUnknown, Text: "No alerts role or limiter lists them, so one could be dead without showing here."})
		}
		return
	}
	for _, missing := range known.Problems {
		p := Problem{Name: admin.ReplicaSilent, Subject: missing.Process, Since: missing.Since, Text: missing.Summary}
		if len(missing.RolesDown) > 0 {
			p.Title = "No process runs " + strings.Join(missing.RolesDown, ", ")
		}
		if strings.HasPrefix(missing.Dismiss, "weir dismiss") {
			p.Text, p.Command = p.Text+" If it is gone on purpose:", missing.Dismiss
		}
		l.add(p)
	}
	wrongPolicies := map[string][]string{}
	for _, replica := range known.Replicas {
		if replica.Problem != "" && !l.has(admin.RoleFailing, replica.Role) {
			l.add(Problem{
				Name: admin.RoleFailing, Subject: replica.Role, Title: "The " + replica.Role + " role cannot work",
				Text: "In process " + replica.Process + ": " + replica.Problem,
			})
		}
		if cause := replica.PolicyProblem; cause != "" && !slices.Contains(wrongPolicies[cause], replica.Process) {
			wrongPolicies[cause] = append(wrongPolicies[cause], replica.Process)
		}
	}
	for _, cause := range slices.Sorted(maps.Keys(wrongPolicies)) {
		processes := wrongPolicies[cause]
		l.add(Problem{Name: PolicyWrong, Subject: processes[0], Text: cause + ". The last good policy stays in force in " + strings.Join(processes, ", ") + "."})
	}
	if known.NotStored != "" {
		l.add(Problem{Name: RosterUnknown, Text: "Their list is not being stored, so it may lack a missing one: " + known.NotStored})
	}
}

func (l *list) addLimiters() {
	limiters := *cmp.Or(l.Limiters.Current(), new([]admin.LimiterStatus))
	var failing []admin.LimiterStatus
	var split string
	byPolicy := map[string][]string{}
	for _, limiter := range limiters {
		byPolicy[limiter.Policy] = append(byPolicy[limiter.Policy], limiter.Process)
		if !limiter.Store.Up {
			failing = append(failing, limiter)
		}
		if split = cmp.Or(split, limiter.Store.Split.String()); split == "" && limiter.Store.Kind == "memory" && len(limiters) > 1 {
			split = "process " + limiter.Process + " keeps its counts in memory, so callers get more than their limit; give each the same --redis"
		}
		if split == "" && slices.ContainsFunc(limiters, func(other admin.LimiterStatus) bool { return other.Store.Format > limiter.Store.Format }) {
			split = "limiter " + limiter.Replica + " is of an earlier release, and does not see all that the others count; stop it"
		}
	}
	if len(failing) > 0 {
		store := failing[0].Store
		l.add(Problem{
			Name: admin.StoreDown, Subject: "redis", Since: store.Since,
			Text: fmt.Sprintf("%d of %s cannot use %s. %s", len(failing), admin.Plural(len(limiters), "limiter"), store.Error, store.Effect),
		})
	}
	if split != "" {
		l.add(Problem{Name: LimitersSplit, Text: "The cause: " + split + "."})
	}
	if len(byPolicy) > 1 {
		var whose []string
		for _, digest := range slices.Sorted(maps.Keys(byPolicy)) {
			whose = append(whose, digest+" in "+strings.Join(byPolicy[digest], ", "))
		}
		l.add(Problem{Name: PoliciesDiffer, Text: "They have " + strings.Join(whose, ", and ") + ". That is normal during a rollout."})
	}
	for _, limiter := range limiters {
		for _, a := range limiter.Adaptive {
			if a.Factor < 1 && !l.has(LimitsLowered, a.Name) {
				l.add(Problem{
					Name: LimitsLowered, Subject: a.Name, Since: a.Since,
					Text: fmt.Sprintf("%s: at %.0f%%, to protect %s (%s).", strings.Join(a.Rules, ", "), 100*a.Factor, a.Service, a.Cause),
				})
			}
		}
	}
}

// addUnanswered adds the roles that should answer and do not, and any request that NATS denies.
func (l *list) addUnanswered() {
	for _, asked := range []struct {
		role, effect, cause string
		trouble             Trouble
		expected            bool
	}{
		{"limiter", "Callers fail open or closed, as they are set to.", l.Limiters.Error, l.Limiters.Trouble, true},
		{"alerts", "Nobody is paged, and this list lacks the alerts.", l.Alerts.Error, l.Alerts.Trouble, true},
		{"outbound", "Webhooks may not be leaving.", l.Webhooks.Error, l.Webhooks.Trouble, len(l.replicasOf("outbound")) > 0},
		{"gateway", "Requests may not be reaching the app.", l.Gateways.Error, l.Gateways.Trouble, true},
	} {
		absence := l.AbsenceOf(asked.role)
		isListed := l.Roster.Current() != nil && slices.ContainsFunc(l.Roster.Data.Problems, func(p admin.ReplicaProblem) bool {
			return slices.Contains(p.RolesDown, asked.role)
		})
		switch {
		case asked.trouble == Denied:
			l.addDenied(asked.cause)
		case asked.trouble == "" || isListed || (asked.trouble == NoRole && !asked.expected):
		case absence.starting:
			l.add(Problem{Name: Starting, Subject: asked.role, Title: absence.Title, Text: absence.Advice})
		case asked.trouble == NoRole:
			l.add(Problem{Name: RoleUnanswered, Subject: asked.role, Title: absence.Title, Text: asked.effect + " " + absence.Advice})
		default:
			l.add(Problem{Name: RoleUnanswered, Subject: asked.role, Title: "The " + asked.role + " role does not answer", Text: asked.effect + " See its log: " + asked.cause})
		}
	}
	if l.Roster.Trouble == Denied {
		l.addDenied(l.Roster.Error)
	}
}

func (l *list) addDenied(cause string) {
	if !l.has(NotAllowed, "") {
		l.add(Problem{Name: NotAllowed, Text: cause + ". Use a limiter's dashboard, or add that to the NATS user's permissions."})
	}
}

func (l *list) addGateways() {
	for _, gateway := range *cmp.Or(l.Gateways.Current(), new([]admin.GatewayStatus)) {
		if app := gateway.Upstream; app != nil && !l.has(UpstreamFailing, app.URL) {
			l.addApp(app)
		}
		if keys := gateway.KeySet; keys != nil && !keys.Up && !l.has(KeySetFailing, "") {
			l.add(Problem{Name: KeySetFailing, Text: fmt.Sprintf("It goes on with the %s that it has. %s: %s", admin.Plural(keys.Keys, "key"), keys.Source, keys.Error)})
		}
	}
}

// addApp says only what requests have shown, and when. What is old or in doubt is low.
func (l *list) addApp(app *admin.Upstream) {
	const recent = 30 * time.Second
	p := Problem{Name: UpstreamFailing, Subject: app.URL, Since: app.Since}
	switch app.Concern(l.Now) {
	case admin.AppDown:
		p.Text = "The last request to " + app.URL + " failed at " + app.Failed.Format(time.RFC3339) + ": " + app.Error + "."
	case admin.AppErring:
		p.Text = fmt.Sprintf("%s answered its last %d requests with a 5xx, most recently at %s.", app.URL, app.ErrorsInARow, app.Failed.Format(time.RFC3339))
	case admin.AppSilent:
		p.Severity, p.Title, p.Since = policy.Low, "The app behind the proxy is silent", app.UnansweredSince
		p.Text = fmt.Sprintf("%s has answered nothing since it was sent %s. It may be slow or frozen, or the clients may have left.", app.URL, admin.Plural(app.Unanswered, "request"))
	default:
		return
	}
	if p.Severity == "" && app.Unanswered == 0 && l.Now.Sub(app.Failed) > recent {
		p.Severity, p.Title, p.Text = policy.Low, "The app behind the proxy was failing", p.Text+" None has been sent since, so it may be back."
	}
	l.add(p)
}

func (l *list) addWebhooks() {
	queues := l.Webhooks.Current()
	if queues == nil {
		l.addStranded()
		return
	}
	if paused := queues.Problems.Paused; paused.Count > 0 {
		l.addOfBuckets(WebhooksPaused, paused, "weir webhook queues", "Nothing leaves "+admin.Plural(paused.Count, "backlog")+": the rate is zero, or the policy has lost the queue. Next:")
	}
	if parked := queues.Problems.Parked; len(parked.Buckets) > 0 {
		l.addOfBuckets(WebhooksParked, parked, "weir webhook queues", parked.Buckets[0].Parked.Describe()+" Next:")
	}
	dead := queues.Problems.Dead
	dead.Buckets = slices.DeleteFunc(slices.Clone(dead.Buckets), func(b admin.Bucket) bool {
		return slices.ContainsFunc(l.problems, func(p Problem) bool {
			return p.Name == admin.DeadLettersAlert && (b.Tenant == "" || p.Subject == b.Tenant || len(p.About) > 1)
		})
	})
	if dead.Count -= len(queues.Problems.Dead.Buckets) - len(dead.Buckets); len(dead.Buckets) > 0 {
		l.addOfBuckets(LettersKept, dead, "weir webhook dead", "Webhooks of "+admin.Plural(dead.Count, "backlog")+" were given up, and are kept. Next:")
	}
}

// addStranded goes by JetStream, so it holds even after the outbound role has been dismissed.
func (l *list) addStranded() {
	if l.Stranded.Trouble == Denied && l.Webhooks.Trouble != Denied {
		l.addDenied(l.Stranded.Error)
	} else if l.Stranded.Trouble == Failed {
		l.add(Problem{Name: WebhooksStuck, Title: "Webhooks may be stuck", Text: "No outbound role answers, and JetStream does not say what waits: " + l.Stranded.Error})
	}
	buckets := *cmp.Or(l.Stranded.Current(), new([]admin.Bucket))
	if len(buckets) == 0 || l.has(Starting, "outbound") {
		return
	}
	var waiting int64
	for _, bucket := range buckets {
		waiting += bucket.Pending + bucket.Retrying
	}
	l.add(Problem{
		Name: WebhooksStuck, About: tenantsOf(buckets),
		Text: fmt.Sprintf("No outbound role answers, and %s cannot leave %s. None is lost. %s",
			admin.Plural(waiting, "webhook"), admin.Plural(len(buckets), "backlog"), l.AbsenceOf("outbound").Advice),
	})
}

// addOfBuckets narrows the command to the backlog, if there is only one.
func (l *list) addOfBuckets(name string, of admin.WebhookProblem, command, text string) {
	switch only := of.Buckets[0]; {
	case of.Count > 1:
	case only.Tenant != "":
		command += " " + admin.Flag("--tenant", only.Tenant)
	default:
		command += " " + admin.Flag("--queue", only.Queue)
	}
	l.add(Problem{Name: name, About: tenantsOf(of.Buckets), Text: text, Command: command})
}

func tenantsOf(buckets []admin.Bucket) (tenants []string) {
	for _, bucket := range buckets[:min(len(buckets), bucketsNamed)] {
		if tenant := "tenant:" + bucket.Tenant; bucket.Tenant != "" && !slices.Contains(tenants, tenant) {
			tenants = append(tenants, tenant)
		}
	}
	return tenants
}
