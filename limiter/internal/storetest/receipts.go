package storetest

import (
	"fmt"

	"github.com/weir/weir/limiter/internal/store"
)

var refundable = counting[:4]

var receiptCases = map[string]func(*timeline){
	"an id is charged once, until it expires": func(l *timeline) {
		a, b := l.gate("a", store.FixedWindow, 1, 24*hour), l.gate("b", store.FixedWindow, 5, 24*hour)
		equal(l.t, "duplicate", l.expect(true, store.Check, "id", a, b).Duplicate, false)
		equal(l.t, "duplicate", l.expect(true, store.Check, "id", a, b).Duplicate, true)
		l.remains(4, b)
		l.at(2 * hour)
		l.expect(false, store.Check, "id", a, b)
	},
	"a refusal is not remembered": func(l *timeline) {
		g := l.gate("a", store.FixedWindow, 1, minute)
		l.admit(1, g)
		l.expect(false, store.Check, "id", g)
		l.at(minute)
		equal(l.t, "duplicate", l.expect(true, store.Check, "id", g).Duplicate, false)
	},
	"settling an id that was never admitted frees nothing": func(l *timeline) {
		g := l.gate("a", store.SlidingWindow, 2, minute)
		l.expect(false, store.Settle, "never", costing(0, g))
		l.admit(2, g)
		l.expect(false, store.Check, "refused", g)
		l.expect(false, store.Settle, "refused", costing(0, g))
		l.expect(false, store.Check, "", g)
	},
	"settling replaces the charge, once": func(l *timeline) {
		for _, algorithm := range refundable {
			id := fmt.Sprint(algorithm)
			g := l.gate(id, algorithm, 100, minute)
			l.admit(10, g)
			l.expect(true, store.Check, id, costing(40, g))
			l.expect(true, store.Settle, id, costing(15, g))
			l.expect(true, store.Settle, id, costing(0, g))
			l.remains(75, g)
		}
	},
	"an excess goes to the current window, past the limit": func(l *timeline) {
		g := l.gate("a", store.FixedWindow, 100, minute)
		l.expect(true, store.Check, "id", costing(10, g))
		l.at(minute)
		l.expect(true, store.Settle, "id", costing(150, g))
		equal(l.t, "used", l.refuse(minute, g).Usage[0].Used, 140)
	},
	"a refund finds nothing once its window has gone": func(l *timeline) {
		for _, algorithm := range refundable {
			id := fmt.Sprint(algorithm)
			g := l.gate(id, algorithm, 10, minute)
			l.at(0)
			l.expect(true, store.Check, id, costing(5, g))
			l.at(50 * second)
			l.admit(1, g)
			l.at(3 * minute)
			l.admit(10, g)
			l.expect(true, store.Settle, id, costing(0, g))
			l.remains(0, g)
		}
	},
	"a refund reaches a sliding window's previous count": func(l *timeline) {
		g := l.gate("a", store.SlidingWindow, 10, minute)
		l.expect(true, store.Check, "id", costing(10, g))
		l.at(90 * second)
		l.admit(5, g)
		l.expect(true, store.Settle, "id", costing(4, g))
		l.remains(3, g)
	},
	"a token bucket does not refund what it has refilled": func(l *timeline) {
		g := l.gate("a", store.TokenBucket, 10, 10*second)
		l.expect(true, store.Check, "id", costing(10, g))
		l.at(9 * second)
		l.admit(9, g)
		l.expect(true, store.Settle, "id", costing(0, g))
		l.remains(1, g)
	},
	"a refund after a reset creates nothing": func(l *timeline) {
		for _, algorithm := range refundable {
			id := fmt.Sprint(algorithm)
			g := l.gate(id, algorithm, 10, minute)
			l.expect(true, store.Check, id, costing(5, g))
			l.do(store.Reset, "", g)
			l.admit(10, g)
			l.expect(true, store.Settle, id, costing(0, g))
			l.remains(0, g)
		}
	},
	"settling never frees a leaky bucket's slot": func(l *timeline) {
		g := l.gate("a", store.LeakyBucket, 10, 10*second)
		l.expect(true, store.Check, "id", g)
		l.expect(true, store.Settle, "id", costing(0, g))
		equal(l.t, "the delay", l.admit(1, g).Usage[0].DelayMS, 1000)
	},
	"a void refunds and forgets the id": func(l *timeline) {
		a, b := l.gate("a", store.SlidingWindow, 3, minute), l.gate("b", store.SlidingLog, 3, minute)
		l.expect(true, store.Check, "id", a, b)
		l.expect(true, store.Void, "id", costing(0, a), costing(0, b))
		l.remains(3, a)
		l.remains(3, b)
		equal(l.t, "duplicate", l.expect(true, store.Check, "id", a, b).Duplicate, false)
	},
}

var leaseCases = map[string]func(*timeline){
	"a lease is taken in every gate or none": func(l *timeline) {
		narrow, wide := l.gate("narrow", store.Leases, 1, minute), l.gate("wide", store.Leases, 2, minute)
		l.expect(true, store.Acquire, "a", narrow, wide)
		l.expect(false, store.Acquire, "b", narrow, wide)
		l.expect(true, store.Acquire, "c", wide)
		l.expect(true, store.Release, "a", narrow, wide)
		l.expect(false, store.Release, "a", narrow, wide)
		l.expect(true, store.Acquire, "b", narrow, wide)
	},
	"acquiring a held lease renews it": func(l *timeline) {
		g := l.gate("a", store.Leases, 1, minute)
		l.expect(true, store.Acquire, "a", g)
		l.at(50 * second)
		equal(l.t, "duplicate", l.expect(true, store.Acquire, "a", g).Duplicate, true)
		l.at(100 * second)
		equal(l.t, "the wait", l.expect(false, store.Acquire, "b", g).Usage[0].WaitMS, 10_000)
	},
	"an abandoned lease expires while others are renewed": func(l *timeline) {
		g := l.gate("a", store.Leases, 3, minute)
		l.expect(true, store.Acquire, "crashed", g)
		l.expect(true, store.Acquire, "alive", g)
		for at := 10 * second; at < minute; at += 10 * second {
			l.at(at)
			l.expect(true, store.Renew, "alive", g)
			l.expect(true, store.Acquire, "brief", g)
			l.expect(false, store.Acquire, "late", g)
			l.expect(true, store.Release, "brief", g)
		}
		l.at(minute)
		l.expect(true, store.Acquire, "brief", g)
		l.expect(true, store.Acquire, "late", g)
		l.expect(false, store.Renew, "crashed", g)
	},
	"a reset drops leases": func(l *timeline) {
		g := l.gate("a", store.Leases, 1, minute)
		l.expect(true, store.Acquire, "a", g)
		l.do(store.Reset, "", l.gate("a", store.FixedWindow, 0, ms))
		l.expect(false, store.Renew, "a", g)
		l.expect(true, store.Acquire, "b", g)
	},
}
