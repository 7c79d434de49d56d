package redisstore

import (
	"errors"
	"hash/maphash"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
)

// part is the share of one step that goes to one partition.
type part struct {
	partition int
	op        store.Op
	// gates holds the index, in the whole operation, of each of the part's gates.
	gates []int
	// mayBeShed marks the first step of a request for room, which can be refused for waiting too long.
	mayBeShed bool
	owner     fair.Owner
	result    store.Result
}

// spanningOp runs an operation whose keys may be in several partitions, where it cannot be atomic.
//
// It goes in steps instead. A check looks at every counter unless it is likely to be admitted. It then
// charges each partition, gives the charges back if one of them refused, and writes its receipt and blocks
// last. Between the steps, other checks may be refused that a single partition would admit, but never the
// other way round.
type spanningOp struct {
	*Store
	// send returns once the parts have their results.
	send func([]*part) bool
	// mayBeShed and owner are passed on to the parts of the next step.
	mayBeShed bool
	owner     fair.Owner
}

// applyAcross runs each operation as a coroutine that pauses at every step. The steps that all of them
// have reached make up a round, whose parts go to all their partitions at the same time.
func (s *Store) applyAcross(at time.Time, ops []store.Op) []store.Result {
	results := make([]store.Result, len(ops))
	running := make([]func() ([]*part, bool), 0, len(ops))
	for i, op := range ops {
		// An operation that is bound to fail does not wait for the partitions that work. The exception
		// is one that gives something back, which is worth doing in part.
		if outage := s.outageFor(&op); outage != nil && op.Kind != store.Release && op.Kind != store.Reset {
			results[i].Err = outage.Err
			continue
		}
		// Every sequence is pulled to its end, so none needs stopping.
		next, _ := iter.Pull(func(yield func([]*part) bool) {
			results[i] = (&spanningOp{Store: s, send: yield, owner: fair.Named(op.Tenant)}).run(op)
		})
		running = append(running, next)
	}
	for len(running) > 0 {
		round := make([][]*part, len(s.partitions))
		running = slices.DeleteFunc(running, func(next func() ([]*part, bool)) bool {
			parts, more := next()
			for _, p := range parts {
				round[p.partition] = append(round[p.partition], p)
			}
			return !more
		})
		var answered sync.WaitGroup
		for i, parts := range round {
			if len(parts) > 0 {
				s.steps[i].put(parts, at, &answered)
			}
		}
		answered.Wait()
	}
	return results
}

func (s *spanningOp) run(op store.Op) store.Result {
	spans := s.PartitionOf(&op) == len(s.partitions)
	s.mayBeShed = spans && (op.Kind == store.Check || op.Kind == store.Peek || op.Kind == store.Acquire)
	switch {
	case !spans:
		result, _ := s.step(op)
		return result
	case op.Kind == store.Check:
		return s.check(op)
	case op.Kind == store.Settle, op.Kind == store.Void:
		return s.settle(op)
	case op.Kind == store.Acquire:
		return s.acquire(op)
	}
	result, parts := s.step(op)
	switch {
	case op.Kind == store.Release:
		result.OK = slices.ContainsFunc(parts, func(p *part) bool { return p.result.OK })
	case op.Kind == store.Renew && !result.OK && result.Err == nil:
		s.step(store.Op{Kind: store.Release, ID: op.ID, Gates: op.Gates})
	}
	return result
}

func (s *spanningOp) check(op store.Op) store.Result {
	var result store.Result
	if s.needsLook(&op) {
		result, _ = s.step(store.Op{Kind: store.Peek, ID: op.ID, ReceiptTenant: op.ReceiptTenant, Gates: op.Gates})
		if result.Err != nil || result.Duplicate {
			return result
		}
		if result.OK {
			result = s.charge(op, result.Usage)
		}
	} else {
		result = s.charge(op, nil)
	}
	if result.Err != nil {
		return result
	}
	if s.full != nil {
		s.full.learn(op.Gates, result.Usage)
	}
	if !result.OK && !result.Duplicate {
		s.startBlocks(op.Gates, result.Usage)
	}
	return result
}

// needsLook says whether a check must look at its counters before it charges any. The look doubles the
// work of Redis, so under the placement that is meant for scale it is left out wherever it can be.
func (s *spanningOp) needsLook(op *store.Op) bool {
	if s.full == nil || op.ID != "" { // Only the look finds a receipt before the check is charged again.
		return true
	}
	for i := range op.Gates {
		gate := &op.Gates[i]
		switch {
		case gate.Algorithm != store.FixedWindow && gate.Algorithm != store.SlidingWindow:
			return true // Only a window is left just as it was when its charge is given back.
		case gate.BlockMS > 0 && !gate.Shadow:
			return true // Only the look finds a block.
		case s.full.has(gate):
			return true // A flood that one gate refuses would keep taking room in the others for a moment.
		}
	}
	return false
}

// startBlocks starts the blocks of the gates that refused, and updates their usage. Each is judged again
// first, since it may have been full only of charges that other checks were about to give back.
func (s *spanningOp) startBlocks(gates []store.Gate, usage []store.Usage) {
	for i := range gates {
		if gates[i].BlockMS == 0 || usage[i].Allowed || usage[i].Blocked {
			continue
		}
		again, _ := s.step(store.Op{Kind: store.StartBlocks, Gates: gates[i : i+1]})
		if again.Err == nil && !again.Usage[0].Allowed {
			usage[i] = again.Usage[0]
		}
	}
}

// charge charges every partition, and gives the charges back unless all admit. before is what the look at
// each gate found, or nil if there was none. It starts only the blocks of shadow gates, which refuse
// nobody, so that an admitted check needs no further step for them.
func (s *spanningOp) charge(op store.Op, before []store.Usage) store.Result {
	gates := slices.Clone(op.Gates)
	for i := range gates {
		if !gates[i].Shadow {
			gates[i].BlockMS = 0
		}
		if op.ID != "" {
			gates[i].Bill = "" // It is billed with its receipt.
		}
	}
	result, parts := s.step(store.Op{Kind: store.Check, Gates: gates})
	if result.OK && op.ID == "" {
		return result
	}
	charges := store.Charges(gates, result.Usage)
	if result.OK {
		recorded, _ := s.step(store.Op{Kind: store.SaveReceipt, ID: op.ID, ReceiptTenant: op.ReceiptTenant, KeepMS: op.KeepMS, Charges: charges, Elsewhere: op.Gates})
		result.Duplicate, result.Err = recorded.Duplicate, recorded.Err
		if !result.Duplicate && result.Err == nil {
			return result
		}
	}
	// A gate can be billed without being charged. That is taken back as a charge without a time, which no counter holds.
	var charged []store.Gate
	for _, p := range parts {
		for j, gate := range p.op.Gates {
			if p.result.OK && gate.Bill != "" && p.result.Usage[j].Charge.Amount == 0 {
				charges = append(charges, store.Charge{Tag: gate.Tag(), Amount: gate.Amount + gate.Uncounted})
				gate.Amount = 0
				charged = append(charged, gate)
			}
		}
	}
	for i, gate := range gates {
		usage := &result.Usage[i]
		amount := usage.Charge.Amount
		if amount == 0 {
			continue
		}
		gate.Amount = 0
		charged = append(charged, gate)
		if before != nil {
			*usage = before[i]
		} else {
			usage.Used, usage.Remaining, usage.Charge = usage.Used-amount, usage.Remaining+amount, store.Charge{}
		}
	}
	s.step(store.Op{Kind: store.Adjust, Gates: charged, Charges: charges})
	return result
}

// settle marks the receipt as settled first, so that if two settle at once, only one adjusts the counters.
func (s *spanningOp) settle(op store.Op) store.Result {
	claimed, _ := s.step(store.Op{Kind: op.Kind, ID: op.ID, ReceiptTenant: op.ReceiptTenant, KeepMS: op.KeepMS, Elsewhere: op.Gates})
	if len(claimed.Charges) > 0 {
		gates := slices.Clone(op.Gates)
		for i := range gates {
			gates[i].Bill = ""
		}
		adjusted, _ := s.step(store.Op{Kind: store.Adjust, Gates: gates, Charges: claimed.Charges})
		if claimed.Usage = adjusted.Usage; adjusted.Err != nil && !isBilled(&op) { // A second try without Redis would bill it again.
			claimed.Err = adjusted.Err
		}
	}
	return claimed
}

func (s *spanningOp) acquire(op store.Op) store.Result {
	result, parts := s.step(op)
	if result.OK {
		return result
	}
	undo := store.Op{Kind: store.Release, ID: op.ID}
	for _, p := range parts {
		if p.result.OK && !p.result.Duplicate {
			undo.Gates = append(undo.Gates, p.op.Gates...)
		}
	}
	s.step(undo)
	result.Duplicate = false
	return result
}

// step sends an operation to its partitions and joins their results.
func (s *spanningOp) step(op store.Op) (store.Result, []*part) {
	parts := s.split(op)
	s.send(parts)
	s.mayBeShed = false
	whole := store.Result{OK: true, Usage: make([]store.Usage, len(op.Gates))}
	for _, p := range parts {
		if p.result.Err != nil {
			whole.Err = errors.Join(whole.Err, p.result.Err)
		}
		whole.OK, whole.Duplicate = whole.OK && p.result.OK, whole.Duplicate || p.result.Duplicate
		whole.Now, whole.Charges = max(whole.Now, p.result.Now), append(whole.Charges, p.result.Charges...)
		whole.ReceiptExpires = max(whole.ReceiptExpires, p.result.ReceiptExpires)
		for i, usage := range p.result.Usage {
			whole.Usage[p.gates[i]] = usage
		}
	}
	if whole.Duplicate && !op.Kind.OnLeases() {
		whole.OK = whole.Err == nil
		for i := range whole.Usage {
			whole.Usage[i].Allowed, whole.Usage[i].Blocked, whole.Usage[i].WaitMS = true, false, 0
		}
	}
	return whole, parts
}

// split gives each partition its gates. The ID of a check goes only to the partition that holds its
// receipt. The ID of a lease goes to all, since each gate's set has to hold it.
func (s *spanningOp) split(op store.Op) []*part {
	var parts []*part
	partFor := func(partition int) *part {
		at := slices.IndexFunc(parts, func(p *part) bool { return p.partition == partition })
		if at < 0 {
			share := store.Op{Kind: op.Kind, KeepMS: op.KeepMS, Charges: op.Charges, Elsewhere: op.Elsewhere}
			at, parts = len(parts), append(parts, &part{partition: partition, op: share, mayBeShed: s.mayBeShed, owner: s.owner})
		}
		return parts[at]
	}
	for i, gate := range op.Gates {
		p := partFor(s.placement.ofGate(&op.Gates[i]))
		p.op.Gates, p.gates = append(p.op.Gates, gate), append(p.gates, i)
		if op.Kind.OnLeases() {
			p.op.ID = op.ID
		}
	}
	if op.ID != "" && !op.Kind.OnLeases() {
		partFor(s.placement.ofReceipt(&op)).op.ID = op.ID
	}
	return parts
}

// rememberFullFor is how long a counter is taken to be full after it was last seen so.
const rememberFullFor = 10 * time.Second

// fullCounters remembers which counters were lately found without room, so that the checks which are
// likely to be refused can be told from the rest. It only ever chooses between two ways to decide a check.
// Keys may therefore share an entry, which keeps its size fixed at half a megabyte.
type fullCounters struct {
	seed    maphash.Seed
	started time.Time
	// until holds, for each entry, the time since started at which it is forgotten.
	until [1 << 16]atomic.Int64
}

func newFullCounters() *fullCounters {
	return &fullCounters{seed: maphash.MakeSeed(), started: time.Now()}
}

func (f *fullCounters) entry(gate *store.Gate) *atomic.Int64 {
	return &f.until[maphash.String(f.seed, gate.Key)%uint64(len(f.until))]
}

func (f *fullCounters) has(gate *store.Gate) bool {
	return time.Since(f.started) < time.Duration(f.entry(gate).Load())
}

// learn notes each gate that refused a check, or that would refuse the same check again.
func (f *fullCounters) learn(gates []store.Gate, usage []store.Usage) {
	for i := range gates {
		if gate := &gates[i]; !gate.Shadow && (!usage[i].Allowed || usage[i].Remaining < gate.Amount) {
			f.entry(gate).Store(int64(time.Since(f.started) + rememberFullFor))
		}
	}
}
