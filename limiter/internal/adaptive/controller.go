package adaptive

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// These were tuned with the simulated service in controller_test.go.
const (
	// stepInterval is how often a factor can change.
	stepInterval = time.Second
	// fewestCalls must have been reported before they are judged, so that one slow call lowers nothing.
	fewestCalls = 5
	// After silence without enough reports, the factor gains silentRise at each step.
	silence    = 5 * time.Second
	silentRise = 0.1

	// Past its target, a service is sent mildestFall times what it can serve, so that its queue shrinks. Far
	// past it, it is sent as little as steepestFall times that.
	mildestFall, steepestFall = 0.85, 0.5
	// A service that is past its target, but by less than improving times as much as a step ago, is working
	// off its queue. The factor then stays.
	improving = 0.95
	// reportLag is how long a change takes to show in the reports, besides the latency of the calls.
	reportLag = 2 * time.Second

	// Each rise is greater than the last by riseGrowth, so the factor moves slowly near the capacity that it
	// has just found, and quickly if that has grown. It is never more than mostRise.
	riseGrowth, mostRise = 0.003, 0.07
	// Up to safeLoad times what the service served while it was overloaded, the factor may rise by steepestRise.
	safeLoad, steepestRise = 0.85, 0.3
)

// state is all that is remembered about one adaptive entry. Replicas send it to each other.
type state struct {
	Factor float64   `json:"factor"`
	Since  time.Time `json:"since,omitzero"`
	Cause  string    `json:"cause,omitempty"`

	// Heard is when reports were last judged. Slowness and Failing are how many times its targets the
	// service then stood at, and Earlier is the factor that was then in force.
	Heard    time.Time `json:"heard,omitzero"`
	Slowness float64   `json:"slowness,omitempty"`
	Failing  float64   `json:"failing,omitempty"`
	Earlier  float64   `json:"earlier,omitempty"`
	// Calm is the lowest recent Slowness, which is taken for that of a service without a queue.
	Calm float64 `json:"calm,omitempty"`
	// Jitter is by how much Slowness has lately varied for other reasons than a queue.
	Jitter float64 `json:"jitter,omitempty"`
	// Fell is when the latest fall began, and From is the share of the limits that was then being admitted.
	Fell time.Time `json:"fell,omitzero"`
	From float64   `json:"from,omitempty"`
	// Capacity is how many calls a second the service served when it was last overloaded.
	Capacity float64 `json:"capacity,omitempty"`
	// Rise is the share by which the factor last rose.
	Rise float64 `json:"rise,omitempty"`
}

// sample is what a service reported over some time.
type sample struct {
	calls, failed int64
	latency       time.Duration
	length        time.Duration
}

// summarise joins the reports of a service's processes. Percentiles cannot be added up, so it takes the
// latency that a quarter of the calls' reports reach. One odd process among many then changes nothing.
func summarise(reports []subjects.Load, length time.Duration) sample {
	s := sample{length: length}
	for _, report := range reports {
		s.calls, s.failed = s.calls+report.Calls, s.failed+report.Failed
	}
	slices.SortFunc(reports, func(a, b subjects.Load) int { return cmp.Compare(b.LatencyMS, a.LatencyMS) })
	var slower int64
	for _, report := range reports {
		if slower += report.Calls; 4*slower >= s.calls {
			s.latency = time.Duration(report.LatencyMS * float64(time.Millisecond))
			break
		}
	}
	return s
}

func (s sample) servedPerSecond() float64 { return float64(s.calls-s.failed) / s.length.Seconds() }

// step returns the state that follows from a sample. Used is the share of its usual limit that the busiest
// counter was admitted since the last step, or 0 if nothing was.
func (s state) step(entry *policy.Adaptive, reported sample, used float64, now time.Time) state {
	switch {
	case reported.calls >= fewestCalls:
		s.judge(entry, reported, used, now)
	case now.Sub(s.Heard) >= silence:
		s = state{Factor: s.Factor + silentRise, Since: s.Since, Cause: s.Cause, Heard: s.Heard}
	}
	s.Factor = min(max(s.Factor, entry.Floor), 1)
	if s.Factor == 1 {
		return state{Factor: 1, Heard: s.Heard, Slowness: s.Slowness, Calm: s.Calm}
	}
	if s.Since.IsZero() {
		s.Since = now.UTC()
	}
	return s
}

func (s *state) judge(entry *policy.Adaptive, reported sample, used float64, now time.Time) {
	before, failedShare := *s, float64(reported.failed)/float64(reported.calls)
	s.Heard, s.Earlier = now, s.Factor
	if entry.Latency > 0 {
		s.Slowness = float64(reported.latency) / float64(entry.Latency)
	}
	if entry.Errors > 0 {
		s.Failing = failedShare / entry.Errors
	}
	// Calm creeps up, so that a service that has become slower for good is not taken to have a queue.
	const creep = 0.01
	s.Calm = min(cmp.Or(s.Calm, s.Slowness)+creep, s.Slowness, 1-creep)

	// If latency grows by a quarter of a second each second, the service can serve three quarters of its calls.
	var growth float64
	if before.Slowness > 0 {
		growth = (s.Slowness - before.Slowness) * entry.Latency.Seconds() / reported.length.Seconds()
	}
	servable := 1 - min(max(growth, 0), 0.75)

	switch {
	case s.Failing > max(1, s.Slowness):
		s.fall(max(1-failedShare, steepestFall)*mildestFall, reported, used)
		s.Cause = fmt.Sprintf("%.3g%% of calls failed, above %.3g%%", failedShare*100, entry.Errors*100)
	case s.Slowness > 1 && s.Slowness < before.Slowness*improving:
	case s.Slowness > 1:
		s.fall(servable*min(max(1/math.Sqrt(s.Slowness), steepestFall), mildestFall), reported, used)
		s.Cause = fmt.Sprintf("latency %s is above %s", reported.latency.Round(time.Millisecond), policy.FormatDuration(entry.Latency))
	default:
		s.recover(&before, reported, used)
	}
}

// fall starts from what is being admitted, since a limit far above the traffic would take long to bite.
// Until a fall can show in the reports, they describe the load before it. They may then deepen that fall,
// but do not begin another.
func (s *state) fall(by float64, reported sample, used float64) {
	const longestLatencyAwaited = 5 * time.Second
	if used == 0 || s.Heard.Sub(s.Fell) > reportLag+min(reported.latency, longestLatencyAwaited) {
		s.Fell, s.From = s.Heard, min(s.Factor, cmp.Or(used, 1))
	}
	s.Factor = min(s.Factor, s.From*by)
	s.Capacity, s.Rise = reported.servedPerSecond(), 0
}

// recover raises the factor of a service that is within its targets. If a lowered limit is what holds the
// traffic back and a queue is forming, it has reached the service's capacity, and backs off a little before
// the target is passed again.
func (s *state) recover(before *state, reported sample, used float64) {
	const mostOfTheLimit, shortQueue, longQueue, trim = 0.7, 0.15, 0.3, 0.88
	s.trackJitter(before)
	// queue is how much of the room between a service without a queue and the target is taken up.
	queue := (s.Slowness - s.Calm - s.Jitter) / (1 - s.Calm)
	queueWasForming := (before.Slowness-s.Calm-s.Jitter)/(1-s.Calm) > shortQueue/2 && s.Slowness > before.Slowness
	switch {
	case s.Factor == 1:
	case used < s.Factor*mostOfTheLimit:
		s.Factor *= 1 + steepestRise/2
	case queue > longQueue && queueWasForming && s.Rise > 0:
		s.fall(trim, reported, used)
	case queue > shortQueue && s.Slowness > before.Slowness:
	default:
		s.Rise = min(s.Rise+riseGrowth, mostRise)
		// The calls in this sample were admitted under the earlier factor, or a lower one.
		safe := before.Earlier * safeLoad * s.Capacity / max(reported.servedPerSecond(), 1)
		s.Factor = max(s.Factor*(1+s.Rise), min(safe, s.Factor*(1+steepestRise)))
	}
}

// trackJitter learns from a latency that drops although the factor has been rising for a while. A queue would
// not do that. Without this, backing off would hold down a service that is well but uneven.
func (s *state) trackJitter(before *state) {
	const risesInARow, fading = 5, 0.99
	s.Jitter *= fading
	if s.Rise >= risesInARow*riseGrowth {
		s.Jitter = max(s.Jitter, before.Slowness-s.Slowness)
	}
}
