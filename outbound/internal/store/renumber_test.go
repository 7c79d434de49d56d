package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/testenv"
)

type stored struct {
	Number        uint64
	Subject, Data string
}

func configOf(name string) jetstream.StreamConfig {
	return jetstream.StreamConfig{Name: name, Subjects: []string{name + ".*"}, Discard: jetstream.DiscardNew, Duplicates: time.Hour}
}

// fillHigh makes a stream as the first two releases did, with gaps, an operator's settings, and no room left.
func fillHigh(t *testing.T, js jetstream.JetStream, name string, replicas, count int) (kept []stored) {
	config := configOf(name)
	config.FirstSeq, config.MaxAge, config.Replicas = uint64(time.Now().UnixMicro()), 99*time.Hour, replicas
	var stream jetstream.Stream
	testenv.Eventually(t, "a stream", func() (ok bool) {
		ctx, cancel := context.WithTimeout(t.Context(), CallTimeout)
		defer cancel()
		stream, _ = js.CreateStream(ctx, config)
		return stream != nil
	})
	for i := range count {
		msg := stored{Subject: fmt.Sprint(name, ".", i%3), Data: fmt.Sprint("message ", i)}
		ack, err := js.Publish(t.Context(), msg.Subject, []byte(msg.Data), jetstream.WithMsgID(msg.Data))
		testenv.Must(t, err)
		if msg.Number = ack.Sequence; i%5 == 0 {
			testenv.Must(t, stream.DeleteMsg(t.Context(), ack.Sequence))
		} else {
			kept = append(kept, msg)
		}
	}
	info, err := stream.Info(t.Context())
	testenv.Must(t, err)
	config.MaxBytes = int64(info.State.Bytes)
	_, err = js.UpdateStream(t.Context(), config)
	testenv.Must(t, err)
	return kept
}

func expectRenumbered(t *testing.T, s *Stream, want []stored) {
	t.Helper()
	var got []stored
	for msg, err := s.Next(t.Context(), ">", 0); !errors.Is(err, ErrNotFound); msg, err = s.Next(t.Context(), ">", msg.Sequence) {
		testenv.Must(t, err)
		got = append(got, stored{FormerNumber(msg.Header), msg.Subject, string(msg.Data)})
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", s.config.Name, diff)
	}
	info := s.CachedInfo()
	if info.State.LastSeq != uint64(len(want)) || info.Config.MaxAge != 99*time.Hour || !cmp.Equal(info.Config.Subjects, s.config.Subjects) {
		t.Errorf("the stream is %+v", info)
	}
	if _, err := s.client.JetStream.Stream(t.Context(), s.config.Name+SpareSuffix); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Errorf("the spare stream: %v", err)
	}
	last := want[len(want)-1]
	if msg, err := s.Get(t.Context(), last.Number); err != nil || string(msg.Data) != last.Data {
		t.Errorf("by its former number: %v, %v", msg, err)
	}
	if _, err := s.Get(t.Context(), want[3].Number+1); !errors.Is(err, ErrNotFound) {
		t.Errorf("by the former number of a deleted message: %v", err)
	}
	if ack, err := s.Publish(t.Context(), last.Subject, nil, jetstream.WithMsgID(last.Data)); err != nil || !ack.Duplicate {
		t.Errorf("an id was forgotten: %v", err)
	}
}

// mortal is a worker's JetStream that changes nothing after so many changes, as if the worker had been killed.
type mortal struct {
	jetstream.JetStream
	left atomic.Int64
}

var errKilled = errors.New("killed")

func unlessKilled[T any](m *mortal, change func() (T, error)) (none T, err error) {
	if m.left.Add(-1) < 0 {
		return none, errKilled
	}
	return change()
}

func (m *mortal) CreateStream(ctx context.Context, c jetstream.StreamConfig) (jetstream.Stream, error) {
	return unlessKilled(m, func() (jetstream.Stream, error) { return m.JetStream.CreateStream(ctx, c) })
}

func (m *mortal) UpdateStream(ctx context.Context, c jetstream.StreamConfig) (jetstream.Stream, error) {
	return unlessKilled(m, func() (jetstream.Stream, error) { return m.JetStream.UpdateStream(ctx, c) })
}

func (m *mortal) DeleteStream(ctx context.Context, name string) error {
	_, err := unlessKilled(m, func() (bool, error) { return true, m.JetStream.DeleteStream(ctx, name) })
	return err
}

func (m *mortal) Publish(ctx context.Context, subject string, data []byte, o ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	return unlessKilled(m, func() (*jetstream.PubAck, error) { return m.JetStream.Publish(ctx, subject, data, o...) })
}

func (m *mortal) PublishMsgAsync(msg *nats.Msg, o ...jetstream.PublishOpt) (jetstream.PubAckFuture, error) {
	return unlessKilled(m, func() (jetstream.PubAckFuture, error) { return m.JetStream.PublishMsgAsync(msg, o...) })
}

func connect(t *testing.T, url string, replicas int) *Client {
	return NewClient(streams.New(testenv.Connect(t, url), "", streams.Budget{}), replicas, zap.NewNop())
}

func TestRenumberingThatIsKilledAtAnyStepIsFinishedByAnotherWorker(t *testing.T) {
	t.Parallel()
	client := connect(t, testenv.StartNATS(t).URL, 1)
	for steps := int64(0); ; steps++ {
		name := fmt.Sprint("S", steps)
		want := fillHigh(t, client.JetStream, name, 1, 9)
		dying := &mortal{JetStream: client.JetStream}
		dying.left.Store(steps)
		killed := newRenumbering(&Client{JetStream: dying, log: client.log}, configOf(name)).run(t.Context())
		if killed != nil && !errors.Is(killed, errKilled) {
			t.Fatal(killed)
		}
		<-client.JetStream.PublishAsyncComplete()
		next := newRenumbering(client, configOf(name))
		next.lockLasts = 0
		testenv.Must(t, next.run(t.Context()))
		s, err := client.Open(t.Context(), configOf(name))
		testenv.Must(t, err)
		expectRenumbered(t, s, want)
		if killed == nil {
			return
		}
	}
}

func TestWorkersThatStartTogetherRenumberAStreamOfAClusterOnce(t *testing.T) {
	t.Parallel()
	url := testenv.StartNATSCluster(t)[0].URL
	want := fillHigh(t, connect(t, url, 3).JetStream, "S", 3, 200)
	var all sync.WaitGroup
	opened := make([]*Stream, 3)
	for i := range opened {
		client := connect(t, url, 3)
		all.Go(func() {
			for deadline := time.Now().Add(testenv.Patience); opened[i] == nil && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
				opened[i], _ = client.Open(t.Context(), configOf("S"))
			}
		})
	}
	all.Wait()
	for _, s := range opened {
		if s == nil {
			t.Fatal("a worker could not open the stream")
		}
		expectRenumbered(t, s, want)
	}
}

func TestAStreamThatOthersReadKeepsItsNumbers(t *testing.T) {
	t.Parallel()
	client := connect(t, testenv.StartNATS(t).URL, 1)
	want := fillHigh(t, client.JetStream, "S", 1, 2)[0]
	_, err := client.JetStream.CreateConsumer(t.Context(), "S", jetstream.ConsumerConfig{Durable: "reader"})
	testenv.Must(t, err)
	s, err := client.Open(t.Context(), configOf("S"))
	testenv.Must(t, err)
	if msg, err := s.Next(t.Context(), ">", 0); err != nil || msg.Sequence != want.Number || s.CachedInfo().State.Consumers != 1 {
		t.Errorf("read %v, %v, from %+v", msg, err, s.CachedInfo().State)
	}
}

func TestANumberFromALostStreamMeansNothingInTheNext(t *testing.T) {
	t.Parallel()
	url := testenv.StartNATS(t).URL
	write := func() (*Stream, uint64) {
		s, err := connect(t, url, 1).Open(t.Context(), configOf("S"))
		testenv.Must(t, err)
		ack, err := s.Publish(t.Context(), "S.a", nil)
		testenv.Must(t, err)
		return s, ack.Sequence
	}
	first, lost := write()
	testenv.Must(t, first.client.JetStream.DeleteStream(t.Context(), "S"))
	second, current := write()
	time.Sleep(trustIdentityFor)

	testenv.Must(t, first.Delete(t.Context(), lost))
	if msg, err := first.Next(t.Context(), ">", lost); err != nil || msg.Sequence != current {
		t.Errorf("reading on from the lost number: %v, %v", msg, err)
	}
	if _, err := first.Replace(t.Context(), "S.a", nil, lost); !streams.IsWriteConflict(err) {
		t.Errorf("replacing the lost number: %v", err)
	}
	if info, err := second.handle.Info(t.Context()); err != nil || info.State.LastSeq != 1 {
		t.Errorf("NATS's own numbers: %+v, %v", info, err)
	}
}

func TestAPurgeDoesNotWaitForAReconnection(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	s, err := connect(t, server.URL, 1).Open(t.Context(), configOf("S"))
	testenv.Must(t, err)
	server.Stop()
	testenv.Eventually(t, "the disconnection", func() bool { return !s.client.NATS.IsConnected() })
	for _, err := range []error{s.KeepNewest(t.Context(), ">", 1), s.DeleteThrough(t.Context(), ">", s.identity.Load().base+1)} {
		if !errors.Is(err, nats.ErrDisconnected) {
			t.Error(err)
		}
	}
}
