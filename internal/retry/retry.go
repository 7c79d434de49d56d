// Package retry decides how long to wait before trying something again. Callers' packages import it,
// so it must not depend on a logger or on NATS.
package retry

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Policy describes pauses that grow after each failure.
type Policy struct {
	// First is the first pause, and Longest is the pause at which growth stops.
	First, Longest time.Duration
	// Growth multiplies the pause after each failure. The default is 1.5.
	Growth float64
	// Jitter is the share of a pause that is added or taken away at random. The default is 0.5.
	Jitter float64
	// GiveUpAfter ends the attempts once this much time has passed. The default is never to give up.
	GiveUpAfter time.Duration
}

// Pauses returns a function that gives the next pause each time it is called.
func (p Policy) Pauses() func() time.Duration { return p.backOff().NextBackOff }

// Do calls attempt until it succeeds, its error is marked [Permanent], the policy gives up or ctx
// ends. Before each pause it passes the error to failed, unless that is nil.
func (p Policy) Do(ctx context.Context, attempt func() error, failed func(error)) error {
	return backoff.RetryNotify(attempt, backoff.WithContext(p.backOff(), ctx), func(err error, _ time.Duration) {
		if failed != nil {
			failed(err)
		}
	})
}

func (p Policy) backOff() *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(p.First),
		backoff.WithMaxInterval(p.Longest),
		backoff.WithMultiplier(cmp.Or(p.Growth, backoff.DefaultMultiplier)),
		backoff.WithRandomizationFactor(cmp.Or(p.Jitter, backoff.DefaultRandomizationFactor)),
		backoff.WithMaxElapsedTime(p.GiveUpAfter),
	)
}

// Permanent marks an error that trying again would not mend. [Policy.Do] returns it at once.
func Permanent(err error) error { return backoff.Permanent(err) }

// Sleep waits, and returns the error of ctx if that ends first. A wait of zero or less returns nil.
func Sleep(ctx context.Context, wait time.Duration) error {
	if wait <= 0 {
		return nil
	}
	select {
	case <-time.After(wait):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Sometimes keeps a warning that every request could cause from flooding a log. It is for the packages
// that callers import, to which rate.Sometimes would be a new dependency. The zero value is ready to use.
type Sometimes struct{ lastUnix atomic.Int64 }

// Do calls log, unless it has done so in the last 10 seconds.
func (s *Sometimes) Do(log func()) {
	const intervalSeconds = 10
	now, last := time.Now().Unix(), s.lastUnix.Load()
	if now-last >= intervalSeconds && s.lastUnix.CompareAndSwap(last, now) {
		log()
	}
}

// longestStatedSeconds caps a stated wait, so that an absurd one cannot overflow a Duration.
const longestStatedSeconds = math.MaxUint32

// After reads the Retry-After header of a response, and says whether it stated a wait. The header
// may hold seconds, with or without a fraction, or a date. A date is measured from the response's
// own Date header where there is one, because the sender's clock may differ from now.
func After(header http.Header, now time.Time) (wait time.Duration, stated bool) {
	text := header.Get("Retry-After")
	seconds, err := strconv.ParseFloat(text, 64)
	if (err == nil || errors.Is(err, strconv.ErrRange)) && seconds >= 0 {
		return time.Duration(min(seconds, longestStatedSeconds) * float64(time.Second)), true
	}
	until, err := http.ParseTime(text)
	if err != nil {
		return 0, false
	}
	if sent, err := http.ParseTime(header.Get("Date")); err == nil {
		now = sent
	}
	return max(until.Sub(now), 0), true
}
