package limiter_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

func TestAGroupIsChargedAllOrNoneAcrossReplicas(t *testing.T) {
	t.Parallel()
	t.Run("redis", func(t *testing.T) { raceGroups(t, onRedis(testenv.StartRedis(t).URL), true) })
	t.Run("cluster", func(t *testing.T) { raceGroups(t, onCluster, false) })
}

func raceGroups(t *testing.T, store option, isAtomic bool) {
	d := deploy(t, `
rules:
  - {name: user, match: {resource: user}, per: [user], limit: 5/day, algorithm: fixed_window}
  - {name: all, match: {resource: all}, per: [tenant], limit: 20/day, algorithm: fixed_window, meter: true}`, store)
	d.addReplica()
	weir, err := client.New(d.nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)
	admitted := func(terms check.Group, checks ...subjects.Check) bool {
		decisions, err := weir.CheckGroup(t.Context(), terms, checks)
		if err != nil {
			t.Error(err)
		}
		return decisions[0].Allowed && decisions[len(decisions)-1].Allowed
	}
	var total atomic.Int64
	call := func(i int, operation string) {
		user := subjects.Check{Resource: "user", Operation: operation, User: fmt.Sprint("u", i%4), Cost: 1}
		if admitted(check.Group{}, user, subjects.Check{Resource: "all", Tenant: "acme", Cost: 1}) {
			total.Add(1)
		}
	}
	var callers sync.WaitGroup
	for i := range 200 { // Four users can just use up the tenant's limit, and only if no refusal is charged.
		callers.Go(func() { call(i, "race") })
	}
	callers.Wait()
	// Across partitions, a charge that is about to be given back can refuse others. Its room must be there afterwards.
	for i := 0; i < 20 && !isAtomic; i++ {
		call(i, "after")
	}
	if !admitted(check.Group{Spent: true}, subjects.Check{Resource: "all", Tenant: "acme", Cost: 100}) {
		t.Error("what was spent is refused")
	}
	if used := d.decide("peek", `{"resource": "all", "tenant": "acme", "detail": true}`).Gates[0].Used; total.Load() != 20 || used != 120 {
		t.Errorf("%d groups were admitted and %d is used; want 20 and 120", total.Load(), used)
	}
	if admitted(check.Group{}, subjects.Check{Resource: "user", User: "late", Cost: 1}, subjects.Check{Resource: "all", Tenant: "acme", Cost: 1}) {
		t.Error("a group passed the tenant's limit")
	}
	d.expectUsed(`{"user": "late"}`, map[string]int64{})
}
