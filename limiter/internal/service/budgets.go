package service

import (
	"strings"
	"sync"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
)

// maxBudgets tenants' levels are held between reports. One more reports them all early.
const maxBudgets = 10_000

// budgets adds up what each tenant is admitted under the rule that the tenant_budget alert watches.
type budgets struct {
	emit func(events.Event)

	mu     sync.Mutex
	levels map[string]*events.Event
}

func (b *budgets) note(task *engine.Task) {
	alert := task.Policy.Alerts.TenantBudget
	if alert == nil || task.Degraded {
		return
	}
	for i := range task.Gates {
		if gate := &task.Gates[i]; gate.Rule.Name == alert.Rule && task.Usage()[i].Allowed {
			b.add(task.Call.Tenant, gate, task.Usage()[i].Used)
		}
	}
}

func (b *budgets) add(tenant string, gate *policy.Gate, used int64) {
	b.mu.Lock()
	level := b.levels[tenant]
	if level == nil {
		if b.levels == nil {
			b.levels = map[string]*events.Event{}
		}
		level = &events.Event{Type: events.Budget, Tenant: strings.Clone(tenant)}
		b.levels[level.Tenant] = level
	}
	level.Rule, level.Limit, level.WindowMS = gate.Rule.Name, gate.Limit.Count, gate.Limit.Window.Milliseconds()
	level.Count, level.Used = level.Count+gate.Amount, used
	full := len(b.levels) >= maxBudgets
	b.mu.Unlock()
	if full {
		b.flush()
	}
}

func (b *budgets) flush() {
	b.mu.Lock()
	levels := b.levels
	b.levels = nil
	b.mu.Unlock()
	for _, level := range levels {
		b.emit(*level)
	}
}
