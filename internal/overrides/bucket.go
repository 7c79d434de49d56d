package overrides

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/streams"
	"github.com/weir/weir/subjects"
)

const (
	// BucketName is the key-value bucket that holds the changes.
	BucketName = "weir_overrides"
	// maxChanges may be in force at once.
	maxChanges = 100_000
	// A watch can die without a word when its server does, so it is compared with the bucket this often.
	auditInterval = 400 * time.Millisecond
	sweepInterval = time.Minute
	loadTimeout   = 30 * time.Second
)

// Config is what [Follow] needs. Every field is required.
type Config struct {
	NATS     *nats.Conn
	Replicas int
	Logger   *zap.Logger
	Now      func() time.Time
}

// Live is a [Set] that follows the bucket. While NATS is away it keeps what it has.
type Live struct {
	Set
	cfg     Config
	js      jetstream.JetStream
	current atomic.Pointer[watch]
}

// watch is one reading of the bucket, from its start.
type watch struct {
	bucket  jetstream.KeyValue
	watcher jetstream.KeyWatcher
	created time.Time
	// seen is the last revision that the Set reflects.
	seen atomic.Uint64
}

// Follow loads the changes, waiting for JetStream if it must, and then follows them until ctx ends.
func Follow(ctx context.Context, cfg Config) (*Live, error) {
	js, err := jetstream.New(cfg.NATS)
	if err != nil {
		return nil, fmt.Errorf("live changes: %w", err)
	}
	live := &Live{cfg: cfg, js: js}
	if err := live.loadPatiently(ctx); err != nil {
		return nil, fmt.Errorf("live changes: %w", err)
	}
	go func() {
		for live.follow(ctx, live.current.Load()); ctx.Err() == nil; live.follow(ctx, live.current.Load()) {
			if err := live.loadPatiently(ctx); err != nil && ctx.Err() == nil {
				cfg.Logger.Error("cannot load the live changes", zap.Error(err))
				time.Sleep(auditInterval)
			}
		}
	}()
	return live, nil
}

func (l *Live) loadPatiently(ctx context.Context) error {
	return streams.Retry(ctx, l.cfg.Logger, func() error { return l.load(ctx) })
}

// load reads the whole bucket, and only then replaces the Set's contents.
func (l *Live) load(ctx context.Context) error {
	bucket, err := streams.EnsureBucket(ctx, l.js, jetstream.KeyValueConfig{
		Bucket: BucketName, Description: "Weir: tiers, limits and blocks set by operators", Replicas: l.cfg.Replicas,
	})
	if err != nil {
		return err
	}
	info, err := l.info(ctx)
	if err != nil {
		return err
	}
	w := &watch{bucket: bucket, created: info.Created}
	if w.watcher, err = bucket.WatchAll(ctx); err != nil {
		return err
	}
	var loaded contents
	for deadline := time.After(loadTimeout); ; {
		select {
		case entry, open := <-w.watcher.Updates():
			if !open {
				return errors.New("the watch closed")
			}
			if entry != nil {
				loaded.put(entry.Key(), l.decode(entry))
				w.seen.Store(entry.Revision())
				continue
			}
			w.seen.Store(max(w.seen.Load(), info.State.LastSeq))
			l.change(func() { l.contents = loaded })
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
		l.audit(ctx, w)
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
			l.change(func() { l.put(entry.Key(), change) })
			w.seen.Store(entry.Revision())
		}
	}
}

// audit returns when the bucket is gone, is a new one, or has a revision that the watch is missing.
func (l *Live) audit(ctx context.Context, w *watch) {
	tick := time.NewTicker(auditInterval)
	defer tick.Stop()
	var expected uint64
	for swept := time.Now(); w.seen.Load() >= expected; {
		info, err := l.info(ctx)
		if errors.Is(err, jetstream.ErrStreamNotFound) || (err == nil && !info.Created.Equal(w.created)) {
			return
		}
		if err == nil {
			expected = info.State.LastSeq
		}
		if err == nil && time.Since(swept) > sweepInterval {
			l.sweep(ctx, w.bucket)
			swept = time.Now()
		}
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
	}
}

func (l *Live) info(ctx context.Context) (*jetstream.StreamInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	stream, err := l.js.Stream(ctx, "KV_"+BucketName)
	if err != nil {
		return nil, err
	}
	return stream.CachedInfo(), nil
}

// sweep deletes the changes that have run out. Every replica tries, so failures are expected.
func (l *Live) sweep(ctx context.Context, bucket jetstream.KeyValue) {
	expired, now := map[string]uint64{}, l.cfg.Now()
	l.mu.RLock()
	for key, change := range l.byKey {
		if !change.inForce(now) {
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

func (l *Live) change(apply func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	apply()
	l.version.Add(1)
}

// decode returns nil for a deletion, and for an entry that it cannot read.
func (l *Live) decode(entry jetstream.KeyValueEntry) *held {
	if entry.Operation() != jetstream.KeyValuePut {
		return nil
	}
	change := &held{revision: entry.Revision()}
	err := json.Unmarshal(entry.Value(), &change.Change)
	switch {
	case err != nil:
	case change.key() != entry.Key():
		err = errors.New("it is stored under the wrong key")
	case change.Kind == Limit:
		change.limit, err = policy.ParseLimit(change.Limit)
	case change.IP != "":
		change.network, err = netip.ParsePrefix(change.IP)
	}
	if err != nil {
		l.cfg.Logger.Warn("passing over a live change", zap.String("key", entry.Key()), zap.Error(err))
		return nil
	}
	return change
}

// Put stores a change, and returns once it is in force on this replica.
func (l *Live) Put(ctx context.Context, change Change) error {
	l.mu.RLock()
	full := len(l.byKey) >= maxChanges && l.byKey[change.key()] == nil
	l.mu.RUnlock()
	if full {
		return rpc.Errorf(subjects.TooLarge, "%d live changes are in force, which is the most allowed", maxChanges)
	}
	value, err := json.Marshal(change)
	if err != nil {
		return err
	}
	revision, err := l.current.Load().bucket.Put(ctx, change.key(), value)
	if err != nil {
		return fmt.Errorf("store the change: %w", err)
	}
	return await(ctx, func() bool { return l.current.Load().seen.Load() >= revision })
}

// Delete removes the change with the same target and returns it, once it is out of force on this replica.
func (l *Live) Delete(ctx context.Context, like Change) (Change, error) {
	// Another replica may have stored it a moment ago.
	info, err := l.info(ctx)
	if err == nil {
		err = await(ctx, func() bool { return l.current.Load().seen.Load() >= info.State.LastSeq })
	}
	if err != nil {
		return like, fmt.Errorf("read the changes: %w", err)
	}
	old := l.find(like.target(), l.cfg.Now())
	if old == nil {
		return like, rpc.Errorf(subjects.UnknownID, "no such %s is in force", like.Kind)
	}
	if err := l.current.Load().bucket.Delete(ctx, like.key()); err != nil {
		return like, fmt.Errorf("remove the change: %w", err)
	}
	return old.Change, await(ctx, func() bool {
		now := l.find(like.target(), l.cfg.Now())
		return now == nil || now.revision != old.revision
	})
}

func await(ctx context.Context, done func() bool) error {
	for !done() {
		select {
		case <-ctx.Done():
			return fmt.Errorf("this replica has not caught up with the bucket: %w", ctx.Err())
		case <-time.After(time.Millisecond):
		}
	}
	return nil
}
