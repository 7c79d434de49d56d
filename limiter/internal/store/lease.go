package store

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
