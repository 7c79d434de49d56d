package client

import (
	"context"
	"time"

	"github.com/weir/weir/subjects"
)

const BatchesInFlight = maxBatchesInFlight

// Waiting counts the checks that have not been sent yet.
func (c *Client) Waiting() int {
	c.batcher.mu.Lock()
	defer c.batcher.mu.Unlock()
	if c.batcher.open == nil {
		return 0
	}
	return len(c.batcher.open.checks)
}

// NotePeak makes the client behave as if that many checks had just been waiting at once.
func (c *Client) NotePeak(checks int) {
	c.batcher.mu.Lock()
	defer c.batcher.mu.Unlock()
	c.batcher.recentPeak = checks
}

// CheckTogether sends the checks as one batch, in their order.
func (c *Client) CheckTogether(ctx context.Context, checks ...subjects.Check) (decisions []subjects.Decision, errs []error) {
	var pending []*pendingCheck
	for _, check := range checks {
		pending = append(pending, &pendingCheck{ctx: ctx, request: appendAnyForm(nil, &check)})
	}
	c.batcher.sender.send(ctx, pending)
	for _, check := range pending {
		decision, err := decisionOf(check.reply.get())
		decisions, errs = append(decisions, decision), append(errs, err)
	}
	return decisions, errs
}

// SleepWith replaces the client's sleeping.
func (c *Client) SleepWith(sleep func(context.Context, time.Duration) error) { c.sleep = sleep }

// ScheduleWith replaces the timers of the client's leases.
func (c *Client) ScheduleWith(afterFunc func(time.Duration, func()) *time.Timer) {
	c.afterFunc = afterFunc
}
