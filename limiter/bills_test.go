package limiter_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const billingPolicy = `
rules:
  - {name: ai, per: [tenant], unit: tokens, algorithm: fixed_window, limit: 1000M/month, meter: true}
  - {name: each, per: [tenant, user], unit: tokens, algorithm: fixed_window, limit: 1000M/month}
  - {name: strict, match: {resource: strict}, per: [tenant], limit: 1000/hour, on_store_failure: closed}`

// billing is a real process, which can be killed, with the NATS and the Redis that outlive it.
type billing struct {
	t       *testing.T
	nc      *nats.Conn
	program string
	args    []string
	process *testenv.Process
}

func startBilling(t *testing.T, program string, redisFlags ...string) *billing {
	server, policy := testenv.StartNATS(t), filepath.Join(t.TempDir(), "policy.yaml")
	testenv.Must(t, os.WriteFile(policy, []byte(billingPolicy), 0o600))
	b := &billing{t: t, nc: server.Connect(), program: program}
	b.args = append([]string{
		"serve", "--roles=limiter,usage", "--nats", server.URL, "--policy", policy, "--http=127.0.0.1:0", "--data", t.TempDir(),
	}, redisFlags...)
	if !slices.Contains(redisFlags, "--store-timeout") {
		b.args = append(b.args, "--store-timeout", "10s")
	}
	b.start()
	return b
}

func (b *billing) start() {
	b.process = testenv.Start(b.t, b.program, b.args...)
	b.awaitRedis()
}

func (b *billing) awaitRedis() {
	testenv.Eventually(b.t, "a limiter that has its Redis", func() bool {
		var decision subjects.Decision
		return b.ask("peek", reservation("nobody", 0, 1), &decision) && decision.Allowed && !decision.Degraded
	})
}

func (b *billing) killAndStart() {
	b.process.Kill()
	b.start()
}

func (b *billing) ask(subject, request string, into any) (answered bool) {
	reply, err := b.nc.Request(subjects.Prefix+subject, []byte(request), time.Second)
	return err == nil && json.Unmarshal(reply.Data, into) == nil
}

// insist sends a check or a settlement until it has gone through, as a caller with an id may.
func (b *billing) insist(subject, request string) {
	for deadline := time.Now().Add(testenv.Patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		var reply struct{ Allowed, Settled bool }
		if b.ask(subject, request, &reply) && (reply.Allowed || reply.Settled) {
			return
		}
	}
	b.t.Errorf("%s never went through", request)
}

func reservation(tenant string, id, tokens int64) string {
	return fmt.Sprintf(`{"resource":"x","tenant":%q,"user":"ada","id":"%d","units":{"tokens":%d},"detail":true}`, tenant, id, tokens)
}

func (b *billing) expectBill(tenant string, want int64) {
	b.t.Helper()
	last := int64(-1)
	defer func() { b.t.Logf("%s is billed %d, and used %d", tenant, last, want) }()
	testenv.Eventually(b.t, "the bill to be right", func() bool {
		var report struct{ Rows []struct{ Used int64 } }
		b.ask("admin.usage.report", fmt.Sprintf(`{"from":"2020-01-01","to":"2200-01-01","tenant":%q}`, tenant), &report)
		if len(report.Rows) == 1 {
			if last = report.Rows[0].Used; last < 0 {
				b.t.Fatal("a row is negative")
			}
		}
		return last == want
	})
}

func (b *billing) expectCount(tenant string, want int64) {
	b.t.Helper()
	testenv.Eventually(b.t, fmt.Sprint("the quota to hold ", want), func() bool {
		var decision subjects.Decision
		return b.ask("peek", reservation(tenant, -1, 1), &decision) && len(decision.Gates) > 0 && decision.Gates[0].Remaining == 1e9-want
	})
}

// survivesKills kills the limiter after a reservation, after a settlement, and under load.
func (b *billing) survivesKills() {
	const actual = `"units":{"tokens":100}`
	var callers sync.WaitGroup
	var calls atomic.Int64
	var done atomic.Bool
	for range 8 {
		callers.Go(func() {
			for ; !done.Load(); time.Sleep(2 * time.Millisecond) {
				check := reservation("busy", calls.Add(1), 40_000)
				b.insist("check", check)
				b.insist("settle", settle(check, actual))
			}
		})
	}
	testenv.Eventually(b.t, "some load", func() bool { return calls.Load() > 50 })
	b.insist("check", reservation("acme", 1, 40_000))
	b.killAndStart()
	b.insist("settle", settle(reservation("acme", 1, 40_000), actual))
	before := calls.Load()
	testenv.Eventually(b.t, "more load", func() bool { return calls.Load() > before+50 })
	b.insist("check", reservation("acme", 2, 40_000))
	b.insist("settle", settle(reservation("acme", 2, 40_000), actual))
	b.killAndStart()
	done.Store(true)
	callers.Wait()
	b.expectBill("acme", 200)
	b.expectBill("busy", 100*calls.Load())
}

// survivesALateScript holds a script back until its limiter has given up, and then lets Redis run it.
func (b *billing) survivesALateScript(link *testenv.Link) {
	call := func(resource, tenant, id string) string {
		return fmt.Sprintf(`{"resource":%q,"tenant":%q,"id":%q,"units":{"tokens":900}}`, resource, tenant, id)
	}
	repeated := []string{call("strict", "refused-and-repeated", "1"), call("x", "admitted-and-repeated", "1")}
	b.insist("check", reservation("refused", 1, 100))
	link.Stall()
	late := "[" + strings.Join(append(repeated, call("strict", "refused", ""), call("x", "admitted", "")), ",") + "]"
	_, err := b.nc.Request(subjects.BatchSubject, []byte(late), testenv.Patience)
	testenv.Must(b.t, err)
	link.Resume()
	b.awaitRedis()
	for _, check := range repeated {
		b.insist("check", check)
		b.insist("settle", settle(check, `"units":{"tokens":100}`))
	}
	for tenant, want := range map[string]int64{"refused-and-repeated": 100, "admitted-and-repeated": 100, "refused": 100, "admitted": 900} {
		b.expectBill(tenant, want)
	}
}

func TestBillsAndQuotasOutliveProcesses(t *testing.T) {
	t.Parallel()
	program := testenv.BuildWeir(t)
	for name, test := range map[string]func(t *testing.T){
		"killed limiters": func(t *testing.T) { startBilling(t, program, "--redis", testenv.StartRedis(t).URL).survivesKills() },
		"killed limiters on Sentinel": func(t *testing.T) {
			config := filepath.Join(t.TempDir(), "sentinel.conf")
			testenv.Must(t, os.WriteFile(config, fmt.Appendf(nil, "sentinel monitor main 127.0.0.1 %s 1\n", testenv.StartRedis(t).Port()), 0o600))
			startBilling(t, program, "--redis-mode=sentinel", "--redis", testenv.StartRedis(t, config, "--sentinel").URL+"?master_name=main").survivesKills()
		},
		"killed limiters on a cluster": func(t *testing.T) {
			url := testenv.StartRedisCluster(t)[0].URL
			startBilling(t, program, "--redis-mode=cluster", "--redis-partitions=16", "--redis", url).survivesKills()
		},
		"a script that runs too late": func(t *testing.T) {
			link := testenv.StartLink(t, testenv.StartRedis(t).Address)
			startBilling(t, program, "--redis", "redis://"+link.Address, "--store-timeout", "500ms").survivesALateScript(link)
		},
		"an old snapshot, and every process killed": func(t *testing.T) {
			redis := testenv.StartRedis(t, "--dir", t.TempDir())
			b := startBilling(t, program, "--redis", redis.URL)
			b.insist("check", reservation("acme", 1, 100))
			testenv.Must(t, redis.Client.Save(t.Context()).Err())
			b.insist("check", reservation("acme", 2, 900))
			b.expectBill("acme", 1000)
			b.process.Kill()
			redis.Kill()
			redis.Start()
			b.start()
			b.insist("check", reservation("acme", 3, 5))
			b.expectCount("acme", 1005)
			b.expectBill("acme", 1005) // The snapshot brought back a page that had been published.
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

func TestAMissingPermissionSwitchesNoRuleOff(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	d := deploy(t, "rules: [{name: calls, per: [user], limit: 2/hour, on_store_failure: open}]", onRedis(redis.URL))
	testenv.Must(t, redis.Client.Do(t.Context(), "ACL", "SETUSER", "default", "-mget").Err())
	for i := range 3 {
		if decision := d.decide("check", `{"resource":"x","user":"ada"}`); !decision.Degraded || decision.Allowed != (i < 2) {
			t.Errorf("check %d: %+v", i, decision)
		}
	}
}
