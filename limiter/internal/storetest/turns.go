package storetest

import (
	"context"
	"crypto/rand"
	"fmt"
	random "math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

// queue takes turns from a store, at a time that the test moves on.
type queue struct {
	t      *testing.T
	under  store.Store
	prefix string
	now    int64
	calls  []*call
}

// call is an admitted check. Its amount is what it was last said to be.
type call struct {
	op           store.Op
	turn, amount int64
	settled      bool
}

func newQueue(t *testing.T, under store.Store) *queue {
	return &queue{t: t, under: under, prefix: rand.Text()[:8], now: testenv.Epoch.UnixMilli()}
}

func (q *queue) rule(name string, perSecond, waitMS int64) store.Gate {
	return store.Gate{Key: q.prefix + name, Quota: store.Quota{
		Algorithm: store.LeakyBucket, Limit: perSecond, Capacity: perSecond, WindowMS: 1000, MaxWaitMS: waitMS,
	}}
}

// ask sends a number of equal checks as one batch, and returns those that were given a turn.
func (q *queue) ask(count int, amount int64, gates ...store.Gate) (admitted []*call) {
	gates, ops := slices.Clone(gates), make([]store.Op, count)
	for i := range gates {
		gates[i].Amount = amount
	}
	for i := range ops {
		ops[i] = store.Op{Kind: store.Check, ID: rand.Text(), KeepMS: 3_600_000, Gates: gates}
	}
	for i, result := range q.under.Apply(context.Background(), time.UnixMilli(q.now), ops) {
		testenv.Must(q.t, result.Err)
		if result.OK {
			c := &call{op: ops[i], amount: amount}
			for _, usage := range result.Usage {
				c.turn = max(c.turn, q.now+usage.DelayMS)
			}
			admitted = append(admitted, c)
		}
	}
	q.calls = append(q.calls, admitted...)
	return admitted
}

func (q *queue) settle(c *call, amount int64) {
	op := store.Op{Kind: store.Settle, ID: c.op.ID, Gates: slices.Clone(c.op.Gates)}
	for i := range op.Gates {
		op.Gates[i].Amount = amount
	}
	testenv.Must(q.t, q.under.Apply(context.Background(), time.UnixMilli(q.now), []store.Op{op})[0].Err)
	c.amount, c.settled = amount, true
}

func (q *queue) requireDelays(calls []*call, want ...int64) {
	q.t.Helper()
	var got []int64
	for _, c := range calls {
		got = append(got, c.turn-q.now)
	}
	if !slices.Equal(got, want) {
		q.t.Fatalf("the delays are %v, want %v", got, want)
	}
}

// requireLimit counts as a receiver would, to which the network may bring a call 20 ms late.
func (q *queue) requireLimit(rule store.Gate) {
	q.t.Helper()
	calls := slices.DeleteFunc(slices.Clone(q.calls), func(c *call) bool {
		return !slices.ContainsFunc(c.op.Gates, func(g store.Gate) bool { return g.Key == rule.Key })
	})
	slices.SortFunc(calls, func(a, b *call) int { return int(a.turn - b.turn) })
	most, sum, oldest := rule.Limit, int64(0), 0
	if rule.Algorithm == store.TokenBucket {
		most += rule.Capacity
	}
	for _, c := range calls {
		for sum += c.amount; calls[oldest].turn+rule.WindowMS+20 <= c.turn; oldest++ {
			sum -= calls[oldest].amount
		}
		if sum > most {
			q.t.Fatalf("%d left in the window that ends at %d, under %+v", sum, c.turn, rule)
		}
	}
}

// GivesTurns holds a store to what a rule with a wait promises.
func GivesTurns(t *testing.T, under store.Store) {
	for name, test := range map[string]func(*queue){
		"in order until the wait is used up":      turnsInOrder,
		"a turn that is given up is given again":  turnsGivenUp,
		"a high estimate does not slow the rest":  turnsAfterRefunds,
		"one backlog leaves others their turns":   turnsBesideBacklog,
		"a long queue keeps the rate and is kept": turnsOfLongQueue,
	} {
		t.Run(name, func(t *testing.T) { test(newQueue(t, under)) })
	}
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("random arrivals, settlements and departures ", seed), func(t *testing.T) {
			turnsAtRandom(newQueue(t, under), random.New(random.NewPCG(seed, 0)))
		})
	}
}

func turnsInOrder(q *queue) {
	q.requireDelays(q.ask(9, 1, q.rule("even", 5, 1000)), 0, 205, 410, 615, 820)
	q.requireDelays(q.ask(3, 400, q.rule("units", 1000, 5000)), 0, 410, 1025)
	bursts := q.rule("bursts", 5, 1000)
	bursts.Algorithm, bursts.Capacity = store.TokenBucket, 3
	q.requireDelays(q.ask(5, 1, bursts), 0, 0, 0, 205, 410)
}

func turnsGivenUp(q *queue) {
	rule := q.rule("r", 5, 500_000)
	q.settle(q.ask(4, 1, rule)[1], 0)
	q.requireDelays(q.ask(2, 1, rule), 205, 820)
	many := q.ask(1200, 1, rule)
	for _, i := range random.New(random.NewPCG(1, 0)).Perm(len(many)) {
		q.settle(many[i], 0)
	}
	if delay := q.ask(1, 1, rule)[0].turn - q.now; delay > 2050 { // Merged bookings may cost a window.
		q.t.Errorf("with 5 left of 1,205, the delay is %d ms", delay)
	}
}

// turnsAfterRefunds has 8 workers reserve 400 and use 100, each call taking 50 ms.
func turnsAfterRefunds(q *queue) {
	rule := q.rule("r", 10_000, 60_000)
	working, start := q.ask(8, 400, rule), q.now
	for range 400 {
		slices.SortFunc(working, func(a, b *call) int { return int(a.turn - b.turn) })
		q.now = working[0].turn + 50
		q.settle(working[0], 100)
		working[0] = q.ask(1, 400, rule)[0]
	}
	if took := q.now - start; took > 6000 {
		q.t.Errorf("40,000 at 10,000 a second took %d ms", took)
	}
	q.requireLimit(rule)
}

func turnsBesideBacklog(q *queue) {
	all, greedy, other := q.rule("all", 80, 30_000), q.rule("greedy", 50, 30_000), q.rule("other", 50, 30_000)
	q.ask(1400, 1, greedy, all)
	calls := q.ask(60, 1, other, all)
	if len(calls) < 60 || calls[0].turn-q.now > 100 || calls[59].turn-q.now > 3000 {
		q.t.Fatalf("%d calls were given turns, from %d to %d ms", len(calls), calls[0].turn-q.now, calls[len(calls)-1].turn-q.now)
	}
	for _, rule := range []store.Gate{all, greedy, other} {
		q.requireLimit(rule)
	}
}

func turnsOfLongQueue(q *queue) {
	for _, perSecond := range []int64{80, 5000} {
		rule := q.rule(fmt.Sprint(perSecond), perSecond, 600_000)
		var calls []*call
		for range 6 {
			calls = append(calls, q.ask(500, 1, rule)...)
		}
		if !slices.IsSortedFunc(calls, func(a, b *call) int { return int(a.turn - b.turn) }) {
			q.t.Error("the turns are out of order")
		}
		if took := calls[2999].turn - q.now; took > 3000*1040/perSecond {
			q.t.Errorf("3,000 at %d a second take %d ms", perSecond, took)
		}
		q.requireLimit(rule)
	}
}

func turnsAtRandom(q *queue, r *random.Rand) {
	scale := []int64{1, 1, 100}[r.IntN(3)]
	rules := []store.Gate{q.rule("all", scale*(20+r.Int64N(300)), 20_000)}
	for i := range 3 {
		rules = append(rules, q.rule(fmt.Sprint(i), scale*(1+r.Int64N(100)), 100+r.Int64N(30_000)))
	}
	if r.IntN(3) == 0 {
		rules[1].Algorithm = store.TokenBucket
	}
	for range 120 {
		q.now += []int64{0, 1, r.Int64N(40), r.Int64N(400)}[r.IntN(4)]
		gates := [][]store.Gate{{rules[0]}, {rules[1+r.IntN(3)], rules[0]}, {rules[0], rules[1], rules[2]}}[r.IntN(3)]
		q.ask(1+r.IntN(12), 1+r.Int64N(scale), gates...)
		if c := q.calls[max(0, len(q.calls)-1-r.IntN(100)):]; len(c) > 0 && !c[0].settled {
			q.settle(c[0], r.Int64N(c[0].amount+1)*r.Int64N(2))
		}
	}
	if len(q.calls) < 100 {
		q.t.Errorf("only %d calls were given turns", len(q.calls))
	}
	for _, rule := range rules {
		q.requireLimit(rule)
	}
}
