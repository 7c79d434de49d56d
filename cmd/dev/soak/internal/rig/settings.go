package rig

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

// settingsFile is the name of the configuration file in each part's folder. Redis and Sentinel rewrite
// theirs, and so remember their roles when they are killed.
const settingsFile = "settings"

func (r *Rig) natsSetUp(name string) (settings string, command []string) {
	var routes []string
	for _, other := range natsNames {
		if other != name {
			routes = append(routes, fmt.Sprintf(`"nats://%s"`, loopback(r.routes[other].relayed)))
		}
	}
	settings = fmt.Sprintf(`server_name: %s
listen: %q
ping_interval: "3s"
ping_max: 2
logtime: true
# Streams reserve their largest size, but a seed writes only a few megabytes.
jetstream {store_dir: ".", max_file_store: 64GB}
cluster {name: soak, listen: %q, advertise: %q, no_advertise: true, routes: [%s]}
`, name, loopback(r.endpoints[name].direct), loopback(r.routes[name].direct), loopback(r.routes[name].relayed), strings.Join(routes, ", "))
	return settings, slices.Concat(r.cfg.NATS, []string{settingsFile})
}

// redisSetUp turns on the append-only file, so that a killed Redis keeps its data and only a failover
// can lose a charge.
func (r *Rig) redisSetUp(name string) (settings string, command []string) {
	settings = fmt.Sprintf(`bind 127.0.0.1
port %d
replica-announce-ip 127.0.0.1
replica-announce-port %d
save ""
appendonly yes
appendfsync no
repl-diskless-sync-delay 0
masteruser %s
masterauth unused
`, r.endpoints[name].direct, r.endpoints[name].relayed, name)
	for _, user := range slices.Concat(redisNames, sentinelNames) {
		settings += fmt.Sprintf("user %s on nopass ~* &* +@all\n", user)
	}
	if primary := redisNames[0]; name != primary {
		settings += fmt.Sprintf("replicaof 127.0.0.1 %d\n", r.endpoints[primary].relayed)
	}
	return settings, []string{"redis-server", "./" + settingsFile}
}

func (r *Rig) sentinelSetUp(name string) (settings string, command []string) {
	settings = fmt.Sprintf(`bind 127.0.0.1
port %[1]d
sentinel announce-ip 127.0.0.1
sentinel announce-port %[2]d
sentinel monitor main 127.0.0.1 %[3]d 2
sentinel known-replica main 127.0.0.1 %[4]d
sentinel down-after-milliseconds main %[5]d
sentinel failover-timeout main 5000
sentinel auth-user main %[6]s
sentinel auth-pass main unused
sentinel sentinel-user %[6]s
sentinel sentinel-pass unused
`, r.endpoints[name].direct, r.endpoints[name].relayed, r.endpoints[redisNames[0]].relayed, r.endpoints[redisNames[1]].relayed,
		history.FailoverDelay.Milliseconds(), name)
	for _, user := range sentinelNames {
		settings += fmt.Sprintf("user %s on nopass ~* &* +@all\n", user)
	}
	return settings, []string{"redis-server", "./" + settingsFile, "--sentinel"}
}

func (r *Rig) weirSetUp(name string) (settings string, command []string) {
	var natsURLs []string
	for _, node := range natsNames {
		natsURLs = append(natsURLs, fmt.Sprintf("nats://%s:unused@%s", name, loopback(r.endpoints[node].relayed)))
	}
	redisURL := fmt.Sprintf("redis://%s?master_name=main&client_name=%s", loopback(r.endpoints[sentinelNames[0]].relayed), name)
	for _, sentinel := range sentinelNames[1:] {
		redisURL += "&addr=" + loopback(r.endpoints[sentinel].relayed)
	}
	return r.cfg.Policy, []string{
		r.cfg.Weir, "serve", "--policy", settingsFile, "--data", ".", "--http", loopback(r.endpoints[name].direct),
		"--gateway", loopback(r.gateways[name].api), "--proxy", loopback(r.gateways[name].proxy),
		"--upstream", r.cfg.Upstream, "--jwt-secret", r.cfg.JWTSecret, "--log-format", "text",
		"--nats", strings.Join(natsURLs, ","), "--replicas", "3", "--redis-mode", "sentinel", "--redis", redisURL,
	}
}
