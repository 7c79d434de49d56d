package client

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// Clock is the time by which [Client.Wait] sleeps. A test can give one that it moves.
type Clock interface {
	Now() time.Time
	// Sleep returns the error of ctx if that ends first.
	Sleep(ctx context.Context, d time.Duration) error
}

type systemClock struct{}

func (systemClock) Now() time.Time { return time.Now() }

func (systemClock) Sleep(ctx context.Context, d time.Duration) error { return retry.Sleep(ctx, d) }

// Wait returns when it is time to make a call, under any rule. The client's callers go in the order in which
// they came, and a call is at most one hit, however often it is refused.
//
// Under a rule with a wait it sleeps until its turn, and gives that back if ctx ends first. After a refusal
// it sleeps until the retry time, or backs off from 1 s to 60 s if there is no exact one. With under 10% of a
// limit left, a lone caller also pauses for up to 5 s, to spread the rest over the window. While Weir or
// Redis is away, calls keep to the last pace that the client knew, or to 10 a second if it knew none.
//
// It returns the refusal when waiting cannot help (forbidden, invalid_key, not_in_plan, over_capacity, a
// challenge), when the wait would outlast the deadline of ctx, and after [Config.Attempts] refusals with no
// exact retry time.
func (c *Client) Wait(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
	w := &waiter{Client: c, check: withID(check), caller: callerOf(&check), backoff: advice.Backoff()}
	w.check.Pace = true
	defer w.leaveLine()
	if err := w.joinLine(ctx, c.lines.nameFor(w.caller)); err != nil {
		return subjects.Decision{}, err
	}
	for {
		decision, err := w.ask(ctx)
		done := true
		switch {
		case err != nil:
		case decision.Allowed:
			done, err = w.goAhead(ctx, &decision)
		default:
			done, err = w.sitOut(ctx, &decision)
		}
		if err != nil {
			return subjects.Decision{}, err
		}
		if done {
			if !check.Pace {
				decision.Pace = nil
			}
			return decision, nil
		}
	}
}

// waiter is one call of [Client.Wait].
type waiter struct {
	*Client
	check subjects.Check
	// caller is the same for the checks that differ only in their amounts.
	caller string
	// line is the last that it joined, and place is nil once it has left that.
	line     *line
	place    *place
	backoff  func() time.Duration
	attempts int
}

// ask sends the check. If the limit is far from spent, it lets the next in line ask at the same time.
func (w *waiter) ask(ctx context.Context) (subjects.Decision, error) {
	asked := w.cfg.Clock.Now()
	var known lineState
	w.lines.update(w.line, func(state *lineState) {
		known, state.spare = *state, max(0, state.spare-1)
	})
	if known.spare > 0 {
		w.leaveLine()
	}
	if asked.Before(known.silentUntil) {
		return w.decideWithoutWeir(&w.check, unreachable(nats.ErrTimeout))
	}
	w.check.Retry = w.check.Retry || known.refused
	decision, err := w.Check(ctx, w.check)
	if err != nil && ctx.Err() != nil {
		go w.giveBack(ctx, w.check) // It may have been charged.
	}
	now := w.cfg.Clock.Now()
	w.lines.update(w.line, func(state *lineState) {
		state.spare = spareCalls(&w.check, &decision)
		state.refused = state.refused && state.spare == 0
		state.hopeless = state.hopeless && !decision.Allowed
		if decision.Degraded && now.Sub(asked) >= w.cfg.Timeout/2 {
			state.silentUntil = now.Add(w.cfg.Timeout)
		}
	})
	return decision, err
}

// spareCalls is how many calls may ask at once after a decision. Asking one at a time keeps them in order, but
// allows only one for each round trip.
func spareCalls(check *subjects.Check, decision *subjects.Decision) int64 {
	const plenty, shortGap = 1000, 5 * time.Millisecond
	switch {
	case !decision.Allowed || decision.Degraded:
		return 0
	case decision.Pace == nil, decision.Turn != "" && gapOf(decision.Pace) < shortGap:
		return plenty
	case decision.Turn != "" || decision.DelayMS > 0:
		return 0
	}
	amount := max(check.Cost, 1)
	for _, units := range check.Units {
		amount += units
	}
	return min(plenty, decision.Remaining/amount/100) // Many processes may be doing the same.
}

// goAhead sleeps until an admitted call is to be made. It is not done if the call has to ask again.
func (w *waiter) goAhead(ctx context.Context, decision *subjects.Decision) (done bool, err error) {
	// A call that nobody counted is let go no further ahead than this, so the rest are counted once Weir is back.
	horizon := max(time.Second, w.cfg.Timeout)
	wait, counter, booked := w.paces.book(w.caller, decision, w.cfg.Clock.Now(), min(horizon, 5*time.Second))
	if (decision.Turn != "" || decision.Degraded) && wait > 0 && !advice.EndsBeforeDeadline(ctx, wait) {
		w.leaveLine()
		if decision.Turn != "" {
			w.giveBack(ctx, w.check)
		}
		refuseAdmitted(decision, subjects.Limited, wait)
		return true, nil
	}
	switch {
	case !booked:
		return false, w.sleepInLine(ctx, counter, min(wait, time.Second)/2)
	case wait == 0 && decision.Turn == "" && !decision.Degraded && w.lines.isAlone(w.line):
		wait = w.slowdown(ctx, decision)
	default:
		w.leaveLine()
	}
	if wait > 0 {
		err = w.sleep(ctx, wait)
	}
	if err != nil {
		w.leaveLine()
		w.giveBack(ctx, w.check)
	}
	return true, err
}

// slowdown is optional, and is skipped if it would take half of the caller's remaining time.
func (w *waiter) slowdown(ctx context.Context, admitted *subjects.Decision) time.Duration {
	pause := advice.Slowdown(admitted.Limit, admitted.Remaining, time.Unix(admitted.Reset, 0).Sub(w.cfg.Clock.Now()))
	if !advice.EndsBeforeDeadline(ctx, 2*pause) {
		return 0
	}
	return pause
}

// sitOut waits after a refusal. It is done if the caller is to get that refusal.
func (w *waiter) sitOut(ctx context.Context, refusal *subjects.Decision) (done bool, err error) {
	wait := advice.Millis(refusal.RetryAfterMS)
	switch reason := refusal.Reason; {
	case reason == subjects.Forbidden, reason == subjects.InvalidKey, reason == subjects.NotInPlan,
		reason == subjects.OverCapacity, refusal.Action != "":
		return true, nil
	case wait == 0, reason == subjects.Overloaded, reason == subjects.StoreUnavailable:
		w.attempts++
		w.lines.update(w.line, func(state *lineState) {
			state.hopeless = state.hopeless || w.attempts == w.cfg.Attempts
			done = state.hopeless
		})
		wait = max(wait, w.backoff())
	}
	if done || !advice.EndsBeforeDeadline(ctx, wait) {
		return true, nil
	}
	w.check.Retry = true
	w.lines.update(w.line, func(state *lineState) { state.refused = true })
	name := w.line.name
	if refusal.Pace != nil {
		name = refusal.Pace.Counter
		w.lines.remember(w.caller, name)
	}
	return false, w.sleepInLine(ctx, name, wait)
}

// sleepInLine sleeps at the head of the named line. If others are ahead there, it waits for them instead.
func (w *waiter) sleepInLine(ctx context.Context, name string, wait time.Duration) error {
	until := w.cfg.Clock.Now().Add(wait)
	if w.place == nil || w.line.name != name {
		if err := w.joinLine(ctx, name); err != nil || (w.place != nil && w.place.queued) {
			return err
		}
	}
	w.lines.update(w.line, func(state *lineState) { state.refused, state.spare, state.asleepUntil = true, 0, until })
	return w.sleep(ctx, wait)
}

// joinLine returns when the waiter is first in the named line. It stays out of a line that will not move before
// its deadline, so that it learns at once that it is refused.
func (w *waiter) joinLine(ctx context.Context, name string) error {
	now := w.cfg.Clock.Now()
	line, place := w.lines.join(name, func(state *lineState) bool {
		return !state.asleepUntil.After(now) || advice.EndsBeforeDeadline(ctx, state.asleepUntil.Sub(now))
	})
	w.leaveLine() // Leaving last keeps the order of those who move from one line to another.
	if w.line, w.place = line, place; place == nil {
		return nil
	}
	select {
	case <-place.first:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (w *waiter) leaveLine() {
	if w.place != nil {
		w.lines.leave(w.line, w.place)
		w.place = nil
	}
}
