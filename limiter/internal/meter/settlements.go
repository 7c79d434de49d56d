package meter

import (
	"hash/maphash"
	"sync"

	"github.com/weir/weir/internal/recent"
	"github.com/weir/weir/limiter/internal/engine"
)

// rememberedSettlements is how many of its latest settlements a replica knows again, at least.
const rememberedSettlements = 65_536

// settlements keeps a settlement that is sent again from being billed again. As a rule the store's receipt
// does that. Without the store, each repeat would be taken at its word, and would refund the same estimate.
type settlements struct {
	seed maphash.Seed

	mu   sync.Mutex
	seen *recent.Set[settlement]
}

type settlement struct {
	receipt uint64
	// interval numbers the time of the settlement in lifetimes of an id. An id that is used again much later
	// belongs to another check.
	interval int64
	degraded bool
}

func newSettlements() *settlements {
	return &settlements{seed: maphash.MakeSeed(), seen: recent.NewSet[settlement](rememberedSettlements)}
}

// isRepeat remembers a settlement that changes metered use, and says whether its check was already settled
// in a way that the store could not tell: either this settlement or the earlier one was decided without it.
func (s *settlements) isRepeat(task *engine.Task) bool {
	name, keepMS := task.Receipt()
	this := settlement{maphash.String(s.seed, name), task.DecidedAt().UnixMilli() / max(keepMS, 1), task.Degraded}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, interval := range []int64{this.interval, this.interval - 1} {
		if s.seen.Has(settlement{this.receipt, interval, true}) || (this.degraded && s.seen.Has(settlement{this.receipt, interval, false})) {
			return true
		}
	}
	s.seen.Add(this)
	return false
}
