package limiter_test

import (
	"fmt"
	"testing"
	"time"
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
