package limiter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/redisconn"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/redisstore"
)

const (
	greetingSubject  = "_WEIR.limiter.greeting.v1"
	presenceInterval = time.Second
	// presenceLifetime is how long a limiter that was killed is still taken to be there.
	presenceLifetime = 4 * time.Second
	lookTimeout      = 500 * time.Millisecond
)

// greeting tells the limiters on the same NATS where one keeps its counts. It has no Layout when that one stops.
type greeting struct {
	Replica string `json:"replica"`
	Layout  string `json:"layout,omitempty"`
	heard   time.Time
}

// splitWatch notices limiters that share Redis with this one and not NATS, or NATS and not the counts.
// Each limiter makes itself known in both, and compares whom it meets there.
type splitWatch struct {
	cfg   *Config
	redis *redisstore.Store

	mu  sync.Mutex
	own redisconn.Presence
	// inRedis is the last list that Redis gave, which stands while Redis fails.
	inRedis []redisconn.Presence
	onNATS  map[string]greeting
}

// start makes the limiter known, and keeps it so until stop is called.
func (w *splitWatch) start(ctx context.Context) (stop func(), err error) {
	w.onNATS, w.own.Replica = map[string]greeting{}, w.cfg.Heart.Replica()
	if err := w.cfg.AwaitJetStream(ctx, func() error { return w.identifyNATS(ctx) }); err != nil {
		return nil, err
	}
	greetings, greetingsErr := w.cfg.NATS.Subscribe(greetingSubject, w.hear)
	questions, questionsErr := w.cfg.NATS.Subscribe(admin.SplitSubject, func(msg *nats.Msg) {
		w.look(presenceLifetime)
		rpc.Reply(msg, w.split(), nil)
	})
	if err := errors.Join(greetingsErr, questionsErr); err != nil {
		return nil, err
	}
	w.greet(w.redis.Layout())
	w.look(presenceLifetime)
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { w.keepLooking(ctx) })
	return func() {
		cancel()
		running.Wait()
		draining, cancel := context.WithTimeout(context.Background(), lookTimeout)
		defer cancel()
		rpc.Drain(draining, greetings, questions)
		w.greet("")
		w.look(0)
	}, nil
}

func (w *splitWatch) keepLooking(ctx context.Context) {
	var logged admin.Split
	for retry.Sleep(ctx, presenceInterval) == nil {
		w.greet(w.redis.Layout())
		if w.look(presenceLifetime); w.seesAnotherNATS() {
			_ = w.identifyNATS(ctx) // NATS may have come back empty. After a failure, the next turn asks again.
		}
		if split := w.split(); split != logged {
			if logged = split; split != (admin.Split{}) {
				w.cfg.Logger.Error("the limiters do not work as one", zap.Stringer("cause", split))
			}
		}
	}
}

// identifyNATS tells one JetStream from another by when its bucket of live changes was created.
func (w *splitWatch) identifyNATS(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*presenceInterval)
	defer cancel()
	stream, err := w.cfg.JS.Stream(ctx, streams.Overrides.Name)
	if err == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.own.NATS = stream.CachedInfo().Created.UTC().Format(time.RFC3339Nano)
	}
	return err
}

func (w *splitWatch) greet(layout string) {
	text, _ := json.Marshal(greeting{Replica: w.cfg.Heart.Replica(), Layout: layout})
	if w.cfg.NATS.IsConnected() { // Otherwise greetings would gather in the buffer that replies need.
		_ = w.cfg.NATS.Publish(greetingSubject, text)
	}
}

// hear greets a newcomer at once, so that it need not wait to learn of this limiter.
func (w *splitWatch) hear(msg *nats.Msg) {
	g := greeting{heard: time.Now()}
	if json.Unmarshal(msg.Data, &g) != nil {
		return
	}
	w.mu.Lock()
	_, known := w.onNATS[g.Replica]
	w.onNATS[g.Replica] = g
	w.mu.Unlock()
	if !known {
		w.greet(w.redis.Layout())
	}
}

// look renews this limiter's presence in Redis, and reads the others'.
func (w *splitWatch) look(lifetime time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), lookTimeout)
	defer cancel()
	w.mu.Lock()
	own := w.own
	w.mu.Unlock()
	if present, err := w.redis.Renew(ctx, own, lifetime); err == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.inRedis = present
	}
}

func (w *splitWatch) seesAnotherNATS() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.inRedis, func(other redisconn.Presence) bool { return other.NATS != w.own.NATS })
}

// split says what is known to be wrong.
func (w *splitWatch) split() (split admin.Split) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.onNATS, func(_ string, g greeting) bool { return time.Since(g.heard) > presenceLifetime })
	var strangers []string
	for _, other := range w.inRedis {
		if _, heard := w.onNATS[other.Replica]; !heard && other.NATS != w.own.NATS && other.Replica != w.own.Replica {
			strangers = append(strangers, other.Replica)
		}
	}
	if len(strangers) > 0 {
		split.NATS = fmt.Sprintf("%s shares this Redis but uses another NATS, so each has its own tiers, blocks and history of use; "+
			"give them the same --nats, or each its own --redis-prefix", slices.Min(strangers))
	}
	layout := w.redis.Layout()
	for _, name := range slices.Sorted(maps.Keys(w.onNATS)) {
		if other := w.onNATS[name].Layout; other != "" && other != layout {
			split.Counts = fmt.Sprintf("%s has %s, and %s has %s, so they count apart; give them the same", w.own.Replica, layout, name, other)
		}
	}
	return split
}
