package store

// Holding is what a gate's set of leases holds before an operation, once expired leases are gone.
type Holding struct {
	// Held says whether the operation's own lease is among them.
	Held  bool
	Count int64
	// FirstExpiry is when the next lease runs out, unless it is renewed.
	FirstExpiry int64
}

// JudgeLease decides an operation on leases, as leases.lua does. After an Acquire or a Renew that
// is OK, the lease belongs in every gate whose usage is Allowed. After a Renew that is not, and
// after a Release, it belongs in none.
func JudgeLease(op *Op, holdings []Holding, now int64) Result {
	result := Result{Now: now, OK: true, Usage: make([]Usage, len(op.Gates))}
	anyHeld := false
	for i, holding := range holdings {
		gate := &op.Gates[i]
		allowed := holding.Held || (op.Kind == Acquire && holding.Count < gate.Capacity)
		result.Usage[i] = Usage{Allowed: allowed, Used: holding.Count, Reset: now + gate.Window}
		if !allowed && !gate.NeverFits() {
			result.Usage[i].Wait = max(0, holding.FirstExpiry-now)
		}
		result.OK = result.OK && (allowed || gate.Shadow)
		anyHeld = anyHeld || holding.Held
	}
	for i := range result.Usage {
		usage := &result.Usage[i]
		if result.OK && usage.Allowed && !holdings[i].Held {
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
