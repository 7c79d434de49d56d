// Package client asks Weir, over NATS, whether a call may go ahead.
//
// A refusal is a decision. An error means that the request was wrong (a [*subjects.Error]) or that
// the caller's context ended, and never lets a call through. When Weir cannot be reached the client
// decides by itself within its time-out, and marks the decision Degraded.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/headers"
	"github.com/weir/weir/limiter/internal/pace"
	"github.com/weir/weir/subjects"
)

// ErrUnreachable is wrapped by the error for a request that Weir did not answer, or could not serve.
var ErrUnreachable = errors.New("cannot reach Weir")

// Config is a client's settings. The zero value works.
type Config struct {
	// Timeout is how long a check may take before it is decided without Weir. The default is 1 s.
	// Weir takes up to 500 ms to say that it is overloaded, so a flood can outlast a shorter one.
	Timeout time.Duration
	// FailClosed refuses checks, as store_unavailable, while Weir cannot be reached.
	FailClosed bool
	// OnUnreachable is called, from any goroutine, for each check or renewal that Weir did not
	// answer. The default logs through [slog], at most once in 10 s.
	OnUnreachable func(error)
	// Attempts is how many refusals without an exact retry time end a [Client.Wait]. The default is 6.
	Attempts int
}

// Client is safe for concurrent use. Share one: concurrent checks then share messages. It needs no closing.
type Client struct {
	nc      *nats.Conn
	cfg     Config
	batcher batcher
	sleep   func(context.Context, time.Duration) error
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
	cfg.Timeout, cfg.Attempts = cmp.Or(cfg.Timeout, time.Second), cmp.Or(cfg.Attempts, pace.DefaultAttempts)
	if cfg.OnUnreachable == nil {
		cfg.OnUnreachable = occasionalWarning(cfg.FailClosed)
	}
	return &Client{nc: nc, cfg: cfg, batcher: batcher{nc: nc, timeout: cfg.Timeout}, sleep: pace.Sleep}, nil
}

// Check charges a call if every rule admits it. If the decision has a DelayMS, go ahead after that
// wait. A check whose context ends after it was sent may still be charged.
func (c *Client) Check(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
	reply, err := c.batcher.ask(ctx, encode(&check))
	return c.decide(&check, reply, err)
}

// Peek returns the decision that a check would get, and charges nothing.
func (c *Client) Peek(ctx context.Context, check subjects.Check) (subjects.Decision, error) {
	reply, err := decode[*verdict](c.request(ctx, subjects.PeekSubject, encode(&check), c.cfg.Timeout))
	return c.decide(&check, reply, err)
}

// decide reads Weir's decision, or makes one if Weir gave none.
func (c *Client) decide(check *subjects.Check, reply *verdict, err error) (subjects.Decision, error) {
	decision, err := decisionOf(reply, err)
	if !errors.Is(err, ErrUnreachable) {
		return decision, err
	}
	return c.decideAlone(check, err)
}

func (c *Client) decideAlone(check *subjects.Check, cause error) (subjects.Decision, error) {
	if err := validate(check); err != nil {
		return subjects.Decision{}, err
	}
	c.cfg.OnUnreachable(cause)
	decision := subjects.Decision{Allowed: !c.cfg.FailClosed, Resource: check.Resource, Degraded: true}
	if c.cfg.FailClosed {
		decision.Reason = subjects.StoreUnavailable
	}
	if check.Headers {
		decision.Headers = headers.For(&decision, 0, time.Now())
	}
	return decision, nil
}

func occasionalWarning(failClosed bool) func(error) {
	const intervalSeconds = 10
	var last atomic.Int64
	return func(err error) {
		now, before := time.Now().Unix(), last.Load()
		if now-before >= intervalSeconds && last.CompareAndSwap(before, now) {
			slog.Warn("deciding rate limits without Weir", "allowed", !failClosed, "error", err)
		}
	}
}
