package gateway

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/gateway/internal/llm"
	"github.com/weir/weir/subjects"
)

const (
	// defaultOutput limits a call that sets no limit. Providers refuse one above their model's own, so it cannot
	// simply be what is left. A model that reasons needs more, and allows more.
	defaultOutput          = 16_384
	defaultReasoningOutput = 65_536
	// stepTokens is a stream's smallest step. Steps are multiples of it, so that they cost whole microusd.
	stepTokens = 100
	// A step is about one stepShare of the output so far, so a long stream takes few, and holds little in vain.
	stepShare = 16
	// Where a budget is far from spent, steps double instead, up to ampleStep and to one ampleShare of the room.
	ampleStep, ampleShare = 2000, 1000
	// One spareShare of the unspent budget is kept free for steps while several calls are open.
	spareShare = 4
	// maxRefundableSteps is how many of its latest steps a stream can give back. They hold most of its output.
	maxRefundableSteps = 32
	// maxStepWait is how long a stream pauses for a step that will soon fit.
	maxStepWait = 2 * time.Second
)

// modelCall pays for one call to a model.
type modelCall struct {
	*admission
	llm.Call
	check subjects.Check
	// whole says that the call reserves all that it may write, since its output is not seen as it is made.
	// Any other call is a stream that pays in steps.
	whole bool
	// limit is the most output that the provider is to write for each choice. It is 0 if Weir sets none.
	limit int64

	opening reserved
	opened  time.Time
	steps   []reserved
	// granted is the output that the opening and all steps have reserved.
	granted int64
	// ample is the step that the least room seen so far could well spare.
	ample   int64
	settled bool
}

type reserved struct {
	*client.Reservation
	usage llm.Usage
}

func (a *admission) newModelCall(check subjects.Check, call llm.Call) *modelCall {
	reasons := call.Effort == llm.Reasoning
	if call.Effort == llm.ModelsDefault {
		_, reasons = a.reasoningModels.Get(call.Model)
	}
	c := &modelCall{admission: a, Call: call, check: check, whole: reasons || !call.Stream, limit: cmp.Or(call.MaxOutput, defaultOutput)}
	switch {
	case call.Endpoint == llm.Embeddings:
		c.whole, c.limit, c.MinOutput = true, 0, 0
	case reasons:
		c.limit = cmp.Or(call.MaxOutput, defaultReasoningOutput)
	}
	return c
}

func unitsOf(u llm.Usage) map[string]int64 {
	return map[string]int64{
		subjects.InputTokens: u.Input, subjects.CachedInputTokens: u.CachedInput,
		subjects.CacheWriteTokens: u.CacheWrite, subjects.OutputTokens: u.Output,
	}
}

// reserve waits for its answer even if the client leaves, since what was sent is charged, and has to be settled.
func (c *modelCall) reserve(check subjects.Check) (*client.Reservation, error) {
	return c.reserveUnits(withSpanOf(c.background, c.r), check)
}

// firstCheck is the check for the prompt and so much output.
func (c *modelCall) firstCheck(stage subjects.Stage, output int64) (subjects.Check, llm.Usage) {
	usage := c.Prompt
	usage.Output = output
	check := c.check
	check.Stage, check.Units, check.Detail = stage, unitsOf(usage), true
	c.asked = &check
	return check, usage
}

// open makes the call's first reservation. If that does not fit, it waits for other calls to give back what they
// do not use, and only then asks for less.
func (c *modelCall) open() bool {
	least, full := c.MinOutput*c.Choices, c.limit*c.Choices
	if !c.whole {
		full = min(full, max(stepTokens, least))
	}
	if c.isBlocked() && !c.refuseForGood(least) {
		return false
	}
	for start, output, hasWaited := time.Now(), full, false; ; {
		waited := time.Since(start)
		overdue := waited > c.Bounds.OpenReservations
		opening, room, err := c.tryOpening(output, hasWaited, overdue)
		if err != nil {
			return c.fail(err)
		}
		if room == nil {
			return c.accept(&opening.Decision, nil) && c.begin(opening)
		}
		free, due := c.mayTake(room, overdue), min(full, room.Later)
		if overdue {
			due = max(least, due/2)
		}
		switch fits := min(full, free) / c.Choices * c.Choices; {
		case room.Later < least:
			if !c.refuseForGood(least) {
				return false
			}
		case free >= due && least <= fits && fits < output:
			output = fits
			continue
		case overdue:
			c.w.Header().Set("Retry-After", "1")
			return c.reject(http.StatusTooManyRequests, "What is left of the budget is reserved by calls that are still running. Try again soon.")
		}
		if output, hasWaited = full, true; !c.wait(min(max(waited/4, 10*time.Millisecond), time.Second).Milliseconds()) {
			return false
		}
	}
}

// tryOpening returns an opening whose decision is final, or else the room, which is too small for so much output.
// A call that has waited looks first, so that it does not keep taking the room of streams for a moment.
func (c *modelCall) tryOpening(output int64, lookFirst, overdue bool) (reserved, *subjects.Room, error) {
	check, usage := c.firstCheck(subjects.Opening, output)
	isShort := func(room *subjects.Room) bool { return room != nil && c.mayTake(room, overdue) < output }
	if lookFirst {
		if seen, _ := c.rules.client.Peek(c.r.Context(), check); isShort(seen.Room) { // The reservation meets the same error.
			return reserved{}, seen.Room, nil
		}
	}
	reservation, err := c.reserve(check)
	if err != nil {
		return reserved{}, nil, err
	}
	switch d := &reservation.Decision; {
	case !d.Allowed:
		return reserved{reservation, usage}, d.Room, nil
	case isShort(d.Room) && d.Room.Now < d.Room.Later:
		c.giveUp(reservation)
		return reserved{}, d.Room, nil
	}
	return reserved{reservation, usage}, nil, nil
}

// mayTake is the most output that an opening may reserve. A running stream cannot wait for room, since its provider
// would go on spending unseen. So while other calls are open, an opening leaves some for their steps and its own.
func (c *modelCall) mayTake(room *subjects.Room, overdue bool) int64 {
	if room.Now <= 0 || room.Now >= room.Later || c.Endpoint == llm.Embeddings {
		return room.Now
	}
	spare := room.Later / spareShare
	if !c.whole {
		spare = min(spare, max(0, c.limit*c.Choices-stepTokens))
	}
	if overdue { // The others may belong to a gateway that was killed.
		spare = min(spare, room.Now/2)
	}
	return room.Now - spare
}

// isBlocked looks for the block of a rule with a unit, which an opening does not meet.
func (c *modelCall) isBlocked() bool {
	if !slices.ContainsFunc(c.rules.policy.Rules, func(rule *policy.Rule) bool { return rule.Block > 0 && rule.Unit != "" }) {
		return false
	}
	check, _ := c.firstCheck("", 0)
	decision, _ := c.rules.client.Peek(c.r.Context(), check) // The opening meets the same error.
	return decision.Reason == subjects.Blocked
}

// refuseForGood asks for the least that the call could do with in an ordinary check, whose refusal is a hit, and has
// the true wait. It returns true if room has been made in the meantime.
func (c *modelCall) refuseForGood(least int64) bool {
	check, _ := c.firstCheck("", least)
	reservation, err := c.reserve(check)
	if err != nil {
		return c.fail(err)
	}
	c.giveUp(reservation)
	return c.accept(&reservation.Decision, nil)
}

func (c *modelCall) giveUp(reservation *client.Reservation) {
	c.refund(withSpanOf(c.background, c.r), reservation, client.Usage{Cost: new(int64), Units: unitsOf(llm.Usage{})}, refundAttempts)
}

// begin settles on the provider's limit, and waits for the call's turn.
func (c *modelCall) begin(opening reserved) bool {
	c.opening, c.opened, c.granted = opening, c.Now(), opening.usage.Output
	c.ample = ampleStep
	c.noteRoom(opening.Decision.Room)
	switch room := opening.Decision.Room; {
	case room == nil:
		c.limit = c.MaxOutput
	case c.whole:
		c.limit = c.granted / c.Choices
	case room.Lasting/c.Choices < c.limit:
		// The provider then ends a lone stream by itself, with its exact usage, even if it reasons unseen.
		c.limit = max(c.MinOutput, room.Lasting/c.Choices)
	default:
		c.limit = c.MaxOutput
	}
	if err := c.r.Context().Err(); err != nil {
		c.giveUp(opening.Reservation)
		return c.fail(err)
	}
	if !c.hold(c.asked, &opening.Decision) {
		c.Settle(llm.Usage{}, false) // A leaky bucket's queue has no turn whose return would refund the tokens.
		return false
	}
	return true
}

func (c *modelCall) noteRoom(room *subjects.Room) {
	if room != nil {
		c.ample = min(c.ample, room.Now/ampleShare)
	}
}

// Cover implements [llm.Budget].
func (c *modelCall) Cover(output int64) bool {
	for output > c.granted {
		// Once all that the provider may write is paid for, only one that ignores its limit needs stopping.
		if ceiling := c.limit * c.Choices; ceiling > 0 && c.granted >= ceiling && output <= ceiling+ceiling/4+stepTokens {
			return true
		}
		size := max(stepTokens, c.granted/stepShare, min(c.granted, c.ample)) / stepTokens * stepTokens
		if left := c.limit*c.Choices - c.granted; left > 0 {
			size = min(size, left)
		}
		if !c.takeStep(size) {
			return false
		}
	}
	return true
}

// takeStep reserves more output, or as much of it as is left.
func (c *modelCall) takeStep(size int64) bool {
	const attempts = 10 // An overloaded limiter says to wait a second, and that should not end a stream.
	check := c.check
	check.Stage, check.Headers = subjects.Step, false
	for range attempts {
		check.Units = map[string]int64{subjects.OutputTokens: size}
		step, err := c.reserve(check)
		if err != nil {
			return false
		}
		c.noteRoom(step.Decision.Room)
		switch d, wait := &step.Decision, time.Duration(step.Decision.RetryAfterMS)*time.Millisecond; {
		case d.Allowed:
			if len(c.steps) == maxRefundableSteps {
				c.steps = slices.Delete(c.steps, 0, 1)
			}
			c.steps, c.granted = append(c.steps, reserved{step, llm.Usage{Output: size}}), c.granted+size
			return true
		case d.Room != nil && d.Room.Now > 0:
			size = min(size, d.Room.Now)
		case wait == 0, wait > maxStepWait, retry.Sleep(c.r.Context(), wait) != nil:
			return false
		}
	}
	return false
}

// Settle implements [llm.Budget]. The steps that the output has filled stay as they are, since a bucket that
// has refilled gives nothing back. The others are refunded, and the opening takes the rest.
func (c *modelCall) Settle(used llm.Usage, reasoned bool) {
	if c.settled {
		return
	}
	c.settled = true
	if reasoned && c.Effort == llm.ModelsDefault {
		c.reasoningModels.Add(c.Model, struct{}{})
	}
	anchor, steps := c.opening, c.steps
	if last := len(steps) - 1; last >= 0 && c.Now().Sub(c.opened) >= c.rules.policy.IDs.KeepWithUnits {
		anchor, steps, used = steps[last], steps[:last], llm.Usage{Output: used.Output} // The opening's receipt has expired.
	}
	used.Output -= c.granted - anchor.usage.Output
	var refunded []reserved
	for _, step := range slices.Backward(steps) {
		if used.Output < 0 || step.usage.Output%stepTokens != 0 || step.Decision.Degraded {
			used.Output, refunded = used.Output+step.usage.Output, append(refunded, step)
		}
	}
	used.Output = max(0, used.Output)
	ctx := withSpanOf(c.background, c.r)
	c.refund(ctx, anchor.Reservation, client.Usage{Units: unitsOf(used)}, refundAttempts)
	for _, step := range refunded {
		c.refund(ctx, step.Reservation, client.Usage{Units: unitsOf(llm.Usage{})}, refundAttempts)
	}
}
