package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/limiter/internal/pace"
	"github.com/weir/weir/subjects"
)

// ErrLeaseLost is wrapped by the [context.Cause] of a lease that expired and could not be taken again.
var ErrLeaseLost = errors.New("the lease was lost")

// unconfirmedTTL stands in for the life of a lease that was granted without Weir.
const unconfirmedTTL = 3 * time.Second

// Lease is a place under a concurrency limit. It renews itself three times per life, and if it has
// expired all the same it is acquired again. While Weir cannot be reached it is kept, unless the
// client fails closed: then it is lost once it has expired.
type Lease struct {
	// Decision is the answer to the first acquisition.
	Decision subjects.Decision

	client   *Client
	request  []byte
	ctx      context.Context
	end      context.CancelCauseFunc
	released chan struct{}
}

// Acquire asks for a lease, and gives the check an ID if it has none. If Decision.Allowed, the lease
// is held until [Lease.Release] or until ctx ends.
func (c *Client) Acquire(ctx context.Context, check subjects.Check) (*Lease, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	check = identified(check)
	l := &Lease{client: c, request: encode(&check), released: make(chan struct{})}
	l.ctx, l.end = context.WithCancelCause(ctx)
	reply, err := decode[*verdict](l.send(subjects.LeaseAcquireSubject))
	if l.Decision, err = c.decide(&check, reply, err); err != nil {
		l.end(err)
		return nil, err
	}
	if !l.Decision.Allowed {
		l.end(fmt.Errorf("the lease was refused: %s", l.Decision.Reason))
	}
	// No concurrency rule applies to a lease that Weir grants without a life.
	if l.Decision.Allowed && (l.Decision.LeaseTTLMS > 0 || l.Decision.Degraded) {
		go l.hold()
	} else {
		close(l.released)
	}
	return l, nil
}

// Context ends when the lease does. Do the leased work under it.
func (l *Lease) Context() context.Context { return l.ctx }

// Release gives the place back, and waits for Weir's answer or the time-out. It is safe to call
// twice, and after a refusal.
func (l *Lease) Release() {
	l.end(nil)
	<-l.released
}

// send is never cancelled, so that a release cannot overtake the acquisition that it undoes.
func (l *Lease) send(subject string) ([]byte, error) {
	return l.client.request(context.WithoutCancel(l.ctx), subject, l.request, l.client.cfg.Timeout)
}

func (l *Lease) hold() {
	defer close(l.released)
	ttl, confirmed := lifeOf(&l.Decision, unconfirmedTTL), time.Now()
	for l.client.sleep(l.ctx, ttl/3) == nil {
		asked := time.Now()
		decision, err := l.renew()
		switch {
		case decision.Allowed:
			ttl, confirmed = lifeOf(&decision, ttl), asked
		case errors.Is(err, ErrUnreachable):
			l.client.cfg.OnUnreachable(err)
			if l.client.cfg.FailClosed && time.Since(confirmed) >= ttl {
				l.end(fmt.Errorf("%w: %w", ErrLeaseLost, err))
			}
		case err != nil:
			l.end(fmt.Errorf("%w: %w", ErrLeaseLost, err))
		case decision.Reason != subjects.Overloaded || time.Since(confirmed) >= 2*ttl:
			l.end(fmt.Errorf("%w: %s", ErrLeaseLost, decision.Reason))
		}
	}
	_, _ = l.send(subjects.LeaseReleaseSubject) // If this is lost, the lease expires.
}

// renew extends the lease, or else acquires it again.
func (l *Lease) renew() (subjects.Decision, error) {
	renewal, err := decode[subjects.Held](l.send(subjects.LeaseRenewSubject))
	if err != nil || renewal.Held {
		return subjects.Decision{Allowed: renewal.Held}, err
	}
	return decisionOf(decode[*verdict](l.send(subjects.LeaseAcquireSubject)))
}

func lifeOf(decision *subjects.Decision, otherwise time.Duration) time.Duration {
	if decision.LeaseTTLMS > 0 {
		return pace.Millis(decision.LeaseTTLMS)
	}
	return otherwise
}
