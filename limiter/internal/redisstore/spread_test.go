package redisstore

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

func openSpread(t testing.TB, nodes []*testenv.Redis, partitions int) *Store {
	t.Helper()
	s, err := Open(Config{URL: nodes[0].URL, Mode: Cluster, Partitions: partitions, Placement: Spread, Timeout: testenv.Patience, Logger: zap.NewNop()})
	testenv.Must(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

// ofTenant makes all of an operation's keys one tenant's.
func ofTenant(tenant string, op store.Op) store.Op {
	op.ReceiptTenant, op.Gates = tenant, slices.Clone(op.Gates)
	for i := range op.Gates {
		op.Gates[i].Tenant = tenant
	}
	return op
}

// oneTenant is a store in which every key is one tenant's. Of three partitions, that tenant is in the one with the timetables.
type oneTenant struct{ *Store }

func (s oneTenant) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	ops = slices.Clone(ops)
	for i := range ops {
		ops[i] = ofTenant("initech", ops[i])
	}
	return s.Store.Apply(ctx, at, ops)
}

// checkIn returns a check that has a new counter in each of the partitions.
func checkIn(t *testing.T, s *Store, limit int64, partitions ...int) store.Op {
	var keys []string
	for try := 0; len(keys) < len(partitions); try++ {
		if key := fmt.Sprint(t.Name(), partitions, try); s.placement.ofKey(key, "") == partitions[len(keys)] {
			keys = append(keys, key)
		}
	}
	return checkOp(limit, keys...)
}

func TestPlacementsAreAStoredFormat(t *testing.T) {
	t.Parallel()
	gate := &store.Gate{Key: "calls:abc", Tenant: "acme"}
	for placed, want := range map[placement]string{
		{3, false}: "[{0} {1} {2}] 16 16", {3, true}: "[{3.9842} {3.29473} {3.2116}] 62 62",
	} {
		wide := placement{64, placed.spread}
		if got := fmt.Sprint(placed.hashTags(), wide.ofGate(gate), wide.ofReceipt(&store.Op{ID: "id", ReceiptTenant: "acme"})); got != want {
			t.Errorf("%+v gives %s", placed, got)
		}
	}
}

func TestSpreadGivesEveryMasterItsShareOfPartitions(t *testing.T) {
	t.Parallel()
	for _, partitions := range []int{1, 2, 3, 5, 6, 12, 35, maxPartitions} {
		tags := placement{partitions, true}.hashTags()
		for masters := 1; masters <= maxPartitions; masters++ {
			held := make([]int, masters)
			for _, tag := range tags {
				held[slotOf(strings.Trim(tag, "{}"))*masters/clusterSlots]++
			}
			if slices.Max(held)-slices.Min(held) > 1 {
				t.Errorf("%d partitions on %d masters: %v", partitions, masters, held)
			}
		}
	}
}

func TestSpread(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t)
	s := openSpread(t, nodes, 3)
	for i, p := range s.partitions {
		if keys := nodes[i].Client.Keys(t.Context(), "*").Val(); len(keys) == 0 || !strings.HasSuffix(keys[0], p.suffix) {
			t.Errorf("master %d holds %q, and should hold the probe of partition %s", i, keys, p.suffix)
		}
	}
	storetest.Run(t, s)
	t.Run("never admits too much", func(t *testing.T) { storetest.NeverAdmitsTooMuch(t, s) })
	t.Run("racing callers with ids", func(t *testing.T) { raceToTheLimit(t, s, false) })
	t.Run("one tenant's counters agree with the memory store", func(t *testing.T) { storetest.Agree(t, memstore.New(1e6), oneTenant{s}, 8) })

	t.Run("replicas that race without ids keep only the charges of admitted checks", func(t *testing.T) {
		const users, userLimit, totalLimit = 20, 10, 150
		var admitted [users]atomic.Int64
		var callers sync.WaitGroup
		replicas, total := []*Store{s, openSpread(t, nodes, 3)}, checkOp(totalLimit, t.Name())
		for caller := range 8 {
			callers.Go(func() {
				for i := range 4 * users {
					op := checkOp(userLimit, fmt.Sprint(t.Name(), i%users))
					op.Gates = append(op.Gates, total.Gates...)
					if replicas[caller%2].Apply(t.Context(), testenv.Epoch, []store.Op{op})[0].OK {
						admitted[i%users].Add(1)
					}
				}
			})
		}
		callers.Wait()
		var sum int64
		for user := range users {
			count := admitted[user].Load()
			if used := usedOf(t, s, checkOp(userLimit, fmt.Sprint(t.Name(), user)))[0]; count > userLimit || used != count {
				t.Errorf("user %d was admitted %d times, and charged %d", user, count, used)
			}
			sum += count
		}
		if used := usedOf(t, s, total)[0]; sum == 0 || sum > totalLimit || used != sum {
			t.Errorf("%d were admitted, and %d charged", sum, used)
		}
	})
}

func usedOf(t *testing.T, s *Store, op store.Op) (used []int64) {
	op.Kind = store.Peek
	for _, usage := range one(t, s, testenv.Epoch, op).Usage {
		used = append(used, usage.Used)
	}
	return used
}

// scriptsRun returns how many scripts each master ran to its end during a call.
func scriptsRun(t *testing.T, nodes []*testenv.Redis, call func()) (counts []int) {
	for _, node := range nodes {
		testenv.Must(t, node.Client.ConfigResetStat(t.Context()).Err())
	}
	call()
	for _, node := range nodes {
		var calls int
		stats := node.Client.InfoMap(t.Context(), "commandstats").Val()["Commandstats"]
		if entry, ranAny := stats["cmdstat_evalsha"]; ranAny {
			_, err := fmt.Sscanf(entry, "calls=%d", &calls)
			testenv.Must(t, err)
		}
		counts = append(counts, calls)
	}
	return counts
}

// Each of the three partitions has a master of its own here. A step goes to all its masters at once, so
// the most scripts that any of them runs is the number of round trips.
func TestRoundTrips(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t)
	s := openSpread(t, nodes, 3)
	s.stopProbing()
	expect := func(t *testing.T, op store.Op, ok bool, scripts ...int) (result store.Result) {
		t.Helper()
		got := scriptsRun(t, nodes, func() { result = one(t, s, testenv.Epoch, op) })
		if result.OK != ok || !slices.Equal(got, scripts) {
			t.Errorf("OK is %v after %v scripts, want %v after %v", result.OK, got, ok, scripts)
		}
		return result
	}
	for name, test := range map[string]struct {
		change  func(*store.Gate)
		scripts []int
	}{
		"windows":        {func(*store.Gate) {}, []int{1, 1, 1}},
		"a block":        {func(g *store.Gate) { g.BlockMS = 1000 }, []int{2, 2, 2}},
		"a log":          {func(g *store.Gate) { g.Algorithm = store.SlidingLog }, []int{2, 2, 2}},
		"a token bucket": {func(g *store.Gate) { g.Algorithm = store.TokenBucket }, []int{2, 2, 2}},
		"a leaky bucket": {func(g *store.Gate) { g.Algorithm = store.LeakyBucket }, []int{2, 2, 2}},
		"a shadow log that starts a block": {func(g *store.Gate) {
			g.Algorithm, g.Shadow, g.BlockMS, g.Capacity = store.SlidingLog, true, 1000, 1
		}, []int{2, 2, 2}},
	} {
		t.Run("admitted with "+name, func(t *testing.T) {
			s.full = newFullCounters()
			op := checkIn(t, s, 10, 0, 1, 2)
			test.change(&op.Gates[0])
			expect(t, op, true, test.scripts...)
			expect(t, op, true, test.scripts...)
			if blocked := expect(t, op, true, test.scripts...).Usage[0].Blocked; blocked != op.Gates[0].Shadow {
				t.Errorf("blocked is %v", blocked)
			}
		})
	}
	t.Run("a flood charges the other counters only once", func(t *testing.T) {
		op := checkIn(t, s, 10, 0, 1)
		op.Gates[0].Capacity = 1
		expect(t, op, true, 1, 1, 0)
		expect(t, op, false, 1, 1, 0)
		s.full = newFullCounters() // This is now a replica that has not seen the counter fill.
		if usage := expect(t, op, false, 1, 2, 0).Usage[1]; usage.Used != 1 || usage.Remaining != 9 {
			t.Errorf("the counter that had room is reported as %+v", usage)
		}
		expect(t, op, false, 1, 1, 0)
		if used := usedOf(t, s, op); !slices.Equal(used, []int64{1, 1}) {
			t.Errorf("the counters hold %v", used)
		}
	})
	t.Run("a tenant's operations are one script each", func(t *testing.T) {
		for i := range 6 {
			op := ofTenant(fmt.Sprint("tenant", i), checkIn(t, s, 100, 0, 1, 2))
			op.ID, op.KeepMS = fmt.Sprint("id", i), 60_000
			scripts := make([]int, len(nodes))
			scripts[s.placement.ofKey("", op.ReceiptTenant)] = 1
			expect(t, op, true, scripts...)
			if !expect(t, op, true, scripts...).Duplicate {
				t.Error("the repeat is no duplicate")
			}
			op.Kind = store.Settle
			expect(t, op, true, scripts...)
			if op.Kind = store.Acquire; s.PartitionOf(&op) != slices.Index(scripts, 1) {
				t.Errorf("its leases are in partition %d", s.PartitionOf(&op))
			}
		}
	})
}

func TestAFullPartitionShedsTheTenantThatFilledIt(t *testing.T) {
	t.Parallel()
	q := newStepQueue(&partition{timeout: time.Hour})
	q.workers = stepWorkers // This keeps the queue from starting any, so nothing is taken from it.
	shed := func(owner fair.Owner, mayBeShed bool) bool {
		p := &part{owner: owner, mayBeShed: mayBeShed}
		q.put([]*part{p}, testenv.Epoch, new(sync.WaitGroup))
		return errors.Is(p.result.Err, store.ErrBusy)
	}
	const greedy, quiet = 1, 2
	for i := range maxOpeningForOne + 1 {
		if got := shed(greedy, true); got != (i == maxOpeningForOne) {
			t.Fatalf("part %d: shed is %v", i, got)
		}
	}
	if shed(quiet, true) || shed(greedy, false) {
		t.Error("another tenant's part was shed, or one that finishes a check")
	}
	if q.take()[0].mayBeShed || shed(greedy, true) {
		t.Error("the part that finishes a check did not go first, or taking parts made no room")
	}
}

// countCalls counts the commands that a client has begun to send.
type countCalls struct{ atomic.Int64 }

func (*countCalls) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*countCalls) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (c *countCalls) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		c.Add(1)
		return next(ctx, cmd)
	}
}

func TestAFrozenMasterHoldsUpOnlyTheChecksThatNeedIt(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t)
	s, calls := openSpread(t, nodes, 3), new(countCalls)
	s.stopProbing()
	s.client.AddHook(calls)
	nodes[2].Signal(syscall.SIGSTOP)
	defer nodes[2].Signal(syscall.SIGCONT)

	// The first checks keep the frozen partition's workers waiting, and the others queue behind them.
	const queued = 3
	held, results := checkIn(t, s, 100, 1, 2), make(chan store.Result, stepWorkers+queued)
	for i := range stepWorkers + queued {
		go func() { results <- s.Apply(t.Context(), testenv.Epoch, []store.Op{held})[0] }()
		if i < stepWorkers {
			testenv.Eventually(t, "both scripts to be sent", func() bool { return calls.Load() == int64(2*(i+1)) })
		}
	}
	frozen := s.steps[2]
	testenv.Eventually(t, "the checks to queue", func() bool {
		frozen.mu.Lock()
		defer frozen.mu.Unlock()
		return len(frozen.opening) == queued
	})
	if !one(t, s, testenv.Epoch, checkIn(t, s, 100, 0, 1)).OK || len(results) > 0 {
		t.Fatal("the check for the other partitions was not admitted first")
	}

	// One has waited too long by the time that the master is back. It is shed, and charged nowhere.
	frozen.mu.Lock()
	frozen.opening[0].queued = time.Now().Add(-2 * testenv.Patience)
	frozen.mu.Unlock()
	nodes[2].Signal(syscall.SIGCONT)
	var admitted int64
	for range cap(results) {
		if result := <-results; result.OK {
			admitted++
		} else if !errors.Is(result.Err, store.ErrBusy) {
			t.Errorf("got %+v", result)
		}
	}
	if used := usedOf(t, s, held); admitted != stepWorkers+queued-1 || !slices.Equal(used, []int64{admitted, admitted}) {
		t.Errorf("%d were admitted, and the counters hold %v", admitted, used)
	}
}
