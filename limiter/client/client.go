// Package client asks Weir, over NATS, whether a call may go ahead.
//
// A refusal is a decision, not an error. An error means that the request was wrong (it is then a
// [*subjects.Error]) or that the caller's context ended, and the call must not go ahead.
//
// When Weir cannot be reached, the client decides by itself within its time-out, and marks the
// decision Degraded. By default it allows the call.
package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// ErrUnreachable is wrapped by the error for a request that Weir did not answer, or could not serve.
var ErrUnreachable = errors.New("cannot reach Weir")

// Config is a client's settings. The zero value works.
type Config struct {
	// Timeout is how long a check may take before it is decided without Weir. The default is 1 s.
	// Keep it above 500 ms. An overloaded Weir takes that long to refuse a check, so with a shorter
	// time-out a flood would make checks fail open.
	Timeout time.Duration
	// FailClosed refuses checks, as store_unavailable, while Weir cannot be reached.
	FailClosed bool
	// FailClosedForKeys does so for the checks that have an APIKey, since only Weir knows whether that is valid.
	FailClosedForKeys bool
	// OnUnreachable is called, from any goroutine, for each check or renewal that Weir did not
	// answer. The default logs through [slog], at most once in 10 s.
	OnUnreachable func(error)
	// Attempts is how many refusals without an exact retry time [Client.Wait] takes before it gives
	// up. The default is 6.
	Attempts int
	// Clock replaces the real time in [Client.Wait]. Package limitertest sets it.
	Clock Clock
	// Limiter is for Weir's own gateway, which asks the limiter of its process without NATS. Leave it nil.
	Limiter direct.Limiter
}

// Client is safe for concurrent use, and needs no closing. Use one for the whole process, because it
// sends concurrent checks in one message.
type Client struct {
	link
	cfg                 Config
	checks, settlements batcher
	sleep               func(context.Context, time.Duration) error
	load                *loadCollector
	afterFunc           func(time.Duration, func()) *time.Timer
	lines               lines
	paces               paces
}

// New makes a client on a connection, which stays the caller's to close. Connect with
// nats.MaxReconnects(-1), or the connection gives up after an outage of two minutes.
func New(nc *nats.Conn, cfg Config) (*Client, error) {
	switch {
	case nc == nil:
		return nil, errors.New("client.New: a NATS connection is required")
	case cfg.Timeout != 0 && cfg.Timeout < time.Millisecond:
		return nil, fmt.Errorf("client.Config.Timeout: %v is less than 1ms", cfg.Timeout)
	case cfg.Attempts < 0:
		return nil, errors.New("client.Config.Attempts: must not be negative")
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, time.Second)
	cfg.Attempts = cmp.Or(cfg.Attempts, advice.DefaultAttempts)
	if cfg.Clock == nil {
		cfg.Clock = systemClock{}
	}
	if cfg.OnUnreachable == nil {
		cfg.OnUnreachable = occasionalWarning(cfg.FailClosed)
	}
	way := link{nc: nc, limiter: cfg.Limiter, timeout: cfg.Timeout}
	return &Client{
		link: way, cfg: cfg,
		checks:      batcher{sender: sender{way, subjects.CheckSubject, subjects.BatchSubject}},
		settlements: batcher{sender: sender{way, subjects.SettleSubject, subjects.SettleSubject}},
		load:        newLoadCollector(nc), sleep: cfg.Clock.Sleep, afterFunc: time.AfterFunc,
	}, nil
}

// Conn is the connection that the client was made with.
func (c *Client) Conn() *nats.Conn { return c.nc }

// Check charges a call if every rule admits it. If the decision has a DelayMS, go ahead after that
// wait, as [Client.Hold] does. A check whose context ends after it was sent may still be charged.
func (c *Client) Check(ctx context.Context, check subjects.Check) (decision subjects.Decision, err error) {
	request := newPending(ctx)
	request.text = compact.AppendCheck(request.text, &check)
	err = c.ask(request, &check, &decision)
	return decision, err
}

// ask sends the request for a check, and sets an empty decision.
func (c *Client) ask(request *pending, check *subjects.Check, decision *subjects.Decision) error {
	replies, err := c.checks.ask(request)
	if err == nil {
		err = readDecision(replies[0], decision)
	}
	if errors.Is(err, ErrUnreachable) {
		*decision, err = c.decideWithoutWeir(check, err)
	}
	return err
}

// Peek returns the decision that a check would get, and charges nothing.
func (c *Client) Peek(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
	reply, err := decode[*checkReply](c.request(ctx, subjects.PeekSubject, encode(&check), c.cfg.Timeout))
	return c.decide(&check, reply, err)
}

// Usage says how much a caller has used under each rule that counts per the given fields, such as
// Tenant or User. The check needs no Resource, and nothing is charged.
//
// It never fails open: if Weir or its store cannot be reached, the error wraps [ErrUnreachable].
func (c *Client) Usage(ctx context.Context, identity subjects.Check) ([]subjects.RuleUsage, error) {
	reply, err := decode[subjects.UsageReply](c.request(ctx, subjects.UsageSubject, encode(&identity), c.cfg.Timeout))
	if err == nil && reply.Usage == nil {
		err = errNotFromWeir
	}
	return reply.Usage, err
}

// broadcastTimeout allows for Weir storing the broadcast before it answers.
const broadcastTimeout = 10 * time.Second

// Broadcast charges the publisher once and, if that is allowed, has Weir notify every recipient. The
// check needs a Tenant, and its Resource defaults to broadcast.send.
//
// It never fails open, since nothing would be delivered: after at most 10 s the error wraps
// [ErrUnreachable]. To be able to send it again safely, give the check an ID of your own.
func (c *Client) Broadcast(ctx context.Context, broadcast subjects.Broadcast) (subjects.Decision, error) {
	broadcast.Check = withID(broadcast.Check)
	broadcast.Check.Resource = cmp.Or(broadcast.Check.Resource, "broadcast.send")
	var request bytes.Buffer
	encoder := json.NewEncoder(&request)
	encoder.SetEscapeHTML(false) // Escaping could make a payload of legal size too large.
	if err := encoder.Encode(broadcast); err != nil {
		return subjects.Decision{}, &subjects.Error{Code: subjects.BadRequest, Message: "payload: " + err.Error()}
	}
	return decisionOf(decode[*checkReply](c.request(ctx, subjects.BroadcastSubject, request.Bytes(), broadcastTimeout)))
}

// decide reads Weir's decision, or makes one if Weir gave none.
func (c *Client) decide(check *subjects.Check, reply *checkReply, err error) (subjects.Decision, error) {
	decision, err := decisionOf(reply, err)
	if !errors.Is(err, ErrUnreachable) {
		return decision, err
	}
	return c.decideWithoutWeir(check, err)
}

func (c *Client) decideWithoutWeir(request *subjects.Check, cause error) (subjects.Decision, error) {
	if err := validate(request); err != nil {
		return subjects.Decision{}, err
	}
	c.cfg.OnUnreachable(cause)
	closed := c.cfg.FailClosed || (c.cfg.FailClosedForKeys && request.APIKey != "")
	decision := subjects.Decision{Allowed: !closed, Resource: request.Resource, Degraded: true}
	if closed {
		decision.Reason = subjects.StoreUnavailable
	}
	if request.Headers {
		decision.Headers = advice.Headers(&decision, advice.Quota{}, time.Now())
	}
	return decision, nil
}

// validate uses Weir's own parser, so that an outage lets no malformed check through.
func validate(request *subjects.Check) error {
	_, err := check.ParseAnyForm(compact.AppendCheck(nil, request))
	return err
}

// encode writes a check as JSON.
func encode(c *subjects.Check) []byte { return compact.AsJSON(compact.AppendCheck(nil, c)) }

// occasionalWarning is the default for [Config.OnUnreachable].
func occasionalWarning(failClosed bool) func(error) {
	var sometimes retry.Sometimes
	return func(err error) {
		sometimes.Do(func() { slog.Warn("deciding rate limits without Weir", "allowed", !failClosed, "error", err) })
	}
}
