package meter

import (
	"context"
	"fmt"
	"reflect"
	"runtime"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
)

// switchedStore fails while it is down.
type switchedStore struct {
	store.Store
	down bool
}

func (s *switchedStore) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	if s.down {
		return store.Failed(ops, context.DeadlineExceeded)
	}
	return s.Store.Apply(ctx, at, ops)
}

// fixture is a meter that publishes nothing, so that its table can be looked at.
type fixture struct {
	*Meter
	t     testing.TB
	store *switchedStore
	clock *testenv.Clock
}

func newFixture(t testing.TB, policyText string, bounds tableBounds) fixture {
	p, err := policy.Parse([]byte(policyText))
	testenv.Must(t, err)
	f := fixture{t: t, store: &switchedStore{Store: memstore.New(2000)}, clock: new(testenv.Clock)}
	e := &engine.Engine{
		Policy: func() *policy.Policy { return p }, Overrides: new(overrides.Set), Store: f.store, Local: memstore.New(1000),
		Now: f.clock.Now, StoreTime: f.clock.Now,
	}
	f.Meter = newMeter(Config{Engine: e, NATS: new(nats.Conn)}, bounds)
	return f
}

func (f fixture) run(kind pipeline.Kind, format string, args ...any) *engine.Task {
	task, err := pipeline.PlanTask(f.Engine, kind, fmt.Appendf(nil, format, args...))
	testenv.Must(f.t, err)
	if task.NeedsStore() {
		f.Engine.Run(context.Background(), []*engine.Task{task})
	}
	f.Observe(&pipeline.Outcome{Task: task})
	return task
}

// expect takes the table, and compares the use and the degraded use under each "TENANT/PRINCIPAL/DETAIL/RULE".
func (f fixture) expect(want map[string][2]int64) {
	f.t.Helper()
	got := map[string][2]int64{}
	for _, r := range f.table.take() {
		name := r.Tenant + "/" + r.Principal + "/" + r.Detail + "/" + r.Rule
		got[name] = [2]int64{got[name][0] + r.Used, got[name][1] + r.Degraded}
	}
	if !reflect.DeepEqual(got, want) {
		f.t.Errorf("got %v, want %v", got, want)
	}
}

func TestOnlyWhatIsAdmittedUnderAMeterIsRecorded(t *testing.T) {
	f := newFixture(t, `
tiers: {system: {only: [plain]}}
bypass: [{name: health, match: {resource: health}}]
rules:
  - {name: calls, per: [tenant], limit: 20/hour, meter: true}
  - {name: trial, per: [token, ip, resource], limit: 1/hour, shadow: true, meter: true}
  - {name: plain, per: [tenant], limit: 100/hour}`, usualTableBounds)
	const call = `{"resource":"a b","tenant":"t","token":"secret","ip":"192.0.2.1","cost":%d%s}`
	f.run(pipeline.Check, call, 2, `,"id":"1"`)
	f.run(pipeline.Check, call, 2, `,"id":"1"`)
	f.run(pipeline.Check, call, 19, "")
	f.run(pipeline.Peek, call, 1, "")
	f.run(pipeline.Check, call, 1, `,"tier":"system"`)
	f.run(pipeline.Check, `{"resource":"health","tenant":"t"}`)
	f.run(pipeline.Charge, `{"resource":"x","tenant":"t","id":"2"}`)
	f.run(pipeline.Void, `{"resource":"x","tenant":"t","id":"2"}`)
	f.expect(map[string][2]int64{"t///calls": {2, 0}, "/token:2bb80d537b1da3e3/ip=37fcff24bf62035b resource=a%20b/trial": {2, 0}})
}

// The history knows a page only where it has a record, so a batch in doubt leaves one of nothing.
func TestAUseOfNothingHasARecord(t *testing.T) {
	f := newFixture(t, "rules: [{name: calls, per: [tenant], limit: 20/hour, meter: true}]", usualTableBounds)
	bill := metering.Bill{Key: metering.Key{Tenant: "t", Rule: "calls"}}
	f.table.addUse([]store.Use{{Bill: bill.Encode(), Counter: "calls:t", CheckedMS: testenv.Epoch.UnixMilli()}}, false)
	f.expect(map[string][2]int64{"t///calls": {0, 0}})
}

func TestUseWithoutTheStoreIsRecordedAsDegraded(t *testing.T) {
	f := newFixture(t, `
rules:
  - {name: open, per: [tenant], unit: tokens, limit: 100/hour, meter: true}
  - {name: local, per: [tenant], unit: tokens, limit: 100/hour, meter: true, on_store_failure: local}`, usualTableBounds)
	const call, settle = `{"resource":"x","tenant":"t","id":"%d","units":{"tokens":60}}`, `{"check":` + `{"resource":"x","tenant":"t","id":"%d","units":{"tokens":60}},"units":{"tokens":25}}`
	f.run(pipeline.Check, call, 1)
	f.store.down = true
	f.run(pipeline.Settle, settle, 1)
	f.expect(map[string][2]int64{"t///open": {25, -35}, "t///local": {25, -35}})

	f.run(pipeline.Check, call, 2)
	f.run(pipeline.Check, call, 2) // The local counter's receipt shows this to be a repeat.
	f.run(pipeline.Check, call, 3) // The local counter refuses this.
	f.store.down = false
	f.run(pipeline.Settle, settle, 2)
	f.run(pipeline.Settle, settle, 2)
	f.run(pipeline.Settle, settle, 3)
	f.expect(map[string][2]int64{"t///open": {25, 25}, "t///local": {25, 25}})
}

func TestASettlementThatIsSentAgainIsBilledOnce(t *testing.T) {
	const call = `{"resource":"x","tenant":"t","id":"1","units":{"tokens":60}}`
	const settle = `{"check":` + call + `,"units":{"tokens":25}}`
	for name, test := range map[string]struct {
		storeDown []bool
		degraded  int64
	}{
		"during an outage":           {[]bool{true, true, true}, -35},
		"before an outage and in it": {[]bool{false, true, true}, 0},
		"in an outage and after it":  {[]bool{true, false, false}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, "rules: [{name: ai, per: [tenant], unit: tokens, limit: 100/hour, meter: true}]", usualTableBounds)
			for range 2 { // The second time, the id has expired and names a new check.
				f.store.down = false
				f.run(pipeline.Check, call)
				for _, down := range test.storeDown {
					f.store.down = down
					f.run(pipeline.Settle, settle)
					f.confirm(t.Context())
					f.clock.Advance(25 * time.Minute)
				}
				f.expect(map[string][2]int64{"t///ai": {25, test.degraded}})
				f.clock.Advance(2 * time.Hour)
			}
		})
	}
}

func TestACheckAdmittedInAnOutageIsBilledOnceAndCanBeSettledAfterIt(t *testing.T) {
	const rules = "rules: [{name: ai, per: [tenant], unit: tokens, limit: 1000/hour, meter: true}]"
	const call = `{"resource":"x","tenant":"t","id":"%d","units":{"tokens":60}}`
	const settle = `{"check":` + call + `,"units":{"tokens":25}}`
	f := newFixture(t, rules, usualTableBounds)
	fromPeer := func(id int, billed bool) {
		task, err := pipeline.PlanTask(f.Engine, pipeline.Settle, fmt.Appendf(nil, settle, id))
		testenv.Must(t, err)
		f.Engine.RunLocally(t.Context(), []*engine.Task{task})
		f.SettledElsewhere(task, billed)
	}
	f.store.down = true
	for _, id := range []int{1, 1, 2, 3} {
		f.run(pipeline.Check, call, id)
	}
	f.expect(map[string][2]int64{"t///ai": {180, 180}})
	fromPeer(3, true)
	f.run(pipeline.Settle, settle, 3)
	f.expect(map[string][2]int64{})

	f.store.down = false
	for range 2 {
		f.run(pipeline.Settle, settle, 1)
		fromPeer(2, false)
		f.run(pipeline.Settle, settle, 4) // No such check was admitted.
		fromPeer(4, false)
	}
	f.expect(map[string][2]int64{"t///ai": {-70, -70}})
}

func TestARepeatAtAnotherReplicaIsBilledOnceWhereverAnOutageFalls(t *testing.T) {
	const rules = "rules: [{name: ai, per: [tenant], unit: tokens, limit: 1000/hour, meter: true}]"
	const call = `{"resource":"x","tenant":"t","id":"1","units":{"tokens":60}}`
	for downAt := range 16 { // A bit for each of two tries at the check, and two at its settlement.
		if downAt&3 == 3 { // No store has the check, so only the message that replicas pass on tells of a second settlement.
			continue
		}
		replicas := []fixture{newFixture(t, rules, usualTableBounds), newFixture(t, rules, usualTableBounds)}
		shared := replicas[0].store
		replicas[1].Engine.Store = shared
		for try := range 4 {
			shared.down = downAt&(1<<try) != 0
			if try < 2 {
				replicas[try].run(pipeline.Check, call)
			} else {
				replicas[try%2].run(pipeline.Settle, `{"check":`+call+`,"units":{"tokens":25}}`)
			}
		}
		shared.down = false
		var billed int64
		for _, f := range replicas {
			f.confirm(t.Context())
			for _, record := range f.table.take() {
				billed += record.Used
			}
		}
		left := replicas[0].run(pipeline.Peek, `{"resource":"x","tenant":"t","units":{"tokens":0}}`).Decision(0).Remaining
		if billed != 25 || left != 975 {
			t.Errorf("down at %04b: billed %d, and %d are left", downAt, billed, left)
		}
	}
}

func TestOfTwoReplicasThatAdmitACheckInAnOutageOnlyOneBillsIt(t *testing.T) {
	const rules, call = "rules: [{name: calls, per: [tenant], limit: 100/hour, meter: true}]", `{"resource":"x","tenant":"t","id":"1"}`
	first, second := newFixture(t, rules, usualTableBounds), newFixture(t, rules, usualTableBounds)
	second.Engine.Store, first.store.down = first.store, true
	first.run(pipeline.Check, call)
	second.run(pipeline.Check, call)
	first.store.down = false
	for range 2 {
		first.confirm(t.Context())
		second.confirm(t.Context())
	}
	first.expect(map[string][2]int64{"t///calls": {1, 1}})
	second.expect(map[string][2]int64{"t///calls": {0, 0}})

	second.run(pipeline.Check, call)
	first.confirm(t.Context())
	first.expect(map[string][2]int64{"t///calls": {-1, -1}})
	second.expect(map[string][2]int64{"t///calls": {1, 0}})
}

func TestAFullTableKeepsEveryTotalAndTheQuietTenantsDetail(t *testing.T) {
	bounds := tableBounds{sealAt: 10, mostForOne: 30, capacity: 40}
	f := newFixture(t, "rules: [{name: calls, per: [tenant, user], limit: 20/hour, meter: true}]", bounds)
	for i := range 500 {
		f.run(pipeline.Check, `{"resource":"x","tenant":"crowd","user":"%d"}`, i)
	}
	want := map[string][2]int64{"crowd/others//calls": {470, 0}}
	for i := range 30 {
		want[fmt.Sprintf("crowd/user:%d//calls", i)] = [2]int64{1, 0}
	}
	quiet := "quiet"
	for fair.Named(quiet) == fair.Named("crowd") {
		quiet += "!"
	}
	f.run(pipeline.Check, `{"resource":"x","tenant":%q,"user":"ada"}`, quiet)
	want[quiet+"/user:ada//calls"] = [2]int64{1, 0}
	f.expect(want)

	for i := range 500 {
		f.run(pipeline.Check, `{"resource":"x","tenant":"made-up-%d","user":"ada"}`, i)
	}
	records, total := f.table.take(), int64(0)
	for _, r := range records {
		total += r.Used
	}
	if total != 500 || len(records) > 2*bounds.capacity+1 {
		t.Errorf("%d records hold %d", len(records), total)
	}
}

func TestAReviewRecordsAPlanThatChangedAfterTheLastCheck(t *testing.T) {
	const rules = "tiers: {pro: {}}\nrules: [{name: calls, per: [tenant, user], algorithm: fixed_window, limit: 20/month, included: {pro: 7}, meter: true}]\n"
	f := newFixture(t, rules, usualTableBounds)
	f.run(pipeline.Check, `{"resource":"x","tenant":"t","user":"ada"}`)
	recorded := []metering.Record{*f.table.take()[0]}
	testenv.Must(t, f.reviewTerms(t.Context(), recorded))
	f.expect(map[string][2]int64{})

	upgraded, err := policy.Parse([]byte(rules + "tenants: {t: {tier: pro}}"))
	testenv.Must(t, err)
	f.Engine.Policy = func() *policy.Policy { return upgraded }
	testenv.Must(t, f.reviewTerms(t.Context(), recorded))
	if notes := f.table.take(); len(notes) != 1 || notes[0].Terms.IncludedAtEnd != 7 || notes[0].Key != recorded[0].Key {
		t.Errorf("got %+v", notes)
	}
	f.clock.Advance(31 * 24 * time.Hour)
	testenv.Must(t, f.reviewTerms(t.Context(), recorded))
	f.expect(map[string][2]int64{}) // A period that has ended keeps its terms.
}

const perKeyPolicy = "rules: [{name: calls, per: [principal], algorithm: fixed_window, limit: 1000M/month, meter: true}]"

// BenchmarkMemoryAtAMillionPrincipals measures the worst case, in which JetStream stores nothing.
func BenchmarkMemoryAtAMillionPrincipals(b *testing.B) {
	const principals = 1_000_000
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc) / 1e6
	}
	for b.Loop() {
		f, before := newFixture(b, perKeyPolicy, usualTableBounds), heap()
		for i := range principals {
			if i%1000 == 0 { // The store never forgets a metered quota, and its memory is not what is measured.
				f.store.Store = memstore.New(2000)
			}
			f.run(pipeline.Check, `{"resource":"x","api_key":"key-%d"}`, i)
			if f.table.length() == usualTableBounds.sealAt {
				f.outbox.sealIfDue()
			}
		}
		b.ReportMetric(heap()-before, "MB-held")
		if _, crowded := f.table.crowding(); crowded || f.outbox.size() == 0 {
			b.Fatalf("some principals were not recorded apart: %d bytes wait, and %d records", f.outbox.size(), f.table.length())
		}
	}
}

func BenchmarkObserve(b *testing.B) {
	f := newFixture(b, perKeyPolicy, usualTableBounds)
	outcome := &pipeline.Outcome{Task: f.run(pipeline.Check, `{"resource":"x","user":"ada"}`)}
	b.ReportAllocs()
	for b.Loop() {
		f.Observe(outcome)
	}
}
