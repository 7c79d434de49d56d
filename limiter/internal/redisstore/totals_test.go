package redisstore

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
)

// mixedOp is an operation on a caller's counter, which fills up, and on two that seldom do. Its id decides the counters.
func mixedOp(random *rand.Rand) store.Op {
	id := random.IntN(400)
	op := checkOp(300, fmt.Sprint("user:", id%23), fmt.Sprint("ip:", id%61), fmt.Sprint("tenant:", id%7))
	op.Gates[0].Limit, op.Gates[0].Capacity = 12, 12
	op.Kind = []store.Kind{store.Settle, store.Settle, store.Void, store.Peek, store.Reset, store.Check}[min(random.IntN(30), 5)]
	for i := range op.Gates {
		gate := &op.Gates[i]
		gate.Algorithm, gate.Amount = store.FixedWindow+store.Algorithm(gate.Tag()%4), 1+random.Int64N(3)
		if op.Kind == store.Void || random.IntN(40) == 0 {
			gate.Amount = 0
		}
	}
	if op.Kind == store.Settle || op.Kind == store.Void || (op.Kind == store.Check && random.IntN(2) == 0) {
		op.ID, op.KeepMS = fmt.Sprint(id), 40_000
	}
	return op
}

func TestBatchesWithRoomyAndTightCountersAgreeWithTheMemoryStore(t *testing.T) {
	t.Parallel()
	agreeOnMixedBatches(t, open(t, testenv.StartRedis(t).URL, Single, 1))
}

func agreeOnMixedBatches(t *testing.T, s *Store) {
	memory := memstore.New(1e6)
	random, now, outcomes := rand.New(rand.NewPCG(3, 4)), testenv.Epoch, map[[2]bool]int{}
	generations := map[string]uint32{}
	for step := range 400 {
		now = now.Add(time.Duration(random.IntN(4000)) * time.Millisecond)
		ops := make([]store.Op, 1+random.IntN(30))
		for i := range ops {
			ops[i] = mixedOp(random)
		}
		want, got, charged := memory.Apply(t.Context(), now, ops), s.Apply(t.Context(), now, ops), map[string]bool{}
		for i, op := range ops {
			testenv.Must(t, got[i].Err)
			outcomes[[2]bool{got[i].OK, got[i].Duplicate}]++
			for j := range got[i].Usage {
				usage, key := &got[i].Usage[j], op.Gates[j].Key
				// A bill goes by the generation that the replay gave a counter, so the script must have stored that.
				if known := generations[key]; op.Kind == store.Check && !charged[key] && usage.Used > usage.Charge.Amount && usage.Generation != known {
					t.Fatalf("step %d: %s has the generation %d, and was said to have %d", step, key, usage.Generation, known)
				}
				generations[key], charged[key] = usage.Generation, true
				usage.Generation, usage.Charge.Generation, want[i].Usage[j].Generation, want[i].Usage[j].Charge.Generation = 0, 0, 0, 0
			}
			if got[i].OK != want[i].OK || got[i].Duplicate != want[i].Duplicate || !reflect.DeepEqual(got[i].Usage, want[i].Usage) {
				t.Fatalf("step %d: %+v\nwant %+v\n got %+v", step, op, want[i], got[i])
			}
		}
	}
	if min(outcomes[[2]bool{true, false}], outcomes[[2]bool{false, false}], outcomes[[2]bool{true, true}]) < 100 {
		t.Errorf("too few were admitted, refused or repeats: %v", outcomes)
	}
}
