package testenv

import (
	"strings"
	"testing"
)

// StartRedisCluster starts three masters that share the slots evenly. Each gets further settings
// from every function given.
func StartRedisCluster(t testing.TB, more ...func() []string) []*Redis {
	t.Helper()
	const slots, masters = 16384, 3
	var nodes []*Redis
	for i := range masters {
		bus := FreePort(t)
		settings := []string{"--cluster-enabled", "yes", "--cluster-port", bus}
		for _, further := range more {
			settings = append(settings, further()...)
		}
		node := StartRedis(t, settings...)
		Must(t, node.Client.ClusterAddSlotsRange(t.Context(), i*slots/masters, (i+1)*slots/masters-1).Err())
		Must(t, node.Client.Do(t.Context(), "cluster", "set-config-epoch", i+1).Err())
		for _, other := range nodes {
			Must(t, other.Client.Do(t.Context(), "cluster", "meet", "127.0.0.1", node.Port(), bus).Err())
		}
		nodes = append(nodes, node)
	}
	for _, node := range nodes {
		Eventually(t, "the cluster to form", func() bool {
			return strings.Contains(node.Client.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
		})
	}
	return nodes
}
