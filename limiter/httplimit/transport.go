package httplimit

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/weir/weir/limiter/internal/pace"
)

// Transport is an [http.RoundTripper] for calling a rate-limited API. The zero value works.
//
// It sends a request again after a 429, and after a 503 if that has a Retry-After or the request is
// a read. It waits for Retry-After, and otherwise backs off from 1 s to 60 s. It returns the refusal
// when the attempts are spent, when the wait is past MaxWait or the context's deadline, and when the
// body cannot be sent twice (see [http.Request.GetBody]).
type Transport struct {
	// Base sends the requests. The default is [http.DefaultTransport].
	Base http.RoundTripper
	// Attempts is the most times that a request is sent. The default is 6.
	Attempts int
	// MaxWait is the longest Retry-After worth waiting for. The default is 2 minutes, the most that a
	// sliding limit per minute can ask.
	MaxWait time.Duration

	sleep func(context.Context, time.Duration) error
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	hasBody := r.Body != nil && r.Body != http.NoBody
	if t.Attempts < 0 || t.MaxWait < 0 {
		if hasBody {
			r.Body.Close()
		}
		return nil, errors.New("httplimit.Transport: Attempts and MaxWait must not be negative")
	}
	base, sleep, backoff := t.Base, t.sleep, pace.Backoff()
	if base == nil {
		base = http.DefaultTransport
	}
	if sleep == nil {
		sleep = pace.Sleep
	}
	for attempt := 1; ; attempt++ {
		response, err := base.RoundTrip(r)
		if err != nil || attempt == cmp.Or(t.Attempts, pace.DefaultAttempts) || (hasBody && r.GetBody == nil) {
			return response, err
		}
		wait, again := t.retry(r, response, backoff)
		if !again {
			return response, nil
		}
		_, _ = io.CopyN(io.Discard, response.Body, 4<<10) // A short body that is read frees its connection.
		response.Body.Close()
		if err := sleep(r.Context(), wait); err != nil {
			return nil, err
		}
		if hasBody {
			r = r.Clone(r.Context())
			if r.Body, err = r.GetBody(); err != nil {
				return nil, err
			}
		}
	}
}

func (t *Transport) retry(r *http.Request, response *http.Response, backoff func() time.Duration) (time.Duration, bool) {
	wait, stated := retryAfter(response.Header)
	// A bare 503 may come from a gateway after the write was made.
	unavailable := response.StatusCode == http.StatusServiceUnavailable && (stated || operation(cmp.Or(r.Method, http.MethodGet)) == "read")
	if response.StatusCode != http.StatusTooManyRequests && !unavailable {
		return 0, false
	}
	if wait > cmp.Or(t.MaxWait, 2*time.Minute) {
		return 0, false
	}
	if wait <= 0 {
		wait = backoff()
	}
	return wait, pace.Fits(r.Context(), wait)
}

// retryAfter reads seconds or a date. A date is measured by the server's clock, if it shows one.
func retryAfter(h http.Header) (wait time.Duration, stated bool) {
	value := h.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(seconds) * time.Second, true
	}
	at, err := http.ParseTime(value)
	if err != nil {
		return 0, false
	}
	if now, err := http.ParseTime(h.Get("Date")); err == nil {
		return at.Sub(now), true
	}
	return time.Until(at), true
}
