package limiter_test

import (
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestAGroupIsChargedAllOrNoneAcrossReplicas(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
rules:
  - {name: user, match: {resource: user}, per: [user], limit: 5/day, algorithm: fixed_window}
  - {name: all, match: {resource: all}, per: [tenant], limit: 20/day, algorithm: fixed_window, meter: true}`, onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	admitted := func(terms check.Group, batch string) bool {
		msg := &nats.Msg{Subject: subjects.BatchSubject, Data: []byte(batch), Header: nats.Header{check.GroupHeader: {terms.String()}}}
		reply, err := d.nc.RequestMsg(msg, testenv.Patience)
		var decisions []subjects.Decision
		if err != nil || json.Unmarshal(reply.Data, &decisions) != nil {
			t.Errorf("got %v, %v", reply, err)
			return false
		}
		return decisions[0].Allowed && decisions[len(decisions)-1].Allowed
	}
	var total atomic.Int64
	var callers sync.WaitGroup
	for i := range 200 { // Four users can just use up the tenant's limit, and only if no refusal is charged.
		callers.Go(func() {
			if admitted(check.Group{}, fmt.Sprintf(`[{"resource": "user", "user": "u%d"}, {"resource": "all", "tenant": "acme"}]`, i%4)) {
				total.Add(1)
			}
		})
	}
	callers.Wait()
	if !admitted(check.Group{Spent: true}, `[{"resource": "all", "tenant": "acme", "cost": 100}]`) {
		t.Error("what was spent is refused")
	}
	if used := d.decide("peek", `{"resource": "all", "tenant": "acme", "detail": true}`).Gates[0].Used; total.Load() != 20 || used != 120 {
		t.Errorf("%d groups were admitted and %d is used; want 20 and 120", total.Load(), used)
	}
}
