package events

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

func start(t *testing.T, nc *nats.Conn) (*Publisher, *prometheus.Registry) {
	t.Helper()
	metrics := prometheus.NewRegistry()
	env, err := role.Env{NATS: nc, Metrics: metrics, Now: new(testenv.Clock).Now}.WithDefaults()
	testenv.Must(t, err)
	p, err := Start(t.Context(), env, "test")
	testenv.Must(t, err)
	return p, metrics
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
	p, _ := start(t, nc)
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
	p, metrics := start(t, nc)
	defer p.Close()
	server.Stop()
	const emitted = 300
	for i := range emitted {
		p.Emit(Event{Type: Hit, User: fmt.Sprint(i)})
	}
	testenv.AwaitMetric(t, metrics, emitted, "weir_events_buffered", "test")
	server.RestartEmpty()
	testenv.AwaitMetric(t, metrics, 0, "weir_events_buffered", "test")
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

	p, metrics := start(t, nc)
	p.Emit(Event{Type: Webhook, Error: strings.Repeat("x", 1000)})
	p.Emit(Event{Type: Webhook, Error: strings.Repeat("x", int(nc.MaxPayload()))})
	p.Emit(Event{Type: Admin, By: "eva"})
	p.Close()
	if all := stored(t, nc); len(all) != 1 || all[0].By != "eva" {
		t.Errorf("stored %v", all)
	}
	testenv.AwaitMetric(t, metrics, 2, "weir_events_dropped_total", "test")
}

func TestOnCallIsToldWhoFloods(t *testing.T) {
	t.Parallel()
	nc := testenv.StartNATS(t).Connect()
	heard, err := nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(t, err)
	metrics := prometheus.NewRegistry()
	env := role.Env{NATS: nc, Metrics: metrics}
	testenv.Must(t, env.Start("limiter"))
	defer env.Heart.Stop()
	p, err := Start(t.Context(), env, "limiter")
	testenv.Must(t, err)
	for i := range 1000 {
		p.Emit(Event{Type: Hit, Principal: "user:mallory", Resource: fmt.Sprint(i)})
	}
	p.Close()
	if folded, _ := testenv.Metric(metrics, "weir_events_folded_total", "limiter"); folded < 800 {
		t.Errorf("the metric shows %v folded", folded)
	}
	testenv.Eventually(t, "a heartbeat that names the flood's source", func() bool {
		msg, err := heard.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		beat, err := role.DecodeHeartbeat(msg.Data)
		return err == nil && len(beat.Full) == 1 && beat.Full[0].What == "events" && beat.Full[0].Holder == "user:mallory"
	})
}
