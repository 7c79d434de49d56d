// Package store says what a counter store does, and holds the arithmetic that all stores share.
//
// The Lua scripts that Redis runs repeat this arithmetic, so it uses only whole numbers. A field whose
// name ends in MS is a length of time in milliseconds. Every moment is in Unix milliseconds.
package store

import (
	"context"
	"errors"
	"hash/fnv"
	"slices"
	"time"
)

// Store applies operations to counters.
type Store interface {
	// Apply runs the operations in order, each atomically, and returns a result for each. If at is the
	// zero time, the store uses its own clock. It keeps none of the operations' gates once it has returned.
	Apply(ctx context.Context, at time.Time, ops []Op) []Result
	// Partitions is how many parts the store has. Each can be slow, or fail, apart from the others.
	Partitions() int
	// PartitionOf returns the number of the partition that holds all of an operation's keys, counted
	// from 0. If the keys are in several, it returns the number of partitions.
	PartitionOf(op *Op) int
	// IsDownFor says whether a partition that the operation needs is known to be failing.
	IsDownFor(op *Op) bool
}

// ErrFull means that a bounded store has no room for a new counter.
var ErrFull = errors.New("the memory is full of counts that must not be forgotten")

// ErrBusy means that a partition had no room or no time for an operation, which was not carried out.
var ErrBusy = errors.New("the store is too busy")

// ErrDenied means that the store works, but does not permit all that Weir asks of it.
var ErrDenied = errors.New("a permission is missing")

// Kind is what an operation does. The Lua scripts have the same numbers.
type Kind uint8

// The kinds of operation.
const (
	// Check charges every gate or none. If it has an ID and is admitted, it leaves a receipt, and a
	// later Check with that ID is a duplicate, which is admitted without a charge.
	Check Kind = iota + 1
	// Peek is a Check that changes nothing.
	Peek
	// Settle replaces the charges on the ID's receipt with the gates' amounts. It does so only once.
	Settle
	// Void is a Settle that also removes the receipt, so that the ID can be used again.
	Void
	// Reset forgets the gates' counters.
	Reset

	// StartBlocks is a Check that charges nothing, but still starts the blocks of the gates that
	// refuse. It and the next two kinds are the steps of an operation that spans partitions.
	StartBlocks
	// SaveReceipt leaves a receipt for the operation's Charges, unless the ID has one already.
	SaveReceipt
	// Adjust replaces the operation's Charges with the gates' amounts.
	Adjust

	// Acquire takes a lease under the ID in every gate or none. If the lease is held, it renews it.
	Acquire
	// Renew extends a lease that is still held.
	Renew
	// Release gives a lease up.
	Release
)

// OnLeases says whether the operation's gates are sets of leases rather than counters.
func (k Kind) OnLeases() bool { return k >= Acquire }

// Op is one operation.
type Op struct {
	Kind Kind
	// Tenant is whose share of a bounded store the operation's new keys take. It may be empty.
	Tenant string
	// ID names a receipt or a lease.
	ID string
	// ReceiptTenant is the tenant with whose counters a store may keep the receipt. It may be empty, but
	// must be the same in every operation with that ID.
	ReceiptTenant string
	// KeepMS is how long a new receipt lasts.
	KeepMS int64
	// Reserves says that the amounts are estimates, which a Settle is expected to replace.
	Reserves bool
	Gates    []Gate
	// Elsewhere holds the gates that a SaveReceipt, a Settle or a Void bills although other partitions count
	// them. The receipt is what makes a repeat harmless, so the bill has to change in its step.
	Elsewhere []Gate
	// Charges is for SaveReceipt and Adjust.
	Charges []Charge
	// SpareUsage is memory that the store may use for the Usage of the result. It may be nil.
	SpareUsage []Usage
}

// Gate is a rule as it applies to one operation, reduced to the numbers that a store needs. An
// operation names each counter at most once.
type Gate struct {
	// Key names the rule's usual counter. It also decides the gate's tag and, with Tenant, its partition.
	Key string
	// Tenant is set if the rule counts per tenant, so that a store can keep a tenant's counters together.
	Tenant string
	// Separate, if set, is the counter to use instead of the usual one.
	Separate *SeparateCounter
	// Amount is what to charge. An amount of 0 only asks whether any room is left.
	Amount int64
	// Bill is set if the gate is metered. It says whom to bill, in a form that the store does not read.
	Bill string
	// Uncounted is what a check is billed besides Amount.
	Uncounted int64
	Quota
}

// SeparateCounter is a counter that is kept beside a rule's usual one, for a limit with another window.
// When it does not exist yet, it starts as a copy of the usual counter, provided that what that holds
// belongs to it. Otherwise it starts empty, so that use under one window is not charged to the other.
type SeparateCounter struct {
	Key string
	// From, if set, names a counter that an earlier format left in Redis. It is copied in place of the usual one.
	From string
	// InheritUntil is when the limit was set. A usual counter that has not changed since then is copied.
	InheritUntil int64
	// InheritWindowMS is the limit's window. A usual counter that was last charged under that window
	// is copied too: an earlier release, which had no separate counters, left it in Redis.
	InheritWindowMS int64
}

// CounterKey names the counter that the gate is charged to.
func (g *Gate) CounterKey() string {
	if g.Separate != nil {
		return g.Separate.Key
	}
	return g.Key
}

// Tag is a hash of 48 bits that identifies the gate's charge in a receipt.
func (g *Gate) Tag() int64 {
	hash := fnv.New64a()
	hash.Write([]byte(g.Key))
	return int64(hash.Sum64() & (1<<48 - 1))
}

func (g *Gate) roomNeeded() int64 { return max(g.Amount, 1) }

// NeverFits says that the gate would refuse its amount even if its counter were empty.
func (g *Gate) NeverFits() bool { return g.roomNeeded() > g.Capacity }

// Charge records what a check took from one counter, so that a refund returns that and no more.
type Charge struct {
	Tag, Amount int64
	// At is when the amount was taken. For a leaky bucket it is when the call's turn comes.
	At int64
	// Generation is that of the counter when it was charged.
	Generation uint32
}

// Receipt is what an admitted check with an ID was charged. Its zero value is no receipt.
type Receipt struct {
	Expires int64
	Settled bool
	Charges []Charge
}

// Result is the outcome of an operation.
type Result struct {
	// Err means that the store failed. A refusal is not an error.
	Err error
	// OK means that a check was admitted, that a Settle or a Void found its receipt, or that a lease
	// is held. For a Release it means that the lease was held.
	OK        bool
	Duplicate bool
	// Now is the store's time.
	Now int64
	// Usage has an entry for each gate of a Check, Peek, StartBlocks or Acquire. It also has one for
	// each gate of an Adjust, and of a Settle or Void that found Charges, but then only
	// Used and Generation are meaningful.
	Usage []Usage
	// Charges are those that a Settle or a Void replaced.
	Charges []Charge
	// ReceiptExpires is when the receipt that held those Charges expires.
	ReceiptExpires int64
}

// Usage is a gate's state after an operation.
type Usage struct {
	// Allowed says that this gate had room. Another gate may still have refused the operation.
	Allowed bool
	// Blocked means that a block was already in force.
	Blocked         bool
	Used, Remaining int64
	// ResetAt is when the window ends, the log is empty or the bucket is full again.
	ResetAt int64
	// WaitMS is how long until a refusing gate would admit. It is zero if the amount never fits.
	WaitMS int64
	// DelayMS is how long an admitted call has to wait for its turn in a leaky bucket.
	DelayMS int64
	// These are for a bucket that gives turns: the amount that was waiting before the operation, and how
	// long the gate alone would have the call wait.
	Waiting, TurnInMS int64
	// Generation is the counter's. It means nothing while Used is 0.
	Generation uint32
	// Charge is what was taken, if anything.
	Charge Charge
}

// Failed returns the results of operations that all met the same error.
func Failed(ops []Op, err error) []Result {
	return slices.Repeat([]Result{{Err: err}}, len(ops))
}
