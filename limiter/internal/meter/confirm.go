package meter

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// unconfirmed holds the checks and settlements with an id that were billed without the store. Once that is back, it
// is asked whether it or another replica has billed them too, and if so this replica's bill is taken back.
// It holds at most rememberedIDs, and any more stay as they were billed.
type unconfirmed struct {
	mu    sync.Mutex
	bills map[billName]*degradedBill
}

type billName struct {
	id   string
	kind store.Kind
}

type degradedBill struct {
	// op is what the store would have been asked.
	op   store.Op
	uses []store.Use
	// decided is when the task was, and due is when the store is to be asked next.
	decided, due time.Time
	// claimed says that the other replicas have been told of the check.
	claimed bool
}

func billOf(task *engine.Task, uses []store.Use) *degradedBill {
	return &degradedBill{op: task.UnsentOp(), uses: slices.Clone(uses), decided: task.DecidedAt()}
}

func (u *unconfirmed) add(bill *degradedBill) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.bills == nil {
		u.bills = map[billName]*degradedBill{}
	}
	if op := &bill.op; op.ID != "" && op.Kind != store.Void && len(bill.uses) > 0 && len(u.bills) < rememberedIDs {
		u.bills[billName{op.ID, op.Kind}] = bill
	}
}

func (u *unconfirmed) remove(id string, kind store.Kind) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.bills, billName{id, kind})
}

func (u *unconfirmed) dueAt(now time.Time, in store.Store) (due []*degradedBill) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, bill := range u.bills {
		if !bill.due.After(now) && !in.IsDownFor(&bill.op) {
			due = append(due, bill)
		}
	}
	return due
}

// forgetVoided is needed because a void frees its id, whose next receipt is then another check's.
func (m *Meter) forgetVoided(task *engine.Task) {
	if id, _ := task.Receipt(); task.Kind == store.Void && task.MayBeChargedElsewhere() {
		m.outbox.unconfirmed.remove(id, store.Check)
	}
}

func (m *Meter) keepConfirming(ctx context.Context) {
	for ; ctx.Err() == nil; _ = retry.Sleep(ctx, m.Pace.Interval) {
		m.confirm(ctx)
	}
}

// confirm sends each settlement to the store, which also corrects its counters. For a check it looks for a receipt,
// and the first time it leaves a claim, which only one replica's can win.
func (m *Meter) confirm(ctx context.Context) {
	now := m.Engine.Now()
	for bills := range slices.Chunk(m.outbox.unconfirmed.dueAt(now, m.Engine.Store), opsAtOnce) {
		var ops []store.Op
		for _, bill := range bills {
			look, claim := bill.op, store.Op{Kind: store.Peek}
			if look.Kind == store.Check {
				look.Kind = store.Peek
			}
			if look.Kind == store.Peek && !bill.claimed { // A claim that fails is not made again, lest it find itself.
				claim = store.Op{Kind: store.SaveReceipt, ID: receiptID("degraded/" + look.ID), ReceiptTenant: look.ReceiptTenant, KeepMS: look.KeepMS}
				bill.claimed = true
			}
			ops = append(ops, look, claim)
		}
		results := m.Engine.Store.Apply(ctx, m.Engine.StoreTime(), ops)
		for i, bill := range bills {
			m.concludeFrom(bill, &results[2*i], &results[2*i+1], now)
		}
	}
}

func (m *Meter) concludeFrom(bill *degradedBill, look, claim *store.Result, now time.Time) {
	isSettlement, expires := bill.op.Kind == store.Settle, bill.decided.Add(time.Duration(bill.op.KeepMS)*time.Millisecond)
	switch {
	case look.Err != nil:
		return
	case look.Duplicate, claim.Duplicate, isSettlement && look.OK:
		m.table.addUse(negated(bill.uses), true)
		if isSettlement && m.books.shared == nil {
			m.table.addUse(store.AppendUse(nil, &bill.op, look), false)
		}
	case !isSettlement && now.Before(expires): // A repeat may yet come, so it looks again at twice the age.
		bill.due = now.Add(min(now.Sub(bill.decided), expires.Sub(now)))
		return
	}
	m.outbox.unconfirmed.remove(bill.op.ID, bill.op.Kind)
}
