package main

import (
	"fmt"
	"strings"

	"github.com/weir/weir/cmd/internal/loadgen"
)

// pathSpec says how to measure one way of answering a workload.
type pathSpec struct {
	// key is the name that -paths takes.
	key, name string
	workload  loadgen.Workload
	// alone sends one request at a time.
	alone bool
	// A path of Weir's names the policy that it runs, and the door that is called.
	policy string
	door   func(*comparison, stack) loadgen.Target
	// compact says that the door is the Go client, whose batches a program of another release may not read.
	compact bool
	// Any other path has a peer, which starts its servers.
	peer func(*comparison) (loadgen.Target, servers)
}

// pathSpecs is in the order of a round, which keeps the paths that are compared close together.
var pathSpecs = []pathSpec{
	{key: "middleware", name: "Mixed load, middleware", workload: mixed, policy: "platform", door: viaMiddleware, compact: true},
	{key: "mixed", name: "Mixed load, Go client", workload: mixed, policy: "platform", door: viaClientAsMixed, compact: true},
	{key: "echo", name: "NATS echo", workload: loadgen.Standard, peer: (*comparison).echo},
	{key: "ids", name: "Platform with ids, JSON batches", workload: loadgen.Platform, policy: "platform", door: viaJSONBatches},
	{key: "flood", name: "Flood on refused keys", workload: loadgen.Flood, policy: "standard", door: viaRequest},
	{key: "rules", name: "1,000 rules", workload: loadgen.Standard, policy: "rules", door: viaRequest},
	{key: "identities", name: "A million identities", workload: crowd, policy: "crowd", door: viaRequest},
	{key: "metered", name: "Metered", workload: loadgen.Standard, policy: "metered", door: viaRequest},
	{key: "plain", name: "Three gates, request-reply", workload: loadgen.Standard, policy: "standard", door: viaRequest},
	{key: "client", name: "Three gates, Go client", workload: loadgen.Standard, policy: "standard", door: viaClient, compact: true},
	{key: "gubernator", name: "Gubernator", workload: loadgen.Standard, peer: (*comparison).gubernator},
	{key: "redis_rate", name: "redis_rate", workload: loadgen.Standard, peer: (*comparison).redisRate},
	{key: "lone-echo", name: "NATS echo, one at a time", workload: loadgen.Standard, alone: true, peer: (*comparison).echo},
	{key: "lone", name: "Three gates, one at a time", workload: loadgen.Standard, alone: true, policy: "standard", door: viaRequest},

	{key: "api", name: "HTTP API", workload: loadgen.Standard, policy: "gateway", door: throughAPI},
	{key: "bare-api", name: "HTTP API, bare server", workload: loadgen.Standard, peer: (*comparison).bareAPI},
	{key: "auth", name: "Forward auth", workload: signedIn, policy: "gateway", door: throughForwardAuth},
	{key: "bare-auth", name: "Forward auth, bare server", workload: signedIn, peer: (*comparison).bareForwardAuth},
	{key: "envoy", name: "Envoy's gRPC", workload: loadgen.Standard, policy: "gateway", door: throughEnvoyProtocol},
	{key: "bare-envoy", name: "Envoy's gRPC, bare server", workload: loadgen.Standard, peer: (*comparison).bareEnvoyProtocol},
	{key: "proxy", name: "Proxy, by API key", workload: loadgen.Standard, policy: "proxy", door: throughProxy},
	{key: "traefik", name: "Traefik, by API key", workload: loadgen.Standard, peer: (*comparison).traefik},
	{key: "lone-proxy", name: "Proxy, one at a time", workload: loadgen.Standard, alone: true, policy: "proxy", door: throughProxy},
	{key: "lone-traefik", name: "Traefik, one at a time", workload: loadgen.Standard, alone: true, peer: (*comparison).traefik},
}

// crowd is the standard workload with more counters than a processor's cache holds.
var crowd = loadgen.Workload{Resource: loadgen.Standard.Resource, Identities: 1_000_000, Tenants: loadgen.Standard.Tenants}

func pathKeys() (keys []string) {
	for _, spec := range pathSpecs {
		keys = append(keys, spec.key)
	}
	return keys
}

// policies holds each policy by its name. Every one gets a Weir of its own.
var policies = map[string]string{
	"standard": "extends: bench", "platform": "extends: platform", "rules": rulesPolicy(), "crowd": hourlyPolicy,
	"metered": meteredPolicy, "gateway": gatewayPolicy, "proxy": proxyPolicy,
}

// rulesPolicy fills the bench preset up with rules for other tools, services and tenants.
func rulesPolicy() string {
	const totalRules, inPreset = 1000, 4
	var policy strings.Builder
	policy.WriteString("extends: bench\nrules:\n")
	matches := []string{"resource: bench.tool%d", `resource: "bench.family%d.*"`, "service: s%d, operation: write", "resource: bench.call, tenant: other%d"}
	for i := range totalRules - inPreset {
		fmt.Fprintf(&policy, "  - {name: r%d, per: principal, limit: 60/minute, match: {"+matches[i%len(matches)]+"}}\n", i, i)
	}
	return policy.String()
}

// hourlyPolicy keeps every identity's counters in Redis for the whole comparison.
const hourlyPolicy = `extends: bench
rules:
  - {name: ip, per: ip, limit: 1000M/hour}
  - {name: principal, per: principal, limit: 1000M/hour}`

// meteredPolicy keeps the history of every check twice: for its principal and for its tenant.
const meteredPolicy = `extends: bench
rules:
  - {name: principal, per: principal, limit: 1000M/minute, meter: true}
  - {name: tenant-total, per: tenant, limit: 1000M/minute, meter: true}`

// gatewayPolicy gives every path the three rules of the bench preset. Leases last only a few seconds,
// so that the memory is measured after each has been renewed.
const gatewayPolicy = `extends: bench
gateway:
  trusted_proxies: [127.0.0.1]
  jwt: {jwks: jwks.json, claims: {tenant: org}}
  api_key_header: X-API-Key
  routes: [{path: /call, resource: bench.call}, {path: /events, stream: true}]
rules:
  - {name: streams, match: {resource: sse}, per: [principal], limit: 10, algorithm: concurrency, ttl: 15s}`

// proxyPolicy does what Traefik's rate limit does: it keeps one token bucket for each API key.
const proxyPolicy = `gateway: {api_key_header: X-API-Key}
rules: [{name: key, per: principal, limit: 100M/minute, algorithm: token_bucket}]`
