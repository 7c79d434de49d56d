package store

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// Use is a change in what has been admitted under one metered gate.
type Use struct {
	// Bill is the gate's, and Counter is its [Gate.CounterKey].
	Bill, Counter string
	// Amount is negative for a refund.
	Amount int64
	// CheckedMS is the time of the check, also if the change is that of its settlement.
	CheckedMS int64
	// CountedMS is the time at which the counter holds the amount. It is 0 if the counter does not take
	// it, as that of a shadow rule past its limit does not.
	CountedMS int64
	// Generation is that of the counter which took the amount.
	Generation uint32
}

// AppendUse appends what an operation changed under the gates that have a bill. A refusal changes
// nothing, and neither does a repeat.
func AppendUse(to []Use, op *Op, result *Result) []Use {
	if result.Err != nil || !result.OK || result.Duplicate {
		return to
	}
	gates, earlier := op.BilledGates(), result.Charges
	if op.Kind == Adjust || op.Kind == SaveReceipt {
		earlier = op.Charges
	}
	var charges map[int64]Charge
	for i := range gates {
		gate := &gates[i]
		if gate.Bill == "" {
			continue
		}
		if charges == nil && op.Kind != Check {
			charges = ChargesByTag(earlier)
		}
		use := Use{Bill: gate.Bill, Counter: gate.CounterKey(), Amount: gate.Amount, CheckedMS: result.Now}
		switch op.Kind {
		case Check:
			use.Admit(gate.Uncounted, result.Usage[i].Charge)
		case SaveReceipt:
			use.Admit(gate.Uncounted, charges[gate.Tag()])
		default:
			charge, found := charges[gate.Tag()]
			if !found {
				continue
			}
			if op.Elsewhere == nil {
				use.CountedMS, use.Generation = result.Now, result.Usage[i].Generation
			}
			use.Replace(charge, result.ReceiptExpires-op.KeepMS)
		}
		if use.Amount != 0 {
			to = append(to, use)
		}
	}
	return to
}

// BilledGates returns the gates whose bills, if they have any, the operation may change.
func (op *Op) BilledGates() []Gate {
	switch {
	case op.Elsewhere != nil:
		return op.Elsewhere
	case op.Kind == Check, op.Kind == Settle, op.Kind == Void, op.Kind == Adjust:
		return op.Gates
	}
	return nil
}

// Admit makes the use that of a check, which was given this charge.
func (u *Use) Admit(uncounted int64, charge Charge) {
	u.Amount, u.CountedMS, u.Generation = u.Amount+uncounted, charge.At, charge.Generation
}

// Replace turns the use of an amount now into the difference between that and an earlier charge. A charge
// of nothing has no time, so it is taken to be as old as its receipt, if savedMS tells that.
func (u *Use) Replace(charge Charge, savedMS int64) {
	if charge.At > 0 {
		u.CheckedMS = charge.At
	} else if savedMS > 0 {
		u.CheckedMS = min(u.CheckedMS, savedMS)
	}
	// An excess goes to the window that is running. If its counter is elsewhere, that is taken to be the charge's.
	if u.Amount -= charge.Amount; u.Amount < 0 || (u.CountedMS == 0 && charge.Amount > 0) {
		u.CountedMS, u.Generation = charge.At, charge.Generation
	} else if u.CountedMS == 0 {
		u.CountedMS = u.CheckedMS
	}
}

// Shared is a store that outlives the processes that use it. It writes metered use in a book in the same
// step in which it changes the counters, so a process that dies takes no part of a bill with it.
//
// Each process has a book in each partition. It turns a page about once a second, publishes the page from
// its own memory, and then has the store forget it. Another process publishes the pages of an abandoned
// book. A page is published under its book's name and its number, so it counts once whoever does that.
type Shared interface {
	// KeepBooks makes the store tell its metered use to a bookkeeper.
	KeepBooks(keeper Bookkeeper)
	// Forget removes a book's pages up to a number, and shows that the book is not abandoned.
	Forget(ctx context.Context, partition int, book string, through int64) error
	// CloseAbandoned returns the books that have pages and no sign of life for a time. It closes them, so
	// nothing can be added if their owner was only frozen.
	CloseAbandoned(ctx context.Context, partition int, after time.Duration) (books []string, err error)
	// ReadFirstPage passes on the use in a closed book's first page, and returns its number, or 0 if it has none.
	ReadFirstPage(ctx context.Context, partition int, book string, visit func([]Use)) (number int64, err error)

	// Inspect says whether a partition has lost any of its counts since it was last marked whole.
	Inspect(ctx context.Context, partition int) (Condition, error)
	// MarkWhole ends a partition's damage, unless it has been damaged again since that condition.
	MarkWhole(ctx context.Context, partition int, since Condition) error
}

// Bookkeeper lends a [Shared] store the pages to write on.
type Bookkeeper interface {
	// Open returns a partition's present page, which is not published until [Page.Done] has been called.
	// outages is how many the partition has had so far.
	Open(partition int, outages int64) Page
}

// Page is a part of a book.
type Page interface {
	// Name returns the page's book and number. The book is empty if the store holds enough of it already.
	Name() (book string, number int64)
	// Done is told what one call to the store changed, about how many bytes that took there, and its error.
	Done(uses []Use, bytes int, err error)
	// Hold comes before the Done of a call that went unanswered. The store's copy of the page may have that
	// call's use, so the page is not published until Release has been told what that was.
	Hold()
	Release(uses []Use)
}

// Doubt is the error of a metered operation that a [Shared] store was sent and did not answer. It may have
// been carried out all the same, which the store finds out once it answers again.
type Doubt struct {
	Cause   error
	outcome atomic.Pointer[LateOutcome]
}

// LateOutcome is what became of an operation that went unanswered. It is empty if the store did nothing.
type LateOutcome struct {
	// Counters are those under which the store has billed the operation, this time or an earlier one.
	Counters []string
	// Uses is what it billed this time.
	Uses []Use
}

func (d *Doubt) Error() string { return d.Cause.Error() }

func (d *Doubt) Unwrap() error { return d.Cause }

// End is told the operation's real result.
func (d *Doubt) End(op *Op, result *Result) {
	late := &LateOutcome{Uses: AppendUse(nil, op, result)}
	for _, gate := range op.BilledGates() {
		if result.OK {
			late.Counters = append(late.Counters, gate.CounterKey())
		}
	}
	d.outcome.Store(late)
}

// Outcome is nil until the doubt has ended.
func (d *Doubt) Outcome() *LateOutcome { return d.outcome.Load() }

// DoubtsIn returns the doubts in an error, which joins several if its operation spans partitions.
func DoubtsIn(err error) (doubts []*Doubt) {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			doubts = append(doubts, DoubtsIn(part)...)
		}
	} else if doubt, ok := errors.AsType[*Doubt](err); ok {
		doubts = append(doubts, doubt)
	}
	return doubts
}

// ErrBookClosed means that nothing was done, because another process has taken over the page's book.
var ErrBookClosed = errors.New("the book of metered use is closed")

// Damage is how a partition came to lack counts.
type Damage string

// The kinds of damage. Redis stores these words.
const (
	Whole Damage = "whole"
	// Emptied partitions have lost every counter.
	Emptied Damage = "emptied"
	// RolledBack partitions have come back from a snapshot or a replica, which may have been behind.
	RolledBack Damage = "rolledback"
)

// Condition is the state of a partition.
type Condition struct {
	Damage Damage
	// Incident is a random name that changes with each new damage.
	Incident string
}
