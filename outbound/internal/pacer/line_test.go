package pacer

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/webhookadmin"
)

const healthy, broken = 1, 2

var schedule = []time.Duration{5 * time.Second, time.Hour}

// timeline is a line with a clock.
type timeline struct {
	*line
	t   *testing.T
	now instant
	seq uint64
}

func newTimeline(t *testing.T) *timeline { return &timeline{line: newLine(), t: t, now: 1e12} }

func (l *timeline) pass(d time.Duration) { l.now = l.now.add(d) }

func (l *timeline) accept(url uint64, count int) {
	for range count {
		l.seq++
		l.add(entry{seq: l.seq, url: url, due: l.now, expires: never}, l.now)
	}
}

func (l *timeline) retryIn(url uint64, waits ...time.Duration) {
	for _, wait := range waits {
		l.seq++
		l.add(entry{seq: l.seq, url: url, due: l.now.add(wait), expires: never, retry: true}, l.now)
	}
}

func (l *timeline) fail(url uint64, times int) {
	for range times {
		l.learn(health{url: url, failed: true}, schedule, l.now)
	}
}

// expect spends every slot that can be, and names each: f for a first attempt, r a retry, p a probe.
func (l *timeline) expect(want string) {
	l.t.Helper()
	var got []string
	for next, ok, _ := l.next(l.now); ok; next, ok, _ = l.next(l.now) {
		kind := map[*entries]string{&l.first: "f", &l.later: "r", nil: "p"}[next.from]
		got = append(got, fmt.Sprint(kind, next.seq))
		l.spend(next)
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

func TestRetriesTakeHalfOfTheContendedSlots(t *testing.T) {
	l := newTimeline(t)
	l.retryIn(healthy, 0, 0, 0, 0, 0)
	l.accept(healthy, 3)
	l.expect("f6 r1 f7 r2 f8 r3 r4 r5")
}

func TestFailingURLIsProbedLessAndLessOftenAndResumesInOrder(t *testing.T) {
	l := newTimeline(t)
	l.accept(broken, 8)
	l.accept(healthy, 1)
	l.fail(broken, parkAfter)
	l.expect("f9")
	for i, rest := range []time.Duration{5, 10, 20, 40, 60, 60} {
		l.pass(rest*time.Second - time.Millisecond)
		l.expect("")
		l.pass(time.Millisecond)
		l.expect(fmt.Sprint("p", i+1))
		l.learn(health{url: broken, probe: true, failed: i < 5}, schedule, l.now)
	}
	l.accept(broken, 1)
	l.expect("f7 f8 f10")
}

func TestUntriedWebhooksAreTheProbesUntilManyHaveFailed(t *testing.T) {
	for failed, want := range map[int]string{parkAfter: "p1", maxProbed - 1: "p1", maxProbed: "p2"} {
		l := newTimeline(t)
		l.accept(broken, 1)
		l.retryIn(broken, make([]time.Duration, failed)...)
		l.fail(broken, parkAfter)
		l.expect("")
		l.pass(schedule[0])
		l.expect(want)
	}
}

func TestASuccessResetsTheCountOfFailures(t *testing.T) {
	l := newTimeline(t)
	l.fail(broken, parkAfter-1)
	l.learn(health{url: broken}, schedule, l.now)
	l.fail(broken, parkAfter-1)
	l.accept(broken, 2)
	l.expect("f1 f2")
}

func TestProbesOfManyURLsShareATenthOfTheContendedSlots(t *testing.T) {
	l := newTimeline(t)
	for url := range uint64(3) {
		l.pass(time.Millisecond)
		l.fail(broken+url, parkAfter)
		l.accept(broken+url, 1)
	}
	l.expect("")
	l.pass(time.Minute)
	l.accept(healthy, 11)
	l.expect("f4 f5 f6 f7 f8 f9 f10 f11 f12 p1 f13 f14 p2 p3")
}

func TestAnotherAttemptsSuccessDoesNotEndARetryAfter(t *testing.T) {
	l := newTimeline(t)
	l.learn(health{url: broken, failed: true, hold: 5 * time.Hour}, schedule, l.now)
	l.learn(health{url: broken}, schedule, l.now)
	l.accept(broken, 2)
	l.pass(maxHold - time.Millisecond)
	l.expect("")
	l.pass(time.Millisecond)
	l.expect("p1")
}

func TestParkedWebhooksAreGivenUpAfterADay(t *testing.T) {
	l := newTimeline(t)
	l.accept(broken, 3)
	l.pass(48 * time.Hour) // Waiting in a backlog does not count.
	l.fail(broken, parkAfter)
	l.expect("")
	l.pass(maxParked - time.Second)
	if l.expect("p1"); len(l.overdue) != 0 {
		t.Fatalf("overdue early: %v", l.overdue)
	}
	l.pass(time.Second)
	if l.expect(""); len(l.overdue) != 2 || l.parked != 0 {
		t.Fatalf("%d overdue and %d parked", len(l.overdue), l.parked)
	}
}

func TestFailingURLsAreBounded(t *testing.T) {
	l := newTimeline(t)
	for url := range uint64(3 * maxFailing) {
		l.fail(url, parkAfter)
		l.accept(url, 1)
		l.next(l.now)
	}
	if len(l.failing) != maxFailing || l.size() != 3*maxFailing {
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
	var flying []turn
	for step := 0; step < 600 || l.size() > 0; step++ {
		if step > 100_000 {
			t.Fatalf("seed %d: %d entries never leave", seed, l.size())
		}
		if l.pass(time.Duration(random.IntN(2000)) * time.Millisecond); step < 600 {
			l.seq++
			e := entry{seq: l.seq, url: random.Uint64N(3), due: l.now, expires: never, retry: random.IntN(3) == 0}
			if random.IntN(4) == 0 {
				e.expires = l.now + instant(random.IntN(60_000))
			}
			l.add(e, l.now)
		}
		if next, ok, _ := l.next(l.now); ok {
			if !next.retry && next.seq < lastFirst[next.url] {
				t.Fatalf("seed %d: %d went after %d", seed, next.seq, lastFirst[next.url])
			} else if !next.retry {
				lastFirst[next.url] = next.seq
			}
			l.spend(next)
			left[next.seq]++
			flying = append(flying, next)
		}
		for ; len(flying) > 0 && random.IntN(3) > 0; flying = flying[1:] {
			h := health{url: flying[0].url, probe: flying[0].probe(), failed: step < 600 && random.IntN(10) < 8}
			h.hold = time.Duration(random.IntN(20)/19) * 10 * time.Second
			l.learn(h, schedule, l.now)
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

func TestBacklogEventsAreBoundedAndNeedTheAlert(t *testing.T) {
	var levels []level
	for i := range maxBacklogEvents + 50 {
		levels = append(levels, level{Counts: webhookadmin.Counts{Pending: 1}, oldest: instant(5000 - i)})
	}
	got := backlogEvents(&policy.LastingAlert{For: time.Second}, levels, 10_000)
	if len(got) != maxBacklogEvents || got[0].Since.UnixMilli() != 5000-maxBacklogEvents-49 {
		t.Errorf("%d events, the first since %d", len(got), got[0].Since.UnixMilli())
	}
	if got := backlogEvents(nil, levels, 10_000); got != nil {
		t.Errorf("%d events without an alert", len(got))
	}
}
