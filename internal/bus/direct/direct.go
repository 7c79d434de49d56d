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
	// Submit starts work on a request, and keeps its data. It never waits for the store. It calls reply
	// once, from any goroutine, with a text that is valid only during that call.
	Submit(subject string, data []byte, header nats.Header, reply func([]byte))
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
	c := spareCalls.Get().(*call)
	limiter.Submit(subject, data, header, c.deliver)
	c.timer.Reset(timeout)
	select {
	case reply := <-c.replied:
		c.timer.Stop()
		spareCalls.Put(c) // A call that gives up is not used again, since its reply is still to come.
		return reply, nil
	case <-c.timer.C:
		return nil, nats.ErrTimeout
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
