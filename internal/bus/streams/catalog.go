package streams

import (
	"maps"
	"slices"

	"github.com/weir/weir/internal/policy"
)

// Known describes one of the streams that Weir creates. A bucket goes by the name of its stream.
type Known struct {
	Name string
	// MaxBytes is what the stream reserves without a [Budget]. A bucket reserves nothing, except in an
	// account that requires a bound.
	MaxBytes int64
	// Roles lists the roles that open it.
	Roles []string
	// Optional means that those roles carry on without it.
	Optional bool
}

// These begin the names of the streams that a queue of the policy has.
const (
	pendingPrefix = "WEIR_WEBHOOKS_"
	keptPrefix    = "WEIR_WEBHOOK_KEPT_"

	pendingBytes = 1 << 30
	keptBytes    = 256 << 20
)

var outbound, broadcast = []string{"outbound"}, []string{"broadcast"}

// fixed lists the streams whose names do not depend on the policy. Each role describes its own streams,
// and a test of `weir serve` holds this list to what they create.
var fixed = []Known{
	{Name: "WEIR_EVENTS", MaxBytes: 1 << 30, Roles: []string{"limiter", "outbound", "audit", "alerts"}},
	{Name: "KV_weir_overrides", Roles: []string{"limiter", "outbound"}},
	{Name: "KV_weir_alerts", Roles: []string{"alerts"}},
	{Name: "WEIR_ALERTS", MaxBytes: 64 << 20, Roles: []string{"alerts"}},
	{Name: "WEIR_SET_ASIDE", MaxBytes: 16 << 20, Roles: []string{"audit"}, Optional: true},
	{Name: "WEIR_BROADCASTS", MaxBytes: 256 << 20, Roles: broadcast},
	{Name: "WEIR_BROADCAST_RECEIPTS", MaxBytes: 256 << 20, Roles: broadcast},
	{Name: "WEIR_NOTIFICATIONS", MaxBytes: 2 << 30, Roles: broadcast},
	{Name: "WEIR_WEBHOOK_RETRIES", MaxBytes: 1 << 30, Roles: outbound},
	{Name: "WEIR_WEBHOOK_DEAD", MaxBytes: 1 << 30, Roles: outbound},
	{Name: "WEIR_WEBHOOK_SECRETS", MaxBytes: 256 << 20, Roles: outbound},
	{Name: "WEIR_WEBHOOK_STAMPS", MaxBytes: 64 << 20, Roles: outbound},
	{Name: "WEIR_WEBHOOK_LEASES", MaxBytes: 16 << 20, Roles: outbound},
	{Name: "WEIR_WEBHOOK_HISTORY", MaxBytes: 512 << 20, Roles: outbound, Optional: true},
	{Name: "WEIR_WEBHOOK_PRIORITY", MaxBytes: 16 << 20, Roles: outbound, Optional: true},
}

// cooldowns exists only once a rule has a cooldown.
var cooldowns = Known{Name: "WEIR_COOLDOWNS", MaxBytes: 32 << 20, Roles: []string{"limiter"}, Optional: true}

// metered lists the streams that exist only once a rule has `meter`.
var metered = []Known{
	{Name: "WEIR_USAGE_JOURNAL", MaxBytes: 256 << 20, Roles: []string{"limiter", "usage"}},
	{Name: "WEIR_USAGE", MaxBytes: 1 << 30, Roles: []string{"usage"}},
}

// Catalog lists the streams that the roles create under a policy.
func Catalog(p *policy.Policy) []Known {
	known := slices.Concat(fixed, ofQueues(p))
	if p.Meters() {
		known = append(known, metered...)
	}
	if p.HasCooldowns() {
		known = append(known, cooldowns)
	}
	return known
}

func ofQueues(p *policy.Policy) (known []Known) {
	for _, name := range slices.Sorted(maps.Keys(p.Outbound.Queues)) {
		known = append(known, Known{Name: pendingPrefix + name, MaxBytes: pendingBytes, Roles: outbound})
		if p.Outbound.Queues[name].KeepDelivered > 0 {
			known = append(known, Known{Name: keptPrefix + name, MaxBytes: keptBytes, Roles: outbound, Optional: true})
		}
	}
	return known
}
