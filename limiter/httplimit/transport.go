package httplimit

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/advice"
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
	// MaxWait is the longest Retry-After worth waiting for. The default is 2 minutes, which is the
	// longest wait that a sliding window of one minute can ask for.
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
	base, sleep, backoff := t.Base, t.sleep, advice.Backoff()
	if base == nil {
		base = http.DefaultTransport
	}
	if sleep == nil {
		sleep = retry.Sleep
	}
	for attempt := 1; ; attempt++ {
		response, err := base.RoundTrip(r)
		if err != nil || attempt == cmp.Or(t.Attempts, advice.DefaultAttempts) || (hasBody && r.GetBody == nil) {
			return response, err
		}
		wait, again := t.waitBeforeRetry(r, response, backoff)
		if !again {
			return response, nil
		}
		_, _ = io.CopyN(io.Discard, response.Body, 4<<10) // Reading a body to its end lets the connection be reused.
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

// waitBeforeRetry says whether the response is worth sending the request again, and after what wait.
func (t *Transport) waitBeforeRetry(r *http.Request, response *http.Response, backoff func() time.Duration) (time.Duration, bool) {
	wait, stated := retry.After(response.Header, time.Now())
	// A 503 without Retry-After may come from a proxy, after the server has made the write.
	safeToRepeat := stated || check.OperationOf(cmp.Or(r.Method, http.MethodGet)) == "read"
	if response.StatusCode != http.StatusTooManyRequests && (response.StatusCode != http.StatusServiceUnavailable || !safeToRepeat) {
		return 0, false
	}
	if wait > cmp.Or(t.MaxWait, 2*time.Minute) {
		return 0, false
	}
	if wait <= 0 {
		wait = backoff()
	}
	return wait, advice.EndsBeforeDeadline(r.Context(), wait)
}
