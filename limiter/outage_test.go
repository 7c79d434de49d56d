package limiter_test

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const failurePolicy = `
rules:
  - {name: open, per: user, limit: 2/minute}
  - {name: local, match: {resource: local}, per: user, limit: 2/minute, on_store_failure: local}
  - {name: closed, match: {resource: closed}, per: user, limit: 2/minute, on_store_failure: closed}
  - {name: trial, per: user, limit: 2/minute, on_store_failure: closed, shadow: true}
  - {name: streams, per: user, limit: 1, algorithm: concurrency}`

// impatient has a time-out that a test can wait for.
func impatient(d *deployment) { d.config.Redis.Timeout = time.Second }

func by(user, resource string) string {
	return fmt.Sprintf(`{"resource":%q,"user":%q}`, resource, user)
}

// awaitExact waits until the replicas count in Redis again, and shows that they count exactly.
func (d *deployment) awaitExact(user string) {
	d.t.Helper()
	d.eventually("peek", by(user, "closed"), allowed)
	d.admit(2, by(user, "closed"))
	d.expect("check", by(user, "closed"), `"reason":"limited"`)
}

func TestEachKindOfRedisFailure(t *testing.T) {
	t.Parallel()
	command := func(args ...any) func(*testing.T, *testenv.Redis) {
		return func(t *testing.T, r *testenv.Redis) { testenv.Must(t, r.Client.Do(t.Context(), args...).Err()) }
	}
	for name, c := range map[string]struct {
		fail, mend func(*testing.T, *testenv.Redis)
	}{
		"down, then restarted empty": {
			func(_ *testing.T, r *testenv.Redis) { r.Kill() }, func(_ *testing.T, r *testenv.Redis) { r.Start() },
		},
		"hung": {
			func(_ *testing.T, r *testenv.Redis) { r.Signal(syscall.SIGSTOP) }, func(_ *testing.T, r *testenv.Redis) { r.Signal(syscall.SIGCONT) },
		},
		"read-only": {
			func(t *testing.T, r *testenv.Redis) { command("replicaof", "127.0.0.1", testenv.FreePort(t))(t, r) }, command("replicaof", "no", "one"),
		},
		"out of memory": {command("config", "set", "maxmemory", "1"), command("config", "set", "maxmemory", "0")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t)
			d := deploy(t, failurePolicy, onRedis(server.URL), impatient)
			d.awaitExact("before")
			c.fail(t, server)

			for range 3 {
				d.expect("check", by("ada", "r"), `{"allowed":true,"resource":"r","degraded":true}`)
			}
			d.admit(2, by("ada", "local"))
			d.expect("check", by("ada", "local"), `"reason":"limited","rule":"local"`, degraded)
			d.expect("check", by("ada", "closed"), `"reason":"store_unavailable","rule":"closed"`, degraded)
			d.expect("check", `{"resource":"r","user":"ada","cost":3}`, `"reason":"over_capacity"`)
			d.expect("lease.renew", `{"resource":"r","user":"ada","id":1}`, `{"held":true,"degraded":true}`)
			d.expectMetrics("weir_store_up 0")
			reported := func(status string) func() bool {
				return func() bool { all := d.events(events.Store); return len(all) > 1 && all[len(all)-1].Status == status }
			}
			testenv.Eventually(t, "a down event", reported(events.Down))

			c.mend(t, server)
			d.awaitExact("after")
			testenv.Eventually(t, "an up event", reported(events.Up))
		})
	}
}

func TestFlushedScriptsAndDroppedConnectionsDegradeNothing(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	d := deploy(t, "rules: [{name: a, per: [], limit: 99/minute}]", onRedis(server.URL))
	for left := 98; left > 90; left -= 2 {
		testenv.Must(t, server.Client.ScriptFlush(t.Context()).Err())
		d.expect("check", ada, fmt.Sprint(`"remaining":`, left))
		testenv.Must(t, server.Client.ClientKillByFilter(t.Context(), "type", "normal").Err())
		d.expect("check", ada, fmt.Sprint(`"remaining":`, left-1))
	}
}

func TestAfterOneTimeOutLaterChecksDoNotWaitForRedis(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartRedis(t).Address)
	d := deploy(t, failurePolicy, onRedis("redis://"+link.Address), impatient)
	link.Stall()
	before := link.Requests()
	for range 200 {
		d.expect("check", ada, degraded)
	}
	if tried := link.Requests() - before; tried == 0 || tried > 50 { // The probes go on trying.
		t.Errorf("Redis was tried %d times for 200 checks", tried)
	}
	testenv.AwaitMetric(t, d.metrics[0], 200, "weir_degraded_decisions_total")
}

func TestChecksThatWaitedBehindAHungRedisAreDegradedNotOverloaded(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartRedis(t).Address)
	d := deploy(t, failurePolicy, onRedis("redis://"+link.Address), impatient)
	link.Stall()
	const batches, size = 3, 600 // Two keep the workers for the whole time-out, and the third waits.
	inbox := d.publish(subjects.BatchSubject, batches, func(int) string { return batchOf(size, ada) })
	for range batches {
		if reply := d.next(inbox); strings.Count(reply, allowed) != size || strings.Count(reply, degraded) != size {
			t.Errorf("got %.200s", reply)
		}
	}
}

func TestStartsWhileRedisIsDownAndSettlesEveryReplicasLocalCounters(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	server.Kill()
	d := deploy(t, failurePolicy, onRedis(server.URL), impatient)
	d.addReplica()
	for id := range 20 {
		reserve := fmt.Sprintf(`{"resource":"local","user":"ada","id":%d}`, id)
		d.expect("check", reserve, allowed, degraded)
		d.expect("settle", settle(reserve, `"cost":0`), `{"settled":true,"degraded":true}`)
		d.eventually("peek", by("ada", "local"), `"remaining":2`)
	}
	server.Start()
	d.awaitExact("ada")
}

func TestAFloodIsShedAndNeverLetThrough(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartRedis(t).Address)
	d := deploy(t, "rules: [{name: a, per: [], limit: 100/minute}]", onRedis("redis://"+link.Address))
	link.Stall() // Redis is slow but within its time-out, so the queue fills.

	const batches = 25
	replies := make(chan string, batches)
	var callers sync.WaitGroup
	for range batches {
		callers.Go(func() {
			if reply, err := d.nc.Request(subjects.BatchSubject, []byte(batchOf(1000, ada)), testenv.Patience); err == nil {
				replies <- string(reply.Data)
			}
		})
	}
	if first := <-replies; strings.Count(first, `"reason":"overloaded"`) != 1000 {
		t.Errorf("with the queue full: %.200s", first)
	}
	if waiting, _ := testenv.Metric(d.metrics[0], "weir_queue_length"); waiting < 1000 {
		t.Errorf("the metric shows %v checks in a full queue", waiting)
	}
	link.Resume()
	callers.Wait()
	close(replies)
	var all strings.Builder
	for reply := range replies {
		all.WriteString(reply)
	}
	answered, admitted := strings.Count(all.String(), `"allowed"`), strings.Count(all.String(), allowed)
	if answered != (batches-1)*1000 || admitted != 100 || strings.Contains(all.String(), degraded) {
		t.Errorf("%d answered and %d admitted", answered, admitted)
	}
	testenv.AwaitMetric(t, d.metrics[0], 0, "weir_queue_length")
}

func TestAFloodFasterThanItCanBeReadIsShedButForBypasses(t *testing.T) {
	t.Parallel()
	var slow atomic.Bool
	d := deploy(t, "", func(d *deployment) {
		d.config.Now = func() time.Time {
			if slow.Load() { // Each check asks the time, so the flood would take 20 s to read.
				time.Sleep(4 * time.Millisecond)
			}
			return d.clock.Now()
		}
	})
	slow.Store(true)
	const sent = 5000
	padding := strings.Repeat("x", 500)
	inbox := d.publish(subjects.CheckSubject, sent, func(i int) string { return by(padding, []string{"r", "health"}[i%2]) })
	shed, bypassed := 0, 0
	for range sent {
		switch reply := d.next(inbox); {
		case strings.Contains(reply, `"reason":"overloaded"`):
			slow.Store(false)
			shed++
		case strings.Contains(reply, `"bypass":"health"`):
			bypassed++
		}
	}
	if shed == 0 || bypassed != sent/2 {
		t.Errorf("%d were shed and %d bypassed", shed, bypassed)
	}
	d.admit(1, ada)
}

func TestAMemoryFullOfRefusalsAnswersOverloaded(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: user, limit: 1/minute}]", func(d *deployment) { d.config.MemoryCounters = 2 })
	d.admit(1, by("a", "r"))
	d.admit(1, by("b", "r"))
	d.expect("check", by("c", "r"), `"reason":"overloaded"`)
	d.expect("check", by("a", "r"), `"reason":"limited"`)
	testenv.AwaitMetric(t, d.metrics[0], 2, "weir_memory_counters")
	testenv.AwaitMetric(t, d.metrics[0], 0, "weir_memory_evictions_total")
}

func TestAFullMemoryForgetsCountersThatRefuseNothing(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: user, limit: 100/minute}]", func(d *deployment) { d.config.MemoryCounters = 2 })
	for _, user := range []string{"a", "b", "c"} {
		d.admit(1, by(user, "r"))
	}
	testenv.AwaitMetric(t, d.metrics[0], 1, "weir_memory_evictions_total")
}

func TestOnCallIsToldWhoFillsTheLimiter(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: user, limit: 2/minute}]", func(d *deployment) { d.config.MemoryCounters = 1 })
	beats, err := d.nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(t, err)
	d.admit(1, `{"resource":"r","user":"bob","tenant":"t"}`)
	d.admit(2, ada)
	d.expect("check", `{"resource":"r","user":"eve","tenant":"t"}`, `"reason":"overloaded"`)
	testenv.Eventually(t, "a heartbeat that says what is full", func() bool {
		beat := d.next(beats)
		return strings.Contains(beat, `"what":"checks","holder":"tenant t"`) && strings.Contains(beat, `"what":"memory-counters","holder":"tenant t"`)
	})
}

func TestStoppingAnswersWhatWasAccepted(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartRedis(t).Address)
	d := deploy(t, "rules: [{name: a, per: [], limit: 1000/minute}]", onRedis("redis://"+link.Address))
	link.Stall()
	const sent = 200
	inbox := d.publish(subjects.CheckSubject, sent, func(int) string { return ada })
	go d.stop()
	testenv.Eventually(t, "the replica to stop listening", func() bool {
		_, err := d.nc.Request(subjects.CheckSubject, nil, testenv.Patience)
		return err != nil
	})
	link.Resume()
	for range sent {
		d.next(inbox)
	}
}

func TestStoppingFinishesTheChangesThatWereAccepted(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	const sent = 50
	inbox := d.publish(subjects.AdminPrefix+"tier.set", sent, func(i int) string { return fmt.Sprintf(`{"tenant":"t%d","tier":"premium"}`, i) })
	d.stop()
	for range sent {
		if reply := d.next(inbox); !strings.Contains(reply, `"kind":"tier"`) {
			t.Fatalf("got %s", reply)
		}
	}
}

func TestNATSComesBackEmpty(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: user, limit: 1/minute}]")
	d.expect("admin.block.set", `{"user":"ada"}`, done)
	d.server.RestartEmpty()
	d.eventually("peek", ada, allowed)
	d.eventually("admin.block.set", `{"user":"bob"}`, done)
	d.expect("check", by("bob", "r"), `"reason":"blocked"`)
	d.admit(1, ada)
	d.expect("check", ada, refused)
	testenv.Eventually(t, "the hit", func() bool { return len(d.events(events.Hit)) == 1 })
}

func TestANATSClusterLosesANode(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartNATSCluster(t)
	d := deploy(t, "rules: [{name: a, per: user, limit: 1/minute}]", onRedis(testenv.StartRedis(t).URL), func(d *deployment) {
		d.server, d.config.Replicas = nodes[0], 3
	})
	d.server = nodes[1]
	d.addReplica()
	d.eventually("admin.block.set", `{"user":"before"}`, done)

	for i, node := range nodes {
		if node.Leads("KV_weir_overrides") {
			d.nc = nodes[(i+1)%3].Connect()
			node.Stop()
			break
		}
	}
	d.eventually("peek", by("before", "r"), `"reason":"blocked"`)
	d.eventually("admin.block.set", `{"user":"after"}`, done)
	d.eventually("peek", by("after", "r"), `"reason":"blocked"`)
	d.admit(1, ada)
	d.expect("check", ada, refused)
	testenv.Eventually(t, "the hit", func() bool { return len(d.events(events.Hit)) == 1 })
}
