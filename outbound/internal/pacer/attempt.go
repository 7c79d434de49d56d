package pacer

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

// launch returns once the request is leaving, so that starts keep their order and their gaps.
func (w *Worker) launch(b *bucket, t turn, attempt deliver.Attempt) {
	m, starting := attempt.Message, make(chan struct{})
	attempt.Now, attempt.Starting = w.Now, func() { close(starting) }
	w.flights.start(flight{m.Queue, t.retry, m.Seq}, b.shard.tenure.Shard, len(m.Body), func() {
		began := time.Now()
		result := w.sender.Send(w.sending, attempt)
		if w.sending.Err() != nil {
			return // The worker is stopping. The webhook stays stored, and the attempt does not count.
		}
		w.metrics.attempted(m.Queue, result, time.Since(began))
		ended := w.now()
		reason := w.settle(m, result)
		h := health{url: t.url, probe: t.probe(), ended: ended, failed: result.Error != "" && faultsURL(result.Status, reason)}
		if result.Status == http.StatusTooManyRequests || result.Status == http.StatusServiceUnavailable {
			h.hold = result.RetryAfter
		}
		b.inbox.post(func(n *news) {
			n.finished, n.retries = append(n.finished, h), n.retries || result.Error != ""
		})
	})
	<-starting
}

// settle stores what an attempt leads to, waiting for JetStream if it must. It returns the reason if
// the webhook is given up.
func (w *Worker) settle(m *queue.Message, result deliver.Result) (reason string) {
	m.Attempts, m.Error, m.HTTPStatus = m.Attempts+1, result.Error, result.Status
	if result.Error == "" {
		w.report(m, events.Delivered)
		w.persist(func(ctx context.Context) error { return w.Queues.Delete(ctx, m) })
		return ""
	}
	m.Due, reason = deliver.Judge(m, result, &w.Policy.Current().Outbound, w.Now().UTC())
	w.persist(func(ctx context.Context) error {
		if reason != "" {
			return w.bury(ctx, m, reason)
		}
		err := w.Queues.Move(ctx, m, queue.Retrying)
		if store.Full(err) {
			reason = deliver.NoRoom
		} else if err == nil {
			w.report(m, events.Retrying)
		}
		return err
	})
	return reason
}

// persist repeats a write until it succeeds or the worker stops.
func (w *Worker) persist(write func(context.Context) error) {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(failurePause), backoff.WithMaxInterval(time.Second), backoff.WithMaxElapsedTime(0),
	)
	// If the worker stops first, the webhook is still stored, and is sent again.
	_ = backoff.RetryNotify(func() error { return write(w.sending) }, backoff.WithContext(pauses, w.sending),
		func(err error, _ time.Duration) { w.complain(err) })
}

// bury makes a webhook a dead letter.
func (w *Worker) bury(ctx context.Context, m *queue.Message, reason string) error {
	m.Due, m.Died, m.Reason = time.Time{}, w.Now().UTC().Truncate(time.Millisecond), reason
	if err := w.Queues.Move(ctx, m, queue.Dead); err != nil {
		return err
	}
	w.report(m, events.Dead)
	return nil
}

func (w *Worker) report(m *queue.Message, status string) {
	event := events.Event{
		Type: events.Webhook, Status: status, Tenant: m.Tenant, Queue: m.Queue, Webhook: m.ID, Host: m.Host(),
		Attempts: m.Attempts, HTTPStatus: m.HTTPStatus, Error: m.Error,
	}
	level := zap.DebugLevel
	if status == events.Dead {
		level, event.Detail = zap.WarnLevel, m.Reason
		event.Error = strings.TrimSuffix(m.Reason+": "+m.Error, ": ")
	}
	w.Events.Emit(event)
	w.metrics.results.WithLabelValues(m.Queue, status).Inc()
	if line := w.Logger.Check(level, "webhook "+status); line != nil {
		line.Write(zap.String("tenant", m.Tenant), zap.String("queue", m.Queue), zap.String("id", m.ID),
			zap.String("host", event.Host), zap.Int("attempts", m.Attempts), zap.String("error", event.Error))
	}
}
