// Package deliver makes one attempt at a webhook and stores what follows from it: the webhook is
// deleted, or becomes a retry or a dead letter. When to make an attempt is decided by package pacer.
// It also has the role's metrics and events (report.go).
package deliver

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// untilStored repeats a write for as long as JetStream fails.
var untilStored = retry.Policy{First: 100 * time.Millisecond, Longest: time.Second}

// Deliverer makes attempts, any number at once. Every exported field is required.
type Deliverer struct {
	Queues   *queue.Queues
	Secrets  *secret.Store
	Reporter *Reporter
	Policy   *policy.Source
	Now      func() time.Time

	connections connectionPool
}

// Attempt is a webhook with everything that is needed to send it at once.
type Attempt struct {
	Webhook  *queue.Webhook
	keys     secret.Keys
	settings *policy.Outbound
}

// Outcome is what the pacer needs to know about a finished attempt.
type Outcome struct {
	Ended time.Time
	// Failed says that the webhook was not delivered. URLFailed says that the fault seems to lie with
	// the URL, and not with this one webhook.
	Failed, URLFailed bool
	// URLRetryAfter is how long the receiver has asked to be sent nothing at all.
	URLRetryAfter time.Duration
	// Host and Error say where and how the attempt failed, if URLFailed.
	Host, Error string
}

// Prepare fetches the keys that sign a webhook, which may take a call to JetStream.
func (d *Deliverer) Prepare(ctx context.Context, hook *queue.Webhook, settings *policy.Outbound) (Attempt, error) {
	keys, err := d.Secrets.Cached(ctx, hook.Tenant)
	return Attempt{hook, keys, settings}, err
}

// Deliver makes the attempt and stores its result, waiting for JetStream if it must. It calls leaving
// once, when the request is about to be sent. If ctx ends first, the webhook stays stored as it was,
// and is sent again later.
func (d *Deliverer) Deliver(ctx context.Context, attempt Attempt, leaving func()) Outcome {
	began, startedAt := time.Now(), d.Now().UTC().Truncate(time.Millisecond)
	result := d.sendInSpan(ctx, attempt, leaving)
	if ctx.Err() != nil {
		return Outcome{}
	}
	took := time.Since(began)
	d.Reporter.Attempt(attempt.Webhook.Queue, result.status, took)
	attempt.Webhook.Attempt = subjects.WebhookAttempt{
		Time: startedAt, MS: took.Milliseconds(), HTTPStatus: result.status, Error: result.failure, Response: result.response,
	}
	outcome := Outcome{Ended: d.Now(), Failed: result.failure != ""}
	giveUpReason := d.storeResult(ctx, attempt.Webhook, result)
	outcome.URLFailed = outcome.Failed && blamesURL(result.status, giveUpReason)
	if outcome.URLFailed {
		outcome.Host, outcome.Error = attempt.Webhook.Host(), result.failure
	}
	if result.status == http.StatusTooManyRequests || result.status == http.StatusServiceUnavailable {
		outcome.URLRetryAfter = result.retryAfter
	}
	return outcome
}

// storeResult deletes a delivered webhook, and moves a failed one to the retries or the dead letters.
// For a dead letter it returns the reason.
func (d *Deliverer) storeResult(ctx context.Context, hook *queue.Webhook, result attemptResult) (giveUpReason string) {
	hook.Attempts, hook.Error, hook.HTTPStatus, hook.Response = hook.Attempts+1, result.failure, result.status, result.response
	if result.failure == "" {
		d.Reporter.Status(hook, events.Delivered)
		d.Queues.RecordDelivery(ctx, hook)
		_ = untilStored.Do(ctx, func() error { return d.Queues.Delete(ctx, hook) }, d.Reporter.JetStreamFailed)
		return ""
	}
	hook.Due, giveUpReason = planRetry(hook, result, &d.Policy.Current().Outbound, d.Now().UTC())
	_ = untilStored.Do(ctx, func() (err error) {
		if giveUpReason != "" {
			err = d.GiveUp(ctx, hook, giveUpReason)
		} else {
			giveUpReason, err = d.storeRetry(ctx, hook)
		}
		if errors.Is(err, store.ErrNotFound) { // It was purged during the attempt.
			return nil
		}
		return err
	}, d.Reporter.JetStreamFailed)
	return giveUpReason
}

// storeRetry makes a dead letter if the retries have no room. If dead letters have none either, as on a full disk,
// it fails and leaves the webhook as it is.
func (d *Deliverer) storeRetry(ctx context.Context, hook *queue.Webhook) (giveUpReason string, err error) {
	if err = d.Queues.Move(ctx, hook, queue.Retrying); err == nil {
		d.Reporter.Status(hook, events.Retrying)
	} else if store.IsFull(err) {
		if err = d.GiveUp(ctx, new(*hook), NoRoom); err == nil {
			giveUpReason = NoRoom
		}
	}
	return giveUpReason, err
}

// GiveUp makes a dead letter of a webhook.
func (d *Deliverer) GiveUp(ctx context.Context, hook *queue.Webhook, reason string) error {
	hook.Due, hook.Died, hook.Reason = time.Time{}, d.Now().UTC().Truncate(time.Millisecond), reason
	if err := d.Queues.Move(ctx, hook, queue.Dead); err != nil {
		return err
	}
	d.Reporter.Status(hook, events.Dead)
	return nil
}
