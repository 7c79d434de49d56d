package feed

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/testenv"
)

// letters is a stream of one-letter messages, and a reader of it behind a link that can break.
type letters struct {
	Feed
	t      *testing.T
	link   *testenv.Link
	direct jetstream.JetStream
	logs   *observer.ObservedLogs

	mu   sync.Mutex
	read string
}

func startLetters(t *testing.T, keep int64) *letters {
	server := testenv.StartNATS(t)
	core, logs := observer.New(zap.ErrorLevel)
	l := &letters{t: t, link: testenv.StartLink(t, server.Address), logs: logs}
	l.Stream, l.Logger, l.Progress = jetstream.StreamConfig{Name: "letters", MaxMsgs: keep}, zap.New(core), new(Progress)
	l.JS, _ = jetstream.New(testenv.Connect(t, l.link.Address))
	l.direct, _ = jetstream.New(server.Connect())
	_, err := streams.Ensure(t.Context(), l.direct, l.Stream)
	testenv.Must(t, err)
	return l
}

func (l *letters) publish(text string) {
	for letter := range strings.SplitSeq(text, "") {
		_, err := l.direct.Publish(l.t.Context(), "letters", []byte(letter))
		testenv.Must(l.t, err)
	}
}

func (l *letters) take(_ context.Context, batch []Message) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, msg := range batch {
		l.read += string(msg.Data())
	}
	return nil
}

func (l *letters) await(want string) {
	l.t.Helper()
	testenv.Eventually(l.t, want, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.read == want && l.Progress.Steady()
	})
}

func TestFollowMissesNothingWhenAHandlerFailsOrAMessageIsLostOnItsWay(t *testing.T) {
	t.Parallel()
	l, failed := startLetters(t, 100), false
	l.publish("ab")
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return l.Follow(ctx, Position{}, func(ctx context.Context, batch []Message) error {
			if !failed {
				failed = true
				return errors.New("not yet")
			}
			return l.take(ctx, batch)
		})
	})
	l.await("ab")
	l.link.LoseNextReply()
	l.publish("cde")
	l.await("abcde")
	if !l.link.ReplyWasLost() || l.logs.Len() > 0 {
		t.Errorf("lost: %v; errors: %v", l.link.ReplyWasLost(), l.logs.All())
	}
}

func TestHealthHearsOfFailuresThatLastAndOfTheRecovery(t *testing.T) {
	t.Parallel()
	l, health, attempts := startLetters(t, 100), make(chan error, 10), 0
	failure := errors.New("not yet")
	l.Health = func(problem error) { health <- problem }
	l.publish("a")
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return l.Follow(ctx, Position{}, func(context.Context, []Message) error {
			if attempts++; attempts <= toleratedFailures+1 {
				return failure
			}
			return nil
		})
	})
	testenv.Eventually(t, "two reports", func() bool { return len(health) >= 2 })
	if first, second := <-health, <-health; !errors.Is(first, failure) || second != nil {
		t.Errorf("heard %v, and then %v", first, second)
	}
}

func TestMessagesThatLeftTheStreamUnreadAreReported(t *testing.T) {
	t.Parallel()
	l := startLetters(t, 2)
	var position Position
	for _, text := range []string{"ab", "cdefg"} {
		l.publish(text)
		_, err := l.CatchUp(t.Context(), &position, l.take)
		testenv.Must(t, err)
	}
	if l.read != "abfg" || l.logs.Len() != 1 || l.logs.FilterField(zap.Uint64("messages", 3)).Len() != 1 {
		t.Errorf("read %s, and logged %v", l.read, l.logs.All())
	}
}

func TestWhatADeadProcessHeldComesBackInBatches(t *testing.T) {
	t.Parallel()
	const held = 100
	l, batches := startLetters(t, held), atomic.Int64{}
	l.publish(strings.Repeat("a", held))
	consumer, err := l.direct.CreateConsumer(t.Context(), "letters", jetstream.ConsumerConfig{Durable: "shared", AckWait: time.Hour})
	testenv.Must(t, err)
	taken, err := pull(t.Context(), consumer, held)
	testenv.Must(t, err)
	signalAll(taken[1:], Message.Nak) // This has the effect of their ack wait running out.
	testenv.Must(t, taken[0].DoubleAck(t.Context()))

	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return l.Share(ctx, Durable{Name: "shared"}, func(ctx context.Context, batch []Message) error {
			batches.Add(1)
			return l.take(ctx, batch)
		})
	})
	l.await(strings.Repeat("a", held-1))
	if batches.Load() > 5 {
		t.Errorf("they came in %d batches, each followed by a pause", batches.Load())
	}
}
