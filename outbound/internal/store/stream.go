// Package store is how the outbound roles use JetStream: every call is bounded in time and number,
// every read goes to the stream's leader, and a stream that NATS has lost is made again.
package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/streams"
)

const (
	// CallTimeout bounds one call, and before it the wait for a turn. During an election a call gets no answer at all.
	CallTimeout = 2 * time.Second
	// ackTimeout bounds the wait for a pipelined write, which may stand behind many others.
	ackTimeout = 5 * time.Second
	// maxCalls reads run at once on one stream, and as many other calls. The server drops its whole API
	// queue at 10,000.
	maxCalls = 64
)

// ErrNotFound means that the stream has no such message.
var ErrNotFound = jetstream.ErrMsgNotFound

var errBusy = errors.New("too many calls are waiting for it")

// Client opens streams.
type Client struct {
	NATS      *nats.Conn
	JetStream jetstream.JetStream
	replicas  int
}

// NewClient makes a client whose streams have this many copies.
func NewClient(nc *nats.Conn, replicas int) (*Client, error) {
	js, err := jetstream.New(nc, jetstream.WithPublishAsyncTimeout(ackTimeout))
	return &Client{nc, js, replicas}, err
}

// Stream is a stream that is safe for concurrent use.
//
// Its sequence numbers start at the microsecond of its creation. So if NATS loses the stream, a
// number remembered from the old one never names a message of the new one, and cursors stay valid.
type Stream struct {
	client  *Client
	config  jetstream.StreamConfig
	handle  jetstream.Stream
	healing sync.Mutex
	// Thousands of buckets can want to read at once. Finishing an attempt, counting and purging do not
	// wait behind them.
	reads, others turns
}

// turns bounds the calls that run at once.
type turns chan struct{}

// Open returns the stream, creating it if it is missing.
func (c *Client) Open(ctx context.Context, config jetstream.StreamConfig) (*Stream, error) {
	config.Replicas = c.replicas
	s := &Stream{client: c, config: config, reads: make(turns, maxCalls), others: make(turns, maxCalls)}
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
	config := s.config
	config.FirstSeq = uint64(time.Now().UnixMicro())
	handle, err := streams.Ensure(ctx, s.client.JetStream, config)
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) { // Another replica was quicker.
		return streams.Ensure(ctx, s.client.JetStream, config)
	}
	return handle, err
}

func (s *Stream) call(ctx context.Context, request func(context.Context) error) error {
	return s.callIn(ctx, s.others, request)
}

// callIn runs one request. If it finds the stream missing, it makes the stream and runs once more.
func (s *Stream) callIn(ctx context.Context, line turns, request func(context.Context) error) error {
	err := s.callOnce(ctx, line, request)
	if missing(err) && s.heal(ctx) == nil {
		err = s.callOnce(ctx, line, request)
	}
	if err != nil {
		return fmt.Errorf("stream %s: %w", s.config.Name, err)
	}
	return nil
}

func (s *Stream) callOnce(ctx context.Context, line turns, request func(context.Context) error) error {
	if !s.client.NATS.IsConnected() {
		return nats.ErrDisconnected // The request would wait in the reconnect buffer, and act late.
	}
	select {
	case line <- struct{}{}:
		defer func() { <-line }()
	case <-time.After(CallTimeout):
		return errBusy
	case <-ctx.Done():
		return ctx.Err()
	}
	// The time starts only now. Otherwise, in a long line, every call would get its turn too late to finish.
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	return request(ctx)
}

func missing(err error) bool {
	return errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrNoStreamResponse)
}

// heal makes the stream again. Callers that find another at it wait for that one instead.
func (s *Stream) heal(ctx context.Context) error {
	if !s.healing.TryLock() {
		s.healing.Lock()
		defer s.healing.Unlock()
		return nil
	}
	defer s.healing.Unlock()
	if _, err := s.ensure(ctx); err != nil {
		return err
	}
	return s.callOnce(ctx, s.others, func(ctx context.Context) error {
		_, err := s.handle.Info(ctx) // Known must describe the new stream.
		return err
	})
}

// Get reads one message.
func (s *Stream) Get(ctx context.Context, seq uint64, options ...jetstream.GetMsgOpt) (msg *jetstream.RawStreamMsg, err error) {
	err = s.callIn(ctx, s.reads, func(ctx context.Context) (err error) {
		msg, err = s.handle.GetMsg(ctx, seq, options...)
		return err
	})
	return msg, err
}

// Next reads the first message past a sequence number whose subject fits the filter.
func (s *Stream) Next(ctx context.Context, filter string, after uint64) (*jetstream.RawStreamMsg, error) {
	return s.Get(ctx, after+1, jetstream.WithGetMsgSubject(filter))
}

// Last reads the newest message of a subject.
func (s *Stream) Last(ctx context.Context, subject string) (msg *jetstream.RawStreamMsg, err error) {
	err = s.call(ctx, func(ctx context.Context) (err error) {
		msg, err = s.handle.GetLastMsgForSubject(ctx, subject)
		return err
	})
	return msg, err
}

// Delete removes a message. One that is gone already is no error.
func (s *Stream) Delete(ctx context.Context, seq uint64) error {
	err := s.call(ctx, func(ctx context.Context) error { return s.handle.DeleteMsg(ctx, seq) })
	if errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) { // The library keeps only the cause's text.
		if _, lookup := s.Get(ctx, seq); errors.Is(lookup, ErrNotFound) {
			return nil
		}
	}
	return err
}

// Info describes the stream, and counts the messages of each subject that fits the filter.
func (s *Stream) Info(ctx context.Context, filter string) (info *jetstream.StreamInfo, err error) {
	err = s.call(ctx, func(ctx context.Context) (err error) {
		info, err = s.handle.Info(ctx, jetstream.WithSubjectFilter(filter))
		return err
	})
	return info, err
}

// Known is what the latest Info said, without the subjects.
func (s *Stream) Known() *jetstream.StreamInfo { return s.handle.CachedInfo() }

// Purge deletes the messages whose subject fits the filter, and returns how many it found.
func (s *Stream) Purge(ctx context.Context, filter string) (int64, error) {
	info, err := s.Info(ctx, filter)
	if err != nil || len(info.State.Subjects) == 0 {
		return 0, err
	}
	return Total(info), s.call(ctx, func(ctx context.Context) error {
		return s.handle.Purge(ctx, jetstream.WithPurgeSubject(filter), jetstream.WithPurgeSequence(info.State.LastSeq+1))
	})
}

// Total adds up the subjects that Info counted.
func Total(info *jetstream.StreamInfo) (total int64) {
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
