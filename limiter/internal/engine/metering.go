package engine

import (
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// Use is a change in what has been admitted under one metered gate.
type Use struct {
	Gate *policy.Gate
	// Counter is the key in the store. It differs from the gate's if that has a separate counter.
	Counter string
	// Amount is negative for a refund.
	Amount int64
	// CheckedMS is the time of the check, also if the change is that of its settlement.
	CheckedMS int64
	// CountedMS is the time at which the counter holds the amount. It is 0 if the counter does not take
	// it, as that of a shadow rule past its limit does not.
	CountedMS int64
	// Generation is that of the counter which took the amount. It means nothing if the task is degraded.
	Generation uint32
}

// noteMeteredGates is called before the gates that need the store are dropped.
func (t *Task) noteMeteredGates() {
	for i, gate := range t.Gates {
		if !gate.Rule.Meter {
			continue
		}
		if t.isSettlement() {
			gate.Amount = t.op.Gates[i].Amount - gate.Amount
		}
		t.storeless = append(t.storeless, gate)
	}
}

// AppendUse appends what an admitted check, a settlement or a void changed under metered rules. A refusal
// changes nothing, and neither does a repeat that could be recognised.
func (t *Task) AppendUse(to []Use) []Use {
	switch {
	case t.refusal != "":
		return to
	case t.Kind == store.Check && t.result.OK && !t.result.Duplicate:
		return t.appendStoreless(t.appendCharges(to), false)
	case t.ChangedCharges():
		return t.appendStoreless(t.appendCorrections(to), false)
	case t.isSettlement() && t.Degraded && !t.result.OK:
		// No receipt can be read, but the caller is told that the check is settled, so its word is taken.
		return t.appendStoreless(to, true)
	}
	return to
}

func (t *Task) appendCharges(to []Use) []Use {
	for i := range t.Gates {
		gate, usage := &t.Gates[i], &t.result.Usage[i]
		if !gate.Rule.Meter || gate.Amount == 0 {
			continue
		}
		use := Use{Gate: gate, Counter: t.op.Gates[i].CounterKey(), Amount: gate.Amount, CheckedMS: t.result.Now}
		if charge := usage.Charge; charge.Amount > 0 {
			// The charge's time is the one that a settlement will read from the receipt.
			use.CheckedMS, use.CountedMS, use.Generation = charge.At, charge.At, charge.Generation
		}
		to = append(to, use)
	}
	return to
}

func (t *Task) appendCorrections(to []Use) []Use {
	var charges map[int64]store.Charge
	for i := range t.Gates {
		if !t.Gates[i].Rule.Meter {
			continue
		}
		if charges == nil {
			charges = store.ChargesByTag(t.result.Charges)
		}
		gate := &t.op.Gates[i]
		charge, found := charges[gate.Tag()]
		if !found || charge.Amount == gate.Amount {
			continue
		}
		use := Use{
			Gate: &t.Gates[i], Counter: gate.CounterKey(), Amount: gate.Amount - charge.Amount,
			CheckedMS: charge.At, CountedMS: charge.At, Generation: charge.Generation,
		}
		if charge.Amount == 0 { // A charge of nothing has no time, but its receipt tells it.
			use.CheckedMS = min(t.result.Now, t.result.ReceiptExpires-t.op.KeepMS)
		}
		if use.Amount > 0 { // The store adds an excess to the window that is running now.
			use.CountedMS, use.Generation = t.result.Now, t.result.Usage[i].Generation
		}
		to = append(to, use)
	}
	return to
}

// appendStoreless appends the use under the gates that were dropped. With alsoLocal, it takes those that
// were kept for the local counters too.
func (t *Task) appendStoreless(to []Use, alsoLocal bool) []Use {
	for i := range t.storeless {
		gate := &t.storeless[i]
		if gate.Amount == 0 || (gate.Rule.OnStoreFailure == policy.FailLocal && !alsoLocal) {
			continue
		}
		counter := store.Gate{Key: gate.Counter, Separate: separateCounter(gate.Rule, gate.Limit, gate.Counter)}
		to = append(to, Use{Gate: gate, Counter: counter.CounterKey(), Amount: gate.Amount, CheckedMS: t.result.Now, CountedMS: t.result.Now})
	}
	return to
}

// StoreGate returns a gate of the tenant as the store needs it.
func (e *Engine) StoreGate(p *policy.Policy, gate *policy.Gate, tenant string, now time.Time) store.Gate {
	converted := store.Gate{Key: gate.Counter, Tenant: CounterTenant(gate.Rule, tenant), Amount: gate.Amount, Quota: quotaOf(gate, p)}
	if separate := separateCounter(gate.Rule, gate.Limit, gate.Counter); separate != nil {
		separate.InheritUntil = max(0, e.Overrides.LimitSince(tenant, gate.Rule.Name, now).UnixMilli())
		converted.Separate = separate
	} else if gate.FormerCounter != "" {
		converted.Separate = &store.SeparateCounter{Key: gate.Counter, From: gate.FormerCounter, InheritUntil: now.UnixMilli()}
	}
	return converted
}

// CounterTenant returns the [store.Gate.Tenant] of a rule's counter, given the tenant of a call. It is empty
// unless the rule counts per tenant, since calls in other tenants can then meet the same counter.
func CounterTenant(rule *policy.Rule, tenant string) string {
	if rule.PerTenant() {
		return tenant
	}
	return ""
}
