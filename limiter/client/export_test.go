package client

import (
	"context"
	"strings"
	"time"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/subjects"
)

const BatchesInFlight = maxBatchesInFlight

// Waiting counts the checks that have not been sent yet.
func (c *Client) Waiting() int {
	c.checks.mu.Lock()
	defer c.checks.mu.Unlock()
	if c.checks.open == nil {
		return 0
	}
	return len(c.checks.open.checks)
}

// NotePeak makes the client behave as if that many checks had just been waiting at once.
func (c *Client) NotePeak(checks int) {
	c.checks.mu.Lock()
	defer c.checks.mu.Unlock()
	c.checks.recentPeak = checks
}

// HoldSettlementsUntil makes the client behave as if a batch of settlements were in flight, with many more to come.
func (c *Client) HoldSettlementsUntil(count int) {
	c.settlements.mu.Lock()
	defer c.settlements.mu.Unlock()
	c.settlements.inFlight, c.settlements.recentPeak = 1, count*maxBatchesInFlight
}

// CheckTogether sends the checks as one batch, in their order.
func (c *Client) CheckTogether(ctx context.Context, checks ...subjects.Check) (decisions []subjects.Decision, errs []error) {
	var requests []*pending
	for _, check := range checks {
		requests = append(requests, &pending{ctx: ctx, text: compact.AppendCheck(nil, &check), size: 1})
	}
	c.checks.send(ctx, requests)
	decisions, errs = make([]subjects.Decision, len(checks)), make([]error, len(checks))
	for i, request := range requests {
		var replies [][]byte
		if replies, errs[i] = request.replies.get(); errs[i] == nil {
			errs[i] = readDecision(replies[0], &decisions[i])
		}
	}
	return decisions, errs
}

// SleepWith replaces the client's sleeping.
func (c *Client) SleepWith(sleep func(context.Context, time.Duration) error) { c.sleep = sleep }

// ScheduleWith replaces the timers of the client's leases.
func (c *Client) ScheduleWith(afterFunc func(time.Duration, func()) *time.Timer) {
	c.afterFunc = afterFunc
}

// InLineFor counts the callers of Wait that are in line for the counters of a rule.
func (c *Client) InLineFor(rule string) (count int) {
	c.lines.mu.Lock()
	defer c.lines.mu.Unlock()
	for name, line := range c.lines.byName {
		if strings.HasPrefix(name, rule+":") {
			count += line.places.Len()
		}
	}
	return count
}

// HoldAtMost lowers the bounds of Hold, until restore is called.
func HoldAtMost(forOne, inAll int) (restore func()) {
	usual := heldCalls.Shares
	heldCalls.Shares = fair.NewShares(forOne, inAll)
	return func() { heldCalls.Shares = usual }
}
