package client

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/subjects"
)

// A process holds at most maxHeld calls, of which one tenant or principal that is alone may have maxHeldForOne.
const maxHeld, maxHeldForOne = 20_000, 16_000

// maxLate is how long after its turn a call may still leave.
const maxLate = 250 * time.Millisecond

// heldCalls is shared by all clients, since what it bounds is the memory of the process.
var heldCalls = struct {
	sync.Mutex
	*fair.Shares
}{Shares: fair.NewShares(maxHeldForOne, maxHeld)}

// Hold is for a server that has checked a request: it sleeps for the decision's delay, if there is one. If ctx
// ends first, it gives the turn back and returns the error of ctx.
//
// It returns the decision, or a refusal as overloaded if the process holds too many calls already. Those who
// have the most waiting are refused first. A call that wakes well after its turn, as when the process was frozen,
// waits for a new one, and is refused if none is free.
func (c *Client) Hold(ctx context.Context, check subjects.Check, decision subjects.Decision) (subjects.Decision, error) {
	if !decision.Allowed || decision.DelayMS == 0 {
		return decision, nil
	}
	owner := fair.Named(cmp.Or(check.Tenant, check.APIKey, check.User, check.Token))
	if key := decision.Key; key != nil && key.Tenant != "" {
		owner = fair.Named(key.Tenant)
	}
	heldCalls.Lock()
	taken := heldCalls.Take(owner, 1)
	heldCalls.Unlock()
	if !taken {
		c.GiveUp(ctx, check, decision)
		refuseAdmitted(&decision, subjects.Overloaded, time.Second)
		return decision, nil
	}
	defer func() {
		heldCalls.Lock()
		defer heldCalls.Unlock()
		heldCalls.Release(owner, 1)
	}()
	if late := c.sleepUntilTurn(ctx, check, decision); !late || decision.Turn == "" {
		return decision, ctx.Err()
	}
	// Otherwise all the calls whose turns have passed would leave at once.
	again := check
	again.ID, again.Stage = "", subjects.NewTurn
	again = withID(again)
	next, err := c.Check(ctx, again)
	if err == nil && next.Allowed {
		c.sleepUntilTurn(ctx, again, next)
	}
	if err = cmp.Or(ctx.Err(), err); err != nil || !next.Allowed {
		c.GiveUp(ctx, check, decision)
	}
	if err == nil && !next.Allowed {
		refuseAdmitted(&decision, next.Reason, advice.Millis(next.RetryAfterMS))
	}
	return decision, err
}

// sleepUntilTurn gives the turn back if ctx ends first. Otherwise it says whether it woke too late for the turn.
func (c *Client) sleepUntilTurn(ctx context.Context, check subjects.Check, decision subjects.Decision) (late bool) {
	// A test's clock can cut the delay short, but one that stands still does not hold a request for ever.
	start, delay := time.Now(), advice.Millis(decision.DelayMS)
	timed, cancel := context.WithTimeout(ctx, delay)
	defer cancel()
	_ = c.cfg.Clock.Sleep(timed, delay)
	if ctx.Err() != nil {
		c.GiveUp(ctx, check, decision)
		return false
	}
	return time.Since(start) > delay+maxLate
}

// GiveUp returns the turn of a call that will not be made, so that a later call can have it. The call is
// refunded under its other rules too. It does nothing if the decision has no turn.
func (c *Client) GiveUp(ctx context.Context, check subjects.Check, decision subjects.Decision) {
	if check.ID = decision.Turn; decision.Turn != "" {
		c.giveBack(ctx, check)
	}
}

// giveBack settles a check as nothing.
func (c *Client) giveBack(ctx context.Context, check subjects.Check) {
	nothing := Usage{Cost: new(int64), Units: map[string]int64{}}
	for unit := range check.Units {
		nothing.Units[unit] = 0
	}
	reservation := Reservation{Decision: subjects.Decision{Allowed: true}, client: c, check: compact.AppendCheck(nil, &check)}
	_ = reservation.Settle(ctx, nothing) // A turn that cannot be given back passes unused, which keeps the limit.
}

// refuseAdmitted turns a decision into a refusal, for a call that cannot wait for its turn.
func refuseAdmitted(d *subjects.Decision, reason subjects.Reason, retryAfter time.Duration) {
	d.Allowed, d.Reason, d.RetryAfterMS = false, reason, retryAfter.Milliseconds()
	d.Remaining, d.DelayMS, d.Turn = 0, 0, ""
	if d.Headers != nil {
		d.Headers = advice.Headers(d, advice.Quota{}, time.Now())
	}
}
