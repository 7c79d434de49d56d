package client

import (
	"context"
	"time"

	"github.com/weir/weir/limiter/internal/pace"
	"github.com/weir/weir/subjects"
)

// Wait checks until the call is admitted, and returns when it is time to make it.
//
// It sleeps for a refusal's retry time, which spends no attempt, and for a leaky bucket's delay.
// With under 10% of a limit left it pauses for up to 5 s, to spread the rest over the window. Without
// an exact retry time it backs off from 1 s to 60 s.
//
// It returns the refusal when waiting cannot help (forbidden, over_capacity, a challenge), when the
// wait would outlast ctx's deadline, and after [Config.Attempts].
func (c *Client) Wait(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
	backoff, attempts := pace.Backoff(), 0
	for {
		decision, err := c.Check(ctx, check)
		if err != nil {
			return decision, err
		}
		wait := pace.Millis(decision.RetryAfterMS)
		switch {
		case decision.Allowed:
			wait = pauseBefore(ctx, &decision)
		case decision.Reason == subjects.Forbidden, decision.Reason == subjects.OverCapacity, decision.Action != "":
			return decision, nil
		case wait == 0, decision.Reason == subjects.Overloaded, decision.Reason == subjects.StoreUnavailable:
			if attempts++; attempts == c.cfg.Attempts {
				return decision, nil
			}
			wait = max(wait, backoff())
		}
		if !decision.Allowed && !pace.Fits(ctx, wait) {
			return decision, nil
		}
		if err := c.sleep(ctx, wait); err != nil {
			return subjects.Decision{}, err
		}
		if decision.Allowed {
			return decision, nil
		}
	}
}

// pauseBefore is how long to hold an admitted call. A leaky bucket's delay is owed, whereas slowing
// down is a courtesy, which may not take more than half of the time that the caller has left.
func pauseBefore(ctx context.Context, admitted *subjects.Decision) time.Duration {
	if admitted.DelayMS > 0 {
		return pace.Millis(admitted.DelayMS)
	}
	pause := pace.Slowdown(admitted.Limit, admitted.Remaining, time.Until(time.Unix(admitted.Reset, 0)))
	if !pace.Fits(ctx, 2*pause) {
		return 0
	}
	return pause
}
