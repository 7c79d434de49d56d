package limiter_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func adaIn(tenant string, cost int) string {
	return fmt.Sprintf(`{"resource":"r","user":"ada","tenant":%q,"cost":%d}`, tenant, cost)
}

func TestATenantsOwnWindowSharesNoStateWithTheRules(t *testing.T) {
	onBothStores(t, `
tenants:
  b: {limits: {calls: 1000/day}}
rules: [{name: calls, per: user, limit: 100/minute}]`, func(_ *testing.T, d *deployment) {
		d.admit(1, adaIn("a", 50))
		d.admit(1, adaIn("b", 1000))
		d.expect("check", adaIn("a", 1), allowed, `"remaining":49`)
		d.at(2 * time.Minute)
		d.admit(1, adaIn("a", 1))
		d.expect("check", adaIn("b", 1), refused)
		d.expect("admin.reset", `{"check":{"user":"ada"}}`, `["calls"]`)
		d.admit(1, adaIn("b", 1000))
	})
}

func TestANewWindowStartsFromWhatWasUsed(t *testing.T) {
	onBothStores(t, "rules: [{name: calls, per: user, limit: 100/minute}]", func(_ *testing.T, d *deployment) {
		const reserved = `{"resource":"r","user":"ada","tenant":"b","cost":30,"id":1}`
		d.admit(1, reserved)
		d.at(time.Second)
		d.expect("admin.limit.set", `{"tenant":"b","rule":"calls","limit":"1000/day"}`, `"kind":"limit"`)
		d.expect("check", adaIn("b", 1), `"remaining":969`)
		d.expect("settle", settle(reserved, `"cost":10`), `"settled":true`)
		d.at(time.Hour)
		d.admit(1, adaIn("a", 100))
		d.expect("check", adaIn("b", 1), `"remaining":988`)
		d.expect("admin.reset", `{"check":{"user":"ada"}}`, `["calls"]`)
		d.expect("check", adaIn("b", 1), `"remaining":999`)
	})
}

// Stored formats 1 and 2 name a counter by the account in lower case. The rule "old" stands in for them: it
// counts an id, which is not folded, and its keys are then given the names that those formats would have.
func TestABlockStoredUnderAnUnfoldedNameStillHolds(t *testing.T) {
	t.Parallel()
	const keys = "limit: 1/hour, algorithm: sliding_log, block: 2h"
	const file = "rules: [{name: login, per: account, " + keys + "}, {name: old, per: user, " + keys + "}]"
	server := testenv.StartRedis(t)
	d, attempt := deploy(t, file, onRedis(server.URL)), `{"resource":"r","account":"Straße"}`
	d.admit(1, `{"resource":"r","user":"ada"}`)
	d.decide("check", `{"resource":"r","user":"ada"}`)

	p, err := policy.Parse([]byte(file))
	testenv.Must(t, err)
	call := policy.Call{Request: &check.Request{Check: subjects.Check{User: "ada", Account: "straße"}}}
	old, _ := p.Rule("old").Counter(call)
	field := server.Client.HGet(t.Context(), "counter:rate_limit:_counters", "counter:rate_limit:"+old).Val()
	testenv.Must(t, server.Client.Set(t.Context(), "counter:rate_limit:"+p.Rule("login").FormerCounter(call), field[:len(field)-6], 2*time.Hour).Err())

	d.at(90 * time.Minute)
	for _, attempt := range []string{attempt, `{"resource":"r","account":"STRASSE"}`} {
		if decision := d.decide("check", attempt); decision.Reason != subjects.Blocked {
			t.Errorf("%s: %+v", attempt, decision)
		}
	}
	d.send("admin.reset", `{"check":{"account":"straße"}}`)
	d.admit(1, attempt)
}
