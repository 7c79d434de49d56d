package cooldown

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

const (
	// storedPrefix and a counter's name make the subject of its record.
	storedPrefix = rpc.InternalPrefix + "cooldown."
	// storageTimeout bounds the load at the start, each write, and the last writes at a stop.
	storageTimeout = 3 * time.Second
	// operatorsWait bounds a write that delays the answer to an operator.
	operatorsWait = time.Second
)

// Stream is how the stream of each counter's latest [Record] is created. When it is full, the oldest records go.
func Stream(replicas int) jetstream.StreamConfig {
	return streams.Cooldowns.With(jetstream.StreamConfig{
		Description: "Weir: cooldowns and their steps", Subjects: []string{storedPrefix + "*"},
		MaxMsgsPerSubject: 1, MaxAge: 2 * policy.MaxCooldown, Replicas: replicas,
	})
}

// storage keeps records through restarts, and brings a replica those that it missed. Cooldowns work
// without it, so its failures are only logged.
type storage struct {
	js  jetstream.JetStream
	log *zap.Logger
	// failing keeps one outage, or a missing permission, to one line in the log.
	failing atomic.Bool

	mu sync.Mutex
	// unsaved holds the latest record of each counter that is still to be written.
	unsaved map[string]*Record
	running sync.WaitGroup
}

// openStorage passes the stored records to hear, and then each later one, until ctx ends.
func openStorage(ctx context.Context, cfg *Config, hear func([]*Record)) *storage {
	js := cfg.JS
	s := &storage{js: js, log: cfg.Logger, unsaved: map[string]*Record{}}
	reader := &feed.Feed{JS: js, Stream: Stream(cfg.Replicas), Logger: zap.NewNop(), Progress: new(feed.Progress), Health: s.noteHealth}
	handle := decodeFor(hear)
	loading, cancel := context.WithTimeout(ctx, storageTimeout)
	defer cancel()
	var position feed.Position
	_, err := reader.CatchUp(loading, &position, handle)
	s.noteHealth(err)
	s.running.Go(func() { s.noteHealth(reader.Follow(ctx, position, handle)) })
	s.running.Go(func() {
		for retry.Sleep(ctx, newsInterval) == nil {
			if err := s.write(ctx); err != nil && ctx.Err() == nil {
				s.noteHealth(err)
			}
		}
	})
	return s
}

// decodeFor returns a handler that passes on the records of a batch, and skips what is not one.
func decodeFor(hear func([]*Record)) feed.Handler {
	return func(_ context.Context, batch []feed.Message) error {
		records := make([]*Record, 0, len(batch))
		for _, msg := range batch {
			if record := new(Record); json.Unmarshal(msg.Data(), record) == nil {
				records = append(records, record)
			}
		}
		hear(records)
		return nil
	}
}

func (s *storage) noteHealth(problem error) {
	if wasFailing := s.failing.Swap(problem != nil); problem != nil && !wasFailing {
		s.log.Warn("cannot store cooldowns; they still apply, but a replica that starts does not know the earlier ones", zap.Error(problem))
	}
}

func (s *storage) save(record *Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.unsaved) < maxCounters || s.unsaved[record.Counter] != nil {
		s.unsaved[record.Counter] = record
	}
}

// write stores the unsaved records, and stops at the first failure.
func (s *storage) write(ctx context.Context) error {
	s.mu.Lock()
	records := maps.Clone(s.unsaved)
	s.mu.Unlock()
	for counter, record := range records {
		if err := s.writeOne(ctx, record, storageTimeout); err != nil {
			return err
		}
		s.mu.Lock()
		if s.unsaved[counter] == record {
			delete(s.unsaved, counter)
		}
		s.mu.Unlock()
	}
	return nil
}

func (s *storage) writeOne(ctx context.Context, record *Record, timeout time.Duration) error {
	text, _ := json.Marshal(record) // Plain fields always encode.
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := s.js.Publish(ctx, storedPrefix+subjects.Escape(record.Counter), text)
	return err
}

// tryToWrite stores a record while an operator waits, unless the stream is known to be failing. The record
// must also be passed to save, which keeps trying.
func (s *storage) tryToWrite(record *Record) {
	if !s.failing.Load() {
		s.noteHealth(s.writeOne(context.Background(), record, operatorsWait))
	}
}

// close makes a last attempt to write. The context of [openStorage] must have ended.
func (s *storage) close() {
	s.running.Wait()
	if !s.js.Conn().IsConnected() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), storageTimeout)
	defer cancel()
	s.noteHealth(s.write(ctx))
}
