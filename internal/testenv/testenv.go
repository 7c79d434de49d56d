// Package testenv gives tests real servers on loopback, a clock that they move by hand, and links
// that they can break. Everything it starts stops when the test ends.
package testenv

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Patience is how long a test waits for something that should happen. It is long so that a busy
// machine does not fail a test, and says nothing about how fast Weir should be.
const Patience = 60 * time.Second

// Program finds an installed program. If it is missing the test is skipped, unless WEIR_TEST_REQUIRE,
// a list of names with spaces between them, names it.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err == nil {
		return path
	}
	if slices.Contains(strings.Fields(os.Getenv("WEIR_TEST_REQUIRE")), name) {
		t.Fatalf("%s is required, but is not on the PATH", name)
	}
	t.Skipf("%s is not on the PATH", name)
	return ""
}

// FreeAddress returns a loopback host:port that nothing listens on, and keeps it for the test, so that
// a server can be stopped and started there again.
//
// The port is below the range from which systems give ports to other sockets. Tests, even those of other
// processes, keep off each other's by holding the UDP port of the same number.
func FreeAddress(t testing.TB) string {
	t.Helper()
	const first, firstEphemeral = 12_000, 32_768
	var err error
	for range 1000 {
		address := fmt.Sprint("127.0.0.1:", first+rand.N(firstEphemeral-first))
		var claim net.PacketConn
		if claim, err = net.ListenPacket("udp", address); err != nil {
			continue
		}
		t.Cleanup(func() { claim.Close() })
		var listener net.Listener
		if listener, err = net.Listen("tcp", address); err == nil {
			Must(t, listener.Close())
			return address
		}
	}
	t.Fatalf("no port is free: %v", err)
	return ""
}

// FreePort is the port of a [FreeAddress].
func FreePort(t testing.TB) string {
	t.Helper()
	return strings.TrimPrefix(FreeAddress(t), "127.0.0.1:")
}

func listen(t testing.TB) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(t, err)
	return listener
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until the condition holds, and ends the test if it never does.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// Run starts a role and waits until it is ready. The role must stop without an error, at the end of
// the test or when the returned function is called.
func Run(t testing.TB, run func(ctx context.Context, ready func()) error) (stop func()) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	ready, done := make(chan struct{}), make(chan error, 1)
	go func() { done <- run(ctx, func() { close(ready) }) }()
	select {
	case <-ready:
	case err := <-done:
		cancel()
		t.Fatalf("stopped before it was ready: %v", err)
	case <-time.After(Patience):
		cancel()
		t.Fatalf("never became ready: %v", <-done)
	}
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			t.Errorf("stopped with an error: %v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

// Epoch is midnight UTC on a Monday, so every window up to a week starts there.
var Epoch = time.Date(2027, time.January, 4, 0, 0, 0, 0, time.UTC)

// Clock stands still until it is moved. Its zero value shows [Epoch].
type Clock struct{ elapsed atomic.Int64 }

// Now returns the time that the clock shows.
func (c *Clock) Now() time.Time { return Epoch.Add(time.Duration(c.elapsed.Load())) }

// Advance moves the clock on.
func (c *Clock) Advance(by time.Duration) { c.elapsed.Add(int64(by)) }

// Set moves the clock to a time.
func (c *Clock) Set(to time.Time) { c.elapsed.Store(int64(to.Sub(Epoch))) }
