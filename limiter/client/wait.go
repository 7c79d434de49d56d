package client

import (
	"context"
	"time"

	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// Wait checks until the call is admitted, and returns when it is time to make it.
//
// After a refusal it sleeps until the retry time, or backs off from 1 s to 60 s if there is no exact
// one. Once the call is admitted it sleeps for a leaky bucket's delay. With under 10% of a limit left
// it also pauses for up to 5 s, to spread the rest over the window.
//
// It returns the refusal when waiting cannot help (forbidden, invalid_key, not_in_plan, over_capacity, a challenge),
// when the wait would outlast the deadline of ctx, and after [Config.Attempts] refusals with no
// exact retry time.
func (c *Client) Wait(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
	backoff, attempts := advice.Backoff(), 0
	for {
		decision, err := c.Check(ctx, check)
		if err != nil {
			return decision, err
		}
		wait := advice.Millis(decision.RetryAfterMS)
		switch {
		case decision.Allowed:
			wait = pauseBefore(ctx, &decision)
		case decision.Reason == subjects.Forbidden, decision.Reason == subjects.InvalidKey, decision.Reason == subjects.NotInPlan,
			decision.Reason == subjects.OverCapacity, decision.Action != "":
			return decision, nil
		case wait == 0, decision.Reason == subjects.Overloaded, decision.Reason == subjects.StoreUnavailable:
			attempts++
			if attempts == c.cfg.Attempts {
				return decision, nil
			}
			wait = max(wait, backoff())
		}
		if !decision.Allowed && !advice.EndsBeforeDeadline(ctx, wait) {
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

// pauseBefore is how long to wait before making an admitted call. A leaky bucket's delay must be
// kept. Slowing down is optional, and is skipped if it would take half of the caller's remaining time.
func pauseBefore(ctx context.Context, admitted *subjects.Decision) time.Duration {
	if admitted.DelayMS > 0 {
		return advice.Millis(admitted.DelayMS)
	}
	pause := advice.Slowdown(admitted.Limit, admitted.Remaining, time.Until(time.Unix(admitted.Reset, 0)))
	if !advice.EndsBeforeDeadline(ctx, 2*pause) {
		return 0
	}
	return pause
}
