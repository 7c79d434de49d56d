package deliver

import (
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/queue"
)

const (
	// jitter is the share by which a pause may be shorter or longer than the schedule says.
	jitter        = 0.2
	maxRetryAfter = 24 * time.Hour
)

// Why a webhook was given up.
const (
	Exhausted   = "exhausted"         // the retry schedule ran out
	FinalStatus = "final_status"      // 410, or one of the queue's final statuses
	Forbidden   = "forbidden_address" // the address is not public
	Expired     = "expired"           // its time to live ran out, or would before the next attempt
	Parked      = "parked_too_long"   // its URL failed for as long as a webhook stays parked
	NoRoom      = "no_room"           // the stream of retries is full
)

// Judge says what follows a failed attempt, which m.Attempts already counts: either the time of the
// next one, or the reason to give up.
func Judge(m *queue.Message, result Result, settings *policy.Outbound, now time.Time) (due time.Time, reason string) {
	switch {
	case result.Forbidden:
		return due, Forbidden
	case result.Status == http.StatusGone || slices.Contains(settings.Queues[m.Queue].Final, result.Status):
		return due, FinalStatus
	case m.Attempts > len(settings.Retry):
		return due, Exhausted
	}
	pause := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(settings.Retry[m.Attempts-1]),
		backoff.WithRandomizationFactor(jitter),
		backoff.WithMaxElapsedTime(0),
	).NextBackOff()
	if due = now.Add(max(pause, result.RetryAfter)); m.ExpiredAt(due) {
		return time.Time{}, Expired
	}
	return due, ""
}

// retryAfter reads seconds or a date. A date counts from the response's own Date, if it has one, so
// that the receiver's clock need not be right.
func retryAfter(header http.Header, now time.Time) time.Duration {
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseFloat(text, 64); (err == nil || errors.Is(err, strconv.ErrRange)) && seconds > 0 {
		return time.Duration(min(seconds, maxRetryAfter.Seconds()) * float64(time.Second))
	}
	until, err := http.ParseTime(text)
	if err != nil {
		return 0
	}
	if sent, err := http.ParseTime(header.Get("Date")); err == nil {
		now = sent
	}
	return min(max(until.Sub(now), 0), maxRetryAfter)
}
