package simulate

import (
	"bufio"
	"context"
	"encoding/json"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
)

func TestARecordingSaysWhatItLacks(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	replicas := server.Connect()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	// One replica drops two calls, then lets the recording expire, then drops one more.
	line := []json.RawMessage{[]byte("{}")}
	parts := []admin.Recorded{{Started: true}, {Seen: 3, Lines: line}, {Started: true}, {Seen: 2, Lines: line}}
	_, err := replicas.Subscribe(admin.RecordCalls.Subject, func(msg *nats.Msg) {
		part := parts[0]
		part.Replica, part.Stopped = "busy", strings.Contains(string(msg.Data), "stop")
		rpc.Reply(msg, part, nil)
		if parts = parts[1:]; len(parts) == 0 {
			parts = []admin.Recorded{{Seen: 2}}
			stop()
		}
	})
	testenv.Must(t, err)
	_, err = replicas.Subscribe(admin.ShowLimiters.Subject, func(msg *nats.Msg) { rpc.Reply(msg, admin.LimiterStatus{Replica: "old"}, nil) })
	testenv.Must(t, err)
	testenv.Must(t, replicas.Flush())

	var out strings.Builder
	got, err := Record(ctx, RecordConfig{NATS: server.Connect(), Out: bufio.NewWriter(&out), Timeout: testenv.Patience, Started: func() {}})
	testenv.Must(t, err)
	if out.String() != "{}\n{}\n" || got.Calls != 2 || got.Dropped != 3 || len(got.Gaps) != 2 ||
		!strings.HasPrefix(got.Gaps[0], "replica busy paused") || !strings.HasPrefix(got.Gaps[1], "replica old did not record") {
		t.Errorf("got %+v, and wrote %q", got, out.String())
	}
}
