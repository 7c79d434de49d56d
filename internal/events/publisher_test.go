package events

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
)

func start(t *testing.T, nc *nats.Conn) *Publisher {
	t.Helper()
	p, err := Start(t.Context(), Config{
		NATS: nc, Replicas: 1, Role: "test", Logger: zap.NewNop(), Metrics: prometheus.NewRegistry(), Now: new(testenv.Clock).Now,
	})
	testenv.Must(t, err)
	return p
}

func stored(t *testing.T, nc *nats.Conn) (all []Event) {
	t.Helper()
	js, _ := jetstream.New(nc)
	stream, err := js.Stream(t.Context(), StreamName)
	testenv.Must(t, err)
	for sequence := range stream.CachedInfo().State.LastSeq {
		msg, err := stream.GetMsg(t.Context(), sequence+1)
		testenv.Must(t, err)
		var event Event
		testenv.Must(t, json.Unmarshal(msg.Data, &event))
		all = append(all, event)
	}
	return all
}

func TestIdenticalHitsFoldButChangesOfStateDoNot(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	p := start(t, nc)
	p.stop() // Only Close publishes, so no tick divides a count.
	<-p.stopped
	for _, status := range []string{Down, Up, Down} {
		p.Emit(Event{Type: Store, Status: status})
		p.Emit(Event{Type: Hit, User: "ada"})
	}
	p.Emit(Event{Type: Hit, User: "bob"})
	p.Close()
	var got []string
	for _, event := range stored(t, nc) {
		got = append(got, fmt.Sprint(event.Status, event.User, "×", event.Count))
	}
	if want := "down×1 ada×3 up×1 down×1 bob×1"; strings.Join(got, " ") != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func TestAnOutageLosesOnlyWhatOverflowsAndCountsIt(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	nc := server.Connect()
	p := start(t, nc)
	defer p.Close()
	server.Stop()
	const emitted = 400
	padding := strings.Repeat("x", 100_000)
	for i := range emitted {
		p.Emit(Event{Type: Hit, User: fmt.Sprint(i), Detail: padding})
	}
	testenv.Eventually(t, "the buffer to overflow", func() bool { return testutil.ToFloat64(p.dropped) > 0 })
	server.RestartEmpty()
	testenv.Eventually(t, "the buffer to drain", func() bool { return p.buffered() == 0 })
	if kept, dropped := len(stored(t, nc)), int(testutil.ToFloat64(p.dropped)); kept+dropped != emitted || kept != maxBufferBytes/(len(padding)+100)+1 {
		t.Errorf("%d stored and %d dropped, of %d", kept, dropped, emitted)
	}
}
