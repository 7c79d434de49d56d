package engine

import (
	"slices"
	"strings"

	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/store"
)

// MeteredKey says whose use of a rule a call is.
func MeteredKey(rule *policy.Rule, call policy.Call) metering.Key {
	key := borrowedKey(rule, call)
	key.Tenant = strings.Clone(key.Tenant)
	return key
}

// borrowedKey is [MeteredKey], but keeps the whole request in memory.
func borrowedKey(rule *policy.Rule, call policy.Call) metering.Key {
	key := metering.Key{Rule: rule.Name, Unit: rule.Unit}
	key.Tenant, key.Principal, key.Detail = rule.CounterLabels(call)
	return key
}

func billOf(rule *policy.Rule, call policy.Call) string {
	bill := metering.Bill{Key: borrowedKey(rule, call)}
	if request := call.Request; !rule.PerTenant() {
		bill.CallerTenant, bill.CallerTier = request.Tenant, request.Tier
		if request.Tier == "" && request.Tenant == "" && request.Anonymous() {
			bill.CallerTier = policy.AnonymousTier
		}
	}
	return bill.Encode()
}

// storelessUse is what a task was to change under a metered gate, had the store answered.
type storelessUse struct {
	store.Use
	// local says that the gate was kept for the local counters, which tell what it really changed.
	local bool
}

// noteMeteredGates is called before the gates that need the store are dropped.
func (t *Task) noteMeteredGates() {
	if t.Kind == store.Settle && slices.ContainsFunc(t.op.Gates, func(gate store.Gate) bool { return gate.Bill != "" }) {
		t.unsentGates = slices.Clone(t.op.Gates)
	}
	for i := range t.Gates {
		gate, amount := &t.op.Gates[i], t.Gates[i].Amount
		if t.isSettlement() {
			amount = gate.Amount - amount
		}
		if now := t.result.Now; gate.Bill != "" && amount != 0 {
			use := store.Use{Bill: gate.Bill, Counter: gate.CounterKey(), Amount: amount, CheckedMS: now, CountedMS: now}
			t.storeless = append(t.storeless, storelessUse{use, t.countsLocally(t.Gates[i].Rule)})
		}
	}
}

// AppendUse appends what an admitted check, a settlement or a void changed under metered rules. A refusal
// changes nothing, and neither does a repeat that could be recognised.
func (t *Task) AppendUse(to []store.Use) []store.Use {
	changed := (t.Kind == store.Check && t.result.OK && !t.result.Duplicate) || t.ChangedCharges()
	// No receipt can be read, but the caller is told that the check is settled, so its word is taken.
	trusted := t.isSettlement() && t.Degraded && !t.result.OK
	if t.refusal != "" || (!changed && !trusted) {
		return to
	}
	to = store.AppendUse(to, &t.op, &t.result)
	for _, use := range t.storeless {
		if trusted || !use.local {
			to = append(to, use.Use)
		}
	}
	return to
}

// UnsentOp returns what a degraded task would have asked the store. Only a metered settlement's has its gates.
func (t *Task) UnsentOp() store.Op {
	return store.Op{Kind: t.Kind, Tenant: t.op.Tenant, ID: t.op.ID, ReceiptTenant: t.op.ReceiptTenant, KeepMS: t.op.KeepMS, Gates: t.unsentGates}
}

// IsRefused says that the task is a check that was not admitted.
func (t *Task) IsRefused() bool { return t.Kind == store.Check && (t.refusal != "" || !t.result.OK) }

// AppendClaimedUse appends what a settlement that found no receipt in the store would change, if it is right
// about its check.
func (t *Task) AppendClaimedUse(to []store.Use) []store.Use {
	for _, use := range t.storeless {
		to = append(to, use.Use)
	}
	return to
}
