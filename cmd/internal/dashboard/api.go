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
	// CommandNATS is [Config.CommandNATS].
	CommandNATS string                              `json:"command_nats,omitempty"`
	Traffic     traffic                             `json:"traffic"`
	Replicas    latestAnswer[[]replica]             `json:"replicas"`
	Roster      latestAnswer[admin.Roster]          `json:"roster"`
	Gateways    latestAnswer[[]admin.GatewayStatus] `json:"gateways"`
	Alerts      latestAnswer[alertStatus]           `json:"alerts"`
	Webhooks    latestAnswer[webhooks]              `json:"webhooks"`
	Changes     latestAnswer[changeList]            `json:"changes"`
	Cooldowns   latestAnswer[cooldownList]          `json:"cooldowns"`
}

func (d *Dashboard) serveState(w http.ResponseWriter, r *http.Request) {
	span, known := spans[cmp.Or(r.URL.Query().Get("span"), "5m")]
	if !known {
		replyError(w, rpc.BadRequest("span: must be 5m, 15m or 1h"))
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), answerWait)
	defer cancel()
	s := state{CommandNATS: d.commandNATS}
	var alerts latestAnswer[admin.AlertStatus]
	var changes latestAnswer[changeIndex]
	var all sync.WaitGroup
	all.Go(func() { s.Replicas = d.replicas.read(ctx) })
	all.Go(func() { s.Roster = d.roster.read(ctx) })
	all.Go(func() { s.Gateways = d.gateways.read(ctx) })
	all.Go(func() { s.Webhooks = d.webhooks.read(ctx) })
	all.Go(func() { alerts = d.alerts.read(ctx) })
	all.Go(func() { changes = d.changes.read(ctx) })
	all.Go(func() { s.Cooldowns = convert(d.cooldowns.read(ctx), (*cooldownList).newest) })
	all.Wait()
	s.Changes = convert(changes, (*changeIndex).newest)
	s.Alerts = convert(alerts, func(status *admin.AlertStatus) alertStatus {
		return alertStatus{*status, withChanges(status.Firing, changes.current())}
	})
	s.Now, s.Traffic = time.Now(), d.history.traffic(span)
	reply(w, http.StatusOK, s)
}

// shownPolicy is the policy with only its first few tenants.
type shownPolicy struct {
	policy.Document
	TenantCount int `json:"tenant_count"`
}

func (d *Dashboard) servePolicy(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), answerWait)
	defer cancel()
	reply(w, http.StatusOK, convert(d.policy.read(ctx), func(whole *policy.Document) shownPolicy {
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
