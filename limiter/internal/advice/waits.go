package advice

import (
	"context"
	"time"

	"github.com/weir/weir/internal/retry"
)

// DefaultAttempts is how many tries a caller makes before it gives up.
const DefaultAttempts = 6

const (
	maxBackoff  = time.Minute
	maxSlowdown = 5 * time.Second
)

// Backoff returns a function that gives the next wait each time it is called. The waits start at 1 s
// and double, each has up to 50% added at random, and none is longer than 60 s.
func Backoff() func() time.Duration {
	// A retry.Policy both adds and takes away jitter, and does so after its cap. So the pauses are a
	// quarter longer here: 1.25 s, give or take 20%, is the range from 1 s to 1.5 s.
	next := retry.Policy{First: 1250 * time.Millisecond, Longest: maxBackoff * 5 / 4, Growth: 2, Jitter: 0.2}.Pauses()
	return func() time.Duration { return min(next(), maxBackoff) }
}

// Slowdown is the pause that spreads the last tenth of a limit over the time until the limit resets.
// With 4 of 100 left and 10 s to go, it is 2 s. It is never more than 5 s, and it is zero while a
// tenth or more is left, and for a limit of 10 or less.
func Slowdown(limit, remaining int64, untilReset time.Duration) time.Duration {
	if limit <= 10 || remaining < 0 || float64(remaining) >= float64(limit)/10 {
		return 0
	}
	return min(max(untilReset, 0)/time.Duration(remaining+1), maxSlowdown)
}

// EndsBeforeDeadline says whether a wait that began now would be over before the deadline of ctx.
func EndsBeforeDeadline(ctx context.Context, wait time.Duration) bool {
	deadline, set := ctx.Deadline()
	return !set || wait < time.Until(deadline)
}

// Millis converts a number of milliseconds, which is how a decision gives a wait.
func Millis(ms int64) time.Duration { return time.Duration(ms) * time.Millisecond }
