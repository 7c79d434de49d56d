package limitertest

import (
	"context"
	"sync"
	"time"

	"github.com/weir/weir/internal/testenv"
)

// clock stands still until it is moved, and then wakes those whose time has come.
type clock struct {
	testenv.Clock
	mu sync.Mutex
	// sleepers holds when each is to wake.
	sleepers map[chan struct{}]time.Time
}

// Sleep implements client.Clock.
func (c *clock) Sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return ctx.Err()
	}
	wake := make(chan struct{})
	c.mu.Lock()
	c.sleepers[wake] = c.Now().Add(d)
	c.mu.Unlock()
	select {
	case <-wake:
		return nil
	case <-ctx.Done():
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.sleepers, wake)
		return ctx.Err()
	}
}

// Advance moves Weir's clock on, and wakes the callers of Client.Wait whose time has then come.
func (w *Weir) Advance(by time.Duration) {
	w.clock.mu.Lock()
	defer w.clock.mu.Unlock()
	w.clock.Advance(by)
	for wake, at := range w.clock.sleepers {
		if !at.After(w.clock.Now()) {
			close(wake)
			delete(w.clock.sleepers, wake)
		}
	}
}

// Sleeping is how many callers of Client wait for the clock to move. A test can wait for it to rise before it
// calls [Weir.Advance]. Those who are in line behind a refused caller are not counted.
func (w *Weir) Sleeping() int {
	w.clock.mu.Lock()
	defer w.clock.mu.Unlock()
	return len(w.clock.sleepers)
}
