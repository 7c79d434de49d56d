package alerts

import (
	"context"
	"reflect"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/rpc"
)

const (
	roundInterval = 250 * time.Millisecond
	sweepInterval = time.Minute
	// replaySlack covers the difference between our clock and that of NATS.
	replaySlack = time.Minute
)

// leader is one term of counting events and judging alerts. It stores no counts: it begins by
// reading again the events that still matter.
type leader struct {
	*role
	ledger  ledger
	blocker blocker
	// loaded is closed once what is firing and what is silenced have been read.
	loaded chan struct{}
	ended  <-chan struct{}
	// silencing is held while a change to the silences is stored.
	silencing sync.Mutex

	// mu guards what follows, and is never held while waiting for NATS.
	mu        sync.Mutex
	detectors *detectors
	tests     testPages
	books     map[string]*book
	silences  silences
}

// lead starts a term, which lasts until the returned function is called.
func (r *role) lead(ctx context.Context) (stepDown func(), err error) {
	ctx, cancel := context.WithCancel(ctx)
	l := &leader{
		role: r, loaded: make(chan struct{}), ended: ctx.Done(), tests: testPages{}, books: map[string]*book{},
		ledger: ledger{feed: feed.Feed{JS: r.JS, Stream: stream(r.Replicas), Logger: r.Logger, Progress: new(feed.Progress)}},
	}
	l.detectors = newDetectors(settingsOf(r.Policy.Current()), l.tests)
	for _, a := range l.detectors.alarms {
		l.books[a.name] = newBook()
	}
	subs, err := l.answer()
	if err != nil {
		cancel()
		return nil, err
	}
	r.leader.Store(l)
	var working sync.WaitGroup
	working.Go(func() {
		for l.load(ctx); ctx.Err() == nil; {
			l.watch(ctx)
		}
	})
	return func() {
		cancel()
		draining, stop := context.WithTimeout(context.Background(), time.Second)
		defer stop()
		rpc.Drain(draining, subs...)
		working.Wait()
		r.leader.Store(nil)
	}, nil
}

func (l *leader) load(ctx context.Context) {
	for {
		err := l.ledger.catchUp(ctx, l.record)
		if err == nil {
			err = l.loadSilences(ctx)
		}
		if err == nil {
			close(l.loaded)
			return
		}
		if !feed.Sleep(ctx, time.Second) {
			return
		}
		l.Logger.Warn("the firing alerts could not be read", zap.Error(err))
	}
}

// watch counts and judges until ctx ends or the policy's thresholds change.
func (l *leader) watch(ctx context.Context) {
	inForce := settingsOf(l.Policy.Current())
	d := newDetectors(inForce, l.tests)
	l.mu.Lock()
	l.detectors = d
	l.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	var reading sync.WaitGroup
	defer reading.Wait()
	defer cancel()
	reading.Go(func() { l.read(ctx, counts, d.memory+replaySlack, events.Hit, events.Budget, events.Webhook) })
	reading.Go(func() { l.read(ctx, reports, storeQuiet, events.Store, events.Backlog) })

	var steadySince [2]time.Time
	for swept := time.Now(); feed.Sleep(ctx, roundInterval) && reflect.DeepEqual(inForce, settingsOf(l.Policy.Current())); {
		for from, progress := range l.progress {
			if !progress.Steady() {
				steadySince[from] = time.Time{}
			} else if steadySince[from].IsZero() {
				steadySince[from] = l.now()
			}
		}
		if err := l.judge(ctx, d.alarms, steadySince); err != nil && ctx.Err() == nil {
			l.Logger.Warn("alerts are waiting for JetStream", zap.Error(err))
			feed.Sleep(ctx, time.Second)
		}
		if time.Since(swept) > sweepInterval {
			swept = time.Now()
			l.mu.Lock()
			d.sweep(l.now())
			l.mu.Unlock()
		}
	}
}

func (l *leader) read(ctx context.Context, from source, replay time.Duration, types ...events.Type) {
	defer l.progress[from].Reset()
	stream := feed.Feed{JS: l.JS, Stream: events.Stream(l.Replicas), Logger: l.Logger, Progress: l.progress[from]}
	for _, kind := range types {
		stream.Subjects = append(stream.Subjects, kind.Subject())
	}
	err := stream.Follow(ctx, feed.Position{Stored: time.Now().Add(-replay)}, func(_ context.Context, batch []feed.Message) error {
		l.mu.Lock()
		defer l.mu.Unlock()
		now := l.now()
		for _, msg := range batch {
			if event, err := events.Decode(msg.Subject(), msg.Data()); err == nil {
				l.detectors.observe(&event, now)
			}
		}
		return nil
	})
	if err != nil {
		l.Logger.Error("events cannot be read, so alerts will not fire", zap.Error(err))
	}
}

// judge publishes each alert's changes. What it cannot publish, the next round finds again.
func (l *leader) judge(ctx context.Context, alarms []alarm, steadySince [2]time.Time) error {
	if err := l.ledger.catchUp(ctx, l.record); err != nil {
		return err
	}
	for _, a := range alarms {
		l.mu.Lock()
		r := round{alarm: a, now: l.now(), steady: -1, silences: l.silences}
		if since := steadySince[a.source]; !since.IsZero() {
			r.steady = r.now.Sub(since)
		}
		changes := l.books[a.name].changes(r)
		l.mu.Unlock()
		if a.name == alertadmin.SubnetSurge {
			l.blockSubnets(ctx, changes)
		}
		for _, alert := range changes {
			if err := l.ledger.publish(ctx, alert); err != nil {
				return err
			}
			l.record(alert)
			l.log(&alert)
		}
	}
	return nil
}

func (l *leader) record(alert alertadmin.Alert) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if b := l.books[alert.Name]; b != nil {
		b.record(alert, l.now())
	}
}

func (l *leader) log(alert *alertadmin.Alert) {
	level := zap.WarnLevel
	if alert.Status == alertadmin.Resolved {
		level = zap.InfoLevel
	}
	fields := []zap.Field{
		zap.String("alert", alert.Name), zap.String("severity", string(alert.Severity)),
		zap.String("subject", alert.Subject), zap.String("summary", alert.Summary),
	}
	if alert.Held != "" {
		fields = append(fields, zap.String("held", alert.Held))
	}
	l.Logger.Log(level, "alert "+alert.Status, fields...)
}

// now is as precise as an event's time.
func (l *leader) now() time.Time { return l.Now().UTC().Truncate(time.Millisecond) }
