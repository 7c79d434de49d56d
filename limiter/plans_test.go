package limiter_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

const plans = `
tiers: {pro: {multiplier: 5}, enterprise: {}}
tenants: {last: {cycle_day: 31}}
rules:
  - name: calls
    match: {resource: call}
    per: [tenant]
    algorithm: fixed_window
    limit: {default: 10/month, pro: 100/month, enterprise: unlimited}
    included: {pro: 50}
  - name: export
    match: [{resource: export}, {attrs.format: pdf}]
    unless: [{user: support}, {attrs.sample: "*"}]
    per: [tenant]
    algorithm: fixed_window
    limit: {default: none, pro: 2/day}
  - {name: searches, match: {resource: search}, per: [user], limit: {default: 20/minute, pro: 50/minute}}
  - {name: streams, match: {resource: sse}, per: [user], algorithm: concurrency, limit: {default: 1, pro: unlimited}}
`

func calls(tenant string, cost int) string {
	return fmt.Sprintf(`{"resource":"call","tenant":%q,"cost":%d,"detail":true}`, tenant, cost)
}

func date(month time.Month, day int) time.Time {
	return time.Date(2027, month, day, 0, 0, 0, 0, time.UTC)
}

// expectCalls checks what a tenant has used of the rule "calls", and when that resets.
func (d *deployment) expectCalls(tenant string, used int, reset time.Time) {
	d.t.Helper()
	reply := d.send("usage", fmt.Sprintf(`{"tenant":%q}`, tenant))
	first, _, _ := strings.Cut(reply, "}")
	if !strings.Contains(first, fmt.Sprintf(`"used":%d,`, used)) || !strings.Contains(first, fmt.Sprintf(`"reset":%d`, reset.Unix())) {
		d.t.Fatalf("got %s, want %d used until %v (%d)", reply, used, reset, reset.Unix())
	}
}

func TestAChangeOfPlanKeepsOneCounter(t *testing.T) {
	onBothStores(t, plans, func(_ *testing.T, d *deployment) {
		d.expect("check", calls("acme", 10), allowed, `"limit":10,"remaining":0`, `"used":10`)
		d.expect("check", `{"resource":"call","tenant":"acme","tier":"enterprise"}`, refused, `"limit":10,`)
		d.expect("admin.tier.set", `{"tenant":"acme","tier":"pro"}`, done)
		d.expect("check", calls("acme", 1), allowed, `"limit":100,"remaining":89`)
		d.expect("usage", `{"tenant":"acme"}`, `"used":11,"remaining":89`, `"included":50`)

		d.expect("admin.tier.set", `{"tenant":"acme","tier":"enterprise"}`, done)
		d.expect("check", calls("acme", 989), `{"allowed":true,"rule":"calls","resource":"call","gates"`, `"used":1000,"unlimited":true`)
		d.expect("usage", `{"tenant":"acme"}`, `{"rule":"calls","used":1000,"reset":`)
		d.expect("admin.tier.unset", `{"tenant":"acme"}`, done)
		d.expect("usage", `{"tenant":"acme"}`, `{"rule":"calls","limit":10,"used":1000,"remaining":0,`)

		// A rule that does not count per tenant follows the check's own tier.
		d.expect("check", `{"resource":"search","user":"ada","tenant":"acme","tier":"pro"}`, `"limit":50,"remaining":49`)
		d.expect("check", `{"resource":"search","user":"ada","tenant":"acme"}`, `"limit":20,"remaining":18`)
	})
}

func TestUnlimitedNeverRefusesOrDelays(t *testing.T) {
	var policy strings.Builder
	policy.WriteString("rules:\n")
	for _, algorithm := range []string{"fixed_window", "sliding_window", "sliding_log", "token_bucket", "leaky_bucket"} {
		fmt.Fprintf(&policy, "  - {name: %s, algorithm: %[1]s, per: [user], limit: unlimited/day, block: 1h}\n", algorithm)
	}
	onBothStores(t, policy.String(), func(t *testing.T, d *deployment) {
		reply := d.send("batch", batchOf(100, `{"resource":"r","user":"ada","cost":1000000000000}`)) // That fills any counter.
		if got := strings.Count(reply, `{"allowed":true,"rule":"fixed_window","resource":"r"}`); got != 100 {
			t.Errorf("%d were plainly admitted: %.500s", got, reply)
		}
	})
}

func TestWhatIsNotInThePlanIsRefusedAndChargesNothing(t *testing.T) {
	onBothStores(t, plans, func(_ *testing.T, d *deployment) {
		const pdf = `{"resource":"call","tenant":"acme","attrs":{"format":"pdf"}}`
		d.expect("check", pdf, `{"allowed":false,"reason":"not_in_plan","rule":"export","resource":"call"}`)
		d.expect("check", `{"resource":"export","tenant":"acme"}`, `"not_in_plan"`)
		d.admit(1, `{"resource":"export","tenant":"acme","user":"support"}`)
		d.admit(1, `{"resource":"export","tenant":"acme","attrs":{"sample":"1"}}`)
		d.expect("usage", `{"tenant":"acme"}`, `"limit":10,"used":0`, `{"rule":"export","limit":0,"used":0,"remaining":0,"not_in_plan":true}`)

		d.expect("admin.grant", `{"tenant":"acme","rule":"export","amount":1}`, `"granted":1`)
		d.admit(1, `{"resource":"export","tenant":"acme","attrs":{"format":"pdf"}}`) // It fits twice, and is charged once.
		d.expect("check", pdf, `"reason":"limited"`)
		d.at(24 * time.Hour)
		d.expect("check", pdf, `"not_in_plan"`)
		d.expect("admin.limit.set", `{"tenant":"acme","rule":"export","limit":"Unlimited"}`, `"limit":"unlimited"`)
		d.admit(3, pdf)
	})
}

func TestAGrantCountsOnceAndLastsUntilItsPeriodEnds(t *testing.T) {
	t.Parallel()
	d := deploy(t, plans, onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	d.admit(1, calls("acme", 10))
	d.expect("check", calls("acme", 1), refused)
	const order = `{"tenant":"acme","rule":"Calls","amount":5,"id":7,"by":"shop"}`
	var senders sync.WaitGroup
	for range 10 {
		senders.Go(func() { d.send("admin.grant", order) })
		senders.Go(func() { d.send("admin.grant", `{"tenant":"acme","rule":"calls","amount":100}`) })
	}
	senders.Wait()
	d.eventually("peek", calls("acme", 1), `"limit":1015,"remaining":1005`)
	d.expect("peek", calls("other", 1), `"limit":10,`)
	d.expect("admin.grant", `{"tenant":"acme","rule":"calls","amount":6,"id":7}`, "bad_request", "a grant of 5")

	d.clock.Set(date(time.February, 1))
	d.expect("admin.grant", order, `"granted":0`, `"duplicate":true`)
	d.expect("peek", calls("acme", 1), `"limit":10,"remaining":10`)
	audited := d.totals(events.Admin)
	want := events.Event{Act: "grant", By: "shop", Tenant: "acme", Rule: "calls", Detail: "5 until 2027-02-01T00:00:00Z (id 7)"}
	if audited[want] != 1 {
		t.Errorf("audited %+v", audited)
	}
}

func TestWrongRequestsAboutPlansNameTheCause(t *testing.T) {
	t.Parallel()
	d := deploy(t, plans)
	for _, c := range [][3]string{
		{"admin.grant", `{"tenant":"t","rule":"cals","amount":1}`, `did you mean \"calls\"`},
		{"admin.grant", `{"tenant":"t","rule":"searches","amount":1}`, "takes no grant"},
		{"admin.grant", `{"tenant":"t","rule":"calls","amount":-1}`, "amount: must"},
		{"admin.grant", `{"rule":"calls","amount":1}`, "tenant: is required"},
		{"admin.tier.set", `{"tenant":"t","tier":"pro","cycle_day":0}`, "cycle_day: is a day"},
		{"admin.tier.set", `{"tenant":"t","tier":"pro","cycle_day":32}`, "cycle_day: is a day"},
		{"admin.limit.set", `{"tenant":"t","rule":"webhooks","limit":"unlimited"}`, "needs a rate"},
		{"usage", `{}`, "whose usage"},
		{"usage", `{"tennant":"t"}`, "tennant"},
		{"usage", `{"user":"ada","tier":"gold"}`, "no tier is named"},
	} {
		d.expect(c[0], c[1], `"bad_request"`, c[2])
	}
}

func TestACycleDayOf31IsTheLastDay(t *testing.T) {
	onBothStores(t, plans, func(_ *testing.T, d *deployment) {
		for _, end := range []time.Time{date(time.January, 31), date(time.February, 28), date(time.March, 31)} {
			d.expectCalls("last", 0, end)
			d.admit(1, calls("last", 10))
			d.clock.Set(end.Add(-time.Millisecond))
			d.expect("check", calls("last", 1), refused, `"retry_after_ms":1,`)
			d.clock.Set(end)
		}
	})
}

func TestANewCycleDayKeepsWhatTheRunningPeriodUsed(t *testing.T) {
	onBothStores(t, plans, func(_ *testing.T, d *deployment) {
		d.admit(1, calls("acme", 7))
		d.expect("admin.grant", `{"tenant":"acme","rule":"calls","amount":5}`, `"granted":5`)
		d.clock.Set(date(time.January, 20))
		d.expect("admin.tier.set", `{"tenant":"acme","tier":"pro","cycle_day":17}`, `"cycle_day":17`)
		d.expect("admin.tier.set", `{"tenant":"acme","tier":"default"}`, `"cycle_day":17`)
		d.expect("admin.tier.list", ``, `"cycle_day":17`)
		d.clock.Set(date(time.February, 16))
		d.expectCalls("acme", 7, date(time.February, 17))
		d.expect("check", calls("acme", 1), `"limit":15,"remaining":7`)

		// Going back to the first of the month must not bring the period before back.
		d.clock.Set(date(time.February, 17))
		d.expectCalls("acme", 0, date(time.March, 17))
		d.expect("admin.tier.unset", `{"tenant":"acme"}`, `"cycle_day":17`)
		d.expectCalls("acme", 0, date(time.March, 1))
		d.expect("peek", calls("acme", 1), `"limit":10,`)
	})
}

func TestAMonthlyCounterOutlivesALaterCycleDayInRedis(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	d := deploy(t, plans, onRedis(server.URL))
	d.admit(1, calls("acme", 1))
	lifetimes := slices.Collect(maps.Values(server.Lifetimes("calls:*")))
	// A change on the last day of January can put the end off until the last of February.
	if len(lifetimes) != 1 || lifetimes[0] < date(time.February, 28).Sub(testenv.Epoch) {
		t.Errorf("it lasts only %v", lifetimes)
	}
}

func TestACycleDayInThePolicyAppliesOnAReloadAndOnARestart(t *testing.T) {
	t.Parallel()
	updates := make(chan []byte)
	d := deploy(t, plans, onRedis(testenv.StartRedis(t).URL), func(d *deployment) { d.config.PolicyUpdates = updates })
	withDay := func(day int) []byte {
		return []byte(strings.Replace(plans, "last: {cycle_day: 31}", fmt.Sprintf("acme: {cycle_day: %d}", day), 1))
	}
	d.admit(1, calls("acme", 7))
	d.clock.Set(date(time.January, 20))
	updates <- withDay(17)
	d.eventually("usage", `{"tenant":"acme"}`, fmt.Sprint(date(time.February, 17).Unix()))
	d.expectCalls("acme", 7, date(time.February, 17))

	d.stop()
	d.config.Policy = withDay(10)
	d.addReplica()
	d.expectCalls("acme", 7, date(time.February, 10))
	d.expectCalls("last", 0, date(time.February, 1))
}

func TestUsageListsTheCountersThatAnIdentityNames(t *testing.T) {
	const policy = `
tiers: {system: {}}
rules:
  - {name: all, per: [], limit: 1000/minute}
  - {name: tokens, per: [tenant], unit: tokens, algorithm: fixed_window, limit: 100/day}
  - {name: streams, per: [user], algorithm: concurrency, limit: 3}
  - {name: system, match: {tier: system}, per: [user], algorithm: fixed_window, limit: 50/hour}
  - {name: address, per: [ip], limit: 50/hour}
`
	onBothStores(t, policy, func(_ *testing.T, d *deployment) {
		const reserved = `{"resource":"r","tenant":"acme","id":"a","units":{"tokens":10}}`
		d.admit(1, reserved)
		d.expect("settle", settle(reserved, `"units":{"tokens":130}`), `"settled":true`)
		d.expect("lease.acquire", `{"resource":"sse","user":"ada","id":"s"}`, allowed)
		for range 2 {
			d.expect("usage", `{"tenant":"acme","user":"ada"}`, fmt.Sprintf(`{"usage":[`+
				`{"rule":"tokens","unit":"tokens","limit":100,"used":130,"remaining":0,"reset":%d},`+
				`{"rule":"streams","limit":3,"used":1,"remaining":2}]}`, date(time.January, 5).Unix()))
		}
		d.admit(1, `{"resource":"r","user":"ada","tier":"system"}`)
		d.expect("usage", `{"user":"ada"}`, `{"rule":"system","limit":50,"used":1,`)
		d.expect("usage", `{"node":"n"}`, `{"usage":[]}`)
	})
}

func TestPlansWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	d := deploy(t, "on_store_failure: closed"+plans, onRedis("redis://"+testenv.FreeAddress(t)))
	d.expect("usage", `{"tenant":"acme"}`, `"unavailable"`)
	d.expect("check", `{"resource":"export","tenant":"acme"}`, `"not_in_plan"`)
	d.expect("check", calls("acme", 1), `"store_unavailable"`)
	d.expect("admin.tier.set", `{"tenant":"acme","tier":"enterprise"}`, done)
	d.expect("check", calls("acme", 1), allowed, degraded)
}
