package limiter_test

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const done = `"kind":`

func TestTiersAndLimitsReachEveryReplicaAndSurviveRestarts(t *testing.T) {
	t.Parallel()
	d := deploy(t, "", onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	const search = `{"resource":"r","operation":"search","tenant":"slovan"}`
	d.admit(3, search)
	d.expect("admin.tier.set", `{"tenant":"slovan","tier":"Premium"}`, `"tier":"premium"`)
	d.eventually("peek", search, `"limit":2500,"remaining":2497`)
	d.expect("admin.limit.set", `{"tenant":"slovan","rule":"tenant-search","limit":"4k per minute","for":"2h"}`, `"limit":"4000/minute"`)
	d.eventually("peek", search, `"limit":4000`)

	d.stop()
	d.server.Stop()
	d.server.Start()
	d.nc = d.server.Connect()
	d.addReplica()
	d.expect("peek", search, `"limit":4000`)
	d.at(2 * time.Hour)
	d.expect("peek", search, `"limit":2500`)
	d.expect("admin.limit.list", ``, `{"changes":[]}`)
	d.expect("admin.tier.unset", `{"tenant":"slovan"}`, `"tier":"premium"`)
	d.expect("peek", search, `"limit":500`)
	d.expect("admin.tier.unset", `{"tenant":"slovan"}`, "unknown_id")
}

func TestBlocks(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	for _, c := range []struct{ block, stopped, spared string }{
		{`"ip":"192.0.2.7:80"`, `"ip":"::ffff:192.0.2.7","user":"a"`, `"ip":"192.0.2.8"`},
		{`"ip":"192.0.2.99/24","anonymous":true`, `"ip":"192.0.2.8"`, `"ip":"192.0.2.8","user":"a"`},
		{`"ip":"2001:db8::1"`, `"ip":"2001:db8::2"`, `"ip":"2001:db8:0:1::1"`},
		{`"user":"a.b *>"`, `"user":"a.b *>","api_key":"k","scopes":["bypass_rate_limits"]`, `"token":"a.b *>"`},
		{`"tenant":"t"`, `"tenant":"t","user":"a"`, `"user":"t"`},
		{`"tenant":"t","anonymous":true`, `"tenant":"t"`, `"tenant":"t","user":"a"`},
		{`"token":"t_5f"`, `"token":"t_5f","user":"a"`, `"user":"t_5f"`},
		{`"fingerprint":"api_key:` + check.Fingerprint("k") + `"`, `"api_key":"k"`, `"api_key":"k2"`},
	} {
		stopped := `{"resource":"r",` + c.stopped + `}`
		d.expect("admin.block.set", `{`+c.block+`}`, done)
		d.expect("check", stopped, `{"allowed":false,"reason":"blocked","resource":"r"}`)
		d.admit(1, `{"resource":"r",`+c.spared+`}`)
		d.expect("admin.block.unset", `{`+c.block+`}`, done)
		d.admit(1, stopped)
	}
	d.expect("admin.block.set", `{"user":"ada","for":"1h"}`, done)
	d.expect("admin.block.set", `{"tenant":"t","for":"90m"}`, done)
	d.expect("check", ada, `"retry_after_ms":5400000`)
	d.at(90 * time.Minute)
	d.admit(1, ada)
}

func TestWrongChangesNameTheCause(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	for _, c := range [][3]string{
		{"tier.set", `{"tenant":"t","tier":"premum"}`, `did you mean \"premium\"`},
		{"tier.set", `{"tier":"premium"}`, "tenant: is required"},
		{"tier.set", `{"tenant":"t","teir":"premium"}`, "teir: unknown field"},
		{"limit.set", `{"tenant":"t","rule":"search","limit":"5"}`, "needs a window"},
		{"limit.set", `{"tenant":"t","rule":"sse-ip","limit":"5/m"}`, "a bare number"},
		{"limit.set", `{"tenant":"t","rule":"search","limit":"5/m","for":"soon"}`, "for: "},
		{"block.set", `{}`, "exactly one of"},
		{"block.set", `{"user":"a","tenant":"t"}`, "exactly one of"},
		{"block.set", `{"ip":"everyone"}`, "neither an IP address nor a CIDR"},
		{"block.set", `{"fingerprint":"abc"}`, "16 hex digits"},
		{"tier.set", `{"tenant":4.2,"tier":"premium"}`, "tenant: must be a string or an integer"},
		{"explain", `{}`, "check: is required"},
		{"reset", `{"check":{"usr":"ada"}}`, "check.usr: unknown field"},
		{"reset", `{"check":{}}`, "no counter is kept"},
		{"reset", `{"rule":"login-failures","check":{"ip":"::1"}}`, "no counter is kept"},
	} {
		d.expect("admin."+c[0], c[1], `"code":"bad_request"`, c[2])
	}
}

func TestAdminRequestsTakeIntegerIDsAsChecksDo(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	const export = `{"resource":"data-export","user":7}`
	d.admit(1, export)
	d.expect("admin.reset", `{"check":{"user":7}}`, "export-user")
	d.admit(1, export)
	d.expect("admin.tier.set", `{"tenant":12345678901234567890,"tier":"premium"}`, `"tenant":"12345678901234567890"`)
	d.expect("check", `{"resource":"r","tenant":12345678901234567890}`, `"limit":50000`)
	d.expect("admin.block.set", `{"user":7}`, `"user":"7"`)
	d.expect("check", export, `"reason":"blocked"`)
}

func TestAResetReachesEveryReplicasMemory(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: user, limit: 1/hour}, {name: all, per: [], limit: 1000/hour}]")
	d.addReplica()
	d.eventually("check", ada, refused)
	d.expect("admin.reset", `{"check":{"user":"ada"}}`, `{"rules":["a"]}`)
	d.eventually("peek", ada, allowed)
	d.expect("peek", `{"resource":"r"}`, `"remaining":999`)
}

func TestAListingComesInPages(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	for i := range 250 {
		d.expect("admin.block.set", fmt.Sprintf(`{"user":"%d"}`, i), done)
	}
	users, pages := map[string]bool{}, 0
	for after := ""; pages == 0 || after != ""; pages++ {
		var page overrides.Listing
		testenv.Must(t, json.Unmarshal([]byte(d.send("admin.block.list", `{"after":"`+after+`"}`)), &page))
		for _, change := range page.Changes {
			users[change.User] = true
		}
		after = page.Next
	}
	if len(users) != 250 || pages != 2 {
		t.Errorf("%d users in %d pages", len(users), pages)
	}
}

// This is how a change is stored. Every later release has to read it.
func TestReadsStoredChangesAndPassesOverDamagedOnes(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	js, _ := jetstream.New(d.nc)
	bucket, err := js.KeyValue(t.Context(), "weir_overrides")
	testenv.Must(t, err)
	for _, entry := range [][2]string{
		{"block.junk", `not json`},
		{"limit.34ab301d720cd1dff8eead75ff944e98", `{"kind":"limit","tenant":"t","rule":"tenant-total","limit":"7/minute","since":"2027-01-04T00:00:00Z","until":"2027-01-05T00:00:00Z"}`},
	} {
		_, err := bucket.PutString(t.Context(), entry[0], entry[1])
		testenv.Must(t, err)
	}
	d.eventually("peek", ada, `"limit":7`)
}

func TestAChangeHoldsOnEveryReplicaOnceItIsAnswered(t *testing.T) {
	t.Parallel()
	d := deploy(t, "", onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	d.addReplica()
	const peeks = 10
	for round := range 40 {
		blocked := round%2 == 0
		d.expect(map[bool]string{true: "admin.block.set", false: "admin.block.unset"}[blocked], `{"user":"ada"}`, done)
		replies := d.publish(subjects.PeekSubject, peeks, func(int) string { return `{"resource":"r","user":"ada"}` })
		for range peeks {
			var decision subjects.Decision
			testenv.Must(t, json.Unmarshal([]byte(d.next(replies)), &decision))
			if decision.Allowed == blocked {
				t.Fatalf("round %d: got %+v", round, decision)
			}
		}
	}
	if acts := d.events(events.Admin); len(acts) != 40 {
		t.Errorf("%d acts are stored", len(acts))
	}
}
