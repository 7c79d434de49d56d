package dashboard

import "time"

// A series has a slot for every slotLength of the last retention, and one for the time under way.
const (
	slotLength = 2 * time.Second
	retention  = time.Hour
	slotCount  = int64(retention/slotLength) + 1
)

// counts holds numbers of decisions. They are fractional because one poll's growth is spread over several slots.
type counts struct {
	Allowed  float64 `json:"allowed"`
	Refused  float64 `json:"refused"`
	Degraded float64 `json:"degraded"`
}

func (c counts) plus(d counts) counts {
	return counts{c.Allowed + d.Allowed, c.Refused + d.Refused, c.Degraded + d.Degraded}
}

func (c counts) times(factor float64) counts {
	return counts{c.Allowed * factor, c.Refused * factor, c.Degraded * factor}
}

// series is a ring of one service's decisions. Its times count from the start of the history.
type series struct {
	slots [slotCount]counts
	// active is the end of the latest time that had decisions.
	active time.Duration
}

func slotAt(t time.Duration) int64 { return int64(t / slotLength) }

// spread adds decisions evenly over a time, which must not end before an earlier one did.
func (s *series) spread(from, to time.Duration, c counts) {
	oldest := slotAt(to) - slotCount + 1
	for slot := max(slotAt(s.active)+1, oldest); slot <= slotAt(to); slot++ {
		s.slots[slot%slotCount] = counts{}
	}
	s.active = to
	for slot := max(slotAt(from), oldest); slot <= slotAt(to); slot++ {
		start := time.Duration(slot) * slotLength
		overlap := min(to, start+slotLength) - max(from, start)
		s.slots[slot%slotCount] = s.slots[slot%slotCount].plus(c.times(float64(overlap) / float64(to-from)))
	}
}

// sum adds up the slots from first to before end, none of which may be older than the ring.
func (s *series) sum(first, end int64) (total counts) {
	for slot := first; slot < min(end, slotAt(s.active)+1); slot++ {
		total = total.plus(s.slots[slot%slotCount])
	}
	return total
}
