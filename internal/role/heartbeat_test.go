package role

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/weir/weir/internal/testenv"
)

func TestTheFirstHeartbeatIsSentAtOnceAndTheLastSaysStopping(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	heartbeats, err := nc.SubscribeSync(HeartbeatSubject)
	testenv.Must(t, err)
	next := func() Heartbeat {
		msg, err := heartbeats.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		message, err := DecodeHeartbeat(msg.Data)
		testenv.Must(t, err)
		return message
	}

	sender := StartHeart(nc, "limiter", "a")
	if first := next(); first.Role != "limiter" || first.Replica != "a" || first.Stopping {
		t.Errorf("the first heartbeat is %+v", first)
	}
	sender.SetProblem(errors.New("the disk is full"))
	sender.Stop()
	last := next()
	for !last.Stopping {
		last = next()
	}
	if last.Problem != "the disk is full" {
		t.Errorf("the last heartbeat is %+v", last)
	}
}

func TestReportsOfFullThingsAreBoundedAndEndByThemselves(t *testing.T) {
	sender := StartHeart(testenv.StartNATS(t).Connect(), "outbound", "")
	defer sender.Stop()
	long := strings.Repeat("<é", maxTextBytes)
	for i := range 2 * MaxFull {
		sender.ReportFull(Full{What: fmt.Sprint(i, long), Holder: long, Effect: long})
	}
	data, err := json.Marshal(sender.message(time.Now()))
	testenv.Must(t, err)
	if message, err := DecodeHeartbeat(data); err != nil || len(message.Full) != MaxFull {
		t.Errorf("got %d reports and the error %v", len(message.Full), err)
	}
	if left := sender.message(time.Now().Add(fullFor)).Full; len(left) > 0 {
		t.Errorf("%d reports are left after their time", len(left))
	}
}

func TestSubscriptionsThatShareASubjectAreOneEndpoint(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	heart := StartHeart(nc, "limiter", "a")
	defer heart.Stop()
	for range 3 {
		sub, err := nc.QueueSubscribe("work", "readers", func(msg *nats.Msg) { _ = msg.Respond(nil) })
		testenv.Must(t, err)
		heart.Announce(sub)
	}
	const requests = 30
	for range requests {
		_, err := nc.Request("work", nil, testenv.Patience)
		testenv.Must(t, err)
	}
	reply, err := nc.Request("$SRV.STATS", nil, testenv.Patience)
	testenv.Must(t, err)
	var stats micro.Stats
	testenv.Must(t, json.Unmarshal(reply.Data, &stats))
	if len(stats.Endpoints) != 1 || stats.Endpoints[0].NumRequests != requests {
		t.Errorf("got %s, want one endpoint with %d requests", reply.Data, requests)
	}
}
