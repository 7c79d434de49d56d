package redisstore

import (
	"context"
	"time"

	"github.com/weir/weir/internal/redisconn"
)

// Layout is the store's [redisconn.Layout].
func (s *Store) Layout() string {
	placement := ByKey
	if s.placement.spread {
		placement = Spread
	}
	return redisconn.Layout(s.partitions[0].prefix, len(s.partitions), placement)
}

// Renew is [redisconn.Presence.Renew] under the store's prefix.
func (s *Store) Renew(ctx context.Context, own redisconn.Presence, lifetime time.Duration) ([]redisconn.Presence, error) {
	if outage := s.Outage(); outage != nil {
		return nil, outage.Err
	}
	return own.Renew(ctx, s.client, s.partitions[0].prefix, lifetime)
}
