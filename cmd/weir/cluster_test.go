package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

func TestSpreadKeepsATenantOnOneMaster(t *testing.T) {
	t.Parallel()
	policyFile, masters := filepath.Join(t.TempDir(), "policy.yaml"), testenv.StartRedisCluster(t)
	testenv.Must(t, os.WriteFile(policyFile, []byte(`
rules:
  - {name: calls, per: [tenant], algorithm: fixed_window, limit: 100/month, meter: true, notify: [50%]}
  - {name: seats, per: [tenant, user], algorithm: fixed_window, limit: 100/month, meter: true}
  - {name: bursts, per: [tenant, user], limit: 1000/hour}`), 0o600))
	url := serve(t, app.Host{Now: new(testenv.Clock).Now}, "--policy", policyFile, "--roles=limiter,usage", "--redis", masters[0].URL,
		"--redis-mode=cluster", "--redis-partitions=3", "--redis-placement=spread", "--store-timeout=10s").NATS
	count := func(pattern string) []int {
		perMaster := make([]int, len(masters))
		for i, master := range masters {
			perMaster[i] = len(master.Lifetimes(pattern))
		}
		return perMaster
	}
	const users = 3
	testenv.Eventually(t, "each partition to be marked as whole", func() bool { return slices.Equal(count("_mark*"), []int{1, 1, 1}) })

	tally := map[string]int64{"acme calls 2027-01-04": users * 20}
	for i := range users {
		weir(t, "check", "x", "--tenant=acme", fmt.Sprint("--user=u", i), fmt.Sprint("--id=", i), "--cost=20", "--nats", url).expect(t, 0)
		tally[fmt.Sprintf("acmeuser:u%d seats 2027-01-04", i)] = 20
	}
	awaitReport(t, url, tally)
	home := slices.Index(count("[^_]*"), 1+2*users)
	if home < 0 {
		t.Fatalf("the masters have %v counters", count("[^_]*"))
	}
	receipts := []int{0, 0, 0}
	receipts[home] += users + 1
	testenv.Eventually(t, "the checks' receipts and the notice's", func() bool { return slices.Equal(count("_id:*"), receipts) })

	testenv.Must(t, masters[home].Client.FlushAll(t.Context()).Err())
	receipts[home] = users + 1 + 1
	testenv.Eventually(t, "a receipt for each restored counter and the notice", func() bool { return slices.Equal(count("_id:*"), receipts) })
	usage := func() string {
		return weir(t, "usage", "--tenant=acme", "--user=u0", "--json", "--nats", url).out
	}
	if got := usage(); !strings.Contains(got, `"used":60,`) || !strings.Contains(got, `"used":20,`) {
		t.Errorf("after the restore: %s", got)
	}
	weir(t, "reset", "--tenant=acme", "--user=u0", "--nats", url).expect(t, 0)
	if got := usage(); strings.Count(got, `"used":0,`) != 3 || !slices.Equal(count("_id:*"), receipts) {
		t.Errorf("after a reset: %s, with %v receipts", got, count("_id:*"))
	}
}

func TestAMeteredQuotaOutlivesAChangeToSpread(t *testing.T) {
	t.Parallel()
	data, policyFile, masters := t.TempDir(), filepath.Join(t.TempDir(), "policy.yaml"), testenv.StartRedisCluster(t)
	const policy = "rules: [{name: calls, per: [user], algorithm: fixed_window, limit: 100/month, meter: true}]"
	testenv.Must(t, os.WriteFile(policyFile, []byte(policy), 0o600))
	for run, placement := range []string{"key", "spread"} {
		t.Run(placement, func(t *testing.T) {
			url := serve(t, app.Host{Now: new(testenv.Clock).Now}, "--policy", policyFile, "--data", data, "--roles=limiter,usage", "--redis", masters[0].URL,
				"--redis-mode=cluster", "--redis-partitions=3", "--redis-placement", placement, "--store-timeout=10s").NATS
			weir(t, "check", "x", "--tenant=acme", "--user=ada", "--cost=30", "--nats", url).expect(t, 0)
			used := fmt.Sprintf(`"used":%d,`, 30*(run+1))
			testenv.Eventually(t, used, func() bool {
				return strings.Contains(weir(t, "usage", "--user=ada", "--json", "--nats", url).out, used)
			})
		})
	}
}
