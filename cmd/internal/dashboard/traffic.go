package dashboard

import (
	"cmp"
	"math"
	"slices"
	"time"
)

const (
	// maxPoints is how many points a chart has.
	maxPoints = 150
	// rateWindow is the time over which the present rate is taken.
	rateWindow = 10 * time.Second
)

// traffic is a span of the history, as a page draws it.
type traffic struct {
	// Since is when the history began. Nothing is known of the time before.
	Since time.Time `json:"since,omitzero"`
	// Until is the time of the last point. The others are StepMS apart.
	Until  time.Time `json:"until,omitzero"`
	StepMS int64     `json:"step_ms"`
	// Services has those with decisions in the span, by name.
	Services []serviceTraffic `json:"services"`
	// Gaps has the limiters whose last decisions are missing from the span.
	Gaps []gap `json:"gaps,omitempty"`
}

type serviceTraffic struct {
	Name string `json:"name"`
	// Total counts the span's decisions.
	Total counts `json:"total"`
	// Rate is the decisions a second over the last rateWindow. Allowed and Refused hold a rate for each point.
	Rate    counts    `json:"rate"`
	Allowed []float64 `json:"allowed"`
	Refused []float64 `json:"refused"`
}

func (h *history) traffic(span time.Duration) traffic {
	h.mu.Lock()
	defer h.mu.Unlock()
	elapsed, step := h.latest.Sub(h.first), span/maxPoints
	t := traffic{Since: h.first, Until: h.latest, StepMS: step.Milliseconds(), Services: []serviceTraffic{}}
	t.Gaps = h.gapsSince(h.latest.Add(-span - idleInterval))
	// Points cover fixed slots, so that a chart slides along without changing its shape.
	points := int64((elapsed + step - 1) / step)
	start := time.Duration(max(points-maxPoints, 0)) * step
	for name, s := range h.services {
		// over gives the decisions in a time that starts with a slot, and their rate.
		over := func(from, length time.Duration) (total, rate counts) {
			total = s.sum(slotAt(from), slotAt(from+length))
			return total, total.times(1 / min(length, elapsed-from).Seconds())
		}
		service := serviceTraffic{Name: name}
		for from := start; from < elapsed; from += step {
			total, rate := over(from, step)
			service.Total = service.Total.plus(total)
			service.Allowed, service.Refused = append(service.Allowed, rounded(rate.Allowed)), append(service.Refused, rounded(rate.Refused))
		}
		_, service.Rate = over(max(elapsed-rateWindow, 0).Truncate(slotLength), rateWindow+slotLength)
		if service.Total != (counts{}) {
			t.Services = append(t.Services, service)
		}
	}
	slices.SortFunc(t.Services, func(a, b serviceTraffic) int { return cmp.Compare(a.Name, b.Name) })
	return t
}

// rounded keeps a reply short.
func rounded(rate float64) float64 { return math.Round(rate*100) / 100 }
