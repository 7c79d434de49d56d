package limiter_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const ada = `{"resource":"r","user":"ada","tenant":"t"}`

func TestADecisionInFull(t *testing.T) {
	onBothStores(t, "", func(t *testing.T, d *deployment) {
		const check = `{"resource":"mcp.tool.send_message","user":"ada","tenant":"slovan","headers":true,"detail":true}`
		epoch := testenv.Epoch.Unix()
		d.at(30 * time.Second)
		d.expect("peek", check, allowed, `"remaining":60`)
		d.expect("check", check, `"rule":"message-send"`, fmt.Sprintf(`"remaining":59,"reset":%d`, epoch+60), `"RateLimit":"\"message-send\";r=59;t=30"`)
		d.admit(59, check)
		d.at(31_600 * time.Millisecond)
		want := subjects.Decision{
			Reason: subjects.Limited, Rule: "message-send", Resource: "mcp.tool.send_message", Limit: 60, Reset: epoch + 61, RetryAfterMS: 29_400,
			Headers: map[string]string{
				"X-RateLimit-Limit": "60", "X-RateLimit-Remaining": "0", "X-RateLimit-Reset": fmt.Sprint(epoch + 61),
				"X-RateLimit-Resource": "mcp.tool.send_message", "Retry-After": "30",
				"RateLimit-Policy": `"message-send";q=60;w=60`, "RateLimit": `"message-send";r=0;t=30`,
			},
			Gates: []subjects.Gate{
				{Rule: "message-send", Limit: 60, Used: 60, Reset: epoch + 61},
				{Rule: "tenant-total", Allowed: true, Limit: 10_000, Remaining: 9940, Used: 60, Reset: epoch + 60},
			},
			About: &subjects.RuleSummary{Period: "minute", Per: []string{"principal"}, Covers: "resource mcp.tool.send_message or broadcast.send"},
		}
		for _, subject := range []string{"peek", "check", "check", "check"} { // The last comes from memory.
			if diff := cmp.Diff(want, d.decide(subject, check)); diff != "" {
				t.Error(subject, diff)
			}
		}
	})
}

func TestRetryAfterIsRoundedUp(t *testing.T) {
	onBothStores(t, "rules: [{name: a, per: [], limit: 1/10s, algorithm: fixed_window}]", func(_ *testing.T, d *deployment) {
		const check = `{"resource":"r","headers":true}`
		d.admit(1, check)
		d.at(7600 * time.Millisecond)
		d.expect("check", check, `"Retry-After":"3"`)
		d.at(9999 * time.Millisecond)
		d.expect("check", check, `"Retry-After":"1"`)
	})
}

func TestWhichRuleADecisionDescribes(t *testing.T) {
	onBothStores(t, `
rules:
  - {name: calls, per: user, limit: 3/minute, algorithm: fixed_window, action: challenge}
  - {name: tokens, per: user, limit: 100/hour, algorithm: fixed_window, unit: tokens}
  - {name: trial, per: user, limit: 1/day, algorithm: fixed_window, shadow: true}
  - {name: closed, match: {resource: closed}, per: [], limit: 0}`, func(t *testing.T, d *deployment) {
		spending := func(tokens int) string {
			return fmt.Sprintf(`{"resource":"r","user":"ada","units":{"tokens":%d}}`, tokens)
		}
		d.expect("check", spending(101), refused, `"reason":"over_capacity","rule":"tokens"`, `"remaining":100`)
		if reply := d.send("check", `{"resource":"closed"}`); !strings.Contains(reply, "over_capacity") || strings.Contains(reply, "retry") {
			t.Errorf("a limit of 0 gave %s", reply)
		}
		d.expect("check", spending(0), `"rule":"calls"`, `"remaining":2`)
		d.expect("check", spending(60), allowed, `"rule":"tokens"`, `"remaining":40`, `"shadow":["trial"]`)
		d.expect("check", spending(1), `"rule":"calls"`, `"remaining":0`)
		d.expect("check", spending(60), refused, `"rule":"tokens"`, `"retry_after_ms":3600000`, `"action":"challenge"`)
		if reply := d.send("check", `{"resource":"a\r\nb","headers":true}`); reply != allowed+`,"resource":"a\r\nb","headers":{"X-RateLimit-Resource":"a%0D%0Ab"}}` {
			t.Errorf("with no rule applying: %s", reply)
		}
	})
}

func TestALeakyBucketDelays(t *testing.T) {
	onBothStores(t, "rules: [{name: a, per: [], limit: 100/minute, algorithm: leaky_bucket, queue: 2}]", func(_ *testing.T, d *deployment) {
		d.admit(1, ada)
		d.expect("check", `{"resource":"r","id":1}`, allowed, `"delay_ms":600`)
		d.expect("check", ada, allowed, `"delay_ms":1200`)
		d.expect("check", ada, refused, `"retry_after_ms":600`)
		d.at(100 * time.Millisecond)
		d.expect("check", `{"resource":"r","id":1}`, `"duplicate":true`, `"delay_ms":500`)
	})
}

func TestSpellingsOfAnAddressShareACounter(t *testing.T) {
	onBothStores(t, "rules: [{name: a, per: ip, limit: 3/minute}]", func(_ *testing.T, d *deployment) {
		from := func(ip string) string { return `{"resource":"r","ip":"` + ip + `"}` }
		for _, ip := range []string{"192.0.2.7", "192.0.2.7:4711", "::ffff:192.0.2.7", "2001:db8::1", "2001:db8::2", "[2001:db8::ffff:1]:80"} {
			d.admit(1, from(ip))
		}
		d.expect("check", from("192.0.2.7"), refused)
		d.expect("check", from("2001:db8::9"), refused)
		d.admit(1, from("2001:db8:0:1::1"))
	})
}

func TestBadChecksInABatchAffectNoOther(t *testing.T) {
	onBothStores(t, "rules: [{name: a, per: user, limit: 2/minute}]", func(t *testing.T, d *deployment) {
		var replies []struct {
			subjects.Decision
			subjects.ErrorReply
		}
		batch := `[` + ada + `,{"resource":"r","user":"ada","cost":-1},7,{"resource":"r","user":"ada","tier":"gold"},` + ada + `,` + ada + `]`
		testenv.Must(t, json.Unmarshal([]byte(d.send("batch", batch)), &replies))
		var got []string
		for _, reply := range replies {
			switch {
			case reply.Error != nil:
				got = append(got, string(reply.Error.Code))
			case reply.Allowed:
				got = append(got, "allowed")
			default:
				got = append(got, string(reply.Reason))
			}
		}
		if strings.Join(got, " ") != "allowed bad_request bad_request bad_request allowed limited" {
			t.Errorf("got %v", got)
		}
		d.expect("batch", `[]`, `[]`)
		d.expect("check", `not json`, `{"error":{"code":"bad_request"`)
	})
}

func TestABatchWhoseReplyMightNotFitChargesNothing(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	const who = `"user":"ada","tenant":"t","ip":"::1","service":"registry-mcp","operation":"write","headers":true,"detail":true`
	check := `{"resource":"` + strings.Repeat("<", 100) + `",` + who + `}`
	d.expect("batch", batchOf(1000, check), `"code":"too_large"`, "send at most")
	d.expect("batch", batchOf(1001, ada), `"code":"too_large"`)
	d.expect("peek", check, `"remaining":60`)

	var most int
	_, advice, _ := strings.Cut(d.send("batch", batchOf(1000, check)), "send at most ")
	_, err := fmt.Sscan(advice, &most)
	testenv.Must(t, err)
	if decisions := strings.Count(d.send("batch", batchOf(most, check)), `"resource"`); decisions != most {
		t.Errorf("a batch of %d got %d decisions", most, decisions)
	}
}

func TestThreeReplicasAdmitExactlyTheLimit(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: tenant, limit: 100/minute}, {name: b, per: user, limit: 90/minute}]", onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	d.addReplica()
	if admitted := d.race(2000, func(i int) string { return fmt.Sprintf(`{"resource":"r","tenant":"t","user":%d}`, i%7) }); admitted != 100 {
		t.Errorf("admitted %d", admitted)
	}
	if admitted := d.race(300, func(int) string { return `{"resource":"r","tenant":"once","id":"same"}` }); admitted != 300 {
		t.Errorf("admitted %d repeats of one id", admitted)
	}
	d.expect("peek", `{"resource":"r","tenant":"once"}`, `"remaining":99`)
}

func TestIDsAreKeptForTheirTime(t *testing.T) {
	onBothStores(t, "rules: [{name: a, per: [], limit: 100/day, algorithm: fixed_window}]", func(_ *testing.T, d *deployment) {
		const plain, metered = `{"resource":"r","id":"a"}`, `{"resource":"r","id":"a","units":{"tokens":1}}`
		d.expect("check", plain, `"remaining":99`)
		d.expect("check", metered, `"remaining":98`)
		d.expect("internal.charge", `{"resource":"r","id":"b"}`, `"remaining":97`)
		d.at(2*time.Minute - time.Millisecond)
		d.expect("check", plain, `"duplicate":true`, `"remaining":97`)
		d.at(2 * time.Minute)
		d.expect("check", plain, `"remaining":96`)
		d.at(time.Hour - time.Millisecond)
		d.expect("check", metered, `"duplicate":true`)
		d.expect("internal.void", `{"resource":"r","id":"b"}`, `"settled":true`)
		d.at(time.Hour)
		d.expect("settle", settle(metered, `"cost":0`), "unknown_id")
		d.expect("peek", plain, `"remaining":97`)
	})
}

func TestSettlingAnAICall(t *testing.T) {
	onBothStores(t, "", func(_ *testing.T, d *deployment) {
		call := func(id string, tokens int) string {
			return fmt.Sprintf(`{"resource":"ai.chat","user":"ada","id":%q,"units":{"tokens":%d}}`, id, tokens)
		}
		d.expect("check", call("a", 4000), allowed, `"rule":"ai-tokens"`, `"remaining":46000`)
		d.expect("settle", settle(call("a", 4000), `"units":{"tokens":1200}`), `{"settled":true}`)
		d.expect("settle", settle(call("a", 4000), `"units":{"tokens":0}`), `{"settled":true}`)
		d.expect("settle", settle(call("a", 3999), `"units":{"tokens":0}`), "unknown_id")
		d.expect("settle", settle(ada, `"cost":0`), "check.id: is required")
		d.expect("check", call("b", 4000), `"remaining":44800`)
		d.expect("settle", settle(call("b", 4000), `"units":{"tokens":60000}`), `{"settled":true}`)
		d.expect("check", call("c", 0), refused, `"retry_after_ms":82800000`) // Midnight in Bratislava is 23:00 UTC.
	})
}

func TestOnlyFailedLoginsCountAndParallelGuessesGetFiveTries(t *testing.T) {
	onBothStores(t, "extends: platform\nrules: [{name: login, disabled: true}, {name: ip-anonymous, disabled: true}]", func(t *testing.T, d *deployment) {
		login := func(id int) string {
			return fmt.Sprintf(`{"resource":"auth.login","ip":"192.0.2.7","account":"Ada@example.org","id":%d,"units":{"failures":1}}`, id)
		}
		for id := range 20 {
			d.admit(1, login(-id-1))
			d.expect("settle", settle(login(-id-1), `"units":{"failures":0}`), `"settled":true`)
		}
		if admitted := d.race(100, login); admitted != 5 {
			t.Errorf("%d guesses got through", admitted)
		}
		d.expect("check", login(100), refused, `"action":"challenge"`)
		d.admit(1, strings.Replace(login(101), `"id"`, `"attrs":{"challenge":"passed"},"id"`, 1))
	})
}

func TestLeases(t *testing.T) {
	onBothStores(t, "", func(t *testing.T, d *deployment) {
		stream := func(id int) string {
			return fmt.Sprintf(`{"resource":"sse","user":"ada","ip":"192.0.2.7","node":"n1","tenant":"t","detail":true,"id":%d}`, id)
		}
		for id := range 10 {
			d.expect("lease.acquire", stream(id), allowed, `"lease_ttl_ms":60000`)
		}
		refusal := d.decide("lease.acquire", stream(10))
		if refusal.Rule != "sse-principal" || len(refusal.Gates) != 3 || refusal.Gates[1].Remaining != 90 {
			t.Errorf("got %+v", refusal)
		}
		d.expect("peek", stream(0), `"rule":"ip-authenticated"`, `"remaining":600`)
		d.expect("lease.release", stream(0), `{"held":true}`)
		d.expect("lease.release", stream(0), `{"held":false}`)
		d.expect("lease.acquire", stream(10), allowed)
		d.at(59 * time.Second)
		d.expect("lease.renew", stream(1), `{"held":true}`)
		d.at(time.Minute)
		d.expect("lease.renew", stream(2), `{"held":false}`)
		d.expect("lease.acquire", stream(11), `"remaining":8`)
		d.expect("lease.acquire", ada, "id: is required")

		d.expect("admin.block.set", `{"user":"ada"}`, `"kind":"block"`)
		d.expect("lease.acquire", stream(12), `"reason":"blocked"`)
		d.expect("lease.renew", stream(1), `{"held":false}`)
		d.expect("lease.release", stream(11), `{"held":true}`)
	})
}

func TestKnownRefusalsComeFromMemoryButNeverOutstayTheirCause(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	updates := make(chan []byte)
	const policy = "rules: [{name: a, per: user, limit: %d/minute, algorithm: fixed_window}]"
	d := deploy(t, fmt.Sprintf(policy, 1), onRedis(server.URL), func(d *deployment) { d.config.PolicyUpdates = updates })
	flood := func(wait int) {
		t.Helper()
		for range 5 {
			d.expect("check", ada, refused, fmt.Sprintf(`"retry_after_ms":%d}`, wait))
		}
	}
	const reserving = `{"resource":"r","user":"ada","id":1}`
	d.admit(1, reserving)
	flood(60_000)
	d.at(999 * time.Millisecond)
	flood(59_001)
	d.expectMetrics("weir_store_batch_size_sum 3", `weir_decisions_total{result="limited",rule="a",service="none"} 10`)

	d.expect("settle", settle(reserving, `"cost":0`), `"settled":true`)
	d.admit(1, ada)
	flood(59_001)
	d.expect("admin.reset", `{"check":{"user":"ada"}}`, `["a"]`)
	d.admit(1, ada)
	flood(59_001)
	updates <- fmt.Appendf(nil, policy, 2)
	d.eventually("peek", ada, allowed)
	d.admit(1, ada)
	flood(59_001)
	d.expect("admin.limit.set", `{"tenant":"t","rule":"a","limit":"3/minute"}`, `"kind":"limit"`)
	d.admit(1, ada)
	flood(59_001)

	testenv.Must(t, server.Client.FlushAll(t.Context()).Err()) // As a refund on another replica would.
	d.expect("peek", ada, allowed)
	flood(59_001)
	d.at(1999 * time.Millisecond)
	d.admit(3, ada)
	d.at(59_900 * time.Millisecond)
	flood(100)
	d.at(time.Minute)
	d.admit(1, ada)
}

func TestARefusalAfterAnAdmissionIsNotRemembered(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	d := deploy(t, "rules: [{name: a, per: user, limit: 1/minute, algorithm: fixed_window}]", onRedis(server.URL))
	for range 3 {
		d.admit(1, ada)
		d.expect("check", ada, refused)
		testenv.Must(t, server.Client.FlushAll(t.Context()).Err()) // As a refund on another replica would.
	}
}

func TestARuleAsksForItsActionWhateverItRefusesFor(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	server.Kill()
	d := deploy(t, `
rules:
  - {name: scoped, match: {resource: export}, require: {scopes: export}}
  - {name: captcha, match: {resource: [signup, export]}, require: {attrs.captcha: passed}, action: challenge}
  - {name: trial, match: {resource: trial}, require: {attrs.captcha: passed}, action: challenge, shadow: true}
  - {name: first, match: {resource: login}, per: user, limit: 50/minute, on_store_failure: closed}
  - {name: second, match: {resource: login}, per: user, limit: 50/minute, on_store_failure: closed, action: challenge}`,
		onRedis(server.URL))
	const challenge = `"action":"challenge"`
	d.expect("check", by("ada", "signup"), `"reason":"forbidden","rule":"captcha"`, challenge)
	d.expect("check", by("ada", "export"), `"reason":"forbidden","rule":"scoped"`, challenge)
	d.expect("check", by("ada", "login"), `"reason":"store_unavailable","rule":"first"`, challenge)
	d.expect("check", by("ada", "trial"), allowed+`,"resource":"trial","shadow":["trial"]}`)
}
