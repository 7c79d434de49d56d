package mcplimit

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"

	"github.com/nats-io/nuid"

	weircheck "github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/subjects"
)

// call is the account of one tool call, from its charge to its settlement. It outlives a request
// when the tool asks for more input, and is then shared by each [round].
type call struct {
	weir       *client.Client
	log        *slog.Logger
	check      subjects.Check
	broadcasts bool
	// showGates is set if the application itself asked for detail, which the middleware always does.
	showGates bool
	// reservation is nil unless the check has units and has been charged.
	reservation *client.Reservation

	mu       sync.Mutex
	decision *subjects.Decision
	used     map[string]int64
}

func newCall(weir *client.Client, log *slog.Logger, check subjects.Check, broadcasts bool) *call {
	c := &call{weir: weir, log: log, check: check, broadcasts: broadcasts, showGates: check.Detail, used: map[string]int64{}}
	c.check.Detail = true // A refusal then describes its rule.
	return c
}

// Report adds to what the running tool has used of a unit that its [Tool] reserves. The sum replaces
// the reservation when the tool returns, even past the limit. Without a report the reservation
// stands, unless the tool fails while its caller is still waiting: then it is refunded.
//
// A tool that has a Model, or reserves any tokens, can report every kind, such as [subjects.OutputTokens].
func Report(ctx context.Context, unit string, amount int64) error {
	r, ok := ctx.Value(roundKey{}).(*round)
	if !ok {
		return errors.New("mcplimit.Report: the context is not that of a limited tool call")
	}
	c := r.call
	if !weircheck.CanSettle(c.check.Units, unit) || c.broadcasts {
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
// distinct ones there are. The tool's [Tool] must have Broadcasts set.
//
// Return its error from the tool. If the broadcast was refused, the tool's caller then gets the usual
// refusal. If the error wraps [client.ErrUnreachable], it is unknown whether the broadcast went out.
func Broadcast(ctx context.Context, recipients []string, payload json.RawMessage) (int, error) {
	r, ok := ctx.Value(roundKey{}).(*round)
	if !ok || !r.call.broadcasts {
		return 0, errors.New("mcplimit.Broadcast: set Broadcasts for this tool in Config.Tools, or it would be charged twice")
	}
	defer r.reportToHTTP()
	return r.call.broadcast(ctx, recipients, payload)
}

func (c *call) broadcast(ctx context.Context, recipients []string, payload json.RawMessage) (int, error) {
	check := c.check
	check.Resource = "broadcast.send"
	decision, err := c.weir.Broadcast(ctx, subjects.Broadcast{Check: check, Recipients: recipients, Payload: payload})
	if rejection, ok := errors.AsType[*subjects.Error](err); ok && rejection.Code != subjects.Unavailable {
		return 0, err
	}
	if err != nil {
		// The broadcast may have been charged, so the call must not be charged as well.
		if c.decided() == nil {
			c.record(subjects.Decision{Allowed: true, Resource: check.Resource, Degraded: true})
		}
		c.log.WarnContext(ctx, "a broadcast was not confirmed", "resource", c.check.Resource, "error", err)
		// Weir's own message says to send it again. That is safe only with the same id, and a model's
		// next call would have a new one.
		return 0, fmt.Errorf("%w, so the broadcast may or may not have gone out; sending it again could notify twice", client.ErrUnreachable)
	}
	c.record(decision)
	if !decision.Allowed {
		return 0, errors.New(mcpcall.Explain(&check, &decision))
	}
	return decision.Recipients, nil
}

// charge asks Weir and records its decision. Only a check with units is reserved, since Weir has to
// remember each reservation.
func (c *call) charge(ctx context.Context) error {
	if len(c.check.Units) == 0 {
		decision, err := c.weir.Check(ctx, c.check)
		if err != nil {
			return err
		}
		c.record(decision)
		return nil
	}
	c.check.ID = cmp.Or(c.check.ID, nuid.Next()) // Another replica may have to settle it.
	reservation, err := c.weir.Reserve(ctx, c.check)
	if err != nil {
		return err
	}
	c.reservation = reservation
	c.record(reservation.Decision)
	return nil
}

// settle replaces the reserved units by those that the tool reported. If it reported none, the
// reservation stands, or is given back if refund is set.
func (c *call) settle(ctx context.Context, refund bool) {
	c.mu.Lock()
	used := maps.Clone(c.used)
	c.mu.Unlock()
	if len(used) == 0 && refund {
		for unit := range c.check.Units {
			used[unit] = 0
		}
	}
	if c.reservation == nil || c.broadcasts || len(used) == 0 {
		return
	}
	if err := c.reservation.Settle(ctx, client.Usage{Units: used}); err != nil {
		c.log.WarnContext(ctx, "could not settle a tool call; its estimate stands", "resource", c.check.Resource, "error", err)
	}
}

// abandon closes the account of a call that asked for input and never got it.
func (c *call) abandon() {
	ctx := context.Background()
	if c.decided() == nil { // A tool that broadcasts has not been charged yet.
		_ = c.charge(ctx) // There is no request left to answer with an error.
	}
	c.settle(ctx, false)
}

// handedCall is what one replica tells another of a call whose next round has reached that one.
type handedCall struct {
	Check    subjects.Check     `json:"check"`
	Decision *subjects.Decision `json:"decision"`
	Used     map[string]int64   `json:"used"`
}

func (c *call) MarshalJSON() ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return json.Marshal(handedCall{c.check, c.decision, c.used})
}

// UnmarshalJSON leaves the call without a client, until [call.takeOver].
func (c *call) UnmarshalJSON(text []byte) error {
	handed := handedCall{Used: map[string]int64{}}
	err := json.Unmarshal(text, &handed)
	c.check, c.decision, c.used = handed.Check, handed.Decision, handed.Used
	return err
}

// takeOver gives a call that another replica has handed over the settings of this one's own.
func (c *call) takeOver(ctx context.Context, own *call) {
	c.weir, c.log, c.broadcasts, c.showGates = own.weir, own.log, own.broadcasts, own.showGates
	if len(c.check.Units) > 0 && !c.broadcasts {
		// Weir knows the check by its id, so this charges nothing. If it fails, the estimate stands.
		c.reservation, _ = c.weir.Reserve(context.WithoutCancel(ctx), c.check)
	}
}

func (c *call) record(decision subjects.Decision) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.decision = &decision
}

// decided returns Weir's latest decision on the call, or nil if it has not been charged.
func (c *call) decided() *subjects.Decision {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.decision
}
