package alerts

import (
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/testenv"
)

func TestALeaderCannotPublishPastAnAlertThatItHasNotRead(t *testing.T) {
	js, _ := jetstream.New(testenv.StartNATS(t).Connect())
	var read []string
	record := func(alert alertadmin.Alert) { read = append(read, alert.Subject) }
	var leaders [2]ledger
	for i := range leaders {
		leaders[i].feed = feed.Feed{JS: js, Stream: stream(1), Logger: zap.NewNop(), Progress: new(feed.Progress)}
		testenv.Must(t, leaders[i].catchUp(t.Context(), record))
	}
	alert := alertadmin.Alert{Name: alertadmin.TokenHits, Status: alertadmin.Firing, Subject: "user:ada"}
	testenv.Must(t, leaders[0].publish(t.Context(), alert))
	if leaders[1].publish(t.Context(), alert) == nil {
		t.Fatal("both leaders published the alert")
	}
	if testenv.Must(t, leaders[1].catchUp(t.Context(), record)); len(read) != 1 {
		t.Fatalf("read %v", read)
	}
	testenv.Must(t, leaders[1].publish(t.Context(), resolve(alert, testenv.Epoch)))
}
