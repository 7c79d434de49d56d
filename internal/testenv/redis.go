package testenv

import (
	"encoding/binary"
	"net"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// Redis is a real redis-server that keeps nothing on disk. It keeps its address when it is restarted.
type Redis struct {
	*Process
	URL     string
	Address string
	Client  *redis.Client

	t    testing.TB
	args []string
}

// StartRedis starts a server with further command-line settings.
func StartRedis(t testing.TB, settings ...string) *Redis {
	t.Helper()
	r := &Redis{t: t, Address: FreeAddress(t)}
	r.URL = "redis://" + r.Address
	r.args = slices.Concat(settings, []string{"--bind", "127.0.0.1", "--port", r.Port(), "--save", ""})
	r.Start()
	r.Client = redis.NewClient(&redis.Options{Addr: r.Address})
	t.Cleanup(func() { r.Client.Close() })
	return r
}

// Port is the port that the server listens on.
func (r *Redis) Port() string {
	_, port, _ := net.SplitHostPort(r.Address) // A listener's address always splits.
	return port
}

// Start starts a killed server again, empty.
func (r *Redis) Start() {
	r.t.Helper()
	r.Process = Start(r.t, Program(r.t, "redis-server"), r.args...)
	r.AwaitListening(r.t, r.Address)
}

// Lifetimes returns how long Weir keeps each value whose name matches a pattern, whether that has a key of its own
// or is a field. Names are without the default prefix.
func (r *Redis) Lifetimes(pattern string) map[string]time.Duration {
	const prefix, dropAtSize = "counter:rate_limit:", 6
	ctx, lifetimes := r.t.Context(), map[string]time.Duration{}
	add := func(name string, lifetime time.Duration) {
		if matches, _ := path.Match(pattern, name); matches {
			lifetimes[name] = lifetime
		}
	}
	for _, key := range r.Client.Keys(ctx, prefix+"*").Val() {
		name := strings.TrimPrefix(key, prefix)
		if r.Client.Type(ctx, key).Val() != "hash" {
			add(name, r.Client.PTTL(ctx, key).Val())
			continue
		}
		for field, value := range r.Client.HGetAll(ctx, key).Val() {
			dropAt := time.UnixMilli(int64(binary.LittleEndian.Uint64([]byte(value[len(value)-dropAtSize:] + "\x00\x00"))))
			if counter, isCounter := strings.CutPrefix(field, prefix); isCounter {
				add(counter, time.Until(dropAt))
			} else if field != "_" {
				add("_id:"+field, time.Until(dropAt))
			}
		}
	}
	return lifetimes
}

// StartRedisCluster starts three masters that share the slots evenly. Each function in more is
// called once for each master, and returns further command-line settings for it.
func StartRedisCluster(t testing.TB, more ...func() []string) []*Redis {
	t.Helper()
	return StartRedisClusterOf(t, 3, more...)
}

// StartRedisClusterOf is [StartRedisCluster] for any number of masters.
func StartRedisClusterOf(t testing.TB, masters int, more ...func() []string) []*Redis {
	t.Helper()
	const slots = 16384
	var nodes []*Redis
	for i := range masters {
		clusterPort := FreePort(t)
		settings := []string{"--cluster-enabled", "yes", "--cluster-port", clusterPort}
		for _, further := range more {
			settings = append(settings, further()...)
		}
		node := StartRedis(t, settings...)
		Must(t, node.Client.ClusterAddSlotsRange(t.Context(), i*slots/masters, (i+1)*slots/masters-1).Err())
		Must(t, node.Client.Do(t.Context(), "cluster", "set-config-epoch", i+1).Err())
		for _, other := range nodes {
			Must(t, other.Client.Do(t.Context(), "cluster", "meet", "127.0.0.1", node.Port(), clusterPort).Err())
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
