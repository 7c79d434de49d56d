// Package testenv gives tests real servers on loopback, a clock that they move by hand, and links
// that they can break. Everything it starts stops when the test ends.
package testenv

import (
	"context"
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

// FreeAddress returns a loopback host:port that nothing listens on.
func FreeAddress(t testing.TB) string {
	t.Helper()
	listener := listen(t)
	defer listener.Close()
	return listener.Addr().String()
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
