// Package storetest is the suite that every store passes.
package storetest

import (
	"context"
	"crypto/rand"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

// timeline runs operations on keys of its own, at a time that the test moves.
type timeline struct {
	t      *testing.T
	store  store.Store
	prefix string
	now    time.Time
}

func newTimeline(t *testing.T, s store.Store) *timeline {
	return &timeline{t: t, store: s, prefix: rand.Text()[:8] + ":", now: testenv.Epoch}
}

// at sets the time, counted from an epoch at which every window starts.
func (l *timeline) at(elapsed time.Duration) { l.now = testenv.Epoch.Add(elapsed) }

func (l *timeline) gate(key string, algorithm store.Algorithm, limit int64, window time.Duration) store.Gate {
	return store.Gate{Key: l.prefix + key, Amount: 1, Quota: store.Quota{
		Algorithm: algorithm, Limit: limit, Capacity: limit, WindowMS: window.Milliseconds(),
	}}
}

func costing(amount int64, gate store.Gate) store.Gate {
	gate.Amount = amount
	return gate
}

func (l *timeline) do(kind store.Kind, id string, gates ...store.Gate) store.Result {
	l.t.Helper()
	op := store.Op{Kind: kind, Gates: gates}
	if id != "" {
		op.ID, op.KeepMS = l.prefix+id, (2 * time.Hour).Milliseconds()
	}
	result := l.store.Apply(context.Background(), l.now, []store.Op{op})[0]
	testenv.Must(l.t, result.Err)
	return result
}

func (l *timeline) expect(ok bool, kind store.Kind, id string, gates ...store.Gate) store.Result {
	l.t.Helper()
	result := l.do(kind, id, gates...)
	if result.OK != ok {
		l.t.Fatalf("at %v, operation %d: OK is %v, want %v (%+v)", l.now.Sub(testenv.Epoch), kind, result.OK, ok, result.Usage)
	}
	return result
}

func (l *timeline) admit(times int, gates ...store.Gate) (last store.Result) {
	l.t.Helper()
	for range times {
		last = l.expect(true, store.Check, "", gates...)
	}
	return last
}

// refuse expects a refusal whose longest wait is the one given.
func (l *timeline) refuse(wait time.Duration, gates ...store.Gate) store.Result {
	l.t.Helper()
	result := l.expect(false, store.Check, "", gates...)
	equal(l.t, "the wait", time.Duration(longestWait(result))*time.Millisecond, wait)
	return result
}

func longestWait(result store.Result) (wait int64) {
	for _, usage := range result.Usage {
		wait = max(wait, usage.WaitMS)
	}
	return wait
}

func (l *timeline) remains(want int64, gate store.Gate) {
	l.t.Helper()
	equal(l.t, "remaining", l.do(store.Peek, "", gate).Usage[0].Remaining, want)
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

// Run holds a store to the behaviour that the engine relies on.
func Run(t *testing.T, s store.Store) {
	for _, cases := range []map[string]func(*timeline){algorithmCases, gateCases, receiptCases, leaseCases} {
		for name, run := range cases {
			t.Run(name, func(t *testing.T) { run(newTimeline(t, s)) })
		}
	}
}
