package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// ErrLeaseLost is wrapped by the [context.Cause] of a lease that expired and could not be taken again.
var ErrLeaseLost = errors.New("the lease was lost")

// unconfirmedTTL is the time to live of a lease that the client granted while Weir was unreachable.
// It is short, so that Weir starts to count the lease soon after it is back.
const unconfirmedTTL = 3 * time.Second

// Lease is a caller's place under a concurrency limit. It renews itself each time a third of its time
// to live has passed. If it expires nevertheless, it is acquired again.
//
// While Weir cannot be reached the lease is kept. A client that fails closed keeps it only until it
// would have expired.
type Lease struct {
	// Decision is the answer to the first acquisition.
	Decision subjects.Decision

	client   *Client
	request  []byte
	ctx      context.Context
	end      context.CancelCauseFunc
	released chan struct{}

	// mu is held throughout a renewal, so that a release never overtakes one.
	mu          sync.Mutex
	ttl         time.Duration
	confirmed   time.Time
	nextRenewal *time.Timer
}

// Acquire asks for a lease, and gives the check an ID if it has none. If Decision.Allowed, the lease
// is held until [Lease.Release] or until ctx ends.
func (c *Client) Acquire(ctx context.Context, check subjects.Check) (*Lease, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	check = withID(check)
	l := &Lease{client: c, request: encode(&check), released: make(chan struct{})}
	l.ctx, l.end = context.WithCancelCause(ctx)
	reply, err := decode[*checkReply](l.send(subjects.LeaseAcquireSubject))
	if l.Decision, err = c.decide(&check, reply, err); err != nil {
		l.end(err)
		return nil, err
	}
	if !l.Decision.Allowed {
		l.end(fmt.Errorf("the lease was refused: %s", l.Decision.Reason))
	}
	// A lease that Weir granted without a time to live is under no rule, and needs no renewal.
	if l.Decision.Allowed && (l.Decision.LeaseTTLMS > 0 || l.Decision.Degraded) {
		l.startRenewing()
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

// send ignores cancellation and always waits for the reply. Otherwise a release could reach Weir
// before the acquisition that it is meant to undo.
func (l *Lease) send(subject string) ([]byte, error) {
	return l.client.request(context.WithoutCancel(l.ctx), subject, l.request, l.client.cfg.Timeout)
}

// startRenewing keeps the lease until its context ends. It uses a timer, because a goroutine that slept
// between renewals would cost a server with thousands of streams several kilobytes for each.
func (l *Lease) startRenewing() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ttl, l.confirmed = ttlOf(&l.Decision, unconfirmedTTL), time.Now()
	l.nextRenewal = l.client.afterFunc(l.ttl/3, l.renewOrEnd)
	context.AfterFunc(l.ctx, l.giveBack)
}

// renewOrEnd makes one renewal, and sets the time of the next unless the lease is lost.
func (l *Lease) renewOrEnd() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() != nil {
		return
	}
	asked := time.Now()
	decision, err := l.renew()
	switch {
	case decision.Allowed:
		l.ttl, l.confirmed = ttlOf(&decision, l.ttl), asked
	case errors.Is(err, ErrUnreachable):
		l.client.cfg.OnUnreachable(err)
		if l.client.cfg.FailClosed && time.Since(l.confirmed) >= l.ttl {
			l.end(fmt.Errorf("%w: %w", ErrLeaseLost, err))
		}
	case err != nil:
		l.end(fmt.Errorf("%w: %w", ErrLeaseLost, err))
	case decision.Reason == subjects.Overloaded && time.Since(l.confirmed) < 2*l.ttl:
		// An overloaded Weir has not said that the place is taken, so the next renewal tries again.
	default:
		l.end(fmt.Errorf("%w: %s", ErrLeaseLost, decision.Reason))
	}
	if l.ctx.Err() == nil {
		l.nextRenewal = l.client.afterFunc(l.ttl/3, l.renewOrEnd)
	}
}

// giveBack runs once the lease's context has ended.
func (l *Lease) giveBack() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.nextRenewal.Stop()
	_, _ = l.send(subjects.LeaseReleaseSubject) // If this is lost, the lease expires.
	close(l.released)
}

// renew extends the lease, or acquires it again if it has expired.
func (l *Lease) renew() (subjects.Decision, error) {
	renewal, err := decode[subjects.Held](l.send(subjects.LeaseRenewSubject))
	if err != nil || renewal.Held {
		return subjects.Decision{Allowed: renewal.Held}, err
	}
	return decisionOf(decode[*checkReply](l.send(subjects.LeaseAcquireSubject)))
}

func ttlOf(decision *subjects.Decision, otherwise time.Duration) time.Duration {
	if decision.LeaseTTLMS > 0 {
		return advice.Millis(decision.LeaseTTLMS)
	}
	return otherwise
}
