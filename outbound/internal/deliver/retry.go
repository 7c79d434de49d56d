package deliver

import (
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/queue"
)

const (
	// jitter is the share by which a pause may be shorter or longer than the policy says.
	jitter = 0.2
	// maxRetryAfter is the longest that a Retry-After header puts off a webhook's next attempt.
	maxRetryAfter = 24 * time.Hour
)

// These are the reasons for which a webhook becomes a dead letter.
const (
	Exhausted        = "exhausted"         // It failed after the last of the policy's retry pauses.
	FinalStatus      = "final_status"      // The receiver answered 410, or one of the queue's final statuses.
	ForbiddenAddress = "forbidden_address" // Its URL leads to an address that is not public.
	Expired          = "expired"           // Its time to live ran out, or would before the next attempt.
	ParkedTooLong    = "parked_too_long"   // Its URL failed for as long as a webhook may stay parked.
	NoRoom           = "no_room"           // It failed while the stream of retries was full.
)

// planRetry returns either the time of a webhook's next attempt or the reason to give it up. The
// attempt that has just failed must already be counted in hook.Attempts.
func planRetry(hook *queue.Webhook, result attemptResult, settings *policy.Outbound, now time.Time) (due time.Time, giveUpReason string) {
	switch {
	case result.forbiddenAddress:
		return time.Time{}, ForbiddenAddress
	case result.status == http.StatusGone || slices.Contains(settings.Queues[hook.Queue].Final, result.status):
		return time.Time{}, FinalStatus
	case hook.Attempts > len(settings.Retry):
		return time.Time{}, Exhausted
	}
	jitteredPause := retry.Policy{First: settings.Retry[hook.Attempts-1], Jitter: jitter}.Pauses()
	due = now.Add(max(jitteredPause(), min(result.retryAfter, maxRetryAfter)))
	if hook.ExpiredAt(due) {
		return time.Time{}, Expired
	}
	return due, ""
}

// blamesURL says whether a failed attempt counts towards parking its URL. It does not if the receiver
// objected to this one webhook, which shows that the URL works, or if nothing was sent.
func blamesURL(status int, giveUpReason string) bool {
	aboutTheWebhook := status == http.StatusConflict || status == http.StatusRequestEntityTooLarge || status == http.StatusUnprocessableEntity
	return !aboutTheWebhook && giveUpReason != FinalStatus && giveUpReason != ForbiddenAddress
}
