package engine

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// PlanLook plans a look at how a check, or a request for a lease, would be answered. Run it with [Engine.Look].
func (e *Engine) PlanLook(request *check.Request, lease bool) (*Task, error) {
	request.Detail = true
	if !lease {
		return e.Plan(store.Peek, request)
	}
	request.ID = rand.Text()
	t, err := e.Plan(store.Acquire, request)
	if err == nil {
		t.op.Kind = store.Renew // Renewing a lease that nobody holds only counts the others.
	}
	return t, err
}

// Look runs a task of [Engine.PlanLook]. Nothing is charged.
func (e *Engine) Look(ctx context.Context, t *Task) {
	if !t.NeedsStore() {
		return
	}
	e.Run(ctx, []*Task{t})
	if t.Kind != store.Acquire || t.refusal != "" {
		return
	}
	t.result.OK = true
	for i := range t.op.Gates {
		usage := &t.result.Usage[i]
		if usage.Allowed = usage.Remaining > 0; usage.Allowed {
			usage.WaitMS = 0
		}
		t.result.OK = t.result.OK && (usage.Allowed || t.op.Gates[i].Shadow)
	}
}

// WithLimits returns an engine that decides as if a tenant had been given limits of its own, by rule.
func (e *Engine) WithLimits(tenant string, limits map[string]policy.Limit) *Engine {
	trial := *e
	trial.Overrides = trialLimits{e.Overrides, tenant, limits}
	return &trial
}

type trialLimits struct {
	Overrides
	tenant string
	limits map[string]policy.Limit
}

func (o trialLimits) HasOwnLimits(p *policy.Policy, tenant string) bool {
	return tenant == o.tenant || o.Overrides.HasOwnLimits(p, tenant)
}

func (o trialLimits) Limit(p *policy.Policy, tenant, rule string, now time.Time) (policy.Limit, bool) {
	if limit, tried := o.limits[rule]; tried && tenant == o.tenant {
		return limit, true
	}
	return o.Overrides.Limit(p, tenant, rule, now)
}
