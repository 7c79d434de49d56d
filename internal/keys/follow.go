package keys

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	// pollInterval is how often the log's end is looked at. The replica that makes a change also has the others
	// look at once. Unlike a consumer, a look cannot stop delivering unnoticed.
	pollInterval = 300 * time.Millisecond
	// Up to fewEntries are read one by one, which costs NATS less than a consumer does.
	fewEntries = 32
	// callTimeout bounds the reading of one entry.
	callTimeout = time.Second
)

// Live is a copy of the keys that follows the log. While NATS is away it keeps what it has.
type Live struct {
	env   role.Env
	table atomic.Pointer[table]

	// begun counts the readings of the log.
	begun atomic.Uint64
	// reading is full while the log is being read, and guards the rest.
	reading chan struct{}
	// last is the last entry that was read, and state is the log as it was when all of it had been.
	last  feed.Position
	state logState
	// whole is the number of the last reading that reached the end, and info is the stream as that found it.
	whole uint64
	info  *jetstream.StreamInfo
}

type logState struct {
	entries, lastSequence uint64
	lastStored            int64
}

// Follow loads the keys, waiting for JetStream if it must, and then follows them until ctx ends.
func Follow(ctx context.Context, env role.Env) (*Live, error) {
	l := &Live{env: env, reading: make(chan struct{}, 1)}
	l.table.Store(newTable())
	if err := env.AwaitJetStream(ctx, func() error { return l.CatchUp(ctx) }); err != nil {
		return nil, fmt.Errorf("issued keys: %w", err)
	}
	go func() {
		var sometimes retry.Sometimes
		for retry.Sleep(ctx, pollInterval) == nil {
			err := l.CatchUp(ctx)
			if errors.Is(err, errLaterFormat) {
				env.Problems.Set("issued keys", err)
			}
			if err != nil && ctx.Err() == nil {
				sometimes.Do(func() { env.Logger.Warn("cannot read the issued keys; keeping those in memory", zap.Error(err)) })
			}
		}
	}()
	return l, nil
}

// Find returns the key that an api_key stands for, and that key's SHA-256 in hex. The api_key is that hash or,
// as when Envoy passes a header on, the key itself.
func (l *Live) Find(apiKey string) (key check.IssuedKey, hash string) {
	t := l.table.Load()
	if t.size() == 0 {
		return key, ""
	}
	var scratch [2 * sha256.Size]byte // Copies on the stack save allocations.
	text, digest := append(scratch[:0], apiKey...), [sha256.Size]byte{}
	var found record
	if len(text) == len(scratch) {
		if _, err := hex.Decode(digest[:], text); err == nil {
			found = t.find(&t.digests, digest[:])
		}
	}
	if found == "" {
		digest = sha256.Sum256(text)
		found = t.find(&t.digests, digest[:])
	}
	if found == "" {
		return key, ""
	}
	if hex.Encode(scratch[:], digest[:]); string(scratch[:]) != apiKey {
		apiKey = string(scratch[:])
	}
	return found.issued(), apiKey
}

// CatchUp returns once the copy has all that was stored before the call.
func (l *Live) CatchUp(ctx context.Context) error {
	_, err := l.catchUp(ctx)
	return err
}

// catchUp lets all those who wait for one reading share the next.
func (l *Live) catchUp(ctx context.Context) (*jetstream.StreamInfo, error) {
	begunBefore := l.begun.Load()
	select {
	case l.reading <- struct{}{}:
		defer func() { <-l.reading }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if l.whole > begunBefore {
		return l.info, nil
	}
	number := l.begun.Add(1)
	info, err := l.readToEnd(ctx)
	if err == nil {
		l.whole, l.info = number, info
	}
	return info, err
}

func (l *Live) readToEnd(ctx context.Context) (*jetstream.StreamInfo, error) {
	stream, err := streams.Ensure(ctx, l.env.JS, Stream(l.env.Replicas))
	if err != nil {
		return nil, err
	}
	info := stream.CachedInfo()
	state := logState{info.State.Msgs, info.State.LastSeq, info.State.LastTime.UnixNano()}
	if state == l.state {
		return info, nil
	}
	same, err := l.isSameLog(ctx, stream)
	switch {
	case err != nil:
	case !same: // The copy in use stays until the new one is whole.
		t, last := newTable(), feed.Position{}
		if err = l.readMany(ctx, t, &last); err == nil {
			l.last = last
			l.table.Store(t)
		}
	case state.lastSequence > l.last.Sequence+fewEntries:
		err = l.readMany(ctx, l.table.Load(), &l.last)
	default:
		err = l.readFew(ctx, stream, state.lastSequence)
	}
	if err == nil {
		l.state = state
	}
	return info, err
}

// isSameLog says whether the stream still has the last entry that was read. One that was lost, or restored
// from a backup, does not.
func (l *Live) isSameLog(ctx context.Context, stream jetstream.Stream) (bool, error) {
	if l.last.Sequence == 0 {
		return true, nil
	}
	msg, err := getEntry(ctx, stream, l.last.Sequence)
	return msg != nil && msg.Time.Equal(l.last.Stored), err
}

// getEntry returns nil if the log has no such entry.
func getEntry(ctx context.Context, stream jetstream.Stream, sequence uint64) (*jetstream.RawStreamMsg, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	msg, err := stream.GetMsg(ctx, sequence)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, nil
	}
	return msg, err
}

func (l *Live) readFew(ctx context.Context, stream jetstream.Stream, through uint64) error {
	for sequence := l.last.Sequence + 1; sequence <= through; sequence++ {
		msg, err := getEntry(ctx, stream, sequence)
		if err != nil {
			return err
		}
		if msg == nil {
			continue
		}
		if err := l.apply(l.table.Load(), sequence, msg.Data); err != nil {
			return err
		}
		l.last = feed.Position{Sequence: sequence, Stored: msg.Time}
	}
	return nil
}

func (l *Live) readMany(ctx context.Context, into *table, last *feed.Position) error {
	log := feed.Feed{JS: l.env.JS, Stream: Stream(l.env.Replicas), Logger: l.env.Logger, Progress: new(feed.Progress)}
	_, err := log.CatchUp(ctx, last, func(_ context.Context, batch []feed.Message) error {
		for _, msg := range batch {
			if err := l.apply(into, msg.Position.Sequence, msg.Data()); err != nil {
				return err
			}
		}
		return nil
	})
	return err
}

func (l *Live) apply(to *table, sequence uint64, text []byte) error {
	switch entry, err := decode(text); {
	case errors.Is(err, errLaterFormat):
		return fmt.Errorf("entry %d of %s: %w", sequence, streams.Keys.Name, err)
	case err != nil:
		l.env.Logger.Warn("passing over a message that is no entry of the issued keys", zap.Uint64("sequence", sequence), zap.Error(err))
	case entry.Audited > 0:
		to.unaudited.trim(entry.Audited)
	default:
		to.apply(&entry)
		to.unaudited.add(sequence, &entry)
	}
	return nil
}
