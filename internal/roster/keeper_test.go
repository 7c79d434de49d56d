package roster

import (
	"testing"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

func TestAKeeperHearsItsOwnReplicaWithoutWaitingForTheNextHeartbeat(t *testing.T) {
	env := role.Env{NATS: testenv.StartNATS(t).Connect()}
	testenv.Must(t, env.Start("limiter"))
	env.Heart.Stop() // No heartbeat follows by itself.
	testenv.Must(t, env.NATS.Flush())
	keeper, err := Listen(env)
	testenv.Must(t, err)
	defer keeper.Close()
	testenv.Eventually(t, "the replica in the roster", func() bool {
		replicas := keeper.List().Replicas
		return len(replicas) == 1 && replicas[0].Replica == env.Heart.Replica()
	})
}
