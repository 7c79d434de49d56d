package broker_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/testenv"
)

// With the server's default settings the replica would stay for minutes, longer than the test waits.
func TestAFrozenReplicaLeavesItsQueueGroup(t *testing.T) {
	t.Parallel()
	if longest := (broker.MaxPingsOut + 2) * broker.PingInterval; longest > 15*time.Second {
		t.Errorf("a frozen replica can stay for %s", longest)
	}
	b, err := broker.Start(broker.Config{Listen: "127.0.0.1:0", Dir: t.TempDir(), Logger: zap.NewNop()})
	testenv.Must(t, err)
	t.Cleanup(b.Stop)
	link := testenv.StartLink(t, strings.TrimPrefix(b.URL(), "nats://"))
	replica, err := broker.Dial(link.Address, broker.Access{}) // This one would not hang up by itself.
	testenv.Must(t, err)
	t.Cleanup(replica.Close)
	_, err = replica.QueueSubscribeSync("check", "replicas")
	testenv.Must(t, errors.Join(err, replica.Flush()))

	link.Stall()
	frozen, caller := time.Now(), testenv.Connect(t, b.URL())
	testenv.Eventually(t, "the queue group to be empty", func() bool {
		_, err := caller.Request("check", nil, 250*time.Millisecond)
		return errors.Is(err, nats.ErrNoResponders)
	})
	t.Log("it left after ", time.Since(frozen))
}
