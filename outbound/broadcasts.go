package outbound

import (
	"context"

	"github.com/weir/weir/internal/streams"
	"github.com/weir/weir/outbound/internal/broadcast"
)

// RunBroadcast accepts broadcasts and fans them out until ctx ends, and then returns nil. It waits for
// JetStream if it must. A limiter has to be running on the same NATS, since it makes the charge.
func RunBroadcast(ctx context.Context, cfg Config) error {
	client, err := cfg.complete()
	if err != nil {
		return err
	}
	defer client.JetStream.CleanupPublisher()
	var service *broadcast.Service
	if err := streams.Retry(ctx, cfg.Logger, func() (err error) {
		service, err = broadcast.Open(ctx, broadcast.Config{Store: client, Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now})
		return err
	}); err != nil {
		return unlessStopped(ctx, err)
	}
	return cfg.serve(ctx, service.Start)
}
