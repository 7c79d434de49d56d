package consumers_test

import (
	"slices"
	"testing"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/consumers/audit"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

func TestBothRolesOutliveTheNodeThatLeadsTheEventStream(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartNATSCluster(t)
	d := deployOn(t, testenv.URLs(nodes), "")
	d.replicas = len(nodes)
	hook := startReceiver(t, acceptAny)
	d.startAudit(audit.Config{Dir: t.TempDir()})
	d.startAlerts(alerts.Config{Webhook: hook.target()})
	d.startLimiter(inMemory)
	d.hit(100, "ada")
	d.awaitHits("ada", 100)

	leader := -1
	poll(t, "a leader", func() bool {
		leader = slices.IndexFunc(nodes, func(node *testenv.NATS) bool { return node.Leads(events.StreamName) })
		return leader >= 0
	})
	nodes[leader].Stop()
	d.awaitLimiter()
	d.hit(1, "ada")
	hook.await(1)
	expectEqual(t, hook.alerts()[0].Count, 101)

	var hits int64
	poll(t, "every record", func() bool {
		hits = 0
		for _, record := range d.search(auditlog.Query{}) {
			hits += record.Count
		}
		return hits > 100
	})
	expectEqual(t, hits, 101)
}
