package redisstore

import (
	"context"
	"hash/crc32"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/store"
)

// An operation whose keys lie in several partitions cannot be atomic. It goes in steps instead:
// look, charge each partition, then give back on a refusal, and write ids and blocks last. Between
// the steps others may be refused too much, but nobody is admitted who would not be on one primary.

// piece is the part of a step that goes to one partition.
type piece struct {
	partition int
	op        store.Op
	// gates is where the piece's gates are in the whole operation.
	gates  []int
	result store.Result
}

// span carries one operation through its steps.
type span struct {
	partitions int
	// send returns once the pieces have their results.
	send func([]*piece) bool
}

// applyAcross runs the operations side by side, so that each round takes one script per partition.
func (s *Store) applyAcross(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	results := make([]store.Result, len(ops))
	running := make([]func() ([]*piece, bool), len(ops))
	for i, op := range ops {
		// Every sequence is pulled to its end, so none needs stopping.
		running[i], _ = iter.Pull(func(yield func([]*piece) bool) {
			results[i] = span{len(s.partitions), yield}.run(op)
		})
	}
	for len(running) > 0 {
		round := make([][]*piece, len(s.partitions))
		running = slices.DeleteFunc(running, func(next func() ([]*piece, bool)) bool {
			pieces, more := next()
			for _, p := range pieces {
				round[p.partition] = append(round[p.partition], p)
			}
			return !more
		})
		var scripts sync.WaitGroup
		for i, pieces := range round {
			if len(pieces) > 0 {
				scripts.Go(func() { applyPieces(ctx, s.partitions[i], at, pieces) })
			}
		}
		scripts.Wait()
	}
	return results
}

func applyPieces(ctx context.Context, to *partition, at time.Time, pieces []*piece) {
	ops := make([]store.Op, len(pieces))
	for i, p := range pieces {
		ops[i] = p.op
	}
	for i, result := range to.Apply(ctx, at, ops) {
		pieces[i].result = result
	}
}

func (s span) run(op store.Op) store.Result {
	switch {
	case len(s.split(op)) == 1:
		result, _ := s.step(op)
		return result
	case op.Kind == store.Check:
		return s.check(op)
	case op.Kind == store.Settle, op.Kind == store.Void:
		return s.settle(op)
	case op.Kind == store.Acquire:
		return s.acquire(op)
	}
	result, pieces := s.step(op)
	switch {
	case op.Kind == store.Release:
		result.OK = slices.ContainsFunc(pieces, func(p *piece) bool { return p.result.OK })
	case op.Kind == store.Renew && !result.OK && result.Err == nil:
		s.step(store.Op{Kind: store.Release, ID: op.ID, Gates: op.Gates})
	}
	return result
}

func (s span) check(op store.Op) store.Result {
	// Looking first keeps a flood that one gate refuses from taking room in the others.
	result, _ := s.step(store.Op{Kind: store.Peek, ID: op.ID, Gates: op.Gates})
	if result.Err != nil || result.Duplicate {
		return result
	}
	if result.OK {
		result = s.charge(op, result.Usage)
	}
	for i, gate := range op.Gates {
		if result.Err != nil || gate.Block == 0 || result.Usage[i].Allowed || result.Usage[i].Blocked {
			continue
		}
		// The gate is judged again, now that any passing charges have been given back.
		if struck, _ := s.step(store.Op{Kind: store.Strike, Gates: op.Gates[i : i+1]}); struck.Err == nil && !struck.Usage[0].Allowed {
			result.Usage[i] = struck.Usage[0]
		}
	}
	return result
}

func (s span) charge(op store.Op, before []store.Usage) store.Result {
	gates := slices.Clone(op.Gates)
	for i := range gates {
		gates[i].Block = 0
		if before[i].Blocked { // A shadow gate, which must stay shut without its block.
			gates[i].Capacity = 0
		}
	}
	result, _ := s.step(store.Op{Kind: store.Check, Gates: gates})
	charges := store.Charges(gates, result.Usage)
	if result.OK && op.ID != "" {
		recorded, _ := s.step(store.Op{Kind: store.Record, ID: op.ID, Keep: op.Keep, Charges: charges})
		result.Duplicate, result.Err = recorded.Duplicate, recorded.Err
	}
	givenBack := !result.OK || result.Duplicate
	for i := range gates {
		if gates[i].Amount = 0; before[i].Blocked || (givenBack && result.Usage[i].Allowed) {
			result.Usage[i] = before[i]
		}
	}
	if givenBack {
		s.step(store.Op{Kind: store.Adjust, Gates: gates, Charges: charges})
	}
	return result
}

// settle claims the receipt first, so that of two who settle at once only one adjusts.
func (s span) settle(op store.Op) store.Result {
	claimed, _ := s.step(store.Op{Kind: op.Kind, ID: op.ID})
	if len(claimed.Charges) > 0 {
		adjusted, _ := s.step(store.Op{Kind: store.Adjust, Gates: op.Gates, Charges: claimed.Charges})
		claimed.Err = adjusted.Err
	}
	return claimed
}

func (s span) acquire(op store.Op) store.Result {
	result, pieces := s.step(op)
	if result.OK {
		return result
	}
	undo := store.Op{Kind: store.Release, ID: op.ID}
	for _, p := range pieces {
		if p.result.OK && !p.result.Duplicate {
			undo.Gates = append(undo.Gates, p.op.Gates...)
		}
	}
	s.step(undo)
	result.Duplicate = false
	return result
}

// step sends an operation to its partitions and joins their results.
func (s span) step(op store.Op) (store.Result, []*piece) {
	pieces := s.split(op)
	s.send(pieces)
	whole := store.Result{OK: true, Usage: make([]store.Usage, len(op.Gates))}
	for _, p := range pieces {
		if p.result.Err != nil {
			whole.Err = p.result.Err
		}
		whole.OK, whole.Duplicate = whole.OK && p.result.OK, whole.Duplicate || p.result.Duplicate
		whole.Now, whole.Charges = max(whole.Now, p.result.Now), append(whole.Charges, p.result.Charges...)
		for i, usage := range p.result.Usage {
			whole.Usage[p.gates[i]] = usage
		}
	}
	if whole.Duplicate && !op.Kind.OnLeases() {
		whole.OK = whole.Err == nil
		for i := range whole.Usage {
			whole.Usage[i].Allowed, whole.Usage[i].Blocked, whole.Usage[i].Wait = true, false, 0
		}
	}
	return whole, pieces
}

// split gives each partition its gates. A receipt lives in one partition, and a lease in all.
func (s span) split(op store.Op) []*piece {
	var pieces []*piece
	pieceFor := func(key string) *piece {
		partition := int(crc32.ChecksumIEEE([]byte(key)) % uint32(s.partitions))
		at := slices.IndexFunc(pieces, func(p *piece) bool { return p.partition == partition })
		if at < 0 {
			at, pieces = len(pieces), append(pieces, &piece{partition: partition, op: store.Op{Kind: op.Kind, Keep: op.Keep, Charges: op.Charges}})
		}
		return pieces[at]
	}
	for i, gate := range op.Gates {
		p := pieceFor(gate.Key)
		p.op.Gates, p.gates = append(p.op.Gates, gate), append(p.gates, i)
		if op.Kind.OnLeases() {
			p.op.ID = op.ID
		}
	}
	if op.ID != "" && !op.Kind.OnLeases() {
		pieceFor(op.ID).op.ID = op.ID
	}
	return pieces
}
