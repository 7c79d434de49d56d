package dashboard

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// maxSearchBytes has room for a whole alert to be pasted.
const maxSearchBytes = 4096

// searchResult has a page for every way of reading a search.
type searchResult struct {
	Now time.Time `json:"now"`
	// Name is the search without whatever was pasted around it.
	Name  string        `json:"name"`
	Pages []subjectPage `json:"pages"`
	// InsteadOfKey is set if the search is for an API key. It finds the same, and is safe in a browser's history.
	InsteadOfKey string `json:"instead_of_key,omitempty"`
}

// subjectPage is all that the deployment knows of one subject. The parts that its kind cannot have are nil.
type subjectPage struct {
	candidate
	// Known says that some part of the deployment has a trace of the subject.
	Known bool `json:"known"`
	// Tenant is, for a principal, the tenant of its latest hit.
	Tenant string `json:"tenant,omitempty"`
	// Plan is the policy's entry for the tenant, or for a principal's tenant. Listed is the principal's
	// entry among the most limited.
	Plan   *policy.TenantDocument `json:"plan,omitempty"`
	Listed *admin.Principal       `json:"listed,omitempty"`
	Alerts []shownAlert           `json:"alerts,omitempty"`

	Changes      *latestAnswer[[]overrides.Change]  `json:"changes,omitempty"`
	Cooldowns    *latestAnswer[cooldownList]        `json:"cooldowns,omitempty"`
	Usage        *latestAnswer[subjects.UsageReply] `json:"usage,omitempty"`
	UsageHistory *latestAnswer[usageHistory]        `json:"usage_history,omitempty"`
	Hits         *latestAnswer[recentHits]          `json:"hits,omitempty"`
	Webhooks     *latestAnswer[tenantWebhooks]      `json:"webhooks,omitempty"`
	Statuses     *latestAnswer[webhookStatuses]     `json:"statuses,omitempty"`
}

// serveFind answers a search, which is the parameter q. The parameter tenant says whose webhook is meant.
func (d *Dashboard) serveFind(w http.ResponseWriter, r *http.Request) {
	search, tenant := r.URL.Query().Get("q"), r.URL.Query().Get("tenant")
	if search == "" || len(search)+len(tenant) > maxSearchBytes {
		replyError(w, rpc.BadRequest("a search is from 1 to %d bytes", maxSearchBytes))
		return
	}
	candidates := append(candidatesFor(search), keyCandidates(search)...)
	if tenant != "" {
		candidates = []candidate{{subject: subject{webhookKind, search}, Certain: true}}
	}
	ctx, cancel := context.WithTimeout(r.Context(), answerWait)
	defer cancel()
	result := searchResult{Name: nameIn(search), Pages: make([]subjectPage, len(candidates))}
	var all sync.WaitGroup
	for i, c := range candidates {
		page := &result.Pages[i]
		page.candidate = c
		all.Go(func() {
			if c.Kind == webhookKind {
				page.Statuses = d.webhookStatuses.read(ctx, subjects.WebhookRef{Tenant: tenant, ID: c.Name})
				page.Known = page.hasTrace()
			} else {
				d.fillPage(ctx, page)
			}
		})
	}
	all.Wait()
	if at := slices.IndexFunc(result.Pages, func(p subjectPage) bool { return p.keyDigest != "" && (p.Known || p.Certain) }); at >= 0 {
		result.InsteadOfKey = check.APIKey + ":" + result.Pages[at].keyDigest
	}
	result.Now = time.Now()
	reply(w, http.StatusOK, result)
}

// fillPage gathers the page of a tenant or a caller.
func (d *Dashboard) fillPage(ctx context.Context, page *subjectPage) {
	s := page.subject
	var alerts *admin.AlertStatus
	var document *policy.Document
	var changes latestAnswer[changeIndex]
	var all sync.WaitGroup
	all.Go(func() { alerts = d.alerts.read(ctx).current() })
	all.Go(func() { document = d.policy.read(ctx).Data })
	all.Go(func() { changes = d.changes.read(ctx) })
	all.Go(func() {
		page.Cooldowns = new(convert(d.cooldowns.read(ctx), func(l *cooldownList) cooldownList { return l.of(s) }))
	})
	if s.Kind != addressKind { // The audit log holds no addresses.
		all.Go(func() { page.Hits = d.hits.read(ctx, s) })
	}
	if s.Kind == tenantKind {
		all.Go(func() { page.Webhooks = d.tenantWebhooks.read(ctx, s.Name) })
	}
	if who, ok := identityOf(s); ok {
		all.Go(func() { page.Usage = d.usage.read(ctx, who) })
	} else if page.isGatewaysKey() {
		all.Go(func() { page.Usage = d.usage.read(ctx, identity{APIKey: page.keyDigest}) })
	}
	all.Wait()

	if alerts != nil {
		page.addAlerts(alerts, changes.current())
	}
	if s.Kind != tenantKind && page.Hits != nil && page.Hits.Data != nil {
		page.Tenant = cmp.Or(page.Hits.Data.latestTenant, page.Tenant)
	}
	if s.Kind == tenantKind {
		page.Plan = planOf(document, s.Name)
	}
	page.Changes = new(convert(changes, func(x *changeIndex) []overrides.Change {
		if page.isGatewaysKey() {
			return x.blocksOn(&check.Request{Check: subjects.Check{APIKey: page.keyDigest}})
		}
		return x.of(s)
	}))
	page.Known = page.hasTrace()
	if page.Tenant != "" {
		page.addTermsOfTenant(document, changes.Data)
	}

	if s.Kind == userKind && page.Tenant != "" { // A user's limits depend on its tenant's tier.
		page.Usage = d.usage.read(ctx, identity{User: s.Name, Tenant: page.Tenant})
	}
	if (page.Known || page.Certain) && len(meteredRules(document, s.Kind)) > 0 {
		page.UsageHistory = d.usageHistory.read(ctx, s)
	}
}

// isGatewaysKey says whether the page is that of an API key as the gateway counts it.
func (c *candidate) isGatewaysKey() bool {
	return c.keyDigest != "" && c.Name == check.Fingerprint(c.keyDigest)
}

// planOf returns nil if the policy is not known, or does not list the tenant.
func planOf(document *policy.Document, tenant string) *policy.TenantDocument {
	if document == nil {
		return nil
	}
	plan, listed := document.Tenants[tenant]
	if !listed {
		return nil
	}
	return &plan
}

// addTermsOfTenant adds to a principal's page the plan, limits and blocks of its tenant, which apply to
// the principal too. The policy and the index may be nil.
func (page *subjectPage) addTermsOfTenant(document *policy.Document, changes *changeIndex) {
	page.Plan = planOf(document, page.Tenant)
	if changes == nil {
		return
	}
	for _, change := range changes.of(subject{tenantKind, page.Tenant}) {
		if change.Kind == overrides.Limit || (change.Kind == overrides.Block && !change.Anonymous) {
			*page.Changes.Data = append(*page.Changes.Data, change)
		}
	}
}

// addAlerts adds what the alerts role says of the page's subject.
func (page *subjectPage) addAlerts(status *admin.AlertStatus, changes *changeIndex) {
	own := slices.DeleteFunc(slices.Clone(status.Firing), func(alert admin.Alert) bool {
		_, aboutCaller := callerOf(alert)
		return !page.isTenant(alert.Tenant) && (!aboutCaller || !page.isCaller(alert.Subject))
	})
	page.Alerts = withChanges(own, changes)
	for _, principal := range status.Principals {
		if page.isCaller(principal.Principal) {
			page.Listed, page.Tenant = &principal, principal.Tenant
		}
		page.Known = page.Known || page.isTenant(principal.Tenant)
	}
	page.Known = page.Known || slices.ContainsFunc(status.Budgets, func(b admin.Budget) bool { return page.isTenant(b.Tenant) })
}

// hasTrace says whether anything on the page shows that its subject exists. Limits alone do not,
// because every name has them.
func (page *subjectPage) hasTrace() bool {
	return page.Known || page.Plan != nil || page.Listed != nil || len(page.Alerts) > 0 ||
		holds(page.Changes, func(changes *[]overrides.Change) bool { return len(*changes) > 0 }) ||
		holds(page.Cooldowns, func(l *cooldownList) bool { return l.Total > 0 }) ||
		holds(page.Hits, func(h *recentHits) bool { return len(h.Rules) > 0 }) ||
		holds(page.Statuses, func(s *webhookStatuses) bool { return len(s.Webhooks) > 0 }) ||
		holds(page.Webhooks, func(w *tenantWebhooks) bool { return len(w.Letters) > 0 || w.Total.Pending+w.Total.Retrying > 0 }) ||
		holds(page.Usage, func(u *subjects.UsageReply) bool {
			return slices.ContainsFunc(u.Usage, func(rule subjects.RuleUsage) bool { return rule.Used > 0 || rule.Granted > 0 })
		})
}

// holds says whether there is an answer, and it passes the test.
func holds[T any](answer *latestAnswer[T], test func(*T) bool) bool {
	return answer != nil && answer.Data != nil && test(answer.Data)
}
