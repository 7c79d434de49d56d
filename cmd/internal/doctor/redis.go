package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/redisconn"
)

const (
	redisServer      Topic = "Redis"
	redisACL         Topic = "Redis ACL"
	redisEviction    Topic = "Redis eviction"
	redisPersistence Topic = "Redis persistence"
	redisCluster     Topic = "Redis cluster"
	redisClock       Topic = "Redis clock"

	clusterSlots = 16384
)

// configCommand shows the settings. Weir works without it.
const configCommand = "config get setting"

// Redis checks the server, or each master of a cluster. The prefix is that of the limiter's keys.
func Redis(ctx context.Context, cfg redisconn.Config, prefix string) []Finding {
	cfg.DialTimeout, cfg.CallTimeout = callTimeout, callTimeout
	client, err := redisconn.New(cfg)
	if err != nil {
		return []Finding{redisServer.Failure("the settings are wrong: %v", err)}
	}
	defer client.Close()
	// The client does not watch the context while it waits for an answer.
	defer context.AfterFunc(ctx, func() { client.Close() })()
	if cluster, isCluster := client.(*redis.ClusterClient); isCluster {
		return withSharing(ctx, client, prefix, checkCluster(ctx, cluster, prefix))
	}
	return withSharing(ctx, client, prefix, checkRedisNode(ctx, client, prefix, prefix+"doctor", false))
}

func unusableRedis(err error) []Finding {
	return []Finding{redisServer.Failure("cannot be used, so every check would be decided without it: %v", err).
		MendBy("check --redis and --redis-mode, and that its user may run EVAL")}
}

// checkCluster gives each finding once, with the masters that it is true of, unless that is all of them.
func checkCluster(ctx context.Context, cluster *redis.ClusterClient, prefix string) []Finding {
	var mu sync.Mutex
	var findings []Finding
	mastersWith, masters := map[Finding][]string{}, 0
	err := cluster.ForEachMaster(ctx, func(ctx context.Context, master *redis.Client) error {
		found := checkRedisNode(ctx, master, prefix, keyOn(ctx, cluster, master, prefix), true)
		mu.Lock()
		defer mu.Unlock()
		masters++
		for _, finding := range found {
			if mastersWith[finding] == nil {
				findings = append(findings, finding)
			}
			mastersWith[finding] = append(mastersWith[finding], master.Options().Addr)
		}
		return nil
	})
	if err != nil {
		return unusableRedis(err)
	}
	for i, finding := range findings {
		if some := mastersWith[finding]; len(some) < masters {
			findings[i].Found = fmt.Sprintf("on %s: %s", strings.Join(slices.Sorted(slices.Values(some)), ", "), finding.Found)
		}
	}
	return append(findings, checkSlots(ctx, cluster))
}

// keyOn returns a key that is in one of the master's slots.
func keyOn(ctx context.Context, cluster *redis.ClusterClient, master *redis.Client, prefix string) (key string) {
	for i := range 16 * clusterSlots {
		key = fmt.Sprint(prefix, "doctor:", i)
		if owner, _ := cluster.MasterForKey(ctx, key); owner == master || ctx.Err() != nil {
			break
		}
	}
	return key
}

func checkSlots(ctx context.Context, cluster *redis.ClusterClient) Finding {
	ranges, err := cluster.ClusterSlots(ctx).Result() //nolint:staticcheck // It is what the client routes by.
	if err != nil {
		return redisCluster.NotChecked("the slots cannot be listed: %v", err)
	}
	unserved := clusterSlots
	for _, served := range ranges {
		unserved -= served.End - served.Start + 1
	}
	if unserved > 0 {
		return redisCluster.Failure("%d slots have no master, and counters in them cannot be kept", unserved).MendBy("run redis-cli --cluster fix")
	}
	return redisCluster.OK("every slot has a master")
}

var wrongMode = redisServer.Failure("is a node of a cluster, and refuses keys that are not its own").MendBy("set --redis-mode cluster")

// checkRedisNode names the key in its script and never touches it. Some providers refuse a script that names none.
func checkRedisNode(ctx context.Context, node redis.Cmdable, prefix, key string, inCluster bool) []Finding {
	denied, err := redisconn.Denied(ctx, node, key, append([]string{configCommand}, redisconn.NeededCommands...))
	switch {
	case redis.HasErrorPrefix(err, "MOVED") && !inCluster:
		return []Finding{wrongMode}
	case redis.HasErrorPrefix(err, "NOPERM"):
		return []Finding{redisACL.Failure("denies eval on the keys %s*, so a limiter would not start", prefix).
			MendBy("give the user ~%s* +eval", prefix)}
	case errors.Is(err, redisconn.ErrTooOld):
		return []Finding{redisServer.Failure("is older than Redis 7, which Weir needs").MendBy("upgrade it")}
	case err != nil:
		return unusableRedis(err)
	}
	mayReadConfig := !slices.Contains(denied, "config")
	denied = slices.DeleteFunc(denied, func(name string) bool { return name == "config" })
	findings := []Finding{judgeACL(denied, prefix)}
	if !slices.Contains(denied, "time") {
		asked := time.Now()
		if told, err := node.Time(ctx).Result(); err == nil {
			findings = append(findings, compareClock(redisClock, told, asked, time.Now(), "windows would shift by that much whenever Redis fails"))
		}
	}

	var info redisInfo
	if !slices.Contains(denied, "info") {
		info = node.InfoMap(ctx).Val() // After an error it is empty, and each check below says so.
	}
	findings = append(findings, info.judgeServer(inCluster), info.judgeEviction(), info.judgePersistence())
	if inCluster {
		findings = append(findings, checkFullCoverage(ctx, node, mayReadConfig))
	}
	return findings
}

func judgeACL(denied []string, prefix string) Finding {
	if len(denied) == 0 {
		return redisACL.OK("allows all that Weir needs")
	}
	return redisACL.Failure("denies %s on the keys %s*, so a limiter would not start", strings.Join(denied, ", "), prefix).
		MendBy("%s", redisconn.Advice(prefix, denied))
}

func checkFullCoverage(ctx context.Context, node redis.Cmdable, mayRead bool) Finding {
	const setting = "cluster-require-full-coverage"
	var value string
	if mayRead {
		value = node.ConfigGet(ctx, setting).Val()[setting]
	}
	switch value {
	case "no":
		return redisCluster.OK("%s is no", setting)
	case "yes":
		return redisCluster.Warning("%s is yes, so one dead master stops every partition", setting).MendBy("set %s no", setting)
	}
	return redisCluster.NotChecked("this user may not read %s", setting).MendBy("make sure that it is no, or allow +config|get")
}

// redisInfo is the reply to INFO, by section and field.
type redisInfo map[string]map[string]string

func unseen(topic Topic, wanted string) Finding {
	return topic.NotChecked("INFO does not show it to this user").MendBy("make sure that %s, or allow +info", wanted)
}

func (i redisInfo) judgeServer(inCluster bool) Finding {
	switch {
	case i["Replication"]["role"] == "slave":
		return redisServer.Failure("is a replica, which takes no writes").MendBy("give --redis the master, or use --redis-mode sentinel")
	case i["Cluster"]["cluster_enabled"] == "1" && !inCluster:
		return wrongMode
	}
	return redisServer.OK("answers")
}

func (i redisInfo) judgeEviction() Finding {
	memory := i["Memory"]
	used, _ := strconv.ParseFloat(memory["used_memory"], 64)
	most, _ := strconv.ParseFloat(memory["maxmemory"], 64) // It is 0 if there is no bound, or none is shown.
	switch policy := memory["maxmemory_policy"]; {
	case policy == "":
		return unseen(redisEviction, "maxmemory-policy is noeviction")
	case policy != "noeviction":
		return redisEviction.Failure("maxmemory-policy is %s, so a full Redis would silently reset counters", policy).
			MendBy("set maxmemory-policy noeviction")
	case most > 0 && used > 0.9*most:
		return redisEviction.Warning("memory is over 90%% full, and once it is full, checks are decided without Redis").MendBy("raise maxmemory")
	}
	return redisEviction.OK("is off")
}

func (i redisInfo) judgePersistence() Finding {
	switch i["Persistence"]["aof_enabled"] {
	case "":
		return unseen(redisPersistence, "appendonly is yes")
	case "0":
		return redisPersistence.Warning("there is no append-only file, so a restart gives callers back what they used since any last snapshot").
			MendBy("set appendonly yes")
	}
	return redisPersistence.OK("the append-only file is on")
}
