package redisstore

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/redisconn"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

func TestCluster(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t)
	for _, partitions := range []int{1, 8} {
		t.Run(fmt.Sprint(partitions, " partitions"), func(t *testing.T) {
			s := open(t, nodes[0].URL, Cluster, partitions)
			storetest.Run(t, s)
			t.Run("three gates, limit three", func(t *testing.T) {
				op := checkOp(3, t.Name()+"ip", t.Name()+"user", t.Name()+"tenant")
				for i := range 4 {
					if ok := one(t, s, testenv.Epoch, op).OK; ok != (i < 3) {
						t.Errorf("check %d: admitted is %v", i+1, ok)
					}
				}
			})
			t.Run("racing callers", func(t *testing.T) { raceToTheLimit(t, s, partitions == 1) })
			if partitions == 1 {
				t.Run("agrees with the memory store", func(t *testing.T) { storetest.Agree(t, memstore.New(1e6), s, 8) })
			} else {
				t.Run("never admits too much", func(t *testing.T) { storetest.NeverAdmitsTooMuch(t, s) })
			}
		})
	}
	for _, node := range nodes {
		if len(node.Lifetimes("[^_]*")) < 10 {
			t.Errorf("the partitions left the master on %s unused", node.Address)
		}
	}
}

// raceToTheLimit has 8 callers send batches for 20 users of 10 each, in a tenant of 100.
func raceToTheLimit(t *testing.T, s *Store, exact bool) {
	var admitted atomic.Int64
	var callers sync.WaitGroup
	tenant := checkOp(100, t.Name()+"tenant")
	for caller := range 8 {
		callers.Go(func() {
			for round := range 10 {
				ops := make([]store.Op, 20)
				for i := range ops {
					ops[i] = checkOp(10, fmt.Sprint(t.Name(), i))
					ops[i].Gates, ops[i].ID, ops[i].KeepMS = append(ops[i].Gates, tenant.Gates...), fmt.Sprint(t.Name(), caller/2, "/", round, "/", i), 60_000
				}
				for _, result := range s.Apply(t.Context(), testenv.Epoch, ops) {
					if result.OK && !result.Duplicate {
						admitted.Add(1)
					}
				}
			}
		})
	}
	callers.Wait()
	tenant.Kind = store.Peek
	if n, used := admitted.Load(), one(t, s, testenv.Epoch, tenant).Usage[0].Used; n > 100 || n == 0 || used != n || (exact && n != 100) {
		t.Errorf("admitted %d, and the tenant was charged %d", n, used)
	}
}

func TestASlotMovesUnderLoad(t *testing.T) {
	t.Parallel()
	nodes, ctx := testenv.StartRedisCluster(t), t.Context()
	s := open(t, nodes[0].URL, Cluster, 1)
	slot := int(nodes[0].Client.ClusterKeySlot(ctx, "{0}").Val())
	from, to := nodes[slot*3/16384], nodes[(slot*3/16384+1)%3]

	var admitted atomic.Int64
	var moved atomic.Bool
	var callers sync.WaitGroup
	const limit = 1_000_000
	for caller := range 4 {
		callers.Go(func() {
			for i, after := 0, 0; after < 20 && i < limit; i++ {
				result := s.Apply(ctx, testenv.Epoch, []store.Op{checkOp(limit, "tenant", fmt.Sprint(caller, "/", i%100))})[0]
				if !result.OK {
					t.Errorf("not admitted: %v", result.Err)
					return
				}
				if admitted.Add(1); moved.Load() {
					after++
				}
			}
		})
	}
	testenv.Eventually(t, "traffic", func() bool { return admitted.Load() > 200 })
	moveSlot(t, slot, from, to, nodes)
	moved.Store(true)
	callers.Wait()
	if used := one(t, s, testenv.Epoch, checkOp(limit, "tenant")).Usage[0].Used - 1; used != admitted.Load() || from.Client.DBSize(ctx).Val() != 0 {
		t.Errorf("admitted %d and charged %d; %d keys stayed behind", admitted.Load(), used, from.Client.DBSize(ctx).Val())
	}
}

func moveSlot(t *testing.T, slot int, from, to *testenv.Redis, all []*testenv.Redis) {
	do := func(node *testenv.Redis, args ...any) { testenv.Must(t, node.Client.Do(t.Context(), args...).Err()) }
	id := func(node *testenv.Redis) string { return node.Client.ClusterMyID(t.Context()).Val() }
	do(to, "cluster", "setslot", slot, "importing", id(from))
	do(from, "cluster", "setslot", slot, "migrating", id(to))
	for {
		keys := from.Client.ClusterGetKeysInSlot(t.Context(), slot, 1).Val()
		if len(keys) == 0 {
			break
		}
		do(from, "migrate", "127.0.0.1", to.Port(), keys[0], 0, 10_000)
	}
	for _, node := range append([]*testenv.Redis{to, from}, all...) {
		do(node, "cluster", "setslot", slot, "node", id(to))
	}
}

func TestOneMastersOutageLeavesOtherPartitionsExact(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t, func() []string { return []string{"--cluster-require-full-coverage", "no"} })
	s := open(t, nodes[0].URL, Cluster, 8)
	nodes[2].Kill()
	ops := make([]store.Op, 100)
	for i := range ops {
		ops[i] = checkOp(1, fmt.Sprint("rule:", i))
	}
	s.Apply(t.Context(), testenv.Epoch, ops)
	failed := 0
	for i, result := range s.Apply(t.Context(), testenv.Epoch, ops) {
		if down := s.partitions[s.PartitionOf(&ops[i])].outage.Load() != nil; down != (result.Err != nil) || down != s.IsDownFor(&ops[i]) {
			t.Errorf("check %d got %v, and its partition is down: %v", i, result.Err, down)
		}
		if result.Err != nil {
			failed++
		} else if result.OK {
			t.Error("admitted twice")
		}
	}
	if failed == 0 || failed == len(ops) || s.Outage() == nil {
		t.Errorf("%d of %d failed", failed, len(ops))
	}
}

func TestAHungMasterDoesNotUseUpTheOthersTime(t *testing.T) {
	t.Parallel()
	nodes := testenv.StartRedisCluster(t, func() []string { return []string{"--cluster-require-full-coverage", "no"} })
	const partitions = 8
	s, err := Open(Config{URL: nodes[0].URL, Mode: Cluster, Partitions: partitions, Timeout: 2 * time.Second, Logger: zap.NewNop()})
	testenv.Must(t, err)
	t.Cleanup(func() { s.Close() })
	testenv.Eventually(t, "every partition to answer", func() bool { return s.Outage() == nil })
	var spanning []store.Op
	for i := range 100 {
		if op := checkOp(1, fmt.Sprint("user:", i), fmt.Sprint("tenant:", i*i)); s.PartitionOf(&op) == partitions {
			spanning = append(spanning, op)
		}
	}
	nodes[2].Signal(syscall.SIGSTOP)
	defer nodes[2].Signal(syscall.SIGCONT)
	admitted := 0
	for _, result := range s.Apply(t.Context(), testenv.Epoch, spanning) {
		if result.Err == nil && result.OK {
			admitted++
		}
	}
	if admitted == 0 || admitted == len(spanning) {
		t.Errorf("%d of %d were admitted", admitted, len(spanning))
	}
}

// account may touch only Weir's keys, with only the commands that docs/operations.md lists.
var account = strings.Fields("--user weir on >secret ~counter:rate_limit:* +@connection +eval +evalsha +time +mget +set +hmget +hset +hdel +hlen +hscan +del +pttl +pexpire " +
	"+zadd +zrem +zscore +zcard +zrange +zcount +zremrangebyrank +info +cluster|slots +cluster|shards +command")

func openSecurely(t *testing.T, url, mode string, cert testenv.Certificate) *Store {
	t.Helper()
	s, err := Open(Config{URL: url, Mode: mode, Partitions: 1, TLS: cert.TLS, Timeout: 5 * time.Second, Logger: zap.NewNop()})
	testenv.Must(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func TestAnACLUserOverTLS(t *testing.T) {
	t.Parallel()
	cert, port := testenv.NewCertificate(t), testenv.FreePort(t)
	testenv.StartRedis(t, slices.Concat(cert.RedisSettings(port), account, []string{"--requirepass", "root"})...)
	s := openSecurely(t, "rediss://weir:secret@127.0.0.1:"+port, Single, cert)
	storetest.Run(t, s)
	for lifetime, want := range map[time.Duration]int{time.Minute: 1, 0: 0} {
		if present, err := s.Renew(t.Context(), redisconn.Presence{NATS: "n", Replica: "r"}, lifetime); err != nil || len(present) != want {
			t.Errorf("renewed for %v, the list is %v: %v", lifetime, present, err)
		}
	}
	if outage := openSecurely(t, "rediss://:root@127.0.0.1:"+port, Single, cert).Outage(); outage != nil {
		t.Errorf("with a plain password: %v", outage.Err)
	}
	for want, s := range map[string]*Store{
		"WRONGPASS":   openSecurely(t, "rediss://weir:wrong@127.0.0.1:"+port, Single, cert),
		"certificate": openSecurely(t, "rediss://weir:secret@127.0.0.1:"+port, Single, testenv.NewCertificate(t)),
	} {
		if outage := s.Outage(); outage == nil || !strings.Contains(outage.Err.Error(), want) {
			t.Errorf("got %+v, want %s", outage, want)
		}
	}
}

func TestAClusterWithAnACLUserOverTLS(t *testing.T) {
	t.Parallel()
	cert, port := testenv.NewCertificate(t), ""
	testenv.StartRedisCluster(t, func() []string {
		port = testenv.FreePort(t)
		return slices.Concat(cert.RedisSettings(port), account, []string{"--tls-cluster", "yes"})
	})
	storetest.Run(t, openSecurely(t, "rediss://weir:secret@127.0.0.1:"+port, Cluster, cert))
}

func TestASentinelFailoverWithAnACLUserOverTLS(t *testing.T) {
	t.Parallel()
	cert, ctx := testenv.NewCertificate(t), t.Context()
	secure := func(port string, more ...string) []string {
		return slices.Concat(more, cert.RedisSettings(port), []string{"--tls-replication", "yes"})
	}
	masterPort, sentinelPort := testenv.FreePort(t), testenv.FreePort(t)
	master := testenv.StartRedis(t, secure(masterPort, append(account, "--repl-diskless-sync-delay", "0")...)...)
	replica := testenv.StartRedis(t, secure(testenv.FreePort(t), append(account, "--replicaof", "127.0.0.1", masterPort)...)...)
	testenv.Eventually(t, "replication", func() bool { return strings.Contains(replica.Client.Info(ctx).Val(), "master_link_status:up") })
	config := filepath.Join(t.TempDir(), "sentinel.conf")
	testenv.Must(t, os.WriteFile(config, fmt.Appendf(nil, "requirepass watch\nsentinel monitor main 127.0.0.1 %s 1\n"+
		"sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n", masterPort), 0o600))
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: testenv.StartRedis(t, secure(sentinelPort, config, "--sentinel")...).Address, Password: "watch"})
	defer sentinel.Close()
	testenv.Eventually(t, "the sentinel to know the replica", func() bool {
		replicas := sentinel.Replicas(ctx, "main").Val()
		return len(replicas) == 1 && replicas[0]["master-link-status"] == "ok"
	})

	s := openSecurely(t, "rediss://:watch@127.0.0.1:"+sentinelPort+"?master_name=main&username=weir&password=secret", Sentinel, cert)
	op := checkOp(3, "rule:a")
	one(t, s, testenv.Epoch, op)
	one(t, s, testenv.Epoch, op)
	testenv.Eventually(t, "the charges to replicate", func() bool {
		field := replica.Client.HGet(ctx, keyPrefix+countersKey, keyPrefix+"rule:a").Val()
		return len(field) == plainSize && readCounter(field[:counterSize]).Used == 2
	})
	master.Kill()
	if s.Apply(ctx, testenv.Epoch, []store.Op{checkOp(3, "rule:b")})[0].Err == nil {
		t.Error("no failure while there is no master")
	}
	testenv.Eventually(t, "the failover", func() bool { return s.Outage() == nil })
	if !one(t, s, testenv.Epoch, op).OK || one(t, s, testenv.Epoch, op).OK {
		t.Error("the new master does not carry on the count")
	}
}
