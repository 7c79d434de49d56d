package oncall

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/rpc"
)

// OutcomePrefix and a test page's subject are where each attempt at that page is reported.
const OutcomePrefix = rpc.InternalPrefix + "test_page."

const (
	// giveUpAfter is the age at which a page is of no more use.
	giveUpAfter   = 24 * time.Hour
	maxRetryAfter = 5 * time.Minute
	// stopGrace lets an attempt end at shutdown, since one cut short has to be sent again.
	stopGrace = 2 * time.Second
	// backfill covers the pages that were published before a target's queue was created.
	backfill = time.Minute

	expired = "expired"
)

// courier takes pages to one target, in order. Each target has a queue of its own in NATS, so a
// failing one delays no other and a restart loses nothing.
type courier struct {
	target   *Target
	pages    feed.Feed
	client   *http.Client
	attempts *prometheus.CounterVec
	// posting keeps a reminder from landing after the resolution of the same alert.
	posting sync.Mutex
}

// Deliver posts the pages of a feed to the target until ctx ends.
func Deliver(ctx context.Context, target *Target, pages feed.Feed, metrics prometheus.Registerer) error {
	pages.Logger, pages.Progress = pages.Logger.With(zap.String("target", target.Name)), feed.NewProgress(metrics, target.Name)
	c := &courier{target: target, pages: pages, client: newClient(), attempts: promauto.With(metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_alert_deliveries_total", Help: "Attempts to deliver an alert, by outcome.", ConstLabels: prometheus.Labels{"target": target.Name},
	}, []string{"outcome"})}
	defer c.client.CloseIdleConnections()
	for _, outcome := range []string{alertadmin.Delivered, alertadmin.Retrying, alertadmin.Rejected, expired} {
		c.attempts.WithLabelValues(outcome)
	}

	ctx, cancel := context.WithCancel(ctx)
	var reminding sync.WaitGroup
	defer reminding.Wait()
	defer cancel()
	reminding.Go(func() {
		for target.reminder > 0 && feed.Sleep(ctx, target.reminder) {
			if err := c.remind(ctx); err != nil && ctx.Err() == nil {
				pages.Logger.Warn("firing alerts could not be sent again", zap.Error(err))
			}
		}
	})
	queue := feed.Durable{Name: "oncall-" + digest(target.Name)[:12], InOrder: true, Backfill: backfill}
	return c.pages.Share(ctx, queue, func(ctx context.Context, batch []feed.Message) error {
		var alert alertadmin.Alert
		if json.Unmarshal(batch[0].Data(), &alert) == nil && target.Wants(alert.Severity) {
			return c.deliver(ctx, alert, batch[0].Position.Stored)
		}
		return nil
	})
}

// deliver fails only if ctx ends first.
func (c *courier) deliver(ctx context.Context, alert alertadmin.Alert, published time.Time) error {
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(time.Second), backoff.WithMultiplier(2), backoff.WithMaxInterval(20*time.Second), backoff.WithMaxElapsedTime(0),
	)
	// Pausing first, while holding the queue's one message, keeps the pace over all processes.
	for pause := c.target.pace; feed.Sleep(ctx, pause); {
		if time.Since(published) > giveUpAfter {
			c.report(alert, expired, errors.New("it could not be delivered for a day"))
			return nil
		}
		err := c.attempt(ctx, alert)
		refused, _ := errors.AsType[refusal](err)
		switch {
		case err == nil:
			c.report(alert, alertadmin.Delivered, nil)
			return nil
		case refused.final():
			c.report(alert, alertadmin.Rejected, err)
			return nil
		}
		c.report(alert, alertadmin.Retrying, err)
		pause = max(pauses.NextBackOff(), c.target.pace, min(refused.retryAfter, maxRetryAfter))
	}
	return ctx.Err()
}

func (c *courier) attempt(ctx context.Context, alert alertadmin.Alert) error {
	graced, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopGrace, cancel) })()
	c.posting.Lock()
	defer c.posting.Unlock()
	return c.target.post(graced, c.client, alert)
}

func (c *courier) report(alert alertadmin.Alert, outcome string, err error) {
	c.attempts.WithLabelValues(outcome).Inc()
	delivery := alertadmin.Delivery{Target: c.target.Name, Outcome: outcome}
	if err != nil {
		delivery.Error = err.Error()
		c.pages.Logger.Error("a page was not delivered", zap.String("outcome", outcome),
			zap.String("alert", alert.Name), zap.String("subject", alert.Subject), zap.Error(err))
	}
	if alert.Name == alertadmin.Test && alert.Status == alertadmin.Firing {
		data, _ := json.Marshal(delivery)                                // Strings always encode.
		_ = c.pages.JS.Conn().Publish(OutcomePrefix+alert.Subject, data) // Unheard, the page is shown as queued.
	}
}

// remind posts again what has paged and is still firing.
func (c *courier) remind(ctx context.Context) error {
	c.posting.Lock()
	defer c.posting.Unlock()
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	status, err := rpc.Call[alertadmin.Status](ctx, c.pages.JS.Conn(), alertadmin.StatusSubject, struct{}{})
	for _, alert := range status.Firing {
		if err == nil && alert.Held == "" && c.target.Wants(alert.Severity) {
			err = c.target.post(ctx, c.client, alert)
		}
	}
	return err
}
