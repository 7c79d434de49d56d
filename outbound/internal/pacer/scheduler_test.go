package pacer

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/outbound/internal/deliver"
)

const healthy, broken = 1, 2

var retryPauses = []time.Duration{5 * time.Second, time.Hour}

// timeline is a scheduler with a clock that the test moves.
type timeline struct {
	*scheduler
	t   *testing.T
	now unixMS
	seq uint64
}

func newTimeline(t *testing.T) *timeline {
	return &timeline{scheduler: newScheduler(), t: t, now: 1e12}
}

func (l *timeline) pass(d time.Duration) { l.now = l.now.add(d) }

func (l *timeline) accept(url uint64, count int) {
	for range count {
		l.seq++
		l.add(entry{seq: l.seq, urlHash: url, due: l.now, expires: never}, l.now)
	}
}

func (l *timeline) retryIn(url uint64, waits ...time.Duration) {
	for _, wait := range waits {
		l.seq++
		l.add(entry{seq: l.seq, urlHash: url, due: l.now.add(wait), expires: never, isRetry: true}, l.now)
	}
}

func outcome(url uint64, failed, wasProbe bool, retryAfter time.Duration) finishedAttempt {
	return finishedAttempt{Outcome: deliver.Outcome{URLFailed: failed, URLRetryAfter: retryAfter}, urlHash: url, wasProbe: wasProbe}
}

func (l *timeline) fail(url uint64, times int) {
	for range times {
		l.recordOutcome(outcome(url, true, false, 0), retryPauses, l.now)
	}
}

// expect takes every entry that may go now. It writes each as a letter and its sequence number:
// f for a first attempt, r for a retry and p for a probe. With high priority, the first two are h and H.
func (l *timeline) expect(want string) {
	l.t.Helper()
	var got []string
	for next, ok, _ := l.next(l.now); ok; next, ok, _ = l.next(l.now) {
		kind := map[*entryHeap]string{&l.untried: "f", &l.retries: "r", &l.highUntried: "h", &l.highRetries: "H", nil: "p"}[next.from]
		got = append(got, fmt.Sprint(kind, next.seq))
		l.takeForAttempt(next)
	}
	if strings.Join(got, " ") != want {
		l.t.Fatalf("slots went to %q, want %q", got, want)
	}
}

func TestRetriesGoByDueTime(t *testing.T) {
	l := newTimeline(t)
	l.retryIn(healthy, time.Hour, 5*time.Second, time.Minute)
	if _, ok, ready := l.next(l.now); ok || ready.since(l.now) != 5*time.Second {
		t.Fatalf("ready is %v in %v", ok, ready.since(l.now))
	}
	l.pass(time.Minute)
	l.expect("r2 r3")
	l.pass(59 * time.Minute)
	l.expect("r1")
}

func TestRetriesTakeHalfOfTheSlotsWhileOthersWait(t *testing.T) {
	l := newTimeline(t)
	l.retryIn(healthy, 0, 0, 0, 0, 0)
	l.accept(healthy, 3)
	l.expect("f6 r1 f7 r2 f8 r3 r4 r5")
}

func TestFailingURLIsProbedLessAndLessOftenAndResumesInOrder(t *testing.T) {
	l := newTimeline(t)
	l.accept(broken, 8)
	l.accept(healthy, 1)
	l.fail(broken, failuresToPark)
	l.expect("f9")
	for i, pause := range []time.Duration{5, 10, 20, 40, 60, 60} {
		l.pass(pause*time.Second - time.Millisecond)
		l.expect("")
		l.pass(time.Millisecond)
		l.expect(fmt.Sprint("p", i+1))
		l.recordOutcome(outcome(broken, i < 5, true, 0), retryPauses, l.now)
	}
	l.accept(broken, 1)
	l.expect("f7 f8 f10")
}

func TestUntriedWebhooksAreTheProbesUntilManyHaveFailed(t *testing.T) {
	for failed, want := range map[int]string{failuresToPark: "p1", probeWithRetriesAt - 1: "p1", probeWithRetriesAt: "p2"} {
		l := newTimeline(t)
		l.accept(broken, 1)
		l.retryIn(broken, make([]time.Duration, failed)...)
		l.fail(broken, failuresToPark)
		l.expect("")
		l.pass(retryPauses[0])
		l.expect(want)
	}
}

func TestASuccessResetsTheCountOfFailures(t *testing.T) {
	l := newTimeline(t)
	l.fail(broken, failuresToPark-1)
	l.recordOutcome(outcome(broken, false, false, 0), retryPauses, l.now)
	l.fail(broken, failuresToPark-1)
	l.accept(broken, 2)
	l.expect("f1 f2")
}

func TestProbesOfManyURLsShareATenthOfTheSlotsWhileOthersWait(t *testing.T) {
	l := newTimeline(t)
	for url := range uint64(3) {
		l.pass(time.Millisecond)
		l.fail(broken+url, failuresToPark)
		l.accept(broken+url, 1)
	}
	l.expect("")
	l.pass(time.Minute)
	l.accept(healthy, 11)
	l.expect("f4 f5 f6 f7 f8 f9 f10 f11 f12 p1 f13 f14 p2 p3")
}

func TestAnotherAttemptsSuccessDoesNotEndARetryAfter(t *testing.T) {
	l := newTimeline(t)
	l.recordOutcome(outcome(broken, true, false, 5*time.Hour), retryPauses, l.now)
	l.recordOutcome(outcome(broken, false, false, 0), retryPauses, l.now)
	l.accept(broken, 2)
	l.pass(maxRetryAfterParking - time.Millisecond)
	l.expect("")
	l.pass(time.Millisecond)
	l.expect("p1")
}

func TestParkedWebhooksAreGivenUpAfterADay(t *testing.T) {
	l := newTimeline(t)
	l.accept(broken, 3)
	l.pass(48 * time.Hour) // Waiting in a backlog does not count.
	l.fail(broken, failuresToPark)
	l.expect("")
	l.pass(maxParkedTime - time.Second)
	l.expect("p1")
	if len(l.overdue) != 0 {
		t.Fatalf("overdue early: %v", l.overdue)
	}
	l.pass(time.Second)
	l.expect("")
	if len(l.overdue) != 2 || l.parked != 0 {
		t.Fatalf("%d overdue and %d parked", len(l.overdue), l.parked)
	}
}

func TestFailingURLsAreBounded(t *testing.T) {
	l := newTimeline(t)
	for url := range uint64(3 * maxFailingURLs) {
		l.fail(url, failuresToPark)
		l.accept(url, 1)
		l.next(l.now)
	}
	if len(l.failing) != maxFailingURLs || l.size() != 3*maxFailingURLs {
		t.Fatalf("%d URLs and %d entries", len(l.failing), l.size())
	}
}

func TestWhateverHappensEveryEntryLeavesOnceAndFirstAttemptsKeepTheirOrder(t *testing.T) {
	for seed := range uint64(100) {
		playRandomTimeline(t, seed)
	}
}

func playRandomTimeline(t *testing.T, seed uint64) {
	random, l := rand.New(rand.NewPCG(seed, 3)), newTimeline(t)
	left, lastFirst := map[uint64]int{}, map[uint64]uint64{}
	var inFlight []choice
	for step := 0; step < 600 || l.size() > 0; step++ {
		if step > 100_000 {
			t.Fatalf("seed %d: %d entries never leave", seed, l.size())
		}
		if l.pass(time.Duration(random.IntN(2000)) * time.Millisecond); step < 600 {
			l.seq++
			e := entry{seq: l.seq, urlHash: random.Uint64N(3), due: l.now, expires: never, isRetry: random.IntN(3) == 0}
			if random.IntN(4) == 0 {
				e.expires = l.now + unixMS(random.IntN(60_000))
			}
			l.add(e, l.now)
		}
		if next, ok, _ := l.next(l.now); ok {
			if !next.isRetry && next.seq < lastFirst[next.urlHash] {
				t.Fatalf("seed %d: %d went after %d", seed, next.seq, lastFirst[next.urlHash])
			} else if !next.isRetry {
				lastFirst[next.urlHash] = next.seq
			}
			l.takeForAttempt(next)
			left[next.seq]++
			inFlight = append(inFlight, next)
		}
		for ; len(inFlight) > 0 && random.IntN(3) > 0; inFlight = inFlight[1:] {
			h := outcome(inFlight[0].urlHash, step < 600 && random.IntN(10) < 8, inFlight[0].isProbe(), 0)
			h.URLRetryAfter = time.Duration(random.IntN(20)/19) * 10 * time.Second
			l.recordOutcome(h, retryPauses, l.now)
		}
		for ; len(l.overdue) > 0; l.overdue = l.overdue[1:] {
			left[l.overdue[0].seq]++
		}
	}
	for seq := range l.seq {
		if left[seq+1] != 1 {
			t.Fatalf("seed %d: entry %d left %d times", seed, seq+1, left[seq+1])
		}
	}
}

func (l *timeline) acceptHigh(url uint64, count int) {
	for range count {
		l.seq++
		l.add(entry{seq: l.seq, urlHash: url, due: l.now, expires: never, isHigh: true}, l.now)
	}
}

func TestHighPriorityLeavesEveryFifthSlotToOrdinaryWebhooksAndRetries(t *testing.T) {
	l := newTimeline(t)
	l.accept(healthy, 2)
	l.retryIn(healthy, 0)
	l.acceptHigh(healthy, 10)
	l.expect("h4 h5 h6 h7 f1 h8 h9 h10 h11 r3 h12 h13 f2")
	l.acceptHigh(healthy, 6)
	l.expect("h14 h15 h16 h17 h18 h19")
}

func TestAHighPriorityRetryGoesFirstOnceItIsDue(t *testing.T) {
	l := newTimeline(t)
	l.add(entry{seq: 9, urlHash: healthy, due: l.now.add(time.Minute), expires: never, isRetry: true, isHigh: true}, l.now)
	if _, ok, ready := l.next(l.now); ok || ready.since(l.now) != time.Minute {
		t.Fatalf("ready is %v in %v", ok, ready.since(l.now))
	}
	l.accept(healthy, 1)
	l.pass(time.Minute)
	l.expect("H9 f1")
}

func TestHighPriorityIsParkedWithItsURLAndReturnsFirst(t *testing.T) {
	l := newTimeline(t)
	l.fail(broken, failuresToPark)
	l.accept(broken, 1)
	l.acceptHigh(broken, 1)
	l.expect("")
	l.recordOutcome(outcome(broken, false, false, 0), retryPauses, l.now)
	l.expect("h2 f1")
}
