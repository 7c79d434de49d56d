package observe

import (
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
	now  func() time.Time

	mu sync.Mutex
	// byTenant holds each tenant's next event. Until it is emitted, its count may be negative.
	byTenant map[string]*events.Event
}

// isWatched says whether a gate of the task is the tenant's budget. A degraded task is left out,
// because it knows only this replica's local counter.
func isWatched(task *engine.Task, gate *policy.Gate) bool {
	alert := task.Policy.Alerts.TenantBudget
	return alert != nil && !task.Degraded && gate.Limit.IsAmount() && gate.Rule.Name == alert.Rule
}

// addCharge counts what an admitted check was charged.
func (b *budgets) addCharge(task *engine.Task) {
	for i := range task.Gates {
		if gate := &task.Gates[i]; isWatched(task, gate) && task.Usage()[i].Allowed {
			b.add(task.Call.Tenant, gate, gate.Amount, task.Usage()[i].Used)
		}
	}
}

// addCorrections counts what a settlement or a void has added to a charge, or taken from it.
func (b *budgets) addCorrections(task *engine.Task) {
	for _, correction := range task.Corrections() {
		if isWatched(task, correction.Gate) {
			b.add(task.Call.Tenant, correction.Gate, correction.Real-correction.Reserved, correction.Used)
		}
	}
}

// add records a change to a tenant's counter, and what the counter held afterwards.
func (b *budgets) add(tenant string, gate *policy.Gate, change, used int64) {
	b.mu.Lock()
	event := b.byTenant[tenant]
	if event == nil {
		event = &events.Event{Type: events.Budget, Tenant: strings.Clone(tenant)}
		b.byTenant[event.Tenant] = event
	}
	event.Rule, event.Limit, event.WindowMS = gate.Rule.Name, gate.Limit.Count, gate.Limit.Window.Milliseconds()
	event.Unit = gate.Rule.Unit
	event.Count += change
	// Replicas report in any order. By the time of each reading, a reader can tell the level after a
	// settlement from the level that another replica saw before it.
	event.Used, event.Time = used, b.now()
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
	b.byTenant = map[string]*events.Event{}
	b.mu.Unlock()
	for _, event := range changed {
		if event.Count < 0 {
			event.Count, event.Refunded = 0, -event.Count
		}
		b.emit(*event)
	}
}
