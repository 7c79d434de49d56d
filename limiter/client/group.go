package client

import (
	"cmp"
	"context"
	"errors"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// CheckGroup charges all of the checks or none. It is for Weir's own gateway, and may change in any release.
//
// A Cost of 0 asks whether any room is left. The group is sent even if ctx ends first. There is always a decision
// for each check, which is empty if the error concerns it. The error is a [*subjects.Error], that of ctx, or one
// that wraps [ErrUnreachable].
func (c *Client) CheckGroup(ctx context.Context, terms check.Group, checks []subjects.Check) ([]subjects.Decision, error) {
	request := newPending(ctx)
	request.text, request.size, request.mustBeSent = compact.AppendGroup(request.text, terms, checks), len(checks), true
	decisions := make([]subjects.Decision, len(checks))
	replies, err := c.checks.ask(request)
	for i, reply := range replies {
		err = cmp.Or(err, readDecision(reply, &decisions[i]))
	}
	if errors.Is(err, ErrUnreachable) || ctx.Err() != nil {
		for i := range checks {
			if rejection := validate(&checks[i]); rejection != nil {
				return decisions, rejection
			}
		}
	}
	return decisions, err
}
