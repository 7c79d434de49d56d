package observe

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
)

// maxBudgets is how many tenants are held between two reports. When it is reached, all are reported early.
const maxBudgets = 10_000

// budgets adds up what each tenant uses under the rule that the tenant_budget alert watches.
type budgets struct {
	emit func(events.Event)

	mu       sync.Mutex
	byTenant map[string]*budget
}

// budget is what a tenant's next event will say. It is far smaller than that, and there is a write for each check.
type budget struct {
	rule                *policy.Rule
	limit, change, used int64
	window              time.Duration
	// at is the time of the reading. Replicas report in any order, and by this a reader can tell the level after a
	// settlement from the level that another replica saw before it.
	at time.Time
}

// isWatched says whether a gate of the task is the tenant's budget. A degraded task is left out,
// because it knows only this replica's local counter.
func isWatched(task *engine.Task, gate *policy.Gate) bool {
	alert := task.Policy.Alerts.TenantBudget
	return alert != nil && !task.Degraded && gate.Limit.IsAmount() && gate.Rule.Name == alert.Rule
}

// addCharge counts what an admitted check was charged.
func (b *budgets) addCharge(task *engine.Task, at time.Time) {
	for i := range task.Gates {
		if gate := &task.Gates[i]; isWatched(task, gate) && task.Usage()[i].Allowed {
			b.add(task.Call.Tenant, gate, gate.Amount, task.Usage()[i].Used, at)
		}
	}
}

// addCorrections counts what a settlement or a void has added to a charge, or taken from it.
func (b *budgets) addCorrections(task *engine.Task, at time.Time) {
	if !slices.ContainsFunc(task.Gates, func(gate policy.Gate) bool { return isWatched(task, &gate) }) {
		return
	}
	for _, correction := range task.Corrections() {
		if isWatched(task, correction.Gate) {
			b.add(task.Call.Tenant, correction.Gate, correction.Real-correction.Reserved, correction.Used, at)
		}
	}
}

// add records a change to a tenant's counter, and what the counter held afterwards.
func (b *budgets) add(tenant string, gate *policy.Gate, change, used int64, at time.Time) {
	b.mu.Lock()
	known := b.byTenant[tenant]
	if known == nil {
		known = new(budget)
		b.byTenant[strings.Clone(tenant)] = known
	}
	*known = budget{rule: gate.Rule, limit: gate.Limit.Count, window: gate.Limit.Window, change: known.change + change, used: used, at: at}
	full := len(b.byTenant) >= maxBudgets
	b.mu.Unlock()
	if full {
		b.flush()
	}
}

// flush emits an event for each tenant whose counter has changed since the last flush.
func (b *budgets) flush() {
	b.mu.Lock()
	changed := b.byTenant
	b.byTenant = map[string]*budget{}
	b.mu.Unlock()
	for tenant, known := range changed {
		b.emit(events.Event{
			Type: events.Budget, Time: known.at, Tenant: tenant, Rule: known.rule.Name, Unit: known.rule.Unit, Limit: known.limit,
			WindowMS: known.window.Milliseconds(), Used: known.used, Count: max(0, known.change), Refunded: max(0, -known.change),
		})
	}
}
