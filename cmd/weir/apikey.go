package main

import (
	"context"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// keyLookupTimeout bounds the questions that find out how a key is counted. The operator may lack permission for some.
const keyLookupTimeout = 3 * time.Second

// keyIDs returns the api_key values under which a key is counted, the likeliest first. An operator types it as the
// customer has it, but only a program's check carries it so: the proxy and forward auth send its SHA-256.
func (r *remote) keyIDs(ctx context.Context, key string) []string {
	if key == "" {
		return []string{key}
	}
	nc, err := r.connect()
	if err != nil {
		return []string{key} // The command's own request reports this.
	}
	defer nc.Close()
	ctx, cancel := context.WithTimeout(ctx, keyLookupTimeout)
	defer cancel()
	digest := subjects.Check{APIKey: check.KeyDigest(key)}
	if reply, _ := call[subjects.UsageReply](ctx, nc, subjects.UsageSubject, digest); reply.Key != nil {
		return []string{digest.APIKey} // An issued key is counted under its SHA-256 at every door.
	}
	inUse := slices.DeleteFunc([]string{key, check.KeyDigest(key)}, func(id string) bool {
		reply, _ := call[subjects.UsageReply](ctx, nc, subjects.UsageSubject, subjects.Check{APIKey: id})
		return !slices.ContainsFunc(reply.Usage, func(rule subjects.RuleUsage) bool { return rule.Used > 0 })
	})
	switch {
	case len(inUse) > 0:
		return inUse
	case !check.IsKeyDigest(key) && gatewayReadsKeys(ctx, nc):
		return []string{check.KeyDigest(key)}
	default:
		return []string{key}
	}
}

// gatewayReadsKeys says whether a proxy or forward auth is in use, and looks for keys. Forward auth shares its port with
// the APIs, so it is in use only if it has been asked, or the policy lists it.
func gatewayReadsKeys(ctx context.Context, nc *nats.Conn) bool {
	document, err := admin.ShowPolicy.All(ctx, admin.Over(nc), admin.PolicyRequest{})
	if err != nil || document.Gateway == nil || document.Gateway.APIKeyHeader == "" {
		return false
	}
	gateways, _ := admin.ShowGateways.Gather(ctx, admin.Over(nc))
	return slices.ContainsFunc(gateways, func(g admin.GatewayStatus) bool {
		var asked int64
		for _, count := range g.Requests[admin.ForwardAuth] {
			asked += count
		}
		return g.Addresses[admin.Proxy] != "" || asked > 0 || slices.Contains(document.Doors, policy.ForwardAuth.Name)
	})
}
