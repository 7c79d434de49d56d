package oncall

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

// OutcomePrefix begins the NATS subject on which each attempt to deliver a test page is reported.
// The rest of it is the page's own subject.
const OutcomePrefix = rpc.InternalPrefix + "test_page."

const (
	// giveUpAfter is the age at which a page is of no more use.
	giveUpAfter = 24 * time.Hour
	// maxRetryAfter is the longest wait that a target can ask for.
	maxRetryAfter = 5 * time.Minute
	// stopGrace is how long an attempt may go on at shutdown. One that is cut short has to be sent again.
	stopGrace   = 2 * time.Second
	natsTimeout = 3 * time.Second
	// backfill is how far back a target's queue starts when it is created, so that it has the pages
	// which were published while this process was starting.
	backfill = time.Minute
	// dropReportedFor is how long a target counts as failing after a page for it was dropped, unless
	// it takes another page sooner.
	dropReportedFor = 10 * time.Minute

	// expired is the outcome of a page that is older than giveUpAfter.
	expired = "expired"
)

var retryPolicy = retry.Policy{First: time.Second, Growth: 2, Longest: 20 * time.Second}

// pageSender posts pages to one target, in order.
//
// Each target has its own queue, which is a durable consumer on the alert stream. So a failing
// target delays no other, and a restart loses nothing. All alerts processes share that queue, and NATS
// hands out one page at a time among them. The next page comes only when this one is delivered or
// dropped, or it goes to another process when this one has been unheard for ten seconds.
type pageSender struct {
	target *Target
	pages  feed.Feed
	client *http.Client
	// posting keeps this process's reminders and pages from overtaking each other.
	posting sync.Mutex

	attempts   *prometheus.CounterVec
	failing    prometheus.Gauge
	heartbeats *role.Heart
	// dropTimer ends the report of a dropped page. It is nil until one has been dropped.
	dropTimer *time.Timer
}

// Deliver posts the pages of a feed to the target until ctx ends. While the target takes no pages,
// it says so in a metric and in the heartbeats, from which the leader fires target_failing.
func Deliver(ctx context.Context, target *Target, pages feed.Feed, metrics prometheus.Registerer, heartbeats *role.Heart) error {
	pages.Logger = pages.Logger.With(zap.String("target", target.Name))
	pages.Progress = feed.NewProgress(metrics, target.Name)
	s := &pageSender{target: target, pages: pages, client: newClient(), heartbeats: heartbeats}
	defer s.client.CloseIdleConnections()
	s.registerMetrics(metrics)
	if target.warning != nil {
		pages.Logger.Error("an on-call target's settings look wrong", zap.Error(target.warning))
	}
	if target.sureToFail {
		s.setProblem(target.warning)
	}

	ctx, cancel := context.WithCancel(ctx)
	var reminding sync.WaitGroup
	defer reminding.Wait()
	defer cancel()
	reminding.Go(func() { s.remindPeriodically(ctx) })

	queue := feed.Durable{Name: target.queueName(), InOrder: true, Backfill: backfill}
	return s.pages.Share(ctx, queue, func(ctx context.Context, batch []feed.Message) error {
		var alert admin.Alert
		page := batch[0] // A queue that is read in order gives one message at a time.
		if json.Unmarshal(page.Data(), &alert) == nil && target.takes(alert) {
			return s.deliver(ctx, alert, page.Position)
		}
		return nil
	})
}

func (s *pageSender) registerMetrics(metrics prometheus.Registerer) {
	labels := prometheus.Labels{"target": s.target.Name}
	s.failing = promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
		Name: "weir_alert_target_failing", Help: "1 while an on-call target takes no pages.", ConstLabels: labels,
	})
	s.attempts = promauto.With(metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_alert_deliveries_total", Help: "Attempts to deliver an alert, by outcome.", ConstLabels: labels,
	}, []string{"outcome"})
	for _, outcome := range []string{admin.PageDelivered, admin.PageRetrying, admin.PageRejected, expired} {
		s.attempts.WithLabelValues(outcome) // This makes the series start at zero.
	}
}

// deliver tries one page until it is delivered, rejected or too old. It fails only if ctx ends first.
func (s *pageSender) deliver(ctx context.Context, alert admin.Alert, position feed.Position) error {
	nextPause := retryPolicy.Pauses()
	// There is a pause even before the first attempt. No other process has a page for this target
	// meanwhile, so the pause keeps the target's pace over all of them.
	pause := s.target.minInterval
	for retry.Sleep(ctx, pause) == nil && ctx.Err() == nil {
		if time.Since(position.Stored) > giveUpAfter {
			s.reportOutcome(alert, expired, errors.New("it could not be delivered for a day"))
			return nil
		}
		done, err := s.doneElsewhere(ctx, position)
		if err != nil {
			pause = time.Second // The page waits for NATS, and the queue's lag metric shows for how long.
			continue
		}
		if done {
			s.setProblem(nil)
			return nil
		}
		err = s.attempt(ctx, alert)
		refused, _ := errors.AsType[refusal](err)
		switch {
		case err == nil:
			s.reportOutcome(alert, admin.PageDelivered, nil)
			return nil
		case refused.pageAtFault:
			s.reportOutcome(alert, admin.PageRejected, err)
			return nil
		}
		s.reportOutcome(alert, admin.PageRetrying, err)
		pause = max(nextPause(), s.target.minInterval, min(refused.retryAfter, maxRetryAfter))
	}
	return ctx.Err()
}

// doneElsewhere asks NATS whether the queue has moved past a page. It has if this process was frozen
// or cut off, and another took the page over. To post it now could fire an alert that has since
// resolved, and nothing would resolve it again.
func (s *pageSender) doneElsewhere(ctx context.Context, page feed.Position) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, natsTimeout)
	defer cancel()
	queue, err := s.pages.JS.Consumer(ctx, s.pages.Stream.Name, s.target.queueName())
	if errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrConsumerNotFound) {
		return false, nil // NATS has lost the queue, so this is the only copy of the page.
	}
	if err != nil {
		return false, err
	}
	return queue.CachedInfo().AckFloor.Stream >= page.Sequence, nil
}

// attempt posts a page once. If ctx ends, the post has stopGrace more to finish.
func (s *pageSender) attempt(ctx context.Context, alert admin.Alert) error {
	postCtx, cancelPost := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelPost()
	stopWatching := context.AfterFunc(ctx, func() { time.AfterFunc(stopGrace, cancelPost) })
	defer stopWatching()
	s.posting.Lock()
	defer s.posting.Unlock()
	return s.target.post(postCtx, s.client, alert)
}

// reportOutcome tells the metrics, the log and the heartbeats what became of an attempt. For a test
// page it also tells the leader, where an operator's request is waiting.
func (s *pageSender) reportOutcome(alert admin.Alert, outcome string, err error) {
	s.attempts.WithLabelValues(outcome).Inc()
	if s.dropTimer != nil {
		s.dropTimer.Stop()
	}
	s.setProblem(err)
	if outcome == admin.PageRejected || outcome == expired {
		s.dropTimer = time.AfterFunc(dropReportedFor, func() { s.setProblem(nil) })
	}

	delivery := admin.PageDelivery{Target: s.target.Name, Outcome: outcome}
	if err != nil {
		delivery.Error = err.Error()
		s.pages.Logger.Error("a page was not delivered", zap.String("outcome", outcome),
			zap.String("alert", alert.Name), zap.String("subject", alert.Subject), zap.Error(err))
	}
	if alert.Name == admin.TestAlert && alert.Status == admin.Firing {
		data, _ := json.Marshal(delivery)                                // Strings always encode.
		_ = s.pages.JS.Conn().Publish(OutcomePrefix+alert.Subject, data) // If this is lost, the page is shown as queued.
	}
}

// setProblem tells Prometheus and the other targets why this one takes no pages, or with nil that it takes them.
func (s *pageSender) setProblem(problem error) {
	s.heartbeats.SetTargetProblem(s.target.Name, problem)
	if problem == nil {
		s.failing.Set(0)
	} else {
		s.failing.Set(1)
	}
}
