package cooldown

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// replicas is several engines and tables on one store, in simulated time. They exchange news as sharers do.
type replicas struct {
	t         *testing.T
	now, told time.Time
	engines   []*engine.Engine
	tables    []*Table
	random    *rand.Rand
}

func newReplicas(t *testing.T, count int, rule string, seed uint64) *replicas {
	p, err := policy.Parse([]byte("rules: [{name: r, per: [user], cooldown: {after: 20, for: 5m}, " + rule + "}]"))
	testenv.Must(t, err)
	r := &replicas{t: t, now: testenv.Epoch, random: rand.New(rand.NewPCG(seed, 1))}
	counters, now := memstore.New(10_000), func() time.Time { return r.now }
	for i := range count {
		r.tables = append(r.tables, newTable(fmt.Sprint("replica-", i), 80, 100))
		r.engines = append(r.engines, &engine.Engine{
			Policy: func() *policy.Policy { return p }, Overrides: new(overrides.Set), Store: counters, Local: counters,
			Now: now, StoreTime: now, Cooldowns: r.tables[i],
		})
	}
	return r
}

func (r *replicas) check(at time.Duration, tenant, user string) subjects.Decision {
	if r.now = testenv.Epoch.Add(at); r.now.Sub(r.told) >= newsInterval {
		r.exchangeNews()
	}
	request, err := check.Parse(fmt.Appendf(nil, `{"resource":"r","tenant":%q,"user":%q}`, tenant, user))
	testenv.Must(r.t, err)
	i := r.random.IntN(len(r.engines))
	task, err := r.engines[i].Plan(store.Check, request)
	testenv.Must(r.t, err)
	r.engines[i].Run(r.t.Context(), []*engine.Task{task})
	r.tables[i].Count(task, 0, r.now)
	return task.Decision(0)
}

func (r *replicas) exchangeNews() {
	r.told = r.now
	for _, from := range r.tables {
		news := from.TakeNews()
		for _, to := range r.tables {
			if to != from {
				to.Hear(news, r.now)
			}
		}
	}
}

var rules = []string{
	"limit: 30/minute", "limit: 30/minute, algorithm: token_bucket", "limit: 30/minute, algorithm: sliding_log",
	"limit: 30/minute, algorithm: fixed_window", "limit: 5/2s, algorithm: fixed_window", "limit: 20/second, block: 2s",
}

func TestWorkersThatHonourTheirWaitsAreNeverShutOut(t *testing.T) {
	t.Parallel()
	for seed, rule := range append(rules, "limit: 4/second, algorithm: token_bucket") {
		for name, pause := range map[string]func(*rand.Rand, time.Duration) time.Duration{
			"exactly": func(_ *rand.Rand, wait time.Duration) time.Duration { return wait },
			"in whole seconds": func(_ *rand.Rand, wait time.Duration) time.Duration {
				return (wait + time.Second - 1).Truncate(time.Second)
			},
			"with jitter": func(random *rand.Rand, wait time.Duration) time.Duration {
				return wait + time.Duration(random.Int64N(int64(3*time.Second)))
			},
		} {
			r := newReplicas(t, 1+2*(seed%2), rule, uint64(seed))
			due := make([]time.Duration, 100)
			for range 2000 {
				worker := slices.Index(due, slices.Min(due))
				d := r.check(due[worker], "", "ada")
				if d.RetryAfterMS > 200_000 {
					t.Fatalf("%s, waiting %s: shut out at %s", rule, name, due[worker])
				}
				due[worker] += time.Duration(1+r.random.IntN(40)) * time.Millisecond
				if !d.Allowed {
					due[worker] += pause(r.random, time.Duration(d.RetryAfterMS)*time.Millisecond)
				}
			}
		}
	}
}

func TestACallerThatIgnoresItsWaitsIsShutOut(t *testing.T) {
	t.Parallel()
	for seed, rule := range rules {
		for _, perSecond := range []time.Duration{40, 500} {
			r := newReplicas(t, 3, rule, uint64(seed))
			at := time.Duration(0)
			for ; r.check(at, "", "bot").RetryAfterMS < 200_000; at += time.Second / perSecond {
				if at > 3*time.Second {
					t.Fatalf("%s: %d calls a second went on for %s", rule, perSecond, at)
				}
			}
			r.exchangeNews()
			r.exchangeNews()
			for _, table := range r.tables {
				if got, want := table.List(r.engines[0].Policy(), "", r.now), r.tables[0].List(r.engines[0].Policy(), "", r.now); !slices.Equal(got.Cooldowns, want.Cooldowns) {
					t.Errorf("%s: one replica has %+v, and another %+v", rule, got, want)
				}
			}
		}
	}
}

func TestOnlyEarlyCallsWithinOneWindowAddUp(t *testing.T) {
	t.Parallel()
	r := newReplicas(t, 1, "limit: 1/minute, algorithm: fixed_window", 1)
	for at := time.Duration(0); at < 10*time.Minute; at += 3 * time.Second {
		if d := r.check(at, "", "slow"); d.Reason == subjects.Blocked {
			t.Fatalf("shut out at %s, with 18 early calls a minute", at)
		}
	}
}

func TestOneTenantCannotFillTheTable(t *testing.T) {
	t.Parallel()
	r := newReplicas(t, 1, "limit: 1/minute, algorithm: fixed_window", 1)
	for user := range 600 {
		r.check(0, "greedy", fmt.Sprint(user/2))
	}
	var last subjects.Decision
	for at := range 30 {
		last = r.check(time.Duration(at)*time.Second, "quiet", "bot")
	}
	table := r.tables[0]
	if last.Reason != subjects.Blocked || len(table.watches) > 100 || table.overflows == 0 {
		t.Errorf("got %+v, with %d watches and %d overflows", last, len(table.watches), table.overflows)
	}
	table.Sweep(testenv.Epoch.Add(25 * time.Hour))
	if left := len(table.watches) + len(table.records); left > 0 {
		t.Errorf("%d entries are left", left)
	}
}

func TestPagesHaveEachCooldownThatHoldsOnceAndInOrder(t *testing.T) {
	t.Parallel()
	r := newReplicas(t, 1, "limit: 1/minute, algorithm: fixed_window", 1)
	for at := range 30 {
		r.check(time.Duration(at)*time.Second, "t", "bot")
	}
	p, table := r.engines[0].Policy(), NewTable("")
	model := *r.tables[0].records[r.tables[0].sorted[0]]
	var want, got []string
	for _, i := range r.random.Perm(4 * pageSize) {
		record := model
		switch record.Counter = fmt.Sprint("r:", i); i % 4 {
		case 0:
			record.Until = r.now
		case 1:
			record.Until, record.Expires = r.now, r.now.Add(time.Second)
		default:
			want = append(want, record.Counter)
		}
		table.Hear(News{Records: []*Record{&record, &record}}, r.now)
	}
	table.Sweep(r.now.Add(time.Second))
	first := table.List(p, "", r.now)
	second := table.List(p, first.Next, r.now)
	for _, cooldown := range slices.Concat(first.Cooldowns, second.Cooldowns) {
		got = append(got, cooldown.Counter)
	}
	if slices.Sort(want); !slices.Equal(got, want) || second.Next != "" || len(table.sorted) != 3*pageSize {
		t.Errorf("listed %d of %d, with %q to follow, and %d are kept", len(got), len(want), second.Next, len(table.sorted))
	}
}

func TestAStoredRecordOpens(t *testing.T) {
	t.Parallel()
	const stored = `{"counter":"r:x","rule":"r","resource":"search","tenant":"acme","user":"bot","principal":"user:bot","step":2,` +
		`"since":"2030-01-01T00:00:00Z","until":"2030-01-01T01:00:00Z","expires":"2030-01-02T01:00:00Z","version":2,"follows":1,"replica":"a"}`
	var record Record
	testenv.Must(t, json.Unmarshal([]byte(stored), &record))
	if text, _ := json.Marshal(record); string(text) != stored {
		t.Errorf("got %s", text)
	}
}
