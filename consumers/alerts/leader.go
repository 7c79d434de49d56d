package alerts

import (
	"context"
	"reflect"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	roundInterval = 250 * time.Millisecond
	// forgetInterval is how often the subjects that have had no event for a long time are freed.
	forgetInterval = time.Minute
	// replayMargin is read in addition to the events that matter, as our clock may differ from that of NATS.
	replayMargin = time.Minute

	// storingAlerts is what a report of bad health calls the reading and writing of the alert stream.
	storingAlerts = "storing alerts"
)

// leader is the state of a process for as long as it leads. All of it is in memory: it is rebuilt
// from the alert stream, the event stream and the stored silences each time that a process takes over.
type leader struct {
	*runner
	stream alertStream
	// blockFailedAt is when the limiter last failed to block a subnet.
	blockFailedAt time.Time

	// loaded is closed once the firing alerts and the silences have been read.
	loaded chan struct{}
	// cancel ends the leader's work. It closes stopped, and working then waits for the work to end.
	cancel        context.CancelFunc
	stopped       <-chan struct{}
	working       sync.WaitGroup
	subscriptions []*nats.Subscription
	// storingSilences is held while a change to the silences is stored.
	storingSilences sync.Mutex

	// mu guards the fields below. It is never held while waiting for NATS.
	mu        sync.Mutex
	detectors *detectors
	testPages testPageDetector
	firing    map[string]*firingAlerts // by the alert's name
	silences  silences
}

// startLeading makes this process answer operators' requests and judge alerts, until stopLeading.
func (r *runner) startLeading(ctx context.Context) (err error) {
	l := &leader{
		runner: r, loaded: make(chan struct{}), testPages: testPageDetector{}, firing: map[string]*firingAlerts{},
		stream: alertStream{feed: feed.Feed{JS: r.JS, Stream: streamConfig(r.Replicas), Logger: r.Logger, Progress: new(feed.Progress)}},
	}
	ctx, l.cancel = context.WithCancel(ctx)
	l.stopped = ctx.Done()
	l.detectors = newDetectors(thresholdsOf(r.policy.Current()), l.testPages, &r.keeper.Roster)
	for _, alert := range l.detectors.definitions {
		l.firing[alert.name] = newFiringAlerts()
	}
	if err := l.subscribeToAdmin(); err != nil {
		l.cancel()
		return err
	}
	r.leader.Store(l)
	l.working.Go(func() {
		l.loadState(ctx)
		for ctx.Err() == nil {
			l.runUntilThresholdsChange(ctx)
		}
	})
	return nil
}

// stopLeading waits for the leader's work to end. It does nothing if this process does not lead.
func (r *runner) stopLeading() {
	l := r.leader.Load()
	if l == nil {
		return
	}
	l.cancel()
	draining, stop := context.WithTimeout(context.Background(), time.Second)
	defer stop()
	rpc.Drain(draining, l.subscriptions...)
	l.working.Wait()
	r.leader.Store(nil)
	r.Problems.Set(storingAlerts, nil)
}

// loadState reads what is firing and what is silenced. It tries until it succeeds or ctx ends.
func (l *leader) loadState(ctx context.Context) {
	for {
		err := l.stream.catchUpIfStale(ctx, l.record)
		if err == nil {
			err = l.loadSilences(ctx)
		}
		l.Problems.Set(storingAlerts, role.UnlessStopped(ctx, err))
		if err == nil {
			close(l.loaded)
			return
		}
		if retry.Sleep(ctx, time.Second) != nil {
			return
		}
		l.Logger.Warn("the firing alerts could not be read", zap.Error(err))
	}
}

// runUntilThresholdsChange fills new detectors from the event stream and runs rounds on them. It
// returns when ctx ends or the policy's thresholds change. The next call reads the recent events
// again, which is how a new threshold comes to apply to them.
func (l *leader) runUntilThresholdsChange(ctx context.Context) {
	inForce := thresholdsOf(l.policy.Current())
	l.mu.Lock()
	l.detectors = newDetectors(inForce, l.testPages, &l.keeper.Roster)
	l.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	var readers sync.WaitGroup
	defer readers.Wait()
	defer cancel()
	readers.Go(func() {
		l.readEvents(ctx, countedEvents, l.detectors.longestWindow+replayMargin, events.Hit, events.Budget, events.Webhook)
	})
	readers.Go(func() { l.readEvents(ctx, statusEvents, storeReportLasts, events.Store, events.Backlog) })

	upToDateSince, forgotAt := map[input]time.Time{}, time.Now()
	for retry.Sleep(ctx, roundInterval) == nil && reflect.DeepEqual(inForce, thresholdsOf(l.policy.Current())) {
		l.noteProgress(upToDateSince)
		err := role.UnlessStopped(ctx, l.runRound(ctx, upToDateSince))
		l.Problems.Set(storingAlerts, err)
		if err != nil {
			l.Logger.Warn("alerts are waiting for JetStream", zap.Error(err))
			_ = retry.Sleep(ctx, time.Second) // If ctx ends, so does the loop.
		}
		if time.Since(forgotAt) > forgetInterval {
			forgotAt = time.Now()
			l.mu.Lock()
			l.detectors.forgetIdle(l.now())
			l.mu.Unlock()
		}
	}
}

// noteProgress records since when each input has been up to date, or the zero time if it is not.
func (l *leader) noteProgress(upToDateSince map[input]time.Time) {
	for from, progress := range l.progress {
		if !progress.Steady() {
			upToDateSince[from] = time.Time{}
		} else if upToDateSince[from].IsZero() {
			upToDateSince[from] = l.now()
			l.Problems.Set("reading "+string(from), nil)
		}
	}
	upToDateSince[heartbeats] = l.keeper.UpToDateSince(l.now())
}

// readEvents passes events of the given types to the detectors until ctx ends. It begins with those
// that were stored up to replay ago.
func (l *leader) readEvents(ctx context.Context, from input, replay time.Duration, types ...events.Type) {
	defer l.progress[from].Reset()
	health := func(problem error) { l.Problems.Set("reading "+string(from), problem) }
	defer health(nil)
	stream := feed.Feed{JS: l.JS, Stream: events.Stream(l.Replicas), Logger: l.Logger, Progress: l.progress[from], Health: health}
	for _, kind := range types {
		stream.Subjects = append(stream.Subjects, kind.Subject())
	}
	position := feed.Position{Stored: time.Now().Add(-replay)}
	observe := func(_ context.Context, batch []feed.Message) error {
		l.mu.Lock()
		defer l.mu.Unlock()
		now := l.now()
		for _, msg := range batch {
			if event, err := events.Decode(msg.Subject(), msg.Data()); err == nil {
				l.detectors.observe(&event, now)
			}
		}
		position = batch[len(batch)-1].Position
		return nil
	}
	// Follow gives up only if NATS refuses the stream's settings, which an operator may yet mend.
	for ctx.Err() == nil {
		if err := stream.Follow(ctx, position, observe); err != nil {
			l.Logger.Error("events cannot be read, so alerts will not fire", zap.Error(err))
			health(err)
			_ = retry.Sleep(ctx, 5*time.Second) // If ctx ends, so does the loop.
		}
	}
}

// now returns the time rounded down to a millisecond, as the times of events are.
func (l *leader) now() time.Time { return l.Now().UTC().Truncate(time.Millisecond) }
