package alerts

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/roster"
)

func heartbeatOf(name, process string) role.Heartbeat {
	return role.Heartbeat{Role: name, Replica: name + " in " + process, Process: process}
}

// hearEverySecond hands over the listener's own heartbeat and the given ones, from one time to another.
func hearEverySecond(r *roster.Roster, from, to time.Duration, messages ...role.Heartbeat) {
	for elapsed := from; elapsed <= to; elapsed += time.Second {
		for _, message := range append(messages, heartbeatOf("alerts", "listener")) {
			r.Hear(message, at(elapsed))
		}
	}
}

func TestOnlyAProcessThatDidNotSayItWasStoppingIsSilent(t *testing.T) {
	r := new(roster.Roster)
	silent := silentReplicaDetector{r, 15 * time.Second}
	stopped := heartbeatOf("alerts", "stopped")
	stopped.Stopping = true
	hearEverySecond(r, 0, 0, heartbeatOf("limiter", "frozen"), heartbeatOf("outbound", "frozen"), stopped)

	hearEverySecond(r, time.Second, 14*time.Second)
	expectBreaching(t, silent, 14*time.Second)
	hearEverySecond(r, 15*time.Second, 15*time.Second)
	expectBreaching(t, silent, 15*time.Second, "frozen")
	alert := admin.Alert{Subject: "frozen"}
	silent.describe(&alert, at(15*time.Second))
	if !strings.Contains(alert.Summary, "runs limiter, outbound, has not been heard since") {
		t.Errorf("the summary is: %s", alert.Summary)
	}

	hearEverySecond(r, 16*time.Second, 16*time.Second, heartbeatOf("limiter", "frozen"), heartbeatOf("outbound", "frozen"))
	expectBreaching(t, silent, 16*time.Second)
	if !silent.mayResolve("frozen", 0, 0) || silent.mayResolve("never heard", time.Minute, time.Minute) {
		t.Error("only a process that is known to be back may clear at once")
	}
}

func TestNobodyIsBlamedForSilenceWhileTheListenerWasCutOff(t *testing.T) {
	r := new(roster.Roster)
	silent := silentReplicaDetector{r, 15 * time.Second}
	hearEverySecond(r, 0, 0, heartbeatOf("limiter", "a"))
	expectBreaching(t, silent, time.Minute)
	hearEverySecond(r, time.Minute, 74*time.Second)
	expectBreaching(t, silent, 74*time.Second)
	hearEverySecond(r, 75*time.Second, 75*time.Second)
	expectBreaching(t, silent, 75*time.Second, "a")
}

func TestANewReplicaReplacesOneSilentReplica(t *testing.T) {
	r := new(roster.Roster)
	silent := silentReplicaDetector{r, 15 * time.Second}
	hearEverySecond(r, 0, 0, heartbeatOf("limiter", "a"), heartbeatOf("limiter", "b"))
	hearEverySecond(r, time.Second, 2*time.Minute, heartbeatOf("limiter", "c"), heartbeatOf("audit", "d"))
	expectBreaching(t, silent, time.Minute, "a", "b")
	expectBreaching(t, silent, 2*time.Minute, "b")
	expectBreaching(t, silent, 2*time.Hour)
}

func TestAProblemMustLastAndEndsWithItsReplica(t *testing.T) {
	r := new(roster.Roster)
	failing := problemDetector{r, admin.RoleFailing, 30 * time.Second, failingRoleSummary}
	healthy := heartbeatOf("audit", "a")
	broken := healthy
	broken.Problem = "the disk is full"
	hearEverySecond(r, 0, 20*time.Second, broken)
	hearEverySecond(r, 21*time.Second, 21*time.Second, healthy)
	hearEverySecond(r, 22*time.Second, 51*time.Second, broken)
	expectBreaching(t, failing, 51*time.Second)
	expectBreaching(t, failing, 52*time.Second, "audit")

	hearEverySecond(r, 52*time.Second, time.Minute)
	expectBreaching(t, failing, time.Minute)
	if !failing.mayResolve("audit", time.Minute, time.Minute) {
		t.Error("the problem outlasts its replica")
	}
}

func TestARoleWithNoReplicaFiresUntilOneStarts(t *testing.T) {
	r := new(roster.Roster)
	silent := silentReplicaDetector{r, 15 * time.Second}
	stopped := heartbeatOf("outbound", "stopped")
	stopped.Stopping = true
	hearEverySecond(r, 0, 0, stopped, heartbeatOf("audit", "dead"))
	hearEverySecond(r, time.Second, 14*time.Second)
	expectBreaching(t, silent, 14*time.Second)
	hearEverySecond(r, 15*time.Second, 2*time.Hour)
	expectBreaching(t, silent, 2*time.Hour, "dead", "stopped")
	hearEverySecond(r, 2*time.Hour, 2*time.Hour, heartbeatOf("outbound", "new"), heartbeatOf("audit", "new"))
	expectBreaching(t, silent, 2*time.Hour)
}

func TestACrashLoopIsOneAlertUntilItEnds(t *testing.T) {
	r := new(roster.Roster)
	silent := silentReplicaDetector{r, 15 * time.Second}
	const life = 30 * time.Second
	for run := range 6 {
		start := time.Duration(run) * life
		hearEverySecond(r, start, start+life-2*time.Second, heartbeatOf("limiter", fmt.Sprint("web:", run)))
		if run > 0 {
			expectBreaching(t, silent, start+life, "web:0")
		}
	}
	alert := admin.Alert{Subject: "web:0"}
	if silent.describe(&alert, at(6*life)); !strings.Contains(alert.Summary, "Process web:4") || !strings.Contains(alert.Summary, "last of 5") {
		t.Errorf("the summary is: %s", alert.Summary)
	}
	hearEverySecond(r, 6*life, 8*life, heartbeatOf("limiter", "web:5"))
	expectBreaching(t, silent, 8*life)
}
