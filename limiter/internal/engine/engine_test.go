package engine_test

import (
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/redisstore"
	"github.com/weir/weir/limiter/internal/store"
)

func TestReplicasWithSkewedClocksGoByRedis(t *testing.T) {
	shared, err := redisstore.Open(redisstore.Config{
		URL: testenv.StartRedis(t).URL, Mode: redisstore.Single, Partitions: 1, Timeout: testenv.Patience, Logger: zap.NewNop(),
	})
	testenv.Must(t, err)
	defer shared.Close()
	p, err := policy.Parse([]byte("rules: [{name: a, per: [], limit: 4/40s, algorithm: token_bucket}]"))
	testenv.Must(t, err)
	request, err := check.Parse([]byte(`{"resource":"r"}`))
	testenv.Must(t, err)

	admitted := 0
	for i := range time.Duration(20) {
		replica := engine.Engine{
			Policy: func() *policy.Policy { return p }, Overrides: new(overrides.Set), Store: shared,
			Now:       func() time.Time { return time.Now().Add(i % 2 * 10 * time.Second) },
			StoreTime: func() time.Time { return time.Time{} },
		}
		task, err := replica.Plan(store.Check, request)
		testenv.Must(t, err)
		if replica.Run(t.Context(), []*engine.Task{task}); task.Decision(0).Allowed {
			admitted++
		}
	}
	if admitted != 4 {
		t.Errorf("admitted %d", admitted)
	}
}
