package dashboard

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
	"github.com/weir/weir/subjects"
)

// maxSearchBytes has room for a whole alert to be pasted.
const maxSearchBytes = 4096

// searchResult has a page for every way of reading a search that has a trace, or else for those that are certain.
type searchResult struct {
	Now time.Time `json:"now"`
	// Search is what belongs in the page's address. It has an API key's digest in place of the key, which is
	// safe in a browser's history, and lacks whatever was pasted around a name.
	Search string        `json:"search"`
	Pages  []subjectPage `json:"pages"`
	// Searching says that some role has not answered yet. Unsearched says where nothing could be looked for, and why.
	Searching  bool     `json:"searching,omitempty"`
	Unsearched []string `json:"unsearched,omitempty"`
}

// subjectPage is all that the deployment knows of one subject. The parts that its kind cannot have are nil.
type subjectPage struct {
	candidate
	// Findings says how the subject stands, the most serious first.
	Findings []finding `json:"findings,omitempty"`
	// Plan is the policy's entry for a tenant.
	Plan     *policy.TenantDocument `json:"plan,omitempty"`
	Problems []problems.Problem     `json:"problems,omitempty"`

	Calls        *problems.Answer[judgedCalls]        `json:"calls,omitempty"`
	Changes      *problems.Answer[[]overrides.Change] `json:"changes,omitempty"`
	Cooldowns    *problems.Answer[cooldownList]       `json:"cooldowns,omitempty"`
	Keys         *problems.Answer[admin.Keys]         `json:"keys,omitempty"`
	UsageHistory *problems.Answer[usageHistory]       `json:"usage_history,omitempty"`
	Hits         *problems.Answer[recentHits]         `json:"hits,omitempty"`
	Webhooks     *problems.Answer[tenantWebhooks]     `json:"webhooks,omitempty"`
	Statuses     *problems.Answer[webhookStatuses]    `json:"statuses,omitempty"`

	// known says that some part of the deployment has a trace of the subject.
	known bool
}

// serveFind answers a search for exactly the parameter q. With the parameter pasted, a search that finds nothing
// is told which name it holds. The parameters tenant and queue say which webhook is meant.
func (d *Dashboard) serveFind(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	search, hook := query.Get("q"), subjects.WebhookRef{Tenant: query.Get("tenant"), Queue: query.Get("queue")}
	if search == "" || len(search)+len(hook.Tenant)+len(hook.Queue) > maxSearchBytes {
		replyError(w, rpc.BadRequest("a search is from 1 to %d bytes", maxSearchBytes))
		return
	}
	candidates := append(candidatesFor(search), keyCandidates(search)...)
	if hook.Tenant != "" {
		candidates = []candidate{{subject: subject{webhookKind, search}, Certain: true}}
	}
	ctx, cancel := context.WithTimeout(r.Context(), answerWait)
	defer cancel()
	pages := make([]subjectPage, len(candidates))
	var all sync.WaitGroup
	for i, c := range candidates {
		pages[i].candidate = c
		all.Go(func() { d.fillPage(ctx, &pages[i], hook) })
	}
	all.Wait()

	result := searchResult{Now: time.Now(), Search: search}
	found := slices.ContainsFunc(pages, func(p subjectPage) bool { return p.known })
	for i := range pages {
		result.noteGaps(&pages[i])
	}
	result.Pages = slices.DeleteFunc(pages, func(p subjectPage) bool { return !p.known && (found || !p.Certain) })
	if at := slices.IndexFunc(result.Pages, func(p subjectPage) bool { return p.keyDigest != "" }); at >= 0 {
		result.Search = check.APIKey + ":" + result.Pages[at].keyDigest
	} else if !found && query.Has("pasted") {
		result.Search = d.withoutQueue(ctx, nameIn(search))
	}
	reply(w, http.StatusOK, result)
}

// withoutQueue turns "queue/tenant", which is the subject of webhook_backlog, into a search for the tenant.
func (d *Dashboard) withoutQueue(ctx context.Context, name string) string {
	if queue, tenant, _ := strings.Cut(name, "/"); tenant != "" && slices.Contains(d.queueNames(ctx), queue) {
		return subject{tenantKind, tenant}.search()
	}
	return name
}

func (r *searchResult) noteGaps(page *subjectPage) {
	noteGap(r, "Calls and limits", page.Calls)
	noteGap(r, "Live changes", page.Changes)
	noteGap(r, "Recent hits", page.Hits)
	noteGap(r, "Backlogs", page.Webhooks)
	noteGap(r, "Webhook ids", page.Statuses)
}

func noteGap[T any](r *searchResult, what string, answer *problems.Answer[T]) {
	if answer == nil {
		return
	}
	r.Searching = r.Searching || answer.Awaited()
	if gap := what + " could not be searched: " + answer.Error; answer.Trouble != "" && !slices.Contains(r.Unsearched, gap) {
		r.Unsearched = append(r.Unsearched, gap)
	}
}

func (d *Dashboard) fillPage(ctx context.Context, page *subjectPage, hook subjects.WebhookRef) {
	s := page.subject
	if hook.ID = s.Name; s.Kind == webhookKind {
		page.Statuses = d.webhookStatuses.read(ctx, hook)
		page.known = page.hasTrace()
		return
	}
	var alerts *admin.AlertStatus
	var document *policy.Document
	var changes problems.Answer[changeIndex]
	var all sync.WaitGroup
	all.Go(func() { alerts = d.alerts.read(ctx).Current() })
	all.Go(func() { document = d.policyDocument(ctx) })
	all.Go(func() { changes = d.changes.read(ctx) })
	all.Go(func() { page.Calls = d.calls.read(ctx, page.callsRequest()) })
	all.Go(func() {
		page.Cooldowns = new(convert(d.cooldowns.read(ctx), func(l *cooldownList) cooldownList { return l.of(s) }))
	})
	if s.Kind != addressKind { // The audit log holds no addresses, and no key belongs to one.
		all.Go(func() { page.Hits = d.hits.read(ctx, s) })
		all.Go(func() { page.Keys = d.keys.read(ctx, s) })
	}
	if s.Kind == tenantKind {
		all.Go(func() { page.Webhooks = d.tenantWebhooks.read(ctx, s.Name) })
	}
	all.Wait()

	if alerts != nil {
		page.addAlerts(alerts, &problems.Facts{ChangesOf: changesOf(changes.Current()), Cleared: d.cleared()})
	}
	if plan, listed := cmp.Or(document, new(policy.Document)).Tenants[s.Name]; listed && s.Kind == tenantKind {
		page.Plan = &plan
	}
	page.Changes = new(convert(changes, func(x *changeIndex) []overrides.Change {
		own := append(x.of(s), x.within(s)...)
		if page.isGatewaysKey() { // A block may name the key itself.
			own = append(own, x.of(subject{fingerprintKind, page.keyDigest[:check.FingerprintLength]})...)
		}
		return own
	}))
	page.known, page.Findings = page.hasTrace(), page.findings()
	if (page.known || page.Certain) && len(meteredRules(document, s.Kind)) > 0 {
		page.UsageHistory = d.usageHistory.read(ctx, s)
	}
}

// isGatewaysKey says whether the page is that of an API key as the gateway counts it.
func (c *candidate) isGatewaysKey() bool {
	return c.keyDigest != "" && c.Name == check.Fingerprint(c.keyDigest)
}

// addAlerts adds what the alerts role says of the page's subject.
func (page *subjectPage) addAlerts(status *admin.AlertStatus, facts *problems.Facts) {
	for _, alert := range status.Firing {
		problem := facts.OfAlert(alert)
		if len(alert.Group) == 0 && len(problem.About) > 0 && (page.isTenant(alert.Tenant) || page.isCaller(problem.About[0])) {
			page.Problems = append(page.Problems, problem)
		}
	}
	page.known = slices.ContainsFunc(status.Principals, func(p admin.Principal) bool { return page.isCaller(p.Principal) || page.isTenant(p.Tenant) }) ||
		slices.ContainsFunc(status.Budgets, func(b admin.Budget) bool { return page.isTenant(b.Tenant) })
}

// hasTrace says whether anything on the page shows that its subject exists. Limits alone do not,
// because every name has them.
func (page *subjectPage) hasTrace() bool {
	return page.known || page.Plan != nil || len(page.Problems) > 0 ||
		holds(page.Changes, func(changes *[]overrides.Change) bool { return len(*changes) > 0 }) ||
		holds(page.Cooldowns, func(l *cooldownList) bool { return l.Total > 0 }) ||
		holds(page.Keys, func(k *admin.Keys) bool { return len(k.Keys) > 0 }) ||
		holds(page.Hits, func(h *recentHits) bool { return len(h.Rules) > 0 }) ||
		holds(page.Statuses, func(s *webhookStatuses) bool { return len(s.Webhooks) > 0 }) ||
		holds(page.Webhooks, func(w *tenantWebhooks) bool { return w.Total != admin.Counts{} }) ||
		holds(page.Calls, func(c *judgedCalls) bool {
			return c.Total > 0 || c.CycleDay > 0 || slices.ContainsFunc(c.Usage, func(u admin.Use) bool { return u.Used > 0 || u.Granted > 0 })
		})
}

// holds says whether there is an answer, and it passes the test.
func holds[T any](answer *problems.Answer[T], test func(*T) bool) bool {
	return answer != nil && answer.Data != nil && test(answer.Data)
}
