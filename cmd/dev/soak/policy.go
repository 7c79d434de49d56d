package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
)

const (
	webhooksPerSecond = 4
	// ample is a limit that no user of a seed reaches.
	ample = 1_000_000

	tokensRule    = "tokens"
	broadcastRule = "broadcast"
	// lastRule refuses the check whose audit record marks the end of a seed.
	lastRule      = "last"
	twinSuffix    = "-twin"
	meteredSuffix = "-metered"
)

var rules = map[string]history.Rule{
	"window":      {Algorithm: "sliding_window", Limit: 10, OnStoreFailure: "closed", Metered: true},
	"bucket":      {Algorithm: "token_bucket", Limit: 10, OnStoreFailure: "open", Metered: true},
	"local":       {Algorithm: "fixed_window", Limit: 3, OnStoreFailure: "local", Metered: true},
	"log":         {Algorithm: "sliding_log", Limit: 4, Window: time.Second, OnStoreFailure: "closed", Metered: true},
	tokensRule:    {Algorithm: "fixed_window", Limit: ample, Unit: "tokens", OnStoreFailure: "closed", Metered: true},
	broadcastRule: {Algorithm: "fixed_window", Limit: ample, OnStoreFailure: "open"},
	lastRule:      {Algorithm: "fixed_window", Limit: 0, OnStoreFailure: "closed"},
}

// policyFile returns the policy file that the load expects. Its retries are many, so that no fault can turn
// a webhook into a dead letter.
func policyFile() string {
	var file strings.Builder
	fmt.Fprintf(&file, `ids: {keep: 24h, keep_with_units: 24h}
outbound:
  allow_networks: [127.0.0.1/32]
  retry: [%s1s]
  queues:
    webhooks: {rate: %d/second, per: [tenant]}
gateway:
  on_unreachable: closed
  jwt: {claims: {user: sub, tenant: tenant}}
  routes: [{path: /app/window, resource: window}, {path: /app/log, resource: log}]
rules:
`, strings.Repeat("1s, ", 15), webhooksPerSecond)
	for _, name := range slices.Sorted(maps.Keys(rules)) {
		rule := rules[name]
		window, shared := "365d", fmt.Sprintf("match: {resource: %s}, per: [user], on_store_failure: %s", name, rule.OnStoreFailure)
		if rule.Window > 0 {
			window = rule.Window.String()
		}
		if rule.Unit != "" {
			shared += ", unit: " + rule.Unit
		}
		fmt.Fprintf(&file, "  - {name: %s, %s, algorithm: %s, limit: %d/%s}\n", name, shared, rule.Algorithm, rule.Limit, window)
		fmt.Fprintf(&file, "  - {name: %s, %s, algorithm: fixed_window, limit: %d/365d}\n", name+twinSuffix, shared, ample)
		if rule.Metered { // It is no fixed window, so no restore can change a counter.
			fmt.Fprintf(&file, "  - {name: %s, %s, limit: %d/365d, meter: true}\n", name+meteredSuffix, shared, ample)
		}
	}
	return file.String()
}
