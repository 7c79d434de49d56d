package redisstore

import "github.com/weir/weir/limiter/internal/store"

// Redis runs one script at a time for all replicas, so a slow script would make the others miss their
// time-outs. Work is therefore estimated before it is sent, in units of one ordinary gate, which takes
// Redis a few microseconds.
const (
	maxWorkPerScript = 2048
	// leaseWork is higher because each gate of a lease takes several commands.
	leaseWork = 4
	// logEntriesPerUnit is how many entries of a sliding log are copied in about the time of one gate.
	logEntriesPerUnit = 32
)

// opsForOneScript says how many operations, from the first, fit in one script. An operation is atomic,
// so the first is always counted in, whatever its size.
func opsForOneScript(ops []store.Op) int {
	var openLogs map[string]store.Quota
	work := 0
	for i := range ops {
		op := &ops[i]
		for j := range op.Gates {
			gate := &op.Gates[j]
			work++
			switch {
			case gate.Algorithm == store.Leases:
				work += leaseWork - 1
			case gate.Algorithm != store.SlidingLog || gate.Capacity < logEntriesPerUnit:
			case op.Kind != store.Check || openLogs[gate.Key] != gate.Quota:
				// Only Redis knows how long the log is, so it is taken to be full. Further checks under
				// the same quota do not copy it again.
				work += int(min(gate.Capacity, store.MaxLogEntries)) / logEntriesPerUnit
				if openLogs == nil {
					openLogs = map[string]store.Quota{}
				}
				openLogs[gate.Key] = gate.Quota
			}
		}
		if work > maxWorkPerScript && i > 0 {
			return i
		}
	}
	return len(ops)
}
