// Package store says what a counter store does, and holds the arithmetic that every store shares.
// Times and durations are in milliseconds.
package store

import (
	"context"
	"errors"
	"hash/fnv"
	"time"
)

// Store applies operations to counters.
type Store interface {
	// Apply runs the operations in order, each atomically, and returns a result for each. A zero
	// time means the store's own clock.
	Apply(ctx context.Context, at time.Time, ops []Op) []Result
}

// ErrFull means that a bounded store has no room for a new counter.
var ErrFull = errors.New("every counter in memory is refusing, so none can make room")

// Kind is what an operation does. The Lua scripts know these numbers.
type Kind uint8

// The operations.
const (
	// Check charges every gate or none. With an ID it leaves a receipt, and a repeat is a duplicate.
	Check Kind = iota + 1
	// Peek is a Check that changes nothing.
	Peek
	// Settle replaces the charges on the ID's receipt by the gates' amounts, once.
	Settle
	// Void is a Settle that then forgets the ID.
	Void
	// Reset forgets the gates' counters.
	Reset

	// Strike is a Check that starts blocks but never charges. It and the next two are the steps of
	// an operation that spans partitions.
	Strike
	// Record leaves a receipt for the Charges, unless the ID has one.
	Record
	// Adjust replaces the Charges by the gates' amounts.
	Adjust

	// Acquire takes a lease under the ID in every gate or none, or renews it.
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
	// ID names a receipt or a lease.
	ID string
	// Keep is how long a receipt lasts.
	Keep    int64
	Gates   []Gate
	Charges []Charge
}

// Gate is one counter's part in an operation. An operation names a counter at most once.
type Gate struct {
	Key    string
	Amount int64
	Quota
}

// Tag stands for the gate in a receipt. It has 48 bits.
func (g *Gate) Tag() int64 {
	hash := fnv.New64a()
	hash.Write([]byte(g.Key))
	return int64(hash.Sum64() & (1<<48 - 1))
}

// need is the room that the gate asks for. An amount of 0 asks whether any is left.
func (g *Gate) need() int64 { return max(g.Amount, 1) }

// NeverFits says that no amount of waiting would make room.
func (g *Gate) NeverFits() bool { return g.need() > g.Capacity }

// Charge records what a check took from one counter, so that a refund returns that and no more.
type Charge struct {
	Tag, Amount int64
	// At is when it was taken; for a leaky bucket, when its slot comes.
	At         int64
	Generation uint32
}

// Receipt is what is remembered of an admitted check. Its zero value is no receipt.
type Receipt struct {
	Expires int64
	Settled bool
	Charges []Charge
}

// Result is the outcome of an operation. A refusal is a result; Err means that the store failed.
type Result struct {
	Err error
	// OK means admitted; for Settle and Void, that the ID was known; for a lease, that it is or was held.
	OK        bool
	Duplicate bool
	// Now is the store's time.
	Now int64
	// Usage has an entry for each gate of a Check, Peek, Strike or Acquire.
	Usage []Usage
	// Charges are what a Settle or Void found still to settle.
	Charges []Charge
}

// Usage is a gate's state after an operation.
type Usage struct {
	Allowed bool
	// Blocked means that a block was already in force.
	Blocked         bool
	Used, Remaining int64
	// Reset is when the window ends or the bucket is full again.
	Reset int64
	// Wait is how long until a refusing gate would admit. It is zero if the amount never fits.
	Wait int64
	// Delay is how long an admitted call has to wait for its slot in a leaky bucket.
	Delay int64
	// Charge is what was taken, if anything.
	Charge Charge
}

// Failed is the results of operations that all met the same error.
func Failed(ops []Op, err error) []Result {
	results := make([]Result, len(ops))
	for i := range results {
		results[i].Err = err
	}
	return results
}
