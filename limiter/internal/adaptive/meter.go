package adaptive

import (
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/policy"
)

// meterSlots is how many counters a meter tells apart. Counters that share a slot are added up, so with
// many callers a fall starts from higher up than it could.
const meterSlots = 1024

var seed = maphash.MakeSeed()

// meter measures how much of its usual limit the busiest counter of an entry is admitted on this replica.
type meter struct {
	mu sync.Mutex
	// seconds holds, for each slot, how many seconds' worth of the usual limit were admitted.
	seconds [meterSlots]float64
	// leases is the greatest share of a concurrency limit that was seen held.
	leases float64
}

// add records an admission. Used is what the gate's counter then held.
func (m *meter) add(gate *policy.Gate, usualLimit, used int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if gate.Rule.Algorithm == policy.Concurrency {
		m.leases = max(m.leases, float64(used)/float64(usualLimit))
		return
	}
	m.seconds[maphash.String(seed, gate.Counter)%meterSlots] += float64(gate.Amount) / float64(usualLimit) * gate.Limit.Window.Seconds()
}

// use is the share of its usual limit that the busiest counter is using.
type use struct {
	// Rates is this replica's part, to which the others' are added. Leases is the whole, since a replica
	// sees how many leases all of them have granted.
	Rates  float64 `json:"rates,omitempty"`
	Leases float64 `json:"leases,omitempty"`
}

// take returns what was measured over the time that has elapsed, and starts again.
func (m *meter) take(elapsed time.Duration) use {
	m.mu.Lock()
	defer m.mu.Unlock()
	measured := use{Rates: slices.Max(m.seconds[:]) / elapsed.Seconds(), Leases: m.leases}
	m.seconds, m.leases = [meterSlots]float64{}, 0
	return measured
}
