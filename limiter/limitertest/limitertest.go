// Package limitertest gives an application's test a running Weir, with its own policy and a clock
// that the test moves.
package limitertest

import (
	"context"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/outbound" //nolint:depguard // This package runs two roles side by side, and they still meet only through NATS.
)

// Weir is the real limiter, with counters in memory, on a NATS server of its own on loopback. It
// answers checks, leases and broadcasts, and stops when the test ends.
type Weir struct {
	// URL is the NATS server's.
	URL string
	// NATS is a connection to it.
	NATS *nats.Conn
	// Client has a time-out so long that a busy machine does not make it fail open. Its Wait sleeps by
	// Weir's clock.
	Client *client.Client

	clock *clock
}

// Start runs Weir with a policy, given as YAML. An empty one is the platform preset. A wrong one
// fails the test, with its line.
func Start(t testing.TB, policy string) *Weir {
	t.Helper()
	var text []byte
	if policy != "" {
		text = []byte(policy)
	}
	server := testenv.StartNATS(t)
	w := &Weir{URL: server.URL, NATS: server.Connect(), clock: &clock{sleepers: map[chan struct{}]time.Time{}}}
	service := server.Connect()
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: service, Policy: text, Now: w.Now, Ready: ready}})
	})
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return outbound.RunBroadcast(ctx, outbound.Config{Env: role.Env{NATS: service, Policy: text, Now: w.Now, Ready: ready}})
	})
	var err error
	w.Client, err = client.New(w.NATS, client.Config{Timeout: testenv.Patience, Clock: w.clock})
	testenv.Must(t, err)
	return w
}

// Now is the time on Weir's clock, which stands still until it is moved. It starts at midnight UTC
// on a Monday, so a test never straddles the end of a window by chance.
func (w *Weir) Now() time.Time { return w.clock.Now() }
