package outbound

import (
	"context"

	"github.com/weir/weir/outbound/internal/broadcast"
)

// RunBroadcast accepts broadcasts and notifies their recipients until ctx ends, and then returns nil.
// It waits for JetStream if it must. A limiter has to be running on the same NATS, to charge each publisher.
func RunBroadcast(ctx context.Context, cfg Config) error {
	return runRole(ctx, "broadcast", cfg, func(r runningRole) error {
		var service *broadcast.Service
		err := r.AwaitJetStream(ctx, func() (err error) {
			service, err = broadcast.Open(ctx, broadcast.Config{Store: r.store, Logger: r.Logger, Metrics: r.Metrics, Now: r.Now, Problems: r.Problems})
			return err
		})
		if err != nil {
			return err
		}
		return r.serve(ctx, service.Start)
	})
}
