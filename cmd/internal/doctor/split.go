package doctor

import (
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/redisconn"
)

const (
	redisSharing Topic = "Redis sharing"
	limiters     Topic = "Limiters"
)

// withSharing adds a finding if limiters that count under the prefix use more than one NATS.
func withSharing(ctx context.Context, client redis.Cmdable, prefix string, findings []Finding) []Finding {
	if !slices.ContainsFunc(findings, func(f Finding) bool { return f.Check == string(redisACL) && f.Level == OK }) {
		return findings // To look would fail, or leave a denial in the ACL log.
	}
	present, _ := redisconn.Present(ctx, client, prefix)
	for _, other := range present {
		if other.NATS != present[0].NATS {
			return append(findings, redisSharing.Failure("%s and %s share their counts but not a NATS, so changes and reports of use are refused",
				present[0].Replica, other.Replica).MendBy("give them the same --nats, or each its own --redis-prefix"))
		}
	}
	return findings
}

// checkLayouts finds nothing unless a running limiter keeps its counts elsewhere than this one would.
func (n NATS) checkLayouts(ctx context.Context, caller admin.Caller) []Finding {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
	defer cancel()
	running, _ := admin.ShowLimiters.Gather(ctx, caller) // None need be running.
	for _, other := range running {
		if other.Store.Layout != "" && other.Store.Layout != n.Layout {
			return []Finding{limiters.Failure("%s has %s, and these settings have %s, so they count apart", other.Replica, other.Store.Layout, n.Layout).
				MendBy("give every limiter the same")}
		}
	}
	return nil
}
