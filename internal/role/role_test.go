package role

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
)

func TestOnePartsRecoveryDoesNotHideAnothersFailure(t *testing.T) {
	var reports []string
	problems := NewProblems(func(err error) { reports = append(reports, fmt.Sprint(err)) })
	problems.Set("queue", nil)
	problems.Set("queue", errors.New("disk full"))
	problems.Set("events", errors.New("no leader"))
	problems.Set("queue", nil)
	problems.Set("events", nil)
	want := []string{"queue: disk full", "events: no leader\nqueue: disk full", "events: no leader", "<nil>"}
	if !slices.Equal(reports, want) {
		t.Errorf("got %q, want %q", reports, want)
	}
}

func TestWhatAStartingRoleWaitsForIsItsProblemAndALaterWaitIsNot(t *testing.T) {
	var reports []string
	env := Env{NATS: testenv.StartNATS(t).Connect(), Health: func(err error) { reports = append(reports, fmt.Sprint(err)) }}
	testenv.Must(t, env.Start("limiter"))
	defer env.Heart.Stop()
	failOnce := func() (told string) {
		failure := errors.New("no leader")
		testenv.Must(t, env.AwaitJetStream(t.Context(), func() (err error) {
			told = env.Heart.message(time.Now()).Problem
			err, failure = failure, nil
			return err
		}))
		return told
	}
	starting := failOnce()
	env.Ready()
	if running := failOnce(); starting != "starting: no leader" || running != "" || !slices.Equal(reports, []string{starting, "<nil>"}) {
		t.Errorf("on-call was told %q and then %q, and Health %q", starting, running, reports)
	}
}

func TestTheFirstHeartbeatHasThePolicysProblem(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	heartbeats, err := nc.SubscribeSync(HeartbeatSubject)
	testenv.Must(t, err)
	env := Env{NATS: nc, PolicyProblem: func() string { return "line 3 is wrong" }}
	testenv.Must(t, env.Start("limiter"))
	defer env.Heart.Stop()
	msg, err := heartbeats.NextMsg(testenv.Patience)
	testenv.Must(t, err)
	if heartbeat, err := DecodeHeartbeat(msg.Data); err != nil || heartbeat.PolicyProblem != "line 3 is wrong" {
		t.Errorf("got %+v, %v", heartbeat, err)
	}
}
