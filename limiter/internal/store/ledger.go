package store

// Ledger is the state that one operation on counters works on.
type Ledger struct {
	Now int64
	// Generation is given to the idle counters that the operation charges. It has 24 bits.
	Generation uint32
	// Counters holds the counter of each gate.
	Counters []*Counter
	// Receipt is that of the operation's ID, and nil if it has none.
	Receipt *Receipt
}

// GenerationMask keeps a generation within its 24 bits.
const GenerationMask = 1<<24 - 1

// Apply runs an operation, changing the counters and the receipt in place.
func (l *Ledger) Apply(op *Op) Result {
	result := Result{Now: l.Now, OK: true}
	known := l.Receipt != nil && l.Receipt.Expires > l.Now
	switch op.Kind {
	case Check, Peek, Strike:
		l.check(op, known, &result)
	case Settle, Void:
		if result.OK = known; known {
			l.settle(op, &result)
		}
	case Adjust:
		l.adjust(op.Gates, op.Charges)
	case Record:
		if result.Duplicate = known; !known {
			*l.Receipt = Receipt{Expires: l.Now + op.Keep, Charges: op.Charges}
		}
	case Reset:
		for _, counter := range l.Counters {
			*counter = Counter{}
		}
	}
	return result
}

func (l *Ledger) check(op *Op, duplicate bool, result *Result) {
	result.Usage, result.Duplicate = make([]Usage, len(op.Gates)), duplicate
	for i := range op.Gates {
		gate, usage := &op.Gates[i], &result.Usage[i]
		*usage = l.Counters[i].Judge(gate, l.Now)
		if duplicate {
			usage.Allowed, usage.Blocked, usage.Wait = true, false, 0
			if charge, found := chargeOf(gate, l.Receipt.Charges); found && gate.Algorithm == LeakyBucket {
				usage.Delay = max(0, charge.At-l.Now)
			}
		}
		result.OK = result.OK && (usage.Allowed || gate.Shadow)
	}
	if duplicate || op.Kind == Peek {
		return
	}
	admitted := result.OK && op.Kind == Check
	for i := range op.Gates {
		gate, usage := &op.Gates[i], &result.Usage[i]
		if !usage.Allowed {
			l.block(l.Counters[i], gate, usage)
		} else if admitted {
			l.charge(l.Counters[i], gate, usage)
		}
	}
	if admitted && l.Receipt != nil {
		*l.Receipt = Receipt{Expires: l.Now + op.Keep, Charges: Charges(op.Gates, result.Usage)}
	}
}

// Judge says how the counter would answer the gate now, without changing it.
func (c *Counter) Judge(gate *Gate, now int64) Usage {
	q := &gate.Quota
	present := c.advanced(q, now)
	load, level := present.load(q), gate.Capacity-gate.need()
	usage := Usage{Allowed: load <= level, Used: load, Remaining: max(0, gate.Capacity-load), Reset: present.resetAt(q)}
	if level < 0 {
		return usage
	}
	if !usage.Allowed {
		usage.Wait = present.At - now + present.timeToFit(q, level)
	} else if q.Algorithm == LeakyBucket {
		usage.Delay = usage.Reset - now
	}
	if gate.Block > 0 && c.BlockedUntil > now {
		usage.Allowed, usage.Blocked, usage.Remaining = false, true, 0
		usage.Wait = max(usage.Wait, c.BlockedUntil-now)
	}
	return usage
}

func (l *Ledger) block(counter *Counter, gate *Gate, usage *Usage) {
	if gate.Block == 0 || usage.Blocked || gate.NeverFits() {
		return
	}
	*counter = counter.advanced(&gate.Quota, l.Now)
	counter.BlockedUntil = l.Now + gate.Block
	usage.Wait, usage.Remaining = max(usage.Wait, gate.Block), 0
}

func (l *Ledger) charge(counter *Counter, gate *Gate, usage *Usage) {
	if gate.Amount == 0 {
		return
	}
	*counter = counter.advanced(&gate.Quota, l.Now)
	counter.add(&gate.Quota, gate.Amount, l.Generation)
	usage.Charge = Charge{Amount: gate.Amount, At: counter.At, Generation: counter.Generation}
	if gate.Algorithm == LeakyBucket {
		usage.Charge.At = usage.Reset
	}
	usage.Used, usage.Remaining = usage.Used+gate.Amount, usage.Remaining-gate.Amount
	usage.Reset = counter.resetAt(&gate.Quota)
}

// Charges lists what an admitted check took from each gate that admitted it.
func Charges(gates []Gate, usage []Usage) []Charge {
	charges := make([]Charge, 0, len(gates))
	for i := range gates {
		if charge := usage[i].Charge; usage[i].Allowed {
			charge.Tag = gates[i].Tag()
			charges = append(charges, charge)
		}
	}
	return charges
}

func (l *Ledger) settle(op *Op, result *Result) {
	if !l.Receipt.Settled {
		result.Charges = l.Receipt.Charges
		l.adjust(op.Gates, result.Charges)
	}
	*l.Receipt = Receipt{Expires: l.Receipt.Expires, Settled: true}
	if op.Kind == Void {
		*l.Receipt = Receipt{}
	}
}

func (l *Ledger) adjust(gates []Gate, charges []Charge) {
	for i := range gates {
		gate, counter := &gates[i], l.Counters[i]
		charge, found := chargeOf(gate, charges)
		switch {
		case !found:
		case gate.Amount > charge.Amount:
			*counter = counter.advanced(&gate.Quota, l.Now)
			counter.add(&gate.Quota, gate.Amount-charge.Amount, l.Generation)
		case gate.Amount < charge.Amount && counter.Generation == charge.Generation:
			if present := counter.advanced(&gate.Quota, l.Now); !present.Idle() {
				present.refund(&gate.Quota, charge, charge.Amount-gate.Amount)
				*counter = present
			}
		}
	}
}

func chargeOf(gate *Gate, charges []Charge) (Charge, bool) {
	tag := gate.Tag()
	for _, charge := range charges {
		if charge.Tag == tag {
			return charge, true
		}
	}
	return Charge{}, false
}
