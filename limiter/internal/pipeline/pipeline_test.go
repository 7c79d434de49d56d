package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
)

// These tests run under synctest, whose clock moves only while every goroutine waits. The times that
// they measure are therefore exact, however busy the machine is.

// slowStore is a memory store that takes its time. The exceptions are a rule whose name starts with
// "fast", which is answered at once and can have a partition of its own, and a rule whose name starts
// with "dead", which fails at once. If there are several partitions, each check of several rules spans them.
type slowStore struct {
	*memstore.Store
	delay      time.Duration
	partitions int
	operations atomic.Int64
}

func inPartition(op *store.Op, prefix string) bool { return strings.HasPrefix(op.Gates[0].Key, prefix) }

func (s *slowStore) Partitions() int             { return s.partitions }
func (s *slowStore) IsDownFor(op *store.Op) bool { return inPartition(op, "dead") }

func (s *slowStore) PartitionOf(op *store.Op) int {
	switch {
	case s.partitions > 1 && len(op.Gates) > 1:
		return s.partitions
	case s.partitions > 1 && inPartition(op, "fast"):
		return 1
	}
	return 0
}

func (s *slowStore) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	s.operations.Add(int64(len(ops)))
	if slices.ContainsFunc(ops, func(op store.Op) bool { return !inPartition(&op, "fast") && !s.IsDownFor(&op) }) {
		time.Sleep(s.delay)
	}
	results := s.Store.Apply(ctx, at, ops)
	for i := range ops {
		if s.IsDownFor(&ops[i]) {
			results[i] = store.Result{Err: errors.New("the partition is down")}
		}
	}
	return results
}

type reply struct {
	text string
	took time.Duration
}

type fixture struct {
	*pipeline.Pipeline
	store   *slowStore
	sent    int
	pending sync.Map
}

type observerFunc func(*pipeline.Outcome)

func (f observerFunc) Observe(outcome *pipeline.Outcome) { f(outcome) }

const longestRoundTrip = 750 * time.Millisecond

func start(t *testing.T, rules string, partitions int, delay time.Duration, observers ...pipeline.Observer) *fixture {
	p, err := policy.Parse([]byte(rules))
	testenv.Must(t, err)
	f := &fixture{store: &slowStore{Store: memstore.New(1e6), delay: delay, partitions: partitions}}
	f.Pipeline = pipeline.Start(pipeline.Config{
		Engine: &engine.Engine{
			Policy: func() *policy.Policy { return p }, Overrides: new(overrides.Set),
			Store: f.store, Local: memstore.New(1000), Now: time.Now, StoreTime: time.Now,
		},
		Observers: observers, MaxReplyBytes: func() int64 { return 1 << 20 }, LongestRoundTrip: longestRoundTrip,
		Reply: func(to string, text []byte) {
			deliver, first := f.pending.LoadAndDelete(to)
			if !first {
				t.Errorf("a second reply: %s", text)
				return
			}
			deliver.(func(string))(string(text))
		},
	})
	t.Cleanup(f.Close)
	return f
}

func (f *fixture) submit(request pipeline.Request) <-chan reply {
	replies, sent := make(chan reply, 1), time.Now()
	f.sent++
	request.ReplyTo = fmt.Sprint(f.sent)
	f.pending.Store(request.ReplyTo, func(text string) { replies <- reply{text, time.Since(sent)} })
	f.Submit(request)
	return replies
}

func (f *fixture) send(kind pipeline.Kind, text string) <-chan reply {
	return f.submit(pipeline.Request{Kind: kind, Text: []byte(text)})
}

// flood sends batches of 500 checks by the greedy tenant.
func (f *fixture) flood(batches int) (replies []<-chan reply) {
	for range batches {
		replies = append(replies, f.send(pipeline.Batch, batchOf(500, func(int) string { return greedy })))
	}
	return replies
}

func batchOf(count int, check func(i int) string) string {
	checks := make([]string, count)
	for i := range checks {
		checks[i] = check(i)
	}
	return "[" + strings.Join(checks, ",") + "]"
}

func expect(t *testing.T, replies <-chan reply, piece string) reply {
	t.Helper()
	got := <-replies
	if !strings.Contains(got.text, piece) {
		t.Errorf("got %.200s, want %s", got.text, piece)
	}
	return got
}

const (
	allowed    = `"allowed":true`
	overloaded = `"reason":"overloaded"`
	wideLimit  = "rules: [{name: a, per: tenant, limit: 1000000/minute}]"
	greedy     = `{"resource":"r","tenant":"greedy"}`
)

// quietChecks has several tenants, because any one name may be hashed to the same owner as the
// greedy tenant's. The tests ask that all but one be spared.
var quietChecks = batchOf(4, func(i int) string { return fmt.Sprintf(`{"resource":"r","tenant":"quiet-%d"}`, i) })

func expectQuietTenantsServed(t *testing.T, replies <-chan reply) {
	t.Helper()
	if got := <-replies; strings.Count(got.text, allowed) < 3 {
		t.Errorf("the quiet tenants got %s", got.text)
	}
}

func TestACallerRunsItsOwnCheckOnlyIfNothingElseRunsAndTheStoreMustAnswerInTime(t *testing.T) {
	const delay = 100 * time.Millisecond
	patient := pipeline.Request{Kind: pipeline.Check, Text: []byte(greedy), Patience: time.Second}
	for name, c := range map[string]struct {
		request     pipeline.Request
		beside      *pipeline.Request
		submitTakes time.Duration
	}{
		"alone":               {request: patient, submitTakes: delay},
		"with little time":    {request: pipeline.Request{Kind: pipeline.Check, Text: patient.Text, Patience: longestRoundTrip}},
		"with several checks": {request: pipeline.Request{Kind: pipeline.Batch, Text: []byte(quietChecks), Patience: time.Second}},
		"beside a worker":     {request: patient, beside: &pipeline.Request{Kind: pipeline.Check, Text: patient.Text}},
		"beside a caller":     {request: patient, beside: &patient},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var charged atomic.Bool
				f := start(t, wideLimit, 1, delay, observerFunc(func(o *pipeline.Outcome) { charged.Store(o.Charged()) }))
				if synctest.Wait(); c.beside != nil {
					other := *c.beside
					other.Reply = func([]byte) {}
					go f.Submit(other)
					synctest.Wait()
				}
				began := time.Now()
				replies := f.submit(c.request)
				if took := time.Since(began); took != c.submitTakes {
					t.Errorf("Submit took %v, want %v", took, c.submitTakes)
				}
				if got := expect(t, replies, allowed); got.took != delay || !charged.Load() {
					t.Errorf("answered in %v; observed as charged: %v", got.took, charged.Load())
				}
			})
		})
	}
}

func TestClosingWaitsForACallerThatRunsItsOwnCheck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, wideLimit, 1, 100*time.Millisecond)
		synctest.Wait()
		var answered atomic.Bool
		go f.Submit(pipeline.Request{Kind: pipeline.Check, Text: []byte(greedy), Patience: time.Second, Reply: func([]byte) { answered.Store(true) }})
		synctest.Wait()
		if f.Close(); !answered.Load() {
			t.Error("it closed with a check unanswered")
		}
	})
}

func TestObserversAreToldEveryOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var told string
		f := start(t, "rules: [{name: a, per: [], limit: 10/hour, algorithm: fixed_window}]", 1, 0, observerFunc(func(o *pipeline.Outcome) {
			told = string(o.Text)
			if o.Decision != nil {
				told += fmt.Sprintf(" charged=%v duplicate=%v remembered=%v", o.Charged(), o.Decision.Duplicate, o.Remembered)
			}
			if o.Err != nil {
				told += " error"
				return
			}
			for _, c := range o.Task.Corrections() {
				told += fmt.Sprintf(" %s: %d to %d, now %d, charged %v ago", c.Gate.Rule.Name, c.Reserved, c.Real, c.Used, time.Since(c.ChargedAt))
			}
		}))
		const first, second = `{"resource":"r","id":1,"cost":4}`, `{"resource":"r","id":2,"cost":2}`
		const settlement, tooMuch = `{"check":` + first + `,"cost":7}`, `{"resource":"r","cost":5}`
		for _, step := range []struct {
			kind       pipeline.Kind
			text, want string
		}{
			{pipeline.Peek, first, " charged=false duplicate=false remembered=false"},
			{pipeline.Check, first, " charged=true duplicate=false remembered=false"},
			{pipeline.Check, first, " charged=false duplicate=true remembered=false"},
			{pipeline.Settle, settlement, " a: 4 to 7, now 7, charged 2ms ago"},
			{pipeline.Settle, settlement, ""},
			{pipeline.Charge, second, " charged=true duplicate=false remembered=false"},
			{pipeline.Check, tooMuch, " charged=false duplicate=false remembered=false"},
			{pipeline.Check, tooMuch, " charged=false duplicate=false remembered=false"},
			{pipeline.Check, tooMuch, " charged=false duplicate=false remembered=true"},
			{pipeline.Void, second, " a: 2 to 0, now 7, charged 4ms ago"},
			{pipeline.Check, tooMuch, " charged=false duplicate=false remembered=false"},
			{pipeline.Void, second, " error"},
			{pipeline.Check, `{"unknown":"r"}`, " error"},
			{pipeline.Batch, `{}`, " error"},
		} {
			<-f.send(step.kind, step.text)
			if told != step.text+step.want {
				t.Errorf("told %q\nwant %q", told, step.text+step.want)
			}
			time.Sleep(time.Millisecond)
		}
	})
}

func TestADeadPartitionDoesNotStopSheddingForTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, `
rules:
  - {name: slow, match: {resource: r}, per: tenant, limit: 1000000/minute}
  - {name: dead, match: {resource: dead}, per: tenant, limit: 1000000/minute}`, 1, 300*time.Millisecond)
		flood := f.flood(28)
		behindTheFlood := f.send(pipeline.Check, `{"resource":"dead","tenant":"greedy"}`)
		shed := 0
		for _, replies := range flood {
			got := <-replies
			shed += strings.Count(got.text, overloaded)
			if got.took >= time.Second || strings.Contains(got.text, "degraded") {
				t.Errorf("after %v: %.200s", got.took, got.text)
			}
		}
		if shed == 0 || shed == 14_000 {
			t.Errorf("%d checks were shed", shed)
		}
		expect(t, behindTheFlood, `{"allowed":true,"resource":"dead","degraded":true}`)
	})
}

func TestASlowPartitionDelaysOnlyItsOwnChecks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, `
rules:
  - {name: slow, match: {resource: r}, per: tenant, limit: 1000000/minute}
  - {name: fast, match: {resource: fast}, per: tenant, limit: 1000000/minute}`, 2, 100*time.Millisecond)
		const fast = `{"resource":"fast","tenant":"greedy"}`
		f.flood(6)
		both := f.send(pipeline.Batch, "["+fast+","+greedy+","+fast+"]")
		if got := expect(t, f.send(pipeline.Check, fast), allowed); got.took != 0 {
			t.Errorf("the check waited for %v", got.took)
		}
		if got := <-both; strings.Count(got.text, allowed) != 3 {
			t.Errorf("a batch for both partitions got %s", got.text)
		}
	})
}

func TestASlowPartitionDelaysNoCheckThatSpansOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, `
rules:
  - {name: slow, match: {resource: r}, per: tenant, limit: 1000000/minute}
  - {name: fast, per: tenant, limit: 1000000/minute}
  - {name: fast-too, match: {resource: fast}, per: tenant, limit: 1000000/minute}`, 3, 100*time.Millisecond)
		f.flood(6)
		if got := expect(t, f.send(pipeline.Check, `{"resource":"fast","tenant":"greedy"}`), allowed); got.took != 0 {
			t.Errorf("the check waited for %v", got.took)
		}
		flood := f.flood(27)
		expect(t, f.send(pipeline.Check, greedy), overloaded)
		expect(t, f.send(pipeline.Check, `{"resource":"r","tenant":"quiet"}`), allowed)
		for _, replies := range flood {
			<-replies
		}
		expect(t, f.send(pipeline.Check, greedy), allowed)
	})
}

func TestAFullQueueRefusesOnlyTheTenantThatFilledIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, wideLimit, 1, time.Millisecond)
		f.flood(4)
		synctest.Wait() // The workers are now in the store, and take no more until time passes.
		f.flood(33)
		if got := expect(t, f.send(pipeline.Check, greedy), overloaded); got.took != 0 {
			t.Errorf("the refusal took %v", got.took)
		}
		expectQuietTenantsServed(t, f.send(pipeline.Batch, quietChecks))
	})
}

func TestASlowQueueShedsFirstTheTenantThatFilledIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, wideLimit, 1, 100*time.Millisecond)
		flood := f.flood(30)
		expectQuietTenantsServed(t, f.send(pipeline.Batch, quietChecks))
		expect(t, flood[len(flood)-1], overloaded)
	})
}

func TestOverdueChecksAreShedOnlyForTheTenantThatSentMany(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, wideLimit, 1, 0)
		overdue := func(batch string) <-chan reply {
			return f.submit(pipeline.Request{Kind: pipeline.Batch, Text: []byte(batch), Overdue: true})
		}
		for range 2 {
			if got := <-overdue(batchOf(1000, func(int) string { return greedy })); strings.Count(got.text, allowed) < 90 || strings.Count(got.text, overloaded) < 900 {
				t.Errorf("%d of the flood were shed", strings.Count(got.text, overloaded))
			}
			expectQuietTenantsServed(t, overdue(quietChecks))
			time.Sleep(1500 * time.Millisecond)
		}
	})
}

func TestOneTenantCannotFillTheRefusalCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, "rules: [{name: a, per: tenant, limit: 1/hour}]", 1, 0)
		for batch := range 17 {
			<-f.send(pipeline.Batch, batchOf(1000, func(i int) string { return fmt.Sprintf(`{"resource":"r%d-%d","tenant":"greedy"}`, batch, i) }))
		}
		for range 3 { // One admission and two refusals.
			<-f.send(pipeline.Batch, quietChecks)
		}
		before := f.store.operations.Load()
		expect(t, f.send(pipeline.Batch, quietChecks), `"reason":"limited"`)
		if asked := f.store.operations.Load() - before; asked > 1 {
			t.Errorf("the store was asked about %d known refusals", asked)
		}
	})
}

func TestABatchThatMeetsTooManyRulesIsShedInPart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rules := "rules:\n"
		for i := range 128 {
			rules += fmt.Sprintf("  - {name: r%d, per: tenant, limit: 1000/minute}\n", i)
		}
		got := <-start(t, rules, 1, 0).flood(1)[0]
		if admitted, shed := strings.Count(got.text, allowed), strings.Count(got.text, overloaded); admitted != 256 || shed != 244 {
			t.Errorf("%d were admitted and %d shed", admitted, shed)
		}
	})
}

func TestCloseAnswersWhatWaitsAndShedsWhatComesLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := start(t, wideLimit, 1, 10*time.Millisecond)
		flood := f.flood(10)
		f.Close()
		for _, replies := range flood {
			if got := <-replies; strings.Count(got.text, allowed) != 500 {
				t.Errorf("got %.200s", got.text)
			}
		}
		expect(t, f.send(pipeline.Check, greedy), overloaded)
	})
}
