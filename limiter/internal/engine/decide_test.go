package engine_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// failingStore fails with err while that is set.
type failingStore struct {
	store.Store
	err error
}

func (s *failingStore) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	if s.err != nil {
		return store.Failed(ops, s.err)
	}
	return s.Store.Apply(ctx, at, ops)
}

type fixture struct {
	*engine.Engine
	t     *testing.T
	store *failingStore
	clock *testenv.Clock
}

func newFixture(t *testing.T, rules string) fixture {
	p, err := policy.Parse([]byte(rules))
	testenv.Must(t, err)
	f := fixture{t: t, store: &failingStore{Store: memstore.New(100)}, clock: new(testenv.Clock)}
	f.Engine = &engine.Engine{
		Policy: func() *policy.Policy { return p }, Overrides: new(overrides.Set), Store: f.store, Local: memstore.New(100),
		Now: f.clock.Now, StoreTime: f.clock.Now, Backlogs: engine.NewBacklogs(),
	}
	return f
}

func (f fixture) parse(text string) *check.Request {
	request, err := check.Parse([]byte(text))
	testenv.Must(f.t, err)
	return request
}

func (f fixture) run(task *engine.Task, err error) *engine.Task {
	testenv.Must(f.t, err)
	if task.NeedsStore() {
		f.Run(f.t.Context(), []*engine.Task{task})
	}
	return task
}

func (f fixture) check(text string) *engine.Task { return f.run(f.Plan(store.Check, f.parse(text))) }

// admitted says how many of so many checks pass, and returns the last decision.
func (f fixture) admitted(times int, text string) (count int, last subjects.Decision) {
	for range times {
		if last = f.check(text).Decision(0); last.Allowed {
			count++
		}
	}
	return count, last
}

const ada = `{"resource":"x","user":"ada"}`

func TestEachFailureOfTheStoreIsMetAsTheRuleSays(t *testing.T) {
	for _, test := range []struct {
		onFailure string
		err       error
		admitted  int
		reason    subjects.Reason
	}{
		{"open", context.DeadlineExceeded, 5, ""},
		{"local", context.DeadlineExceeded, 2, subjects.Limited},
		{"closed", context.DeadlineExceeded, 0, subjects.StoreUnavailable},
		{"open", store.ErrDenied, 2, subjects.Limited},
		{"closed", store.ErrDenied, 0, subjects.StoreUnavailable},
		{"open", store.ErrBusy, 0, subjects.Overloaded},
		{"open", store.ErrFull, 0, subjects.Overloaded},
	} {
		f := newFixture(t, fmt.Sprintf("rules: [{name: a, per: [user], limit: 2/hour, on_store_failure: %s}]", test.onFailure))
		f.store.err = test.err
		count, last := f.admitted(5, ada)
		if count != test.admitted || last.Reason != test.reason || last.Degraded == (test.reason == subjects.Overloaded) {
			t.Errorf("%s on %q: admitted %d, and then %+v", test.onFailure, test.err, count, last)
		}
	}
}

func TestACheckIsChargedToEveryRuleOrToNone(t *testing.T) {
	f := newFixture(t, `rules: [{name: each, per: [user], limit: 2/hour}, {name: all, per: [], limit: 3/hour}]`)
	if count, last := f.admitted(9, ada); count != 2 || last.Rule != "each" {
		t.Errorf("admitted %d, and then %+v", count, last)
	}
	if count, last := f.admitted(9, `{"resource":"x","user":"bob"}`); count != 1 || last.Rule != "all" {
		t.Errorf("admitted %d, and then %+v", count, last)
	}
}

func TestACheckThatCanNeverFitStartsNoBlock(t *testing.T) {
	f := newFixture(t, `rules: [{name: a, per: [user], limit: 2/hour, block: 1h}]`)
	if d := f.check(`{"resource":"x","user":"ada","cost":3}`).Decision(0); d.Reason != subjects.OverCapacity || d.RetryAfterMS != 0 {
		t.Errorf("got %+v", d)
	}
	if count, _ := f.admitted(3, ada); count != 2 {
		t.Errorf("admitted %d", count)
	}
}

func TestAResetLeavesTheCountersThatAllCallersShare(t *testing.T) {
	f := newFixture(t, `rules: [{name: each, per: [user], limit: 2/hour}, {name: all, per: [], limit: 3/hour}]`)
	f.admitted(2, ada)
	rules, err := f.Reset(t.Context(), f.parse(ada), "", false)
	testenv.Must(t, err)
	if count, _ := f.admitted(2, ada); count != 1 || !slices.Equal(rules, []string{"each"}) {
		t.Errorf("reset %v, and then admitted %d", rules, count)
	}
}

func TestASettlementIsBilledOnceAtTheTimeOfItsCheck(t *testing.T) {
	f := newFixture(t, `rules: [{name: ai, per: [tenant], unit: tokens, algorithm: fixed_window, limit: 100/day, meter: true}]`)
	const reservation = `{"resource":"x","tenant":"t","id":"1","units":{"tokens":60}}`
	settlement, err := check.ParseSettlement([]byte(`{"check":` + reservation + `,"units":{"tokens":25}}`))
	testenv.Must(t, err)
	var uses []store.Use
	for range 2 {
		uses = f.check(reservation).AppendUse(uses)
		f.clock.Advance(time.Minute)
		uses = f.run(f.PlanSettle(store.Settle, settlement)).AppendUse(uses)
	}
	if len(uses) != 2 || uses[0].Amount != 60 || uses[1].Amount != -35 || uses[1].CheckedMS != testenv.Epoch.UnixMilli() {
		t.Fatalf("got %+v", uses)
	}
	if bill := metering.DecodeBill(uses[1].Bill); bill != (metering.Bill{Key: metering.Key{Tenant: "t", Rule: "ai", Unit: "tokens"}}) {
		t.Errorf("got %+v", bill)
	}
}

func TestASettlementMeetsOnlyTheCountersThatItCanChange(t *testing.T) {
	const rules = `rules:
  - {name: calls, per: user, limit: 10/hour, on_store_failure: open}
  - {name: billed, match: {resource: billed}, per: user, limit: 10/hour, meter: true, on_store_failure: open}
  - {name: local, match: {resource: local}, per: user, limit: 10/hour, on_store_failure: local}
  - {name: tokens, unless: {resource: free}, per: user, limit: 100/hour, unit: tokens}`
	for _, test := range []struct {
		resource, amounts string
		meets             []string
		callsUsed         int64
	}{
		{"x", `"units":{"tokens":7}`, []string{"tokens"}, 1},
		{"x", `"units":{"tokens":7},"cost":3`, []string{"calls", "tokens"}, 3},
		{"billed", `"units":{"tokens":7}`, []string{"billed", "tokens"}, 1},
		{"local", `"units":{"tokens":7}`, []string{"local", "tokens"}, 1},
		{"free", `"units":{"tokens":7}`, []string{"calls"}, 1}, // With no gate, its receipt would stay open.
	} {
		f := newFixture(t, rules)
		reserved := `{"resource":"` + test.resource + `","user":"ada","id":"1","units":{"tokens":20}}`
		settle := func(amounts string) *engine.Task {
			settlement, err := check.ParseSettlement([]byte(`{"check":` + reserved + `,` + amounts + `}`))
			testenv.Must(t, err)
			return f.run(f.PlanSettle(store.Settle, settlement))
		}
		f.check(reserved)
		var met []string
		for _, gate := range settle(test.amounts).Gates {
			met = append(met, gate.Rule.Name)
		}
		settle(`"cost":0`) // Only the first settlement counts.
		used := f.run(f.Plan(store.Peek, f.parse(ada))).Usage()[0].Used
		if !slices.Equal(met, test.meets) || used != test.callsUsed {
			t.Errorf("%s settled with %s met %v and left %d calls, want %v and %d", test.resource, test.amounts, met, used, test.meets, test.callsUsed)
		}
	}
}
