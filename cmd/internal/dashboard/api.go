package dashboard

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
	"github.com/weir/weir/subjects"
)

const (
	// answerWait is how long a page waits for new answers. After that it gets a slow role's old answer.
	answerWait = 1500 * time.Millisecond
	// policyTenants is how many of the policy's tenants are sent to a page. A search finds the others.
	policyTenants = 12
)

// spans are the lengths of history that a page can ask for.
var spans = map[string]time.Duration{"5m": 5 * time.Minute, "15m": 15 * time.Minute, "1h": retention}

// state is all that the front page shows but the policy, which is large and seldom changes.
type state struct {
	// Now is the server's time, so that ages do not depend on the browser's clock.
	Now time.Time `json:"now"`
	// NATSFlag is what the commands that the page offers need to reach this deployment, if anything.
	NATSFlag    string             `json:"nats_flag,omitempty"`
	Headline    finding            `json:"headline"`
	Problems    []problems.Problem `json:"problems"`
	Store       finding            `json:"store"`
	FirstChecks []admin.Offer      `json:"first_checks,omitempty"`
	// Absences says, for each role, what it means if nobody answers its requests.
	Absences map[string]problems.Absence `json:"absences"`
	// KeyNames has the names of the issued keys among the most limited principals, by principal.
	KeyNames map[string]string `json:"key_names,omitempty"`
	// Spend is nil unless a metered rule counts money.
	Spend *problems.Answer[usageHistory] `json:"spend,omitempty"`

	Traffic   traffic                                `json:"traffic"`
	Replicas  problems.Answer[[]replica]             `json:"replicas"`
	Roster    problems.Answer[admin.Roster]          `json:"roster"`
	Gateways  problems.Answer[[]admin.GatewayStatus] `json:"gateways"`
	Alerts    problems.Answer[admin.AlertStatus]     `json:"alerts"`
	Webhooks  problems.Answer[webhooks]              `json:"webhooks"`
	Changes   problems.Answer[changeList]            `json:"changes"`
	Cooldowns problems.Answer[cooldownList]          `json:"cooldowns"`
}

func (d *Dashboard) serveState(w http.ResponseWriter, r *http.Request) {
	span, known := spans[cmp.Or(r.URL.Query().Get("span"), "5m")]
	if !known {
		replyError(w, rpc.BadRequest("span: must be 5m, 15m or 1h"))
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), answerWait)
	defer cancel()
	s := state{NATSFlag: d.natsFlag, Absences: map[string]problems.Absence{}}
	var all sync.WaitGroup
	all.Go(func() { s.Replicas = d.replicas.read(ctx) })
	all.Go(func() { s.Webhooks = d.webhooks.read(ctx) })
	all.Go(func() { s.Changes = convert(d.changes.read(ctx), (*changeIndex).newest) })
	all.Go(func() { s.Cooldowns = convert(d.cooldowns.read(ctx), (*cooldownList).newest) })
	all.Go(func() { s.KeyNames = *cmp.Or(d.keyNames.read(ctx).Data, new(map[string]string)) })
	all.Go(func() {
		if len(meteredRules(d.policyDocument(ctx), everyone.Kind)) > 0 {
			s.Spend = new(d.spend.read(ctx))
		}
	})
	facts := d.Survey(ctx)
	all.Wait()

	s.Now, s.Traffic, s.Problems = facts.Now, d.history.traffic(span), problems.List(facts)
	s.Roster, s.Gateways, s.Alerts = facts.Roster, facts.Gateways, facts.Alerts
	s.Headline, s.Store = headline(facts, s.Problems), storeFigure(facts, s.Problems)
	if len(s.Traffic.Services) == 0 {
		s.FirstChecks = firstChecks(facts, map[bool]string{true: "http", false: "https"}[r.TLS == nil])
	}
	for _, role := range []string{"limiter", "alerts", "outbound", "gateway", "audit", "usage"} {
		s.Absences[role] = facts.AbsenceOf(role)
	}
	reply(w, http.StatusOK, s)
}

// shownPolicy is the policy with only its first few tenants.
type shownPolicy struct {
	admin.PolicyPage
	TenantCount int `json:"tenant_count"`
}

func (d *Dashboard) servePolicy(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), answerWait)
	defer cancel()
	reply(w, http.StatusOK, convert(d.policy.read(ctx), func(whole *admin.PolicyPage) shownPolicy {
		shown := shownPolicy{*whole, len(whole.Tenants)}
		shown.Tenants = map[string]policy.TenantDocument{}
		for _, tenant := range first(slices.Sorted(maps.Keys(whole.Tenants)), policyTenants) {
			shown.Tenants[tenant] = whole.Tenants[tenant]
		}
		return shown
	}))
}

// first returns at most so many items from the start of a list.
func first[T any](items []T, most int) []T { return items[:min(len(items), most)] }

func replyError(w http.ResponseWriter, err error) {
	status := http.StatusServiceUnavailable
	if coded, ok := errors.AsType[*subjects.Error](err); ok && coded.Code != subjects.Unavailable {
		status = http.StatusBadRequest
	}
	reply(w, status, json.RawMessage(rpc.EncodeError(err)))
}

func reply(w http.ResponseWriter, status int, value any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // It fails only when the page has gone.
}
