package store

import (
	"context"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/testenv"
)

func streamWithAllReadsTaken(t *testing.T) *Stream {
	client := NewClient(streams.New(testenv.StartNATS(t).Connect(), "", streams.Budget{}), 1, zap.NewNop())
	s, err := client.Open(t.Context(), jetstream.StreamConfig{Name: "S", Subjects: []string{"s"}})
	testenv.Must(t, err)
	for range maxCalls {
		s.reads <- struct{}{}
	}
	return s
}

func TestOtherCallsDoNotWaitBehindReads(t *testing.T) {
	s := streamWithAllReadsTaken(t)
	_, err := s.Publish(t.Context(), "s", nil)
	testenv.Must(t, err)
	if purged, err := s.Purge(t.Context(), "s"); err != nil || purged != 1 {
		t.Errorf("purged %d, %v", purged, err)
	}
}

func TestWaitingForATurnTakesNoneOfACallsTime(t *testing.T) {
	s := streamWithAllReadsTaken(t)
	freed := make(chan time.Time, 1)
	time.AfterFunc(50*time.Millisecond, func() {
		freed <- time.Now()
		<-s.reads
	})
	testenv.Must(t, s.callOnce(t.Context(), s.reads, func(ctx context.Context) error {
		deadline, _ := ctx.Deadline()
		if left := deadline.Sub(<-freed); left < CallTimeout {
			t.Errorf("the call has %v", left)
		}
		return nil
	}))
}
