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

	tokensRule = "tokens"
	// refundsRule has a short window, and its checks are settled for no more than they reserved.
	refundsRule   = "refunds"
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
	"fixed":       {Algorithm: "fixed_window", Limit: 5, Window: 2 * time.Second, OnStoreFailure: "closed"},
	"sliding":     {Algorithm: "sliding_window", Limit: 8, Window: 3 * time.Second, OnStoreFailure: "open", Metered: true},
	"refill":      {Algorithm: "token_bucket", Limit: 6, Window: 4 * time.Second, OnStoreFailure: "closed"},
	refundsRule:   {Algorithm: "sliding_window", Limit: 1000, Window: 5 * time.Second, Unit: "tokens", OnStoreFailure: "closed"},
	lastRule:      {Algorithm: "fixed_window", Limit: 0, OnStoreFailure: "closed"},
}

// idsOf returns how long a seed's policy keeps ids. Even seeds keep them briefly, so that many expire. Odd seeds keep them
// throughout, so that a request which a fault has held up has no excuse to be charged twice.
func idsOf(seed uint64) history.IDs {
	if seed%2 == 0 {
		return history.IDs{Keep: 8 * time.Second, KeepWithUnits: 12 * time.Second}
	}
	return history.IDs{Keep: 24 * time.Hour, KeepWithUnits: 24 * time.Hour}
}

// policyFile returns the policy file that the load expects. Its retries are many, so that no fault can turn
// a webhook into a dead letter.
func policyFile(ids history.IDs) string {
	var file strings.Builder
	fmt.Fprintf(&file, `ids: {keep: %v, keep_with_units: %v}
outbound:
  allow_networks: [127.0.0.1/32]
  retry: [%s1s]
  queues:
    webhooks: {rate: %d/second, per: [tenant]}
gateway:
  on_unreachable: closed
  jwt: {claims: {user: sub, tenant: tenant}}
  routes:
    - {path: /app/window, resource: window}
    - {path: /app/log, resource: log}
    - {path: /app/fixed, resource: fixed}
    - {path: /app/refill, resource: refill}
rules:
`, ids.Keep, ids.KeepWithUnits, strings.Repeat("1s, ", 15), webhooksPerSecond)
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
