package events

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

func start(t *testing.T, nc *nats.Conn) *Publisher {
	t.Helper()
	env, err := role.Env{NATS: nc, Now: new(testenv.Clock).Now}.WithDefaults()
	testenv.Must(t, err)
	p, err := Start(t.Context(), env, "test")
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

func TestIdenticalHitsBecomeOneEventButChangesOfStateDoNot(t *testing.T) {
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

func TestAnOutageLosesNothingEvenIfNATSComesBackEmpty(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	nc := server.Connect()
	p := start(t, nc)
	defer p.Close()
	server.Stop()
	const emitted = 300
	for i := range emitted {
		p.Emit(Event{Type: Hit, User: fmt.Sprint(i)})
	}
	testenv.Eventually(t, "the events to be buffered", func() bool { return p.outbox.waiting() == emitted })
	server.RestartEmpty()
	testenv.Eventually(t, "the buffer to drain", func() bool { return p.outbox.waiting() == 0 })
	if kept := len(stored(t, nc)); kept != emitted {
		t.Errorf("%d of %d were stored", kept, emitted)
	}
}

func TestAnEventThatNATSCanNeverTakeHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	js, _ := jetstream.New(nc)
	narrow := Stream(1)
	narrow.MaxMsgSize = 1000
	_, err := js.CreateStream(t.Context(), narrow)
	testenv.Must(t, err)

	p := start(t, nc)
	p.Emit(Event{Type: Webhook, Error: strings.Repeat("x", 1000)})
	p.Emit(Event{Type: Webhook, Error: strings.Repeat("x", int(nc.MaxPayload()))})
	p.Emit(Event{Type: Admin, By: "eva"})
	p.Close()
	if all, dropped := stored(t, nc), testutil.ToFloat64(p.dropped); len(all) != 1 || all[0].By != "eva" || dropped != 2 {
		t.Errorf("stored %v, and dropped %v", all, dropped)
	}
}

func TestOnCallIsToldWhoFloods(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	heard, err := nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(t, err)
	env := role.Env{NATS: nc}
	testenv.Must(t, env.Start("limiter"))
	defer env.Heart.Stop()
	p, err := Start(t.Context(), env, "limiter")
	testenv.Must(t, err)
	for i := range 1000 {
		p.Emit(Event{Type: Hit, Principal: "user:mallory", Resource: fmt.Sprint(i)})
	}
	p.Close()
	if folded := testutil.ToFloat64(p.folded); folded < 800 {
		t.Errorf("the metric shows %v folded", folded)
	}
	testenv.Eventually(t, "a heartbeat that names the flood's source", func() bool {
		msg, err := heard.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		beat, err := role.DecodeHeartbeat(msg.Data)
		return err == nil && len(beat.Full) == 1 && beat.Full[0].What == "events" && beat.Full[0].Holder == "user:mallory"
	})
}
