package storetest

import (
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	ms     = time.Millisecond
	second = time.Second
	minute = time.Minute
	hour   = time.Hour
)

var counting = []store.Algorithm{store.FixedWindow, store.SlidingWindow, store.SlidingLog, store.TokenBucket, store.LeakyBucket}

var algorithmCases = map[string]func(*timeline){
	"a spent sliding window waits into the next": func(l *timeline) {
		g := l.gate("a", store.SlidingWindow, 10, minute)
		l.at(30 * second)
		l.admit(10, g)
		l.refuse(36*second, g)
		l.at(65 * second)
		l.refuse(second, g)
		l.at(66*second - ms)
		l.refuse(ms, g)
		l.at(66 * second)
		l.admit(1, g)
	},
	"a sliding window weighs the previous one, unrounded": func(l *timeline) {
		g := l.gate("a", store.SlidingWindow, 100, minute)
		l.admit(50, g)
		l.at(66 * second)
		l.admit(10, g)
		l.remains(45, g)
		l.admit(45, g)
		l.refuse(1200*ms, g)
		l.at(4 * minute)
		l.admit(100, g)
		l.expect(false, store.Check, "", g)
	},
	"one an hour does not reopen on the hour": func(l *timeline) {
		window, log := l.gate("w", store.SlidingWindow, 1, hour), l.gate("l", store.SlidingLog, 1, hour)
		l.at(hour - second)
		l.admit(1, window, log)
		l.at(hour + second)
		l.refuse(hour-second, window)
		l.refuse(hour-2*second, log)
		l.at(2*hour - second)
		l.admit(1, log)
	},
	"a fixed window waits until its end": func(l *timeline) {
		g := l.gate("a", store.FixedWindow, 1, 10*second)
		l.admit(1, g)
		l.at(7600 * ms)
		l.refuse(2400*ms, g)
		l.at(10 * second)
		l.admit(1, g)
	},
	"a token bucket loses no fraction of its refill": func(l *timeline) {
		g := l.gate("a", store.TokenBucket, 10, 30*second)
		for at := range time.Duration(14) {
			l.at(at * second)
			l.admit(1, g)
		}
		l.at(14 * second)
		l.refuse(second, g)
	},
	"a leaky bucket hands out even slots and bounds its queue": func(l *timeline) {
		g := l.gate("a", store.LeakyBucket, 100, minute)
		g.Capacity = 4
		for slot := range int64(4) {
			equal(l.t, "the delay", l.admit(1, g).Usage[0].DelayMS, 600*slot)
		}
		l.refuse(600*ms, g)
		l.at(700 * ms)
		equal(l.t, "the delay", l.admit(1, g).Usage[0].DelayMS, 1700)
	},
	"the largest amounts are exact": func(l *timeline) {
		const limit, month = 1_000_000_000_000 - 1, 720 * hour
		for _, algorithm := range []store.Algorithm{store.SlidingWindow, store.TokenBucket} {
			g := l.gate(string('a'+rune(algorithm)), algorithm, limit, month)
			start, _ := g.WindowAt(testenv.Epoch.UnixMilli())
			l.now = time.UnixMilli(start)
			l.admit(1, costing(limit, g))
			if l.now = l.now.Add(month / 3); algorithm == store.SlidingWindow {
				l.now = l.now.Add(month)
			}
			l.refuse(ms, costing(limit/3+1, g))
			l.admit(1, costing(limit/3, g))
			l.remains(0, g)
		}
	},
	"a fixed day follows daylight saving": func(l *timeline) {
		zone, err := time.LoadLocation("Europe/Bratislava")
		testenv.Must(l.t, err)
		g := l.gate("a", store.FixedWindow, 1, 24*hour)
		g.Calendar = calendar.Calendar{Zone: zone, Days: 1}
		l.now = time.Date(2027, time.March, 28, 0, 0, 0, 0, zone)
		l.admit(1, g)
		l.refuse(23*hour, g)
		l.now = time.Date(2027, time.October, 31, 0, 0, 0, 0, zone)
		l.admit(1, g)
		l.refuse(25*hour, g)
		l.now = l.now.Add(25*hour - ms)
		l.refuse(ms, g)
		l.now = l.now.Add(ms)
		l.admit(1, g)
	},
	"a long log stays bounded and admits no more than its limit": func(l *timeline) {
		g := l.gate("a", store.SlidingLog, 1300, 1024*second)
		for at := range time.Duration(1300) {
			l.at(at * 10 * ms)
			l.admit(1, g)
		}
		l.at(1024*second - ms)
		l.refuse(ms, g)
		l.at(1024*second + 10_220*ms)
		l.remains(1023, g)
		l.at(1024*second + 10_980*ms) // The rest of that second shares the entry of its last.
		l.remains(1023, g)
		l.at(1024*second + 10_990*ms)
		l.remains(1100, g)
	},
	"a changed limit keeps what was used": func(l *timeline) {
		for _, algorithm := range counting {
			key := string('a' + rune(algorithm))
			l.admit(5, l.gate(key, algorithm, 5, minute))
			l.remains(3, l.gate(key, algorithm, 8, minute))
			l.remains(95, l.gate(key, algorithm, 100, hour))
			l.remains(0, l.gate(key, algorithm, 2, minute))
		}
	},
	"a clock that jumps back frees nothing": func(l *timeline) {
		for _, algorithm := range counting {
			g := l.gate(string('a'+rune(algorithm)), algorithm, 2, minute)
			l.at(5 * minute)
			l.admit(2, g)
			l.at(4 * minute)
			l.expect(false, store.Check, "", g)
		}
	},
}

var gateCases = map[string]func(*timeline){
	"a refusal by one gate charges no other": func(l *timeline) {
		ada, bob := l.gate("ada", store.SlidingWindow, 5, minute), l.gate("bob", store.SlidingWindow, 5, minute)
		tenant := l.gate("tenant", store.SlidingWindow, 10, minute)
		l.admit(5, ada, tenant)
		for range 3 {
			l.expect(false, store.Check, "", ada, tenant)
		}
		l.admit(5, bob, tenant)
	},
	"what can never fit has no wait, charge or block": func(l *timeline) {
		for _, algorithm := range counting {
			g := l.gate(string('a'+rune(algorithm)), algorithm, 10, minute)
			g.BlockMS = 1000
			l.refuse(0, costing(11, g))
			l.admit(1, costing(10, g))
		}
	},
	"an amount of zero asks whether any is left": func(l *timeline) {
		g := l.gate("a", store.FixedWindow, 1, minute)
		l.admit(3, costing(0, g))
		l.admit(1, g)
		l.refuse(minute, costing(0, g))
	},
	"a block outlasts the window and is not extended": func(l *timeline) {
		g, other := l.gate("a", store.FixedWindow, 1, 10*second), l.gate("b", store.FixedWindow, 9, hour)
		g.BlockMS = 30_000
		l.admit(1, g, other)
		equal(l.t, "a peek's wait", l.do(store.Peek, "", g, other).Usage[0].WaitMS, 10_000)
		l.at(second)
		equal(l.t, "blocked", l.refuse(30*second, g, other).Usage[0].Blocked, false)
		l.at(20 * second)
		equal(l.t, "blocked", l.refuse(11*second, g, other).Usage[0].Blocked, true)
		l.at(31 * second)
		l.admit(1, g, other)
	},
	"a shadow gate counts as if enforced but refuses nothing": func(l *timeline) {
		shadow, enforced := l.gate("s", store.FixedWindow, 2, minute), l.gate("e", store.FixedWindow, 3, minute)
		shadow.Shadow = true
		last := l.admit(3, shadow, enforced)
		equal(l.t, "the shadow's verdict", last.Usage[0].Allowed, false)
		equal(l.t, "the shadow's count", last.Usage[0].Used, 2)
		l.remains(0, enforced)
	},
	"a reset forgets counts and blocks": func(l *timeline) {
		g := l.gate("a", store.SlidingLog, 1, minute)
		g.BlockMS = 90_000
		l.admit(1, g)
		l.refuse(90*second, g)
		l.do(store.Reset, "", g)
		l.admit(1, g)
	},
}
