package redisstore

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
)

func TestAHungSentinelIsLeftForAnother(t *testing.T) {
	t.Parallel()
	ctx, primary := t.Context(), testenv.StartRedis(t)
	sentinels := make([]*testenv.Redis, 2)
	for i := range sentinels {
		config := filepath.Join(t.TempDir(), "sentinel.conf")
		testenv.Must(t, os.WriteFile(config, fmt.Appendf(nil, "sentinel monitor main 127.0.0.1 %s 2\n", primary.Port()), 0o600))
		sentinels[i] = testenv.StartRedis(t, config, "--sentinel")
	}
	// The second Sentinel is frozen at first, so that the store is sure to choose the other.
	sentinels[1].Signal(syscall.SIGSTOP)
	url := sentinels[0].URL + "?master_name=main&addr=" + sentinels[1].Address
	s, err := Open(Config{URL: url, Mode: Sentinel, Partitions: 1, Timeout: 100 * time.Millisecond, Logger: zap.NewNop()})
	testenv.Must(t, err)
	defer s.Close()
	works := func() bool { return s.Apply(ctx, testenv.Epoch, []store.Op{checkOp(3, "rule:a")})[0].Err == nil }
	testenv.Eventually(t, "the first Sentinel to name the primary", works)
	sentinels[1].Signal(syscall.SIGCONT)

	sentinels[0].Signal(syscall.SIGSTOP)
	testenv.Must(t, primary.Client.ClientKillByFilter(ctx, "TYPE", "normal").Err())
	testenv.Eventually(t, "the second Sentinel to name the primary", works)
}
