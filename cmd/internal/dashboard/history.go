package dashboard

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
)

const (
	// maxServices is how many services get a series of their own, at 43 KB each. The rest share otherService.
	maxServices  = 100
	otherService = "other"
	// maxSilent is how many replicas that have stopped answering are remembered, and silentMemory is for how long.
	maxSilent    = 100
	silentMemory = 5 * time.Minute
)

// replica is a limiter as it last answered.
type replica struct {
	// Its Services are kept apart, as tallies, since a page has no use for them.
	admin.LimiterStatus
	Heard time.Time `json:"heard"`
	// Silent says that it missed the latest poll.
	Silent bool `json:"silent,omitempty"`

	tallies map[string]admin.Tally
}

// history turns the replicas' running tallies into the deployment's traffic over time.
//
// Differences are taken for each replica, whose name changes when it restarts, so one that comes or
// goes moves no other count. A difference is spread over the time since that replica last answered,
// so a missed poll makes no spike.
type history struct {
	mu            sync.Mutex
	first, latest time.Time // the times of the first and the latest poll
	replicas      map[string]*replica
	services      map[string]*series
	gaps          map[string]gap // by replica
}

func newHistory() *history {
	return &history{replicas: map[string]*replica{}, services: map[string]*series{}, gaps: map[string]gap{}}
}

// record takes the answers to a poll. It returns the replicas by name, with the silent ones last.
func (h *history) record(at time.Time, statuses []admin.LimiterStatus) []replica {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.first.IsZero() {
		h.first, h.latest = at, at
	}
	previous, now := h.latest.Sub(h.first), at.Sub(h.first)
	maps.DeleteFunc(h.services, func(_ string, s *series) bool { return now-s.active > retention })
	for _, r := range h.replicas {
		r.Silent = true
	}
	for _, status := range statuses {
		if before := h.replicas[status.Replica]; before != nil {
			h.addGrowth(before.Heard.Sub(h.first), now, before.tallies, status.Services)
		} else if started := status.Started.Sub(h.first); started > max(previous-silentMemory, 0) {
			// A replica that started earlier may have been counted and forgotten, or have made its
			// decisions before the history began. It counts from its next answer.
			h.addGrowth(min(started, previous), now, nil, status.Services)
		}
		heard := &replica{LimiterStatus: status, Heard: at, tallies: status.Services}
		heard.Services, h.replicas[status.Replica] = nil, heard
		delete(h.gaps, status.Replica)
	}
	h.noteGaps(at)
	h.latest = at
	return h.listReplicas(len(statuses) + maxSilent)
}

// gap is a limiter that stopped answering. What it decided after its last answer is in no total.
type gap struct {
	Process string    `json:"process"`
	From    time.Time `json:"from"`
}

// noteGaps records the busy replicas that have gone, and keeps the latest maxSilent of the last retention.
func (h *history) noteGaps(at time.Time) {
	for name, r := range h.replicas {
		if r.Silent && len(r.tallies) > 0 {
			h.gaps[name] = gap{r.Process, r.Heard}
		}
	}
	oldest := at.Add(-retention)
	if all := h.gapsSince(oldest); len(all) > maxSilent {
		oldest = all[maxSilent].From
	}
	maps.DeleteFunc(h.gaps, func(_ string, g gap) bool { return !g.From.After(oldest) })
}

// gapsSince has the latest first.
func (h *history) gapsSince(then time.Time) []gap {
	all := slices.SortedFunc(maps.Values(h.gaps), func(a, b gap) int { return cmp.Or(b.From.Compare(a.From), cmp.Compare(a.Process, b.Process)) })
	return slices.DeleteFunc(all, func(g gap) bool { return g.From.Before(then) })
}

// addGrowth adds to each service's series what one replica's tallies grew by between two times.
func (h *history) addGrowth(from, to time.Duration, before, after map[string]admin.Tally) {
	for service, tally := range after {
		old := before[service]
		if tally == old || to <= from {
			continue
		}
		if h.services[service] == nil && len(h.services) >= maxServices {
			service = otherService
		}
		if h.services[service] == nil {
			h.services[service] = new(series)
		}
		h.services[service].spread(from, to, counts{
			Allowed: float64(tally.Allowed - old.Allowed), Refused: float64(tally.Refused - old.Refused), Degraded: float64(tally.Degraded - old.Degraded),
		})
	}
}

// listReplicas lists the replicas, and forgets those that have been silent for longest.
func (h *history) listReplicas(most int) []replica {
	var listed []replica
	for _, r := range slices.SortedFunc(maps.Values(h.replicas), func(a, b *replica) int {
		return cmp.Or(b.Heard.Compare(a.Heard), cmp.Compare(a.Replica, b.Replica))
	}) {
		if len(listed) < most && h.latest.Sub(r.Heard) <= silentMemory {
			listed = append(listed, *r)
		} else {
			delete(h.replicas, r.Replica)
		}
	}
	return listed
}
