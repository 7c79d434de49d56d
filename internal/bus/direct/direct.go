// Package direct lets a gateway ask the limiter of its own process without NATS. The requests and the
// replies are those of NATS, and they wait in the same queue.
package direct

import (
	"bytes"
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
)

// Limiter is a limiter in this process.
type Limiter interface {
	// Serves says whether the limiter takes a subject's requests in this way.
	Serves(subject string) bool
	// Submit starts work on a request, and keeps its data. It returns within the caller's patience. It calls reply
	// once, from any goroutine, with a text that is valid only during that call.
	Submit(subject string, data []byte, header nats.Header, patience time.Duration, reply func([]byte))
}

// call is the wait for one reply.
type call struct {
	replied chan []byte
	deliver func([]byte)
	timer   *time.Timer
}

var spareCalls = sync.Pool{New: func() any {
	replied := make(chan []byte, 1)
	return &call{replied, func(reply []byte) { replied <- bytes.Clone(reply) }, time.NewTimer(time.Hour)}
}}

// Ask returns the limiter's reply. Its error is that of ctx, or [nats.ErrTimeout]. The work goes on after either.
func Ask(ctx context.Context, limiter Limiter, subject string, data []byte, header nats.Header, timeout time.Duration) ([]byte, error) {
	patience := timeout
	if deadline, limited := ctx.Deadline(); limited {
		patience = min(timeout, time.Until(deadline))
	}
	c := spareCalls.Get().(*call)
	limiter.Submit(subject, data, header, patience, c.deliver)
	reply, err := c.await(ctx, timeout, patience < timeout)
	if err == nil { // A call that gives up is not used again, since its reply is still to come.
		spareCalls.Put(c)
	}
	return reply, err
}

// await sets no timer for a reply that has come, nor if ctx would end first.
func (c *call) await(ctx context.Context, timeout time.Duration, ctxEndsFirst bool) ([]byte, error) {
	if len(c.replied) > 0 {
		return <-c.replied, nil
	}
	var timedOut <-chan time.Time
	if !ctxEndsFirst {
		c.timer.Reset(timeout)
		defer c.timer.Stop()
		timedOut = c.timer.C
	}
	select {
	case reply := <-c.replied:
		return reply, nil
	case <-timedOut:
		return nil, nats.ErrTimeout
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
