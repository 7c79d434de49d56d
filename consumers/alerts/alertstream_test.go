package alerts

import (
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/testenv"
)

func TestALeaderCannotPublishPastAnAlertThatItHasNotRead(t *testing.T) {
	js, _ := jetstream.New(testenv.StartNATS(t).Connect())
	var read []string
	record := func(alert admin.Alert) { read = append(read, alert.Subject) }
	var leaders [2]alertStream
	for i := range leaders {
		leaders[i].feed = feed.Feed{JS: js, Stream: streamConfig(1), Logger: zap.NewNop(), Progress: new(feed.Progress)}
		testenv.Must(t, leaders[i].catchUpIfStale(t.Context(), record))
	}
	alert := admin.Alert{Name: admin.TokenHits, Status: admin.Firing, Subject: "user:ada"}
	testenv.Must(t, leaders[0].publish(t.Context(), alert))
	if leaders[1].publish(t.Context(), alert) == nil {
		t.Fatal("both leaders published the alert")
	}
	testenv.Must(t, leaders[1].catchUpIfStale(t.Context(), record))
	if len(read) != 1 {
		t.Fatalf("read %v", read)
	}
	testenv.Must(t, leaders[1].publish(t.Context(), resolved(alert, testenv.Epoch)))
}

func TestALongStormDoesNotPushOutAPageThatWaits(t *testing.T) {
	js, _ := jetstream.New(testenv.StartNATS(t).Connect())
	config := streamConfig(1)
	config.MaxBytes = 32 << 10
	leader := alertStream{feed: feed.Feed{JS: js, Stream: config, Logger: zap.NewNop(), Progress: new(feed.Progress)}}
	testenv.Must(t, leader.catchUpIfStale(t.Context(), func(admin.Alert) {}))
	testenv.Must(t, leader.publish(t.Context(), admin.Alert{Name: admin.StoreDown}))
	for range 600 { // Together these are three times what the stream holds.
		testenv.Must(t, leader.publish(t.Context(), admin.Alert{Name: admin.TokenHits, Held: admin.Grouped}))
	}
	var read []string
	successor := alertStream{feed: leader.feed}
	testenv.Must(t, successor.catchUpIfStale(t.Context(), func(alert admin.Alert) { read = append(read, alert.Name) }))
	if len(read) < 20 || read[0] != admin.StoreDown {
		t.Errorf("the stream holds %v", read)
	}
}
