package consumers_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
)

func TestOnCallIsToldOfALimiterThatFallsSilent(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {replica_silent: {for: 6s}}")
	d.useRealTime()
	d.startAlerts(alerts.Config{})
	heartbeats, err := d.nc.SubscribeSync(role.HeartbeatSubject)
	testenv.Must(t, err)
	link := testenv.StartLink(t, d.server.Address)
	nc := testenv.Connect(t, link.Address)
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: nc, Ready: ready}})
	})
	testenv.Eventually(t, "the limiter's heartbeat", func() bool {
		msg, err := heartbeats.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		beat, err := role.DecodeHeartbeat(msg.Data)
		return err == nil && beat.Role == "limiter"
	})

	link.Stall()
	host, _ := os.Hostname()
	process := fmt.Sprintf("%s:%d", host, os.Getpid())
	expectIn(t, d.await("firing replica_silent "+process).Summary, "runs limiter", "did not stop cleanly")
	link.Resume()
	d.await("resolved replica_silent " + process)
}

func TestOnCallIsToldOfARoleThatCannotWorkAndOfAFullQueue(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {role_failing: {for: 0s}}")
	d.useRealTime()
	d.startAlerts(alerts.Config{})
	sender := role.StartHeart(d.connect(), "outbound", "")
	t.Cleanup(sender.Stop)
	sender.SetProblem(errors.New("the disk is full"))
	sender.ReportFull(role.Full{What: "queue/default", Holder: "tenant x: weir reset", Effect: "Its webhooks are refused."})

	expectIn(t, d.await("firing role_failing outbound").Summary, `on 1 replica: "the disk is full"`)
	expectEqual(t, d.await("firing capacity_full outbound/queue/default").Summary,
		`outbound/queue/default is full, and "tenant x: weir reset" holds the most. Its webhooks are refused. Next: weir alerts`)
	sender.SetProblem(nil)
	d.await("resolved role_failing outbound")
}

func TestAnAlertsRoleThatCannotReadLeadOrStoreAlertsSaysSoAndRecovers(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	// The leader needs two consumers of events, and this stream has room for only one more.
	eventsConfig := events.Stream(1)
	eventsConfig.MaxConsumers = 2
	eventStream, err := d.js.CreateStream(t.Context(), eventsConfig)
	testenv.Must(t, err)
	_, err = eventStream.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "other"})
	testenv.Must(t, err)
	d.startLimiter(inMemory)
	var health atomic.Value
	d.startAlerts(alerts.Config{Env: role.Env{Health: func(problem error) { health.Store(fmt.Sprint(problem)) }}})
	awaitHealth := func(want string) {
		t.Helper()
		testenv.Eventually(t, want, func() bool { return strings.Contains(fmt.Sprint(health.Load()), want) })
	}
	// A stream refuses every message while its bound on a message's size is one byte.
	setMaxMessage := func(name string, size int32) {
		stream, err := d.js.Stream(t.Context(), name)
		testenv.Must(t, err)
		config := stream.CachedInfo().Config
		config.MaxMsgSize = size
		_, err = d.js.UpdateStream(t.Context(), config)
		testenv.Must(t, err)
	}

	awaitHealth("reading ")
	testenv.Must(t, eventStream.DeleteConsumer(t.Context(), "other"))
	awaitHealth("<nil>")

	setMaxMessage("KV_weir_alerts", 1)
	awaitHealth("choosing a leader")
	setMaxMessage("KV_weir_alerts", -1)
	awaitHealth("<nil>")

	setMaxMessage("WEIR_ALERTS", 1)
	d.hit(101, "ada")
	awaitHealth("storing alerts")
	setMaxMessage("WEIR_ALERTS", -1)
	d.await(adaFiring)
	awaitHealth("<nil>")
}
