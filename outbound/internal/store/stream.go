// Package store is how the outbound roles use JetStream. Every call has a time limit, only so many run at once,
// every read goes to the stream's leader, and a stream that NATS has lost is created again. It also keeps
// the streams that tenants share fairly shared (share.go).
package store

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
)

const (
	// CallTimeout bounds one call, and separately the wait for its turn. During an election a call gets no answer
	// at all.
	CallTimeout = 2 * time.Second
	// ackTimeout bounds the wait for an asynchronous write, which may be queued behind many others.
	ackTimeout = 5 * time.Second
	// slowCallTimeout bounds a call that has to go through a whole stream.
	slowCallTimeout = 30 * time.Second
	// trustIdentityFor is how long after NATS has described a stream a message may be deleted from it by its number.
	trustIdentityFor = 100 * time.Millisecond
	// maxCalls is how many reads run at once on one stream, and also how many other calls. The server drops every
	// queued API request once there are 10,000.
	maxCalls = 64
)

// ErrNotFound means that the stream has no such message.
var ErrNotFound = jetstream.ErrMsgNotFound

var errBusy = errors.New("too many calls are waiting for it")

// Client opens streams.
type Client struct {
	NATS      *nats.Conn
	JetStream jetstream.JetStream
	// Heartbeat is told when a stream is full, and names the worker. A client that only stores needs none.
	Heartbeat *role.Heart
	replicas  int
	log       *zap.Logger
	// failedWrites maps the name of each stream whose latest write failed to a failedWrite.
	failedWrites sync.Map
}

// NewClient makes a client whose streams have this many copies.
func NewClient(js jetstream.JetStream, replicas int, log *zap.Logger) *Client {
	return &Client{NATS: js.Conn(), JetStream: streams.NewPublisher(js, ackTimeout), replicas: replicas, log: log}
}

// Stream is one JetStream stream. It is safe for concurrent use.
//
// NATS numbers its messages from 1, and a Stream adds the microsecond of its creation to every number. So if NATS
// loses the stream, every message of the new one has a higher number than any that a worker remembers. A remembered
// number then deletes no wrong message, and reading on from it skips none.
type Stream struct {
	client     *Client
	config     jetstream.StreamConfig
	handle     jetstream.Stream
	recreating sync.Mutex
	identity   atomic.Pointer[identity]
	// Thousands of buckets can want to read at once. Reads have a limit of their own, so that storing an attempt's
	// result, counting and purging do not wait behind them.
	reads, otherCalls semaphore
}

// identity tells a stream from earlier ones of the same name.
type identity struct {
	// base is what is added to NATS's sequence numbers.
	base uint64
	// seen is when NATS last confirmed it, and reconnects is how many times the connection had reconnected by then.
	seen       time.Time
	reconnects uint64
}

// semaphore holds one element for each running call, and so bounds their number.
type semaphore chan struct{}

// take waits for a place, which the caller must give back.
func (s semaphore) take(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil // The usual call needs no timer.
	default:
	}
	select {
	case s <- struct{}{}:
		return nil
	case <-time.After(CallTimeout):
		return errBusy
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Open returns the stream, creating it if it is missing.
func (c *Client) Open(ctx context.Context, config jetstream.StreamConfig) (*Stream, error) {
	config.Replicas = c.replicas
	s := &Stream{client: c, config: config, reads: make(semaphore, maxCalls), otherCalls: make(semaphore, maxCalls)}
	var err error
	if s.handle, err = s.ensure(ctx); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Stream) ensure(ctx context.Context) (jetstream.Stream, error) {
	if !s.client.NATS.IsConnected() {
		return nil, nats.ErrDisconnected
	}
	migration := newRenumbering(s.client, s.config)
	if err := migration.run(ctx); err != nil {
		return nil, migration.explain(err)
	}
	reconnects := s.client.NATS.Stats().Reconnects
	handle, err := streams.Ensure(ctx, s.client.JetStream, s.config)
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) { // Another replica was quicker.
		handle, err = streams.Ensure(ctx, s.client.JetStream, s.config)
	}
	if err == nil {
		s.identify(handle.CachedInfo(), reconnects)
	}
	return handle, err
}

func (s *Stream) identify(info *jetstream.StreamInfo, reconnects uint64) (base uint64) {
	if !startsHigh(info) {
		base = uint64(info.Created.UnixMicro())
	}
	s.identity.Store(&identity{base, time.Now(), reconnects})
	return base
}

// describe asks NATS about the stream, and so learns whether it has been created again.
func (s *Stream) describe(ctx context.Context, filter string) (*jetstream.StreamInfo, error) {
	reconnects := s.client.NATS.Stats().Reconnects
	info, err := s.handle.Info(ctx, jetstream.WithSubjectFilter(filter))
	if err != nil {
		return nil, err
	}
	base, numbered := s.identify(info, reconnects), *info
	numbered.State.FirstSeq += base
	numbered.State.LastSeq += base
	return &numbered, nil
}

// base returns what is added to NATS's numbers. After a reconnection it asks again, since NATS may have lost the stream.
func (s *Stream) base(ctx context.Context) (uint64, error) { return s.baseWithin(ctx, math.MaxInt64) }

// baseWithin is [Stream.base], which also asks again if what it knows is older than maxAge.
func (s *Stream) baseWithin(ctx context.Context, maxAge time.Duration) (_ uint64, err error) {
	if known := s.identity.Load(); time.Since(known.seen) > maxAge || known.reconnects != s.client.NATS.Stats().Reconnects {
		_, err = s.describe(ctx, "")
	}
	return s.identity.Load().base, err
}

func (s *Stream) call(ctx context.Context, request func(context.Context) error) error {
	return s.callLimited(ctx, s.otherCalls, request)
}

// callLimited runs one request. If the stream is missing, it creates the stream and runs the request once more.
func (s *Stream) callLimited(ctx context.Context, limit semaphore, request func(context.Context) error) error {
	err := s.callOnce(ctx, limit, request)
	if isMissing(err) && s.recreate(ctx) == nil {
		err = s.callOnce(ctx, limit, request)
	}
	if err != nil {
		return fmt.Errorf("stream %s: %w", s.config.Name, err)
	}
	return nil
}

func (s *Stream) callOnce(ctx context.Context, limit semaphore, request func(context.Context) error) error {
	if !s.client.NATS.IsConnected() {
		return nats.ErrDisconnected // The request would wait in the reconnect buffer, and act late.
	}
	if err := limit.take(ctx); err != nil {
		return err
	}
	defer func() { <-limit }()
	// The time limit starts only now. Otherwise, when many calls wait, each would get its turn too late to finish.
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	return request(ctx)
}

func isMissing(err error) bool {
	return errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrNoStreamResponse)
}

// recreate creates the stream again. If another goroutine is doing so, it only waits for that one.
func (s *Stream) recreate(ctx context.Context) error {
	if !s.recreating.TryLock() {
		s.recreating.Lock()
		defer s.recreating.Unlock()
		return nil
	}
	defer s.recreating.Unlock()
	if _, err := s.ensure(ctx); err != nil {
		return err
	}
	return s.callOnce(ctx, s.otherCalls, func(ctx context.Context) error {
		_, err := s.describe(ctx, "") // CachedInfo must describe the new stream.
		return err
	})
}

// Get reads one message, by its number or by the one that it had before the stream was renumbered.
func (s *Stream) Get(ctx context.Context, seq uint64) (*jetstream.RawStreamMsg, error) {
	return s.read(ctx, s.reads, func(ctx context.Context, base uint64) (*jetstream.RawStreamMsg, error) {
		if seq > base {
			return s.handle.GetMsg(ctx, seq-base)
		}
		return view{s.handle, ""}.copyOf(ctx, seq)
	})
}

// Next reads the first message after a sequence number whose subject fits the filter.
func (s *Stream) Next(ctx context.Context, filter string, after uint64) (*jetstream.RawStreamMsg, error) {
	if slices.Equal(s.config.Subjects, []string{filter}) {
		filter = ">" // To find the first message for any other wildcard, NATS goes through all of the stream's subjects.
	}
	return s.read(ctx, s.reads, func(ctx context.Context, base uint64) (*jetstream.RawStreamMsg, error) {
		return s.handle.GetMsg(ctx, max(after, base)-base+1, jetstream.WithGetMsgSubject(filter))
	})
}

// Last reads the newest message of a subject.
func (s *Stream) Last(ctx context.Context, subject string) (*jetstream.RawStreamMsg, error) {
	return s.read(ctx, s.otherCalls, func(ctx context.Context, _ uint64) (*jetstream.RawStreamMsg, error) {
		return s.handle.GetLastMsgForSubject(ctx, subject)
	})
}

func (s *Stream) read(ctx context.Context, limit semaphore, get func(ctx context.Context, base uint64) (*jetstream.RawStreamMsg, error)) (msg *jetstream.RawStreamMsg, err error) {
	err = s.callLimited(ctx, limit, func(ctx context.Context) error {
		base, err := s.base(ctx)
		if err != nil {
			return err
		}
		if msg, err = get(ctx, base); err == nil {
			msg.Sequence += base
		}
		return err
	})
	return msg, err
}

// Delete removes a message. One that is gone already is no error.
func (s *Stream) Delete(ctx context.Context, seq uint64) error {
	err := s.call(ctx, func(ctx context.Context) error {
		base, err := s.baseWithin(ctx, trustIdentityFor)
		if err != nil || seq <= base {
			return err
		}
		return s.handle.DeleteMsg(ctx, seq-base)
	})
	if errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) { // This error hides its cause, so look whether the message is gone.
		if _, lookup := s.Get(ctx, seq); errors.Is(lookup, ErrNotFound) {
			return nil
		}
	}
	return err
}

// Info describes the stream, and counts the messages of each subject that fits the filter.
func (s *Stream) Info(ctx context.Context, filter string) (info *jetstream.StreamInfo, err error) {
	err = s.call(ctx, func(ctx context.Context) (err error) {
		info, err = s.describe(ctx, filter)
		return err
	})
	return info, err
}

// callSlowly runs a request that has to go through a whole stream.
func (s *Stream) callSlowly(ctx context.Context, request func(context.Context) error) error {
	if !s.client.NATS.IsConnected() {
		return nats.ErrDisconnected // The request would wait in the reconnect buffer, and act late.
	}
	ctx, cancel := context.WithTimeout(ctx, slowCallTimeout)
	defer cancel()
	return request(ctx)
}

// SlowInfo is [Stream.Info] for a stream that may have millions of subjects.
func (s *Stream) SlowInfo(ctx context.Context, filter string) (info *jetstream.StreamInfo, err error) {
	err = s.callSlowly(ctx, func(ctx context.Context) (err error) {
		info, err = s.describe(ctx, filter)
		return err
	})
	return info, err
}

// KeepNewest deletes all but the newest messages whose subject fits the filter.
func (s *Stream) KeepNewest(ctx context.Context, filter string, keep int64) error {
	return s.callSlowly(ctx, func(ctx context.Context) error {
		return s.handle.Purge(ctx, jetstream.WithPurgeSubject(filter), jetstream.WithPurgeKeep(uint64(keep)))
	})
}

// DeleteThrough deletes the messages whose subject fits the filter, up to and including a sequence number.
func (s *Stream) DeleteThrough(ctx context.Context, filter string, seq uint64) error {
	return s.callSlowly(ctx, func(ctx context.Context) error {
		base, err := s.baseWithin(ctx, trustIdentityFor)
		if err != nil || seq <= base {
			return err
		}
		return s.handle.Purge(ctx, jetstream.WithPurgeSubject(filter), jetstream.WithPurgeSequence(seq-base+1))
	})
}

// CachedInfo returns what the latest call to Info said, without the subjects and with NATS's own numbers. It makes no request.
func (s *Stream) CachedInfo() *jetstream.StreamInfo { return s.handle.CachedInfo() }

// Purge deletes the messages whose subject fits the filter, and returns how many it found.
func (s *Stream) Purge(ctx context.Context, filter string) (int64, error) {
	info, err := s.Info(ctx, filter)
	if err != nil || len(info.State.Subjects) == 0 {
		return 0, err
	}
	return MessageCount(info), s.DeleteThrough(ctx, filter, info.State.LastSeq)
}

// MessageCount adds up the messages of the subjects that Info counted.
func MessageCount(info *jetstream.StreamInfo) (total int64) {
	for _, count := range info.State.Subjects {
		total += int64(count)
	}
	return total
}

// Update changes the stream's settings, starting from those it has now.
func (s *Stream) Update(ctx context.Context, change func(*jetstream.StreamConfig)) error {
	return s.call(ctx, func(ctx context.Context) error {
		info, err := s.handle.Info(ctx)
		if err != nil {
			return err
		}
		change(&info.Config)
		if _, err = s.client.JetStream.UpdateStream(ctx, info.Config); err == nil {
			_, err = s.handle.Info(ctx)
		}
		return err
	})
}

// Consumer returns a durable consumer, creating it if it is missing.
func (s *Stream) Consumer(ctx context.Context, config jetstream.ConsumerConfig) (consumer jetstream.Consumer, err error) {
	err = s.call(ctx, func(ctx context.Context) (err error) {
		if consumer, err = s.handle.Consumer(ctx, config.Durable); errors.Is(err, jetstream.ErrConsumerNotFound) {
			consumer, err = s.handle.CreateConsumer(ctx, config)
		}
		return err
	})
	return consumer, err
}

// Listen calls receive with each message that workers send each other on a subject. Such messages are not stored,
// so they can be lost.
func Listen(nc *nats.Conn, subject string, receive func(data []byte)) (stop func(), err error) {
	sub, err := nc.Subscribe(subject, func(msg *nats.Msg) { receive(msg.Data) })
	return func() { _ = sub.Unsubscribe() }, err // Unsubscribing fails only on a closed connection.
}
