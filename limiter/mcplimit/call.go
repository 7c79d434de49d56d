package mcplimit

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/handoff"
	"github.com/weir/weir/limiter/internal/pace"
	"github.com/weir/weir/subjects"
)

// call is one tool call, from its charge to its settlement.
type call struct {
	*limiter
	check      subjects.Check
	header     http.Header
	broadcasts bool

	mu       sync.Mutex
	decision *subjects.Decision
	used     map[string]int64
}

type callKey struct{}

// Report adds to what the running tool has used of a unit that its [Tool] reserves. The sum replaces
// the reservation when the tool returns, even past the limit. Without a report the reservation
// stands, unless the tool fails while its caller is still waiting: then it is refunded.
func Report(ctx context.Context, unit string, amount int64) error {
	c, ok := ctx.Value(callKey{}).(*call)
	if !ok {
		return errors.New("mcplimit.Report: the context is not that of a limited tool call")
	}
	if _, reserved := c.check.Units[unit]; !reserved || c.broadcasts {
		return fmt.Errorf("mcplimit.Report: %s reserves no %q; list it in the tool's Units (0 is enough)", c.check.Resource, unit)
	}
	if amount < 0 {
		return fmt.Errorf("mcplimit.Report: %d %s is negative", amount, unit)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.used[unit] += amount
	return nil
}

// Broadcast sends a payload to the recipients, as the caller of the running tool, and returns how many
// distinct ones there are. The tool's [Tool] must have Broadcasts set. Return the error from the tool:
// for a refusal, its caller gets the usual result. One that wraps [client.ErrUnreachable] leaves it
// unknown whether the broadcast went out.
func Broadcast(ctx context.Context, recipients []string, payload json.RawMessage) (int, error) {
	c, ok := ctx.Value(callKey{}).(*call)
	if !ok || !c.broadcasts {
		return 0, errors.New("mcplimit.Broadcast: set Broadcasts for this tool in Config.Tools, or it would be charged twice")
	}
	check := c.check
	check.Resource = "broadcast.send"
	decision, err := c.weir.Broadcast(ctx, subjects.Broadcast{Check: check, Recipients: recipients, Payload: payload})
	if coded, ok := errors.AsType[*subjects.Error](err); ok && coded.Code != subjects.Unavailable {
		return 0, err
	} else if err != nil {
		return 0, c.unconfirmed(ctx, check.Resource, err)
	}
	if c.record(decision); !decision.Allowed {
		return 0, errors.New(c.explain(&decision))
	}
	return decision.Recipients, nil
}

// unconfirmed keeps a broadcast that may have been charged from being charged again as a call. Weir's own
// message is not passed on: it invites a resend, but each tool call has a new id.
func (c *call) unconfirmed(ctx context.Context, resource string, cause error) error {
	if c.decided() == nil {
		c.record(subjects.Decision{Allowed: true, Resource: resource, Degraded: true})
	}
	c.log.WarnContext(ctx, "a broadcast was not confirmed", "resource", c.check.Resource, "error", cause)
	return fmt.Errorf("%w, so the broadcast may or may not have gone out; sending it again could notify twice", client.ErrUnreachable)
}

func (c *call) serve(ctx context.Context, tool func(context.Context) (mcp.Result, error)) (mcp.Result, error) {
	c.used = map[string]int64{}
	ctx = context.WithValue(ctx, callKey{}, c)
	if c.broadcasts {
		return c.serveBroadcaster(ctx, tool)
	}
	reservation, err := c.charge(ctx)
	if err != nil {
		return c.reject(ctx, err)
	}
	decision := c.decided()
	if !decision.Allowed {
		return c.refuse(decision), nil
	}
	if err := pace.Sleep(ctx, pace.Millis(decision.DelayMS)); err != nil {
		return nil, err
	}
	result, err := tool(ctx)
	if reservation != nil {
		c.settle(ctx, reservation, err != nil || isError(result))
	}
	return withDecision(result, decision), err
}

func (c *call) serveBroadcaster(ctx context.Context, tool func(context.Context) (mcp.Result, error)) (mcp.Result, error) {
	// The tool may send progress before it broadcasts, which httplimit would take for an unjudged answer.
	handoff.Report(c.header, subjects.Decision{Allowed: true, Resource: c.check.Resource})
	result, err := tool(ctx)
	if c.decided() == nil {
		if _, err := c.charge(context.WithoutCancel(ctx)); err != nil {
			return c.reject(ctx, err)
		}
	}
	decision := c.decided()
	if !decision.Allowed {
		return c.refuse(decision), nil
	}
	return withDecision(result, decision), err
}

// charge records a decision. Only a check with units is reserved, since Weir has to remember each
// reservation.
func (c *call) charge(ctx context.Context) (*client.Reservation, error) {
	if len(c.check.Units) == 0 {
		decision, err := c.weir.Check(ctx, c.check)
		if err == nil {
			c.record(decision)
		}
		return nil, err
	}
	reservation, err := c.weir.Reserve(ctx, c.check)
	if err == nil {
		c.record(reservation.Decision)
	}
	return reservation, err
}

func (c *call) settle(ctx context.Context, reservation *client.Reservation, failed bool) {
	c.mu.Lock()
	used := maps.Clone(c.used)
	c.mu.Unlock()
	// A cancelled call is not refunded, or cancelling would be a way to have work done for nothing.
	if len(used) == 0 && failed && ctx.Err() == nil {
		for unit := range c.check.Units {
			used[unit] = 0
		}
	}
	if len(used) == 0 {
		return
	}
	if err := reservation.Settle(ctx, client.Usage{Units: used}); err != nil {
		c.log.WarnContext(ctx, "could not settle a tool call; its estimate stands", "resource", c.check.Resource, "error", err)
	}
}

func (c *call) record(decision subjects.Decision) {
	handoff.Report(c.header, decision)
	decision.Headers = nil
	c.mu.Lock()
	defer c.mu.Unlock()
	c.decision = &decision
}

func (c *call) decided() *subjects.Decision {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.decision
}
