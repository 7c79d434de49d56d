package client_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

var stream = subjects.Check{Resource: "sse", User: "ada"}

// steppedLease renews only when the test says so.
type steppedLease struct {
	*client.Lease
	asleep chan time.Duration
	wake   chan struct{}
}

func acquireStepped(t *testing.T, weir *client.Client) (lease steppedLease, interval time.Duration) {
	t.Helper()
	lease = steppedLease{asleep: make(chan time.Duration, 1), wake: make(chan struct{})}
	weir.ScheduleWith(func(wait time.Duration, renew func()) *time.Timer {
		lease.asleep <- wait
		go func() {
			select {
			case <-lease.wake:
				renew()
			case <-t.Context().Done():
			}
		}()
		return time.NewTimer(wait)
	})
	lease.Lease = acquire(t, weir)
	return lease, <-lease.asleep
}

// renew runs one renewal, and says whether the lease is still held.
func (l steppedLease) renew() bool {
	l.wake <- struct{}{}
	select {
	case <-l.asleep:
		return true
	case <-l.Context().Done():
		return false
	}
}

func acquire(t *testing.T, weir *client.Client) *client.Lease {
	t.Helper()
	lease, err := weir.Acquire(t.Context(), stream)
	testenv.Must(t, err)
	t.Cleanup(lease.Release)
	return lease
}

func hasRoom(t *testing.T, weir *limitertest.Weir) bool {
	t.Helper()
	lease := acquire(t, weir.Client)
	if ended := lease.Context().Err() != nil; ended == lease.Decision.Allowed {
		t.Errorf("the context has ended=%v for %+v", ended, lease.Decision)
	}
	lease.Release()
	return lease.Decision.Allowed
}

func TestALeaseRenewsItselfUntilItIsReleased(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules)
	lease, interval := acquireStepped(t, newClient(t, weir.NATS, longTimeout))
	if interval != 20*time.Second {
		t.Errorf("a lease of 60 s renews every %v", interval)
	}
	for i := range 10 {
		weir.Advance(interval)
		if hasRoom(t, weir) || !lease.renew() {
			t.Fatalf("the lease was not held at renewal %d", i+1)
		}
	}
	lease.Release()
	if !hasRoom(t, weir) || errors.Is(context.Cause(lease.Context()), client.ErrLeaseLost) {
		t.Errorf("not released cleanly: %v", context.Cause(lease.Context()))
	}
}

func TestAnExpiredLeaseIsTakenAgainIfThereIsRoomAndOtherwiseLost(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules)
	lease, _ := acquireStepped(t, newClient(t, weir.NATS, longTimeout))
	weir.Advance(2 * time.Minute)
	if !hasRoom(t, weir) || !lease.renew() || hasRoom(t, weir) {
		t.Fatal("the lease did not expire and come back")
	}
	weir.Advance(2 * time.Minute)
	acquire(t, weir.Client)
	if lease.renew() || !errors.Is(context.Cause(lease.Context()), client.ErrLeaseLost) {
		t.Errorf("the holder was told %v", context.Cause(lease.Context()))
	}
	lease.Release()
	if hasRoom(t, weir) {
		t.Error("releasing a lost lease freed its rival's place")
	}
}

func TestALeaseEndsWithItsContext(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules)
	ctx, cancel := context.WithCancel(t.Context())
	lease, err := weir.Client.Acquire(ctx, stream)
	cancel()
	if err != nil || !lease.Decision.Allowed {
		t.Fatalf("got %+v, %v", lease, err)
	}
	testenv.Eventually(t, "the release", func() bool { return hasRoom(t, weir) })
}

func TestALeaseGrantedDuringAnOutageIsCountedAfterIt(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, rules)
	link := testenv.StartLink(t, strings.TrimPrefix(weir.URL, "nats://"))
	nc := testenv.Connect(t, link.Address)
	link.Stall()
	link.Cut()
	testenv.Eventually(t, "the disconnection", nc.IsReconnecting)
	lease, _ := acquireStepped(t, newClient(t, nc, client.Config{Timeout: 2 * time.Second, OnUnreachable: func(error) {}}))
	if !lease.Decision.Degraded || !lease.renew() || !hasRoom(t, weir) {
		t.Fatalf("the lease was not kept without Weir: %+v", lease.Decision)
	}
	link.Resume()
	testenv.Eventually(t, "the lease to count", func() bool { return lease.renew() && !hasRoom(t, weir) })
}

func TestAClientThatFailsClosedLosesALeaseThatItCannotRenew(t *testing.T) {
	t.Parallel()
	nc := answerWith(t, `{"allowed":true,"held":true,"lease_ttl_ms":30}`)
	lease := acquire(t, newClient(t, nc, client.Config{Timeout: time.Hour, FailClosed: true, OnUnreachable: func(error) {}}))
	nc.Close()
	<-lease.Context().Done()
	if cause := context.Cause(lease.Context()); !errors.Is(cause, client.ErrLeaseLost) || !errors.Is(cause, client.ErrUnreachable) {
		t.Errorf("the holder was told %v", cause)
	}
}
