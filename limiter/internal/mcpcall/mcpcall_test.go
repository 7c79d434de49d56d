package mcpcall

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestEachRefusalSaysWhatToDo(t *testing.T) {
	text, err := os.ReadFile("testdata/refusals.json")
	if err != nil {
		t.Fatal(err)
	}
	var cases []struct {
		Check    subjects.Check
		Decision subjects.Decision
		Text     string
	}
	if err := json.Unmarshal(text, &cases); err != nil || len(cases) == 0 {
		t.Fatalf("read %d cases: %v", len(cases), err)
	}
	for _, c := range cases {
		if got := Explain(&c.Check, &c.Decision); got != c.Text {
			t.Errorf("got  %s\nwant %s", got, c.Text)
		}
	}
}

func TestAResultHasATypeOnlyWhereTheProtocolDoes(t *testing.T) {
	for version, want := range map[string]bool{"": false, "2025-11-25": false, "2026-07-28": true} {
		if result := ErrorResult("no", nil, version); strings.Contains(string(result), `"resultType":"complete"`) != want {
			t.Errorf("version %q got %s", version, result)
		}
	}
}

func TestTheIntentIsDeclaredAfterTheToolsOwnArguments(t *testing.T) {
	for schema, want := range map[string]string{
		`{"properties": {"z": {}, "a": {}} }`: `{"properties":{"z":{},"a":{},"intent":{"type":"string"`,
		`{"properties": { }}`:                 `{"properties":{"intent":{"type":"string"`,
		`{"type": "object"}`:                  `{"properties":{"intent":{"type":"string"`,
		`{"properties": {"intent": {}}}`:      "",
		`null`:                                "",
	} {
		got, added := DeclareIntent(json.RawMessage(schema))
		if added != (want != "") || !strings.HasPrefix(string(got), want) || !json.Valid(got) {
			t.Errorf("%s became %s", schema, got)
		}
	}
}

func TestWhereTheIntentComesFrom(t *testing.T) {
	agent := []string{agentScope}
	for name, c := range map[string]struct {
		scopes          []string
		meta, arguments string
		toolHasOwn      bool
		intent, passed  string
	}{
		"an argument":          {agent, "", `{"intent":" fix ","n":1}`, false, "fix", `{"n":1}`},
		"_meta wins":           {agent, "host", `{"intent":"fix"}`, false, "host", `{}`},
		"not a string":         {agent, "", `{"intent":null}`, false, "", `{}`},
		"the tool's own code":  {agent, "", `{"intent":"fix"}`, true, "fix", `{"intent":"fix"}`},
		"the tool's own prose": {agent, "", `{"intent":"to fix it"}`, true, "", `{"intent":"to fix it"}`},
		"not an agent":         {nil, "", `{"intent":"fix"}`, false, "", `{"intent":"fix"}`},
	} {
		check := subjects.Check{Scopes: c.scopes}
		passed := TakeIntent(&check, c.meta, json.RawMessage(c.arguments), c.toolHasOwn)
		if check.Intent != c.intent || string(passed) != c.passed {
			t.Errorf("%s: the intent is %q and the tool gets %s", name, check.Intent, passed)
		}
	}
}

// callsAlone returns a maker of calls whose connection is closed, so that no other replica is asked.
func callsAlone(t *testing.T) func(user, tool, arguments string) Call {
	nc := testenv.StartNATS(t).Connect()
	nc.Close()
	return func(user, tool, arguments string) Call {
		return NewCall(nc, &subjects.Check{User: user}, tool, json.RawMessage(arguments))
	}
}

func TestAPauseIsWorthOneRoundOfTheSameCall(t *testing.T) {
	callBy := callsAlone(t)
	var rounds Rounds[string]
	same := callBy("ada", "pay", `{"a":1,"b":2}`)
	rounds.Pause(same, "state", 0, "charge")
	for _, other := range []Call{callBy("bo", "pay", `{"a":1,"b":2}`), callBy("ada", "buy", `{"a":1,"b":2}`), callBy("ada", "pay", `{"a":1,"b":3}`)} {
		if _, round := rounds.Resume(t.Context(), other, "state"); round != 0 {
			t.Errorf("%+v was free", other)
		}
	}
	if _, round := rounds.Resume(t.Context(), same, "other state"); round != 0 {
		t.Error("another state was free")
	}
	if value, round := rounds.Resume(t.Context(), callBy("ada", "pay", `{"b": 2, "a": 1}`), "state"); value != "charge" || round != 1 {
		t.Errorf("the next round got %q, %d", value, round)
	}
	if _, round := rounds.Resume(t.Context(), same, "state"); round != 0 {
		t.Error("a replay was free")
	}
}

func TestOneChargePaysForTenRequestsAtMost(t *testing.T) {
	callBy := callsAlone(t)
	var rounds Rounds[string]
	call, requests := callBy("ada", "pay", ""), 0
	for round := 0; requests == 0 || (round > 0 && requests < 100); requests++ {
		rounds.Pause(call, "", round, "")
		_, round = rounds.Resume(t.Context(), call, "")
	}
	if requests != 10 {
		t.Errorf("it paid for %d", requests)
	}
}

func TestAPausedCallIsAbandonedAfter15Minutes(t *testing.T) {
	callBy := callsAlone(t)
	synctest.Test(t, func(t *testing.T) {
		abandoned := make(chan string)
		rounds := Rounds[string]{Abandoned: func(value string) { abandoned <- value }}
		start := time.Now()
		rounds.Pause(callBy("ada", "pay", ""), "", 0, "charge")
		if value := <-abandoned; value != "charge" || time.Since(start) != 15*time.Minute || rounds.size != 0 {
			t.Errorf("got %q after %v, with %d left", value, time.Since(start), rounds.size)
		}
	})
}

func TestWhoeverHasTheMostPausedCallsGivesWay(t *testing.T) {
	callBy := callsAlone(t)
	var rounds Rounds[int]
	quiet := callBy("quiet", "pay", "")
	rounds.Pause(quiet, "", 0, 0)
	for greedy := range 110 {
		for range maxPausedPerCaller + 5 {
			rounds.Pause(callBy(fmt.Sprint(greedy), "pay", ""), "", 0, 0)
		}
	}
	if rounds.size != maxPaused {
		t.Errorf("%d calls are remembered", rounds.size)
	}
	if _, round := rounds.Resume(t.Context(), quiet, ""); round != 1 {
		t.Error("the quiet caller lost its call")
	}
}

func TestWhichMessagesKeepASession(t *testing.T) {
	for body, want := range map[string]bool{
		`{"method":"notifications/cancelled","params":{"requestId":1}}`: true,
		`{"id":1,"method":"tasks/cancel","params":{"reason":"\ud83d"}}`: true,
		`{"id":1,"method":"ping"}`:                                      true,
		`{"id":1,"method":"subscriptions/listen"}`:                      true,
		`{"id":1,"result":{"action":"accept"}}`:                         true,
		`{"id":1,"method":"tools/list"}`:                                false,
		`{"method":"tools/call"}`:                                       false,
		`{"id":1,"method":"notifications/cancelled"}`:                   false,
		`{"id":1,"method":"ping","METHOD":"tools/call"}`:                false,
		`[{"id":1,"method":"ping"}]`:                                    false,
		`{}`:                                                            false,
		`{"id":1,"result":"` + strings.Repeat("x", 64<<10) + `"}`:       false,
	} {
		if (ErrandOf(http.MethodPost, []byte(body)) != "") != want {
			t.Errorf("%.70s: want %v", body, want)
		}
	}
}

func TestMadeUpKeysShareTheirNetworksAllowanceWhichLeavesCancellationsAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var guard SessionGuard
		for range 2 {
			allowed := 0
			for i := range 700 {
				if guard.count(Upkeep, &subjects.Check{IP: fmt.Sprintf("2001:db8::%x", i), APIKey: fmt.Sprint(i), Attrs: map[string]string{"credential": "api_key"}}) {
					allowed++
				}
			}
			if allowed != 600 || !guard.count(Cancellation, &subjects.Check{IP: "2001:db8::1"}) {
				t.Errorf("one /64 was allowed %d", allowed)
			}
			time.Sleep(time.Minute)
		}
	})
}
