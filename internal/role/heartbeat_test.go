package role

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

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
