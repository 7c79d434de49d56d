package redisstore

import (
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/weir/weir/limiter/internal/store"
)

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
