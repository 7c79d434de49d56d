package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/subjects"
)

func unreachable(cause error) error { return fmt.Errorf("%w: %w", ErrUnreachable, cause) }

// outcome passes the result of a request from the goroutine that sent it to the one that waits for it.
// The second may give up and read it before it is set, and then gets a time-out.
type outcome[T any] struct {
	value T
	err   error
	known atomic.Bool
}

func (o *outcome[T]) set(value T, err error) {
	o.value, o.err = value, err
	o.known.Store(true)
}

func (o *outcome[T]) get() (value T, err error) {
	if !o.known.Load() {
		return value, unreachable(nats.ErrTimeout)
	}
	return o.value, o.err
}

// link is the way to Weir.
type link struct {
	nc *nats.Conn
	// limiter is nil unless the client is a gateway's, and shares its process with one.
	limiter direct.Limiter
	timeout time.Duration
}

func (l *link) isDirect(subject string) bool { return l.limiter != nil && l.limiter.Serves(subject) }

// request sends one message, and waits for its reply or the time-out. Over NATS it sends from another
// goroutine, because on a stalled socket NATS blocks a publisher whatever its context says.
func (l *link) request(ctx context.Context, subject string, data []byte, timeout time.Duration) ([]byte, error) {
	var header nats.Header
	if subject != subjects.LeaseRenewSubject { // Renewals would go on adding to a trace for hours.
		header = trace.Header(ctx)
	}
	if l.isDirect(subject) && ctx.Err() == nil {
		return l.directly(ctx, subject, data, header)
	}
	limited, finish := context.WithTimeout(ctx, timeout)
	defer finish()
	var sent outcome[[]byte]
	go func() {
		sent.set(l.overNATS(limited, subject, data, header))
		finish()
	}()
	<-limited.Done()
	reply, err := sent.get()
	if err != nil && ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return reply, err
}

// directly is [link.overNATS] for the limiter of this process. Its error may also be that of ctx.
func (l *link) directly(ctx context.Context, subject string, data []byte, header nats.Header) ([]byte, error) {
	reply, err := direct.Ask(ctx, l.limiter, subject, data, header, l.timeout)
	if errors.Is(err, nats.ErrTimeout) {
		return nil, unreachable(err)
	}
	return reply, cmp.Or(err, replyError(reply))
}

// overNATS sends a request and returns its reply. Its error is a [*subjects.Error] or wraps [ErrUnreachable].
func (l *link) overNATS(ctx context.Context, subject string, data []byte, header nats.Header) ([]byte, error) {
	// While it is disconnected, NATS keeps a message and delivers it later, which would charge a call
	// that is long over. Only a message that gives something back is still of use by then.
	givesBack := subject == subjects.SettleSubject || subject == subjects.LeaseReleaseSubject
	if status := l.nc.Status(); status != nats.CONNECTED && !givesBack {
		return nil, unreachable(fmt.Errorf("the NATS connection is %v", status))
	}
	msg, err := trace.Send(ctx, l.nc, subject, data, header)
	switch {
	case errors.Is(err, nats.ErrMaxPayload):
		message := fmt.Sprintf("the request of %d bytes is past the max_payload of NATS", len(data))
		return nil, &subjects.Error{Code: subjects.TooLarge, Message: message}
	case ctx.Err() != nil && err != nil:
		return nil, unreachable(nats.ErrTimeout)
	case err != nil:
		return nil, unreachable(err)
	}
	return msg.Data, replyError(msg.Data)
}
