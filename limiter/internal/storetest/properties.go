package storetest

import (
	"context"
	"crypto/rand"
	"fmt"
	"math/big"
	random "math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

// scenario draws operations on a few gates. A seed always gives the same ones.
type scenario struct {
	*random.Rand
	prefix string
	gates  []store.Gate
	now    time.Time
	// twoTiers makes callers with different limits share each counter.
	twoTiers bool
}

func pick[T any](s *scenario, choices ...T) T { return choices[s.IntN(len(choices))] }

func newScenario(seed uint64) *scenario {
	s := &scenario{Rand: random.New(random.NewPCG(seed, 0)), prefix: rand.Text()[:8], now: testenv.Epoch}
	for i := range 4 {
		limit := pick[int64](s, 1, 2, 3, 7, 10, 100, 999_999_999_989)
		s.gates = append(s.gates, store.Gate{Key: fmt.Sprint(s.prefix, i), Quota: store.Quota{
			Algorithm: pick(s, counting...), Limit: limit, Capacity: pick(s, limit, limit, limit/2+1),
			WindowMS: pick[int64](s, 1000, 7001, 60_000, 2_592_000_000), BlockMS: pick[int64](s, 0, 0, 0, 1500),
		}})
		if g := &s.gates[i]; g.Algorithm < store.TokenBucket {
			g.Capacity = limit
		}
	}
	return s
}

func (s *scenario) passTime() {
	window := pick(s, s.gates...).WindowMS
	s.now = s.now.Add(time.Duration(pick(s, 0, 0, 1, s.Int64N(50), s.Int64N(window/4), s.Int64N(window*5/4))) * ms)
}

func (s *scenario) someGates() (gates []store.Gate) {
	for _, i := range s.Perm(len(s.gates))[:1+s.IntN(3)] {
		g := s.gates[i]
		if s.twoTiers && s.IntN(4) == 0 && g.Limit < 1000 { // Callers of two tiers share the counter.
			// A bucket keeps its rate, because the rate decides when the memory store forgets it, and
			// Redis, whose TTLs follow the real clock, would not forget it at the same moment.
			g.Capacity *= 5
			if g.Algorithm < store.TokenBucket {
				g.Limit *= 5
			}
		}
		g.Amount = pick(s, 1, 1, 1, 0, 2, s.Int64N(g.Limit+2), s.Int64N(g.Limit/3+1))
		gates = append(gates, g)
	}
	return gates
}

func (s *scenario) anyOp() store.Op {
	op := store.Op{Gates: s.someGates(), KeepMS: pick[int64](s, 2000, 3_600_000)}
	op.Kind = pick(s, store.Check, store.Check, store.Check, store.Check, store.Check, store.Peek, store.Settle, store.Settle, store.Void)
	switch s.IntN(30) {
	case 0:
		op.Kind = store.Reset
		return op
	case 1, 2, 3, 4:
		op.Kind = pick(s, store.Acquire, store.Acquire, store.Renew, store.Release)
		for i := range op.Gates {
			g := &op.Gates[i]
			g.Key, g.Algorithm, g.Amount, g.BlockMS = g.Key+"-leases", store.Leases, 1, 0
		}
	}
	if op.Kind > store.Peek || s.IntN(2) == 0 {
		op.ID = fmt.Sprint(s.prefix, "-", s.IntN(6))
	}
	return op
}

func (s *scenario) batch(step, maxBatch int) []store.Op {
	ops := make([]store.Op, 1+s.IntN(maxBatch))
	for i := range ops {
		ops[i] = s.anyOp()
		if step%3 == 0 { // The Redis store has a faster way for a batch of nothing but checks.
			ops[i] = store.Op{Kind: store.Check, Gates: s.someGates()}
		}
		if step%6 == 0 && s.IntN(2) == 0 {
			ops[i].ID, ops[i].KeepMS = fmt.Sprint(s.prefix, "-", s.IntN(6)), 3_600_000
		}
	}
	return ops
}

// Agree feeds two stores the same timelines, of batches up to a size, and demands the same results.
func Agree(t *testing.T, reference, other store.Store, maxBatch int) {
	for seed := range uint64(60) {
		s := newScenario(seed)
		s.gates[0].Shadow, s.twoTiers = seed%3 == 0, seed%2 == 0
		for i := range s.gates {
			if g := &s.gates[i]; seed%4 < 2 && (g.Algorithm >= store.TokenBucket || i == 1) {
				g.Algorithm, g.MaxWaitMS = max(g.Algorithm, store.TokenBucket), pick(s, g.WindowMS/2, g.WindowMS*3)
			}
		}
		for step := range 60 {
			s.passTime()
			if g := &s.gates[s.IntN(len(s.gates))]; s.IntN(15) == 0 && g.Limit < 1000 {
				g.Limit, g.Capacity = g.Limit*2, g.Capacity*2
			}
			ops := s.batch(step, maxBatch)
			want, got := reference.Apply(context.Background(), s.now, ops), other.Apply(context.Background(), s.now, ops)
			for i := range ops {
				if a, b := visible(ops[i], want[i]), visible(ops[i], got[i]); a.Err != nil || !reflect.DeepEqual(a, b) {
					t.Fatalf("seed %d, step %d: %+v\nwant %+v\n got %+v", seed, step, ops[i], a, b)
				}
			}
		}
	}
}

// visible is the part of a result that a caller's answer is made from.
func visible(op store.Op, result store.Result) store.Result {
	result.Charges, result.ReceiptExpires = nil, 0
	if op.Kind != store.Check && op.Kind != store.Peek && op.Kind != store.Acquire {
		result.Usage = nil
	}
	for i := range result.Usage {
		result.Usage[i].Charge, result.Usage[i].Generation = store.Charge{}, 0
	}
	return result
}

// admission is an amount that a gate admitted, and when it was to go ahead.
type admission struct{ at, amount, goesAt int64 }

// NeverAdmitsTooMuch checks timelines against each algorithm's definition, worked out from the
// whole history in exact fractions, and checks that every wait is exact.
func NeverAdmitsTooMuch(t *testing.T, under store.Store) {
	for seed := range uint64(60) {
		s, history := newScenario(seed), map[string][]admission{}
		apply := func(kind store.Kind, at time.Time, gates []store.Gate) store.Result {
			result := under.Apply(context.Background(), at, []store.Op{{Kind: kind, Gates: gates}})[0]
			testenv.Must(t, result.Err)
			return result
		}
		for step := range 60 {
			s.passTime()
			gates, now := s.someGates(), s.now.UnixMilli()
			result := apply(store.Check, s.now, gates)
			for i, g := range gates {
				with := append(slices.Clip(history[g.Key]), admission{now, max(g.Amount, 1), now + result.Usage[i].DelayMS})
				if usage := result.Usage[i]; !usage.Blocked && usage.Allowed != within(g.Quota, with) {
					t.Fatalf("seed %d, step %d: %+v answered %+v after %v", seed, step, g, usage, history[g.Key])
				}
				if result.OK && g.Amount > 0 {
					history[g.Key] = with
					requireSpacing(t, g.Quota, with)
				}
			}
			wait := time.Duration(longestWait(result)) * ms
			if result.OK || slices.ContainsFunc(gates, func(g store.Gate) bool { return g.NeverFits() }) {
				continue
			}
			if apply(store.Peek, s.now.Add(wait-ms), gates).OK {
				t.Fatalf("seed %d, step %d: %+v passes before its wait of %v", seed, step, gates, wait)
			}
			if s.now = s.now.Add(wait); !apply(store.Peek, s.now, gates).OK {
				t.Fatalf("seed %d, step %d: %+v does not pass after its wait of %v", seed, step, gates, wait)
			}
		}
	}
}

// within says whether the quota allows the last admission, after those before it.
func within(q store.Quota, history []admission) bool {
	now, load := history[len(history)-1].at, new(big.Rat)
	for i, a := range history {
		weight := new(big.Rat)
		switch windowsAgo := now/q.WindowMS - a.at/q.WindowMS; {
		case q.Algorithm >= store.TokenBucket:
			if weight.SetInt64(1); i > 0 {
				refill := big.NewRat(a.at-history[i-1].at, q.WindowMS)
				if load.Sub(load, refill.Mul(refill, big.NewRat(q.Limit, 1))).Sign() < 0 {
					load.SetInt64(0)
				}
			}
		case q.Algorithm == store.SlidingLog && now-a.at < q.WindowMS, q.Algorithm != store.SlidingLog && windowsAgo == 0:
			weight.SetInt64(1)
		case q.Algorithm == store.SlidingWindow && windowsAgo == 1:
			weight.SetFrac64(q.WindowMS-now%q.WindowMS, q.WindowMS)
		}
		load.Add(load, weight.Mul(weight, big.NewRat(a.amount, 1)))
	}
	return load.Cmp(big.NewRat(q.Capacity, 1)) <= 0
}

// requireSpacing allows a millisecond, since delays are rounded up to one.
func requireSpacing(t *testing.T, q store.Quota, history []admission) {
	t.Helper()
	if q.Algorithm != store.LeakyBucket || len(history) < 2 {
		return
	}
	before, last := history[len(history)-2], history[len(history)-1]
	if gap := float64(before.amount) * float64(q.WindowMS) / float64(q.Limit); float64(last.goesAt-before.goesAt+1) < gap {
		t.Fatalf("%+v follows %+v by less than %v ms", last, before, gap)
	}
}
