package roster

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

func at(second int) time.Time { return testenv.Epoch.Add(time.Duration(second) * time.Second) }

// hear hands over, for each second of a range, the listener's own heartbeat and those of replicas
// written as "role process", or as "role process stops".
func hear(r *Roster, from, to int, replicas ...string) {
	for second := from; second <= to; second++ {
		for _, replica := range append(replicas, "alerts listener:1") {
			words := strings.Fields(replica)
			r.Hear(role.Heartbeat{Role: words[0], Replica: words[1], Process: words[1], Stopping: len(words) > 2}, at(second))
		}
	}
}

func expectProblems(t *testing.T, r *Roster, want string) {
	t.Helper()
	var got []string
	for _, problem := range r.List().Problems {
		got = append(got, fmt.Sprintf("%s %s %v", problem.State, problem.Process, problem.RolesDown))
	}
	if strings.Join(got, "; ") != want {
		t.Errorf("the problems are %q, want %q", got, want)
	}
}

// restarted returns a new roster that has read what the old one would store.
func restarted(old *Roster, second int) *Roster {
	records, _ := old.merge(nil, at(second))
	r := new(Roster)
	r.merge(records, at(second))
	return r
}

func TestAReplicaThatDiesWhileNobodyListensIsMissed(t *testing.T) {
	r := new(Roster)
	hear(r, 0, 5, "outbound b:1", "limiter a:1", "limiter a:2")
	r = restarted(r, 100)
	hear(r, 100, 105, "limiter a:2")
	expectProblems(t, r, "")
	hear(r, 106, 106, "limiter a:2")
	expectProblems(t, r, "silent b:1 [outbound]; silent a:1 []")
	const summary = "Process b:1, which runs outbound, has not been heard since 2027-01-04T00:00:05Z and did not stop cleanly. " +
		"It may be frozen, cut off or dead. No other process runs outbound. Restart it on host b, with the flags and environment that it had."
	if got := r.List().Problems[0]; got.Summary != summary || got.Dismiss != "weir dismiss b:1" {
		t.Errorf("got %+v", got)
	}
	expectProblems(t, restarted(r, 200), "silent b:1 [outbound]; silent a:1 []")
}

func TestARestartOfEverythingIsNoProblem(t *testing.T) {
	r := new(Roster)
	hear(r, 0, 5, "audit a:1", "limiter a:1")
	hear(r, 6, 6, "limiter a:1 stops") // The audit role stops last, when nobody listens.
	r = restarted(r, 100)
	for second := 100; second < 130; second++ {
		hear(r, second, second, "audit a:2", "limiter a:2")
		if absences := r.Absences(); len(absences) > 0 {
			t.Fatalf("at second %d: %+v", second, absences)
		}
	}
}

func TestOnlyTheStopOfARolesLastReplicaIsAProblem(t *testing.T) {
	r := new(Roster)
	hear(r, 0, 1, "usage a:1 stops", "usage a:2")
	hear(r, 2, 700, "usage a:2")
	expectProblems(t, r, "")
	hear(r, 701, 701, "usage a:2 stops")
	expectProblems(t, r, "stopped a:2 [usage]")
	hear(r, 702, 702, "usage a:3")
	expectProblems(t, r, "")
}

func TestTheRestartOfOneReplicaDoesNotHideTheDeathOfAnother(t *testing.T) {
	r := new(Roster)
	hear(r, 0, 0, "limiter dead:1", "limiter a:1")
	hear(r, 1, 20, "limiter a:1")
	hear(r, 21, 21, "limiter a:1 stops")
	hear(r, 22, 40, "limiter a:2")
	expectProblems(t, r, "silent dead:1 []")
	r = restarted(r, 50)
	hear(r, 50, 70, "limiter a:2")
	expectProblems(t, r, "silent dead:1 []")
}

func TestTheRosterIsWrittenOnlyWhenThatMatters(t *testing.T) {
	r := new(Roster)
	var stored []record
	var writes []int
	for second := range 60 {
		hear(r, second, second, "limiter a:1")
		if second >= 10 {
			hear(r, second, second, "limiter a:2")
		}
		if records, changed := r.merge(stored, at(second)); changed {
			stored, writes = records, append(writes, second)
		}
	}
	if fmt.Sprint(writes) != "[0 10 41]" {
		t.Errorf("written at seconds %v", writes)
	}
}

func TestADismissalReachesOtherKeepersAndSparesWhatRuns(t *testing.T) {
	var first, second Roster
	for _, r := range []*Roster{&first, &second} {
		hear(r, 0, 0, "gateway a:1", "gateway a:2")
		hear(r, 1, 10, "gateway a:2")
	}
	stored, _ := first.merge(nil, at(10))
	second.merge(stored, at(10))
	expectProblems(t, &second, "silent a:1 []")
	stored, dismissed := withoutDismissed(stored, "gateway")
	if len(dismissed) != 1 || dismissed[0].Process != "a:1" {
		t.Errorf("dismissed %+v", dismissed)
	}
	if _, changed := second.merge(stored, at(10)); changed {
		t.Error("the dismissed replica would be stored again")
	}
	expectProblems(t, &second, "")
}

func TestTheStoredFormat(t *testing.T) {
	const version1 = `[{"role":"audit","replica":"a-x","process":"a:1","started":"2027-01-04T00:00:00Z","first_heard":"2027-01-04T00:00:01Z",` +
		`"last_heard":"2027-01-04T00:00:02Z","state":"silent","replaced":true,"is_replacement":true}]`
	var stored []record
	testenv.Must(t, json.Unmarshal([]byte(version1), &stored))
	records, changed := new(Roster).merge(stored, at(3))
	if again, _ := json.Marshal(records); string(again) != version1 || changed {
		t.Errorf("got %s, changed: %v", again, changed)
	}
}

func TestAStrangeNameIsQuotedAndPutInNoCommand(t *testing.T) {
	r := new(Roster)
	hear(r, 0, 0, "limiter $(id):1 stops")
	if got := r.List().Problems[0]; got.Dismiss != "weir status" || !strings.HasPrefix(got.Summary, `Process "$(id):1", `) {
		t.Errorf("got %+v", got)
	}
}

func TestAFullRosterForgetsTheReplicaThatWasHeardLongestAgo(t *testing.T) {
	r := new(Roster)
	for i := range maxReplicas + 1 {
		r.Hear(role.Heartbeat{Role: "limiter", Replica: fmt.Sprint(i), Process: fmt.Sprint(i)}, at(0).Add(time.Duration(i)))
	}
	if len(r.replicas) != maxReplicas || r.Runs("0") || !r.Runs("1") {
		t.Errorf("the roster has %d replicas, and the first is %s", len(r.replicas), r.replicas[0].Process)
	}
}

func TestKeepersAgreeAtOnceThatAStoppedReplicaWasReplaced(t *testing.T) {
	var first, second Roster
	for _, r := range []*Roster{&first, &second} {
		hear(r, 0, 0, "outbound a:1 stops")
		hear(r, 1, 1, "outbound a:2 stops")
		hear(r, 2, 2, "outbound a:3 stops")
	}
	stored, _ := first.merge(nil, at(2))
	second.merge(stored, at(2))
	expectProblems(t, &second, "stopped a:3 [outbound]")
}
