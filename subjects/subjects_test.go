package subjects_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"testing"

	"github.com/weir/weir/subjects"
)

func ExampleNotify() {
	fmt.Println(subjects.Notify("slovan", "ada.l@x >*=é"))
	// Output: ratelimit.v1.notify.slovan.ada=2El=40x=20=3E=2A=3D=C3=A9
}

func ExampleDecision() {
	for _, d := range []subjects.Decision{
		{Allowed: true, Resource: "health", Bypass: "health"},
		{Reason: subjects.Limited, Rule: "login", Resource: "auth.login", Limit: 5, Reset: 1714000030, RetryAfterMS: 29400},
	} {
		text, _ := json.Marshal(d)
		fmt.Println(string(text))
	}
	// Output:
	// {"allowed":true,"resource":"health","bypass":"health"}
	// {"allowed":false,"reason":"limited","rule":"login","resource":"auth.login","limit":5,"remaining":0,"reset":1714000030,"retry_after_ms":29400}
}

func TestEveryFieldOfADecisionIsEncoded(t *testing.T) {
	sent := subjects.Decision{
		Allowed: true, Reason: "r", Rule: "rule", Resource: "\"\\\n\x00é<", Limit: 1, Remaining: 2, Reset: 3, RetryAfterMS: 4,
		DelayMS: 5, LeaseTTLMS: 6, Recipients: 7, Duplicate: true, Degraded: true, Adapted: true, Action: "a", Message: "m", Bypass: "b",
		Shadow: []string{"s"}, Headers: map[string]string{"h": `"v\`, "é": "\n", "": ""}, Gates: []subjects.Gate{{Rule: "g"}},
		About: &subjects.RuleSummary{Unit: "tokens"}, Room: &subjects.Room{Now: 1}, Key: &subjects.Key{ID: "i", Tenant: `t"`, User: "é"},
		Turn: "t", Pace: &subjects.Pace{Counter: "c", GapMicros: 1},
	}
	for field, value := range reflect.ValueOf(sent).Fields() {
		if value.IsZero() {
			t.Fatalf("the test does not set %s", field.Name)
		}
	}
	text, _ := sent.MarshalJSON()
	var got subjects.Decision
	if err := json.Unmarshal(text, &got); err != nil || !reflect.DeepEqual(got, sent) {
		t.Errorf("%s came back as %+v, %v", text, got, err)
	}
}
