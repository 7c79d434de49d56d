// Package pace holds the waits of a well-behaved caller.
package pace

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// DefaultAttempts is how many tries a caller makes before it gives up.
const DefaultAttempts = 6

const (
	maxBackoff  = time.Minute
	maxSlowdown = 5 * time.Second
)

// Backoff returns a function that gives the next wait: 1 s, doubling, with up to 50% added, and
// never more than 60 s.
func Backoff() func() time.Duration {
	// The library jitters both ways, and after its cap: 1.25 s ± 20% is 1 s plus up to half.
	waits := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(1250*time.Millisecond),
		backoff.WithRandomizationFactor(0.2),
		backoff.WithMultiplier(2),
		backoff.WithMaxInterval(maxBackoff*5/4),
		backoff.WithMaxElapsedTime(0),
	)
	return func() time.Duration { return min(waits.NextBackOff(), maxBackoff) }
}

// Slowdown is the pause, of at most 5 s, that spreads the last tenth of a limit over the time until
// it resets: with 4 of 100 left and 10 s to go, 2 s. A limit of 10 or less has no such tenth.
func Slowdown(limit, remaining int64, untilReset time.Duration) time.Duration {
	if limit <= 10 || remaining < 0 || float64(remaining) >= float64(limit)/10 {
		return 0
	}
	return min(max(untilReset, 0)/time.Duration(remaining+1), maxSlowdown)
}

// Fits says whether a wait would end before ctx's deadline.
func Fits(ctx context.Context, wait time.Duration) bool {
	deadline, set := ctx.Deadline()
	return !set || wait < time.Until(deadline)
}

// Sleep waits, and returns ctx's error if that ends first.
func Sleep(ctx context.Context, wait time.Duration) error {
	if wait <= 0 {
		return nil
	}
	select {
	case <-time.After(wait):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Millis converts a wait in a decision.
func Millis(ms int64) time.Duration { return time.Duration(ms) * time.Millisecond }
