package store

import "slices"

// Transaction holds the state that one operation on counters reads and changes. The memory store points
// it at its own counters. The Redis store points it at copies, to learn what the Lua script decided.
type Transaction struct {
	Now int64
	// Generation is given to each idle counter that the operation charges.
	Generation uint32
	// Counters holds the counter of each gate.
	Counters []*Counter
	// Receipt is the receipt for the operation's ID. It is nil if the operation has no ID.
	Receipt *Receipt
}

// GenerationMask keeps a generation within the 24 bits that Redis stores.
const GenerationMask = 1<<24 - 1

// Apply runs an operation, changing the counters and the receipt in place.
func (t *Transaction) Apply(op *Op) Result {
	result := Result{Now: t.Now, OK: true}
	hasReceipt := t.Receipt != nil && t.Receipt.Expires > t.Now
	switch op.Kind {
	case Check, Peek, StartBlocks:
		t.check(op, hasReceipt, &result)
	case Settle, Void:
		result.OK = hasReceipt
		if hasReceipt {
			t.settle(op, &result)
		}
	case Adjust:
		result.Usage = t.adjust(op, op.Charges)
	case SaveReceipt:
		result.Duplicate = hasReceipt
		if !hasReceipt {
			*t.Receipt = Receipt{Expires: t.Now + op.KeepMS, Charges: op.Charges}
		}
	case Reset:
		for _, counter := range t.Counters {
			*counter = Counter{}
		}
	}
	return result
}

// roomForUsage returns an entry for each gate. The entries may hold anything.
func (op *Op) roomForUsage() []Usage {
	return slices.Grow(op.SpareUsage[:0], len(op.Gates))[:len(op.Gates)]
}

// check judges every gate first, and charges them only if all that are enforced have room.
func (t *Transaction) check(op *Op, duplicate bool, result *Result) {
	result.Usage, result.Duplicate = op.roomForUsage(), duplicate
	var charged map[int64]Charge
	if duplicate {
		charged = ChargesByTag(t.Receipt.Charges)
	}
	takesTurn := false
	for i := range op.Gates {
		gate, usage := &op.Gates[i], &result.Usage[i]
		takesTurn = takesTurn || gate.GivesTurns()
		*usage = t.Counters[i].Judge(gate, t.Now)
		if duplicate {
			usage.Allowed, usage.Blocked, usage.WaitMS = true, false, 0
			if charge, found := charged[gate.Tag()]; found && (gate.Algorithm == LeakyBucket || gate.GivesTurns()) {
				usage.DelayMS = max(0, charge.At-t.Now)
			}
		}
		result.OK = result.OK && (usage.Allowed || gate.Shadow)
	}
	if takesTurn && result.OK && !duplicate {
		result.OK = t.agreeOnTurn(op.Gates, result.Usage)
	}
	if duplicate || op.Kind == Peek {
		return
	}
	admitted := result.OK && op.Kind == Check
	for i := range op.Gates {
		gate, usage := &op.Gates[i], &result.Usage[i]
		if !usage.Allowed {
			t.startBlock(t.Counters[i], gate, usage)
		} else if admitted {
			t.charge(t.Counters[i], gate, usage)
		}
	}
	if admitted && t.Receipt != nil {
		*t.Receipt = Receipt{Expires: t.Now + op.KeepMS, Charges: Charges(op.Gates, result.Usage)}
	}
}

// Judge says how the counter would answer the gate now, without changing it.
func (c *Counter) Judge(gate *Gate, now int64) (usage Usage) {
	if gate.GivesTurns() {
		usage = c.timetable(&gate.Quota, now).judge(gate, now)
	} else {
		c.judgeRoom(gate, now, &usage)
	}
	usage.Generation = c.Generation
	if gate.BlockMS > 0 && c.BlockedUntil > now && !gate.NeverFits() {
		usage.Allowed, usage.Blocked, usage.Remaining = false, true, 0
		usage.WaitMS = max(usage.WaitMS, c.BlockedUntil-now)
	}
	return usage
}

func (c *Counter) judgeRoom(gate *Gate, now int64, usage *Usage) {
	q := &gate.Quota
	current := c.asOf(q, now)
	load, highestLoad := current.load(q), gate.Capacity-gate.roomNeeded()
	usage.Allowed, usage.Used, usage.Remaining, usage.ResetAt = load <= highestLoad, load, max(0, gate.Capacity-load), current.resetAt(q)
	if gate.NeverFits() {
		return
	}
	if !usage.Allowed {
		usage.WaitMS = current.At - now + current.timeToFit(q, highestLoad)
	} else if q.Algorithm == LeakyBucket {
		usage.DelayMS = usage.ResetAt - now
	}
}

// startBlock makes a gate that has just refused go on refusing, if its rule has a block. A block that is
// in force is not extended.
func (t *Transaction) startBlock(counter *Counter, gate *Gate, usage *Usage) {
	if gate.BlockMS == 0 || usage.Blocked || gate.NeverFits() {
		return
	}
	counter.advance(&gate.Quota, t.Now)
	counter.BlockedUntil = t.Now + gate.BlockMS
	usage.WaitMS, usage.Remaining = max(usage.WaitMS, gate.BlockMS), 0
}

func (t *Transaction) charge(counter *Counter, gate *Gate, usage *Usage) {
	if gate.Amount == 0 {
		return
	}
	if gate.GivesTurns() {
		t.takeTurn(counter, gate, usage)
		return
	}
	counter.advance(&gate.Quota, t.Now)
	counter.add(&gate.Quota, gate.Amount, t.Generation)
	usage.Charge = Charge{Amount: gate.Amount, At: counter.At, Generation: counter.Generation}
	if gate.Algorithm == LeakyBucket {
		usage.Charge.At = usage.ResetAt
	}
	usage.Used, usage.Remaining = usage.Used+gate.Amount, usage.Remaining-gate.Amount
	usage.ResetAt, usage.Generation = counter.resetAt(&gate.Quota), counter.Generation
}

// Charges lists what an admitted check took from each gate that admitted it.
func Charges(gates []Gate, usage []Usage) []Charge {
	charges := make([]Charge, 0, len(gates))
	for i := range gates {
		if usage[i].Allowed {
			charge := usage[i].Charge
			charge.Tag = gates[i].Tag()
			charges = append(charges, charge)
		}
	}
	return charges
}

func (t *Transaction) settle(op *Op, result *Result) {
	if !t.Receipt.Settled {
		result.Charges, result.ReceiptExpires = t.Receipt.Charges, t.Receipt.Expires
		result.Usage = t.adjust(op, result.Charges)
	}
	*t.Receipt = Receipt{Expires: t.Receipt.Expires, Settled: true}
	if op.Kind == Void {
		*t.Receipt = Receipt{}
	}
}

// adjust brings each charge to its gate's amount. An excess is added now, even past the limit.
func (t *Transaction) adjust(op *Op, charges []Charge) []Usage {
	usage, byTag := op.roomForUsage(), ChargesByTag(charges)
	for i := range op.Gates {
		gate, counter := &op.Gates[i], t.Counters[i]
		charge, found := byTag[gate.Tag()]
		switch {
		case !found:
		case gate.Amount > charge.Amount && gate.GivesTurns():
			counter.book(&gate.Quota, t, charge.At, t.Now, gate.Amount-charge.Amount)
		case gate.Amount > charge.Amount:
			counter.advance(&gate.Quota, t.Now)
			counter.add(&gate.Quota, gate.Amount-charge.Amount, t.Generation)
		case gate.Amount < charge.Amount && counter.Generation == charge.Generation:
			if current := counter.asOf(&gate.Quota, t.Now); !current.Idle() {
				current.refund(&gate.Quota, charge, charge.Amount-gate.Amount)
				*counter = current
			}
		}
		current := counter.asOf(&gate.Quota, t.Now)
		usage[i] = Usage{Allowed: true, Used: current.load(&gate.Quota), Generation: counter.Generation}
	}
	return usage
}

// ChargesByTag indexes charges, so that finding each gate's charge takes no search.
func ChargesByTag(charges []Charge) map[int64]Charge {
	byTag := make(map[int64]Charge, len(charges))
	for _, charge := range charges {
		byTag[charge.Tag] = charge
	}
	return byTag
}

// LeaseSetState is what a gate's set of leases holds before an operation, not counting expired leases.
type LeaseSetState struct {
	// Held says whether the operation's own lease is among them.
	Held  bool
	Count int64
	// FirstExpiry is when the next lease runs out, unless it is renewed.
	FirstExpiry int64
}

// JudgeLease decides an operation on leases, as leases.lua does, and leaves the changes to the caller.
// After an Acquire or a Renew that is OK, the caller must put the lease in every gate whose usage is
// Allowed. After a Renew that is not OK, and after a Release, it must remove the lease from every gate.
func JudgeLease(op *Op, sets []LeaseSetState, now int64) Result {
	result := Result{Now: now, OK: true, Usage: make([]Usage, len(op.Gates))}
	anyHeld := false
	for i, set := range sets {
		gate := &op.Gates[i]
		allowed := set.Held || (op.Kind == Acquire && set.Count < gate.Capacity)
		result.Usage[i] = Usage{Allowed: allowed, Used: set.Count, ResetAt: now + gate.WindowMS}
		if !allowed && !gate.NeverFits() {
			result.Usage[i].WaitMS = max(0, set.FirstExpiry-now)
		}
		result.OK = result.OK && (allowed || gate.Shadow)
		anyHeld = anyHeld || set.Held
	}
	for i := range result.Usage {
		usage := &result.Usage[i]
		if result.OK && usage.Allowed && !sets[i].Held {
			usage.Used++
		}
		usage.Remaining = max(0, op.Gates[i].Capacity-usage.Used)
	}
	switch op.Kind {
	case Acquire:
		result.Duplicate = result.OK && anyHeld
	case Release:
		result.OK = anyHeld
	}
	return result
}
