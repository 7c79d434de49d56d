package limiter

import (
	"context"

	"github.com/weir/weir/internal/simulation"
	"github.com/weir/weir/limiter/internal/simulator"
)

// Simulate runs past traffic through a policy, at the traffic's own times and with counters in memory.
// It is there for `weir simulate`, and its types are internal. To try a policy from a program, use
// package limitertest.
func Simulate(ctx context.Context, cfg simulation.Config) (simulation.Report, error) {
	return simulator.Run(ctx, cfg)
}
