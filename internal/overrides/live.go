package overrides

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
)

const (
	// monitorInterval is how often the watch is compared with the bucket. When its NATS server dies,
	// a watch can stop delivering without any error.
	monitorInterval = 400 * time.Millisecond
	// cleanupInterval is how often expired changes are deleted. They are ignored in the meantime.
	cleanupInterval = time.Minute
	loadTimeout     = 30 * time.Second
)

// BucketName is the key-value bucket that holds the changes.
var BucketName = streams.Overrides.Bucket()

// Live is a [Set] that follows the bucket. While NATS is away it keeps what it has.
type Live struct {
	Set
	cfg     role.Env
	js      jetstream.JetStream
	bounds  bounds
	current atomic.Pointer[watch]
	started time.Time
	// auditing is nil in a role that only follows.
	auditing *auditing

	// noting is held while the cycle days of policy are written to the bucket, and guards the rest.
	noting sync.Mutex
	policy *policy.Policy
	// notedIn is the creation time of the bucket in which cycle days were last noted.
	notedIn      time.Time
	notingFailed bool
}

// watch is one subscription to the bucket. It delivers every entry, and then each later write.
type watch struct {
	bucket  jetstream.KeyValue
	watcher jetstream.KeyWatcher
	// created tells this bucket from a new one of the same name, whose revisions start again.
	created time.Time
	// seen is the last revision that the Set reflects.
	seen atomic.Uint64
}

// Follow loads the changes, waiting for JetStream if it must, and then follows them until ctx ends.
func Follow(ctx context.Context, cfg role.Env) (*Live, error) {
	live := &Live{cfg: cfg, js: cfg.JS, bounds: defaultBounds, started: time.Now()}
	if err := live.loadWithRetries(ctx); err != nil {
		return nil, fmt.Errorf("live changes: %w", err)
	}
	go live.keepCurrent(ctx)
	return live, nil
}

// keepCurrent applies updates until ctx ends, and loads the bucket afresh whenever the watch fails.
func (l *Live) keepCurrent(ctx context.Context) {
	for {
		l.follow(ctx, l.current.Load())
		if ctx.Err() != nil {
			return
		}
		if err := l.loadWithRetries(ctx); err != nil && ctx.Err() == nil {
			l.cfg.Logger.Error("cannot load the live changes", zap.Error(err))
			time.Sleep(monitorInterval)
		}
	}
}

func (l *Live) loadWithRetries(ctx context.Context) error {
	return l.cfg.AwaitJetStream(ctx, func() error { return l.load(ctx) })
}

// load reads the whole bucket, and only then replaces the Set's contents.
func (l *Live) load(ctx context.Context) error {
	bucket, err := streams.EnsureBucket(ctx, l.js, jetstream.KeyValueConfig{
		Bucket: BucketName, Description: "Weir: tiers, limits and blocks set by operators", Replicas: l.cfg.Replicas,
	})
	if err != nil {
		return err
	}
	info, err := l.streamInfo(ctx)
	if err != nil {
		return err
	}
	w := &watch{bucket: bucket, created: info.Created}
	if w.watcher, err = bucket.WatchAll(ctx); err != nil {
		return err
	}
	byKey := map[string]*parsedChange{}
	for deadline := time.After(loadTimeout); ; {
		select {
		case entry, open := <-w.watcher.Updates():
			if !open {
				return errors.New("the watch closed")
			}
			if entry != nil {
				byKey[entry.Key()] = l.decode(entry)
				w.seen.Store(entry.Revision())
				continue
			}
			// A nil entry marks the end of what the bucket held when the watch began.
			loaded := newContents(byKey)
			w.seen.Store(max(w.seen.Load(), info.State.LastSeq))
			l.update(func() { l.contents = loaded })
			l.current.Store(w)
			return nil
		case <-deadline:
			w.stop()
			return errors.New("the watch stalled")
		}
	}
}

func (w *watch) stop() {
	go func() {
		for range w.watcher.Updates() { //nolint:revive // The library blocks on a full channel, and closes it at the end.
		}
	}()
	_ = w.watcher.Stop() // It fails only if the watch has ended already.
}

// follow applies updates until ctx ends or the watch can no longer be trusted.
func (l *Live) follow(ctx context.Context, w *watch) {
	defer w.stop()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		defer cancel()
		l.monitor(ctx, w)
	}()
	for {
		select {
		case <-ctx.Done():
			return
		case entry, open := <-w.watcher.Updates():
			if !open {
				return
			}
			change := l.decode(entry)
			l.update(func() {
				l.put(entry.Key(), change)
				w.seen.Store(entry.Revision()) // Under the lock, so that whoever finds the change also finds its revision.
			})
		}
	}
}

// monitor returns when the watch can no longer be trusted: the bucket is gone, is a new one, or has
// a revision that the watch is not delivering. Until then it also deletes expired changes.
func (l *Live) monitor(ctx context.Context, w *watch) {
	tick := time.NewTicker(monitorInterval)
	defer tick.Stop()
	var expected, seenBefore uint64
	cleaned := time.Now()
	for {
		// A watch that is behind but moving is only busy. Loading everything again would slow it further.
		seen := w.seen.Load()
		if seen < expected && seen == seenBefore {
			return
		}
		seenBefore = seen
		info, err := l.streamInfo(ctx)
		if errors.Is(err, jetstream.ErrStreamNotFound) || (err == nil && !info.Created.Equal(w.created)) {
			return
		}
		if err == nil {
			expected = info.State.LastSeq
			l.retryCycleDays(ctx, w)
		}
		if err == nil && time.Since(cleaned) > cleanupInterval {
			l.deleteExpired(ctx, w.bucket)
			cleaned = time.Now()
		}
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

func (l *Live) streamInfo(ctx context.Context) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	stream, err := l.js.Stream(ctx, streams.Overrides.Name)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

// deleteExpired removes the changes whose time is up. Each deletion names a revision, so it cannot hit
// a newer change. Every replica tries and only the first succeeds, so errors are ignored.
func (l *Live) deleteExpired(ctx context.Context, bucket jetstream.KeyValue) {
	expired, now := map[string]uint64{}, l.cfg.Now()
	l.mu.RLock()
	for key, change := range l.byKey {
		if !change.inForce(now) && !l.lagging[change.Tenant] && !l.unaudited[change] {
			expired[key] = change.revision
		}
	}
	l.mu.RUnlock()
	for key, revision := range expired {
		_ = bucket.Delete(ctx, key, jetstream.LastRevision(revision))
	}
	if len(expired) > 0 {
		_ = bucket.PurgeDeletes(ctx) // Drops the markers of deletions over 30 minutes old.
	}
}

// update changes the contents under the lock, and gives the Set a new version.
func (l *Live) update(apply func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	apply()
	l.version.Add(1)
}

// decode returns nil for a deletion, and for an entry that it cannot read.
func (l *Live) decode(entry jetstream.KeyValueEntry) *parsedChange {
	if entry.Operation() != jetstream.KeyValuePut {
		return nil
	}
	change := &parsedChange{revision: entry.Revision()}
	err := json.Unmarshal(entry.Value(), &change.entry)
	switch {
	case err != nil:
	case change.key() != entry.Key():
		err = errors.New("it is stored under the wrong key")
	case change.Kind == Limit:
		change.limit, err = policy.ParseRuleLimit(change.Limit)
	case change.Kind == cycle:
		change.cycle, err = change.parseCycle()
	case change.IP != "":
		change.network, err = netip.ParsePrefix(change.IP)
	}
	if err != nil {
		l.cfg.Logger.Warn("passing over a live change", zap.String("key", entry.Key()), zap.Error(err))
		return nil
	}
	return change
}
