package streams

import (
	"maps"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/policy"
)

// Known describes one of the streams that Weir creates. A bucket goes by the name of its stream.
type Known struct {
	Name string
	// MaxBytes is what the stream reserves without a [Budget]. One that has none, such as a bucket, reserves
	// nothing, except in an account that requires a bound.
	MaxBytes int64
	// Roles lists the roles that open it.
	Roles []string
	// Optional means that those roles carry on without it.
	Optional bool
}

// With completes the settings that follow from how a role uses the stream, such as its subjects.
func (k Known) With(settings jetstream.StreamConfig) jetstream.StreamConfig {
	settings.Name, settings.MaxBytes = k.Name, k.MaxBytes
	return settings
}

// Bucket is the name of the bucket whose stream this is.
func (k Known) Bucket() string { return strings.TrimPrefix(k.Name, "KV_") }

// These begin the names of the streams that a queue of the policy has.
const (
	pendingPrefix = "WEIR_WEBHOOKS_"
	keptPrefix    = "WEIR_WEBHOOK_KEPT_"

	pendingBytes = 1 << 30
	keptBytes    = 256 << 20
)

var outbound, broadcast = []string{"outbound"}, []string{"broadcast"}

// Each stream has its name and its size here, and nowhere else.
var (
	Events       = Known{Name: "WEIR_EVENTS", MaxBytes: 1 << 30, Roles: []string{"limiter", "outbound", "audit", "alerts"}}
	Overrides    = Known{Name: "KV_weir_overrides", Roles: []string{"limiter", "outbound"}}
	Keys         = Known{Name: "WEIR_KEYS", Roles: []string{"limiter"}}
	AlertsState  = Known{Name: "KV_weir_alerts", Roles: []string{"alerts"}}
	Alerts       = Known{Name: "WEIR_ALERTS", MaxBytes: 64 << 20, Roles: []string{"alerts"}}
	SetAside     = Known{Name: "WEIR_SET_ASIDE", MaxBytes: 16 << 20, Roles: []string{"audit"}, Optional: true}
	UsageJournal = Known{Name: "WEIR_USAGE_JOURNAL", MaxBytes: 256 << 20, Roles: []string{"limiter", "usage"}}
	UsageHistory = Known{Name: "WEIR_USAGE", MaxBytes: 1 << 30, Roles: []string{"usage"}}
	Cooldowns    = Known{Name: "WEIR_COOLDOWNS", MaxBytes: 32 << 20, Roles: []string{"limiter"}, Optional: true}

	Broadcasts        = Known{Name: "WEIR_BROADCASTS", MaxBytes: 256 << 20, Roles: broadcast}
	BroadcastReceipts = Known{Name: "WEIR_BROADCAST_RECEIPTS", MaxBytes: 256 << 20, Roles: broadcast}
	Notifications     = Known{Name: "WEIR_NOTIFICATIONS", MaxBytes: 2 << 30, Roles: broadcast}
	WebhookRetries    = Known{Name: "WEIR_WEBHOOK_RETRIES", MaxBytes: 1 << 30, Roles: outbound}
	DeadLetters       = Known{Name: "WEIR_WEBHOOK_DEAD", MaxBytes: 1 << 30, Roles: outbound}
	WebhookSecrets    = Known{Name: "WEIR_WEBHOOK_SECRETS", MaxBytes: 256 << 20, Roles: outbound}
	WebhookStamps     = Known{Name: "WEIR_WEBHOOK_STAMPS", MaxBytes: 64 << 20, Roles: outbound}
	WebhookLeases     = Known{Name: "WEIR_WEBHOOK_LEASES", MaxBytes: 16 << 20, Roles: outbound}
	WebhookHistory    = Known{Name: "WEIR_WEBHOOK_HISTORY", MaxBytes: 512 << 20, Roles: outbound}
	WebhookPriority   = Known{Name: "WEIR_WEBHOOK_PRIORITY", MaxBytes: 16 << 20, Roles: outbound}
)

// Pending is the stream of a queue's webhooks that wait for a first attempt.
func Pending(queue string) Known {
	return Known{Name: pendingPrefix + queue, MaxBytes: pendingBytes, Roles: outbound}
}

// Kept is the stream of a queue's delivered webhooks.
func Kept(queue string) Known {
	return Known{Name: keptPrefix + queue, MaxBytes: keptBytes, Roles: outbound}
}

// fixed lists the streams that exist whatever the policy.
var fixed = []Known{
	Events,
	Overrides,
	Keys,
	AlertsState,
	Alerts,
	SetAside,
	Broadcasts,
	BroadcastReceipts,
	Notifications,
	WebhookRetries,
	DeadLetters,
	WebhookSecrets,
	WebhookStamps,
	WebhookLeases,
	WebhookHistory,
	WebhookPriority,
}

// metered lists the streams that exist only once a rule has `meter`.
var metered = []Known{UsageJournal, UsageHistory}

// Catalog lists the streams that the roles create under a policy.
func Catalog(p *policy.Policy) []Known {
	known := slices.Concat(fixed, ofQueues(p))
	if p.Meters() {
		known = append(known, metered...)
	}
	if p.HasCooldowns() {
		known = append(known, Cooldowns)
	}
	return known
}

func ofQueues(p *policy.Policy) (known []Known) {
	for _, name := range slices.Sorted(maps.Keys(p.Outbound.Queues)) {
		known = append(known, Pending(name))
		if p.Outbound.Queues[name].KeepDelivered > 0 {
			known = append(known, Kept(name))
		}
	}
	return known
}
