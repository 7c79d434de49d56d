package limiter_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

func TestEventsSayWhoWithoutSecrets(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
bypass: [{name: health, match: {resource: health}, audit: false}, {name: vip, match: {user: vip}}]
rules:
  - {name: tenant-total, per: tenant, limit: 100/minute}
  - {name: one, match: {resource: r}, per: ip, limit: 1/minute}
  - {name: trial, match: {resource: new}, per: [], limit: 0, shadow: true}`)
	d.expect("admin.block.set", `{"token":"stolen","for":"1h","by":"ops"}`, `"kind"`)
	d.send("peek", `{"resource":"r","ip":"192.0.2.7","cost":5,"scopes":["mcp.ai_agent"]}`)
	for range 3 {
		for _, fields := range []string{
			`"resource":"r","ip":"192.0.2.7:80","service":"s"`,
			`"resource":"r","ip":"192.0.2.8","token":"secret","account":"ada@example.org"`,
			`"resource":"new","user":"ada","tenant":"t","cost":2,"scopes":["mcp.ai_agent"],"intent":"tidy"`,
			`"resource":"r","token":"stolen"`, `"resource":"health"`, `"resource":"r","user":"vip"`,
		} {
			d.send("check", "{"+fields+"}")
		}
	}
	testenv.AwaitMetric(t, d.metrics[0], 3, "weir_shadow_hits_total", "trial")
	secret, stolen := "token:"+check.Fingerprint("secret"), "token:"+check.Fingerprint("stolen")
	for kind, want := range map[events.Type]map[events.Event]int64{
		events.Hit: {
			{Resource: "r", Service: "s", IP: "192.0.2.7", Rule: "one", Reason: "limited", Limit: 1}:                                 2,
			{Resource: "r", Principal: secret, Rule: "one", Reason: "limited", Limit: 1}:                                             2,
			{Resource: "new", Tenant: "t", User: "ada", Principal: "user:ada", Rule: "trial", Reason: "over_capacity", Shadow: true}: 3,
		},
		events.Agent:  {{Resource: "new", Tenant: "t", User: "ada", Principal: "user:ada", Intent: "tidy", Status: "allowed"}: 3},
		events.Block:  {{Resource: "r", Principal: stolen, Reason: "blocked"}: 3},
		events.Bypass: {{Resource: "r", User: "vip", Principal: "user:vip", Bypass: "vip"}: 3},
		events.Admin:  {{Act: "block.set", By: "ops", Principal: stolen, Detail: "a token until 2027-01-04T01:00:00Z"}: 1},
	} {
		if diff := cmp.Diff(want, d.totals(kind)); diff != "" {
			t.Error(kind, diff)
		}
	}
	var admitted, level int64
	for _, event := range d.events(events.Budget) {
		admitted, level = admitted+event.Count, event.Used
	}
	if admitted != 6 || level != 6 {
		t.Errorf("the budget events add up to %d and end at %d", admitted, level)
	}
}

func TestABudgetShowsWhatWasSettled(t *testing.T) {
	const policy = `
rules: [{name: tokens, per: tenant, unit: tokens, limit: 1200/day}]
alerts: {tenant_budget: {rule: tokens}}`
	onBothStores(t, policy, func(t *testing.T, d *deployment) {
		if d.config.Redis.URL != "" {
			d.addReplica() // A settlement may then reach another replica than its check did.
		}
		for tenant, amounts := range map[string][2]int{"more": {10, 1190}, "less": {1000, 10}} {
			reservation := fmt.Sprintf(`{"resource":"r","id":"1","tenant":%q,"units":{"tokens":%d}}`, tenant, amounts[0])
			d.clock.Advance(time.Second)
			d.admit(1, reservation)
			d.clock.Advance(time.Second)
			for range 2 { // The repeat must change nothing.
				d.expect("settle", settle(reservation, fmt.Sprintf(`"units":{"tokens":%d}`, amounts[1])), `"settled":true`)
			}
		}
		d.stop()
		net, latest := map[string]int64{}, map[string]events.Event{}
		for _, event := range d.timedEvents(events.Budget) {
			net[event.Tenant] += event.Count - event.Refunded
			if event.Time.After(latest[event.Tenant].Time) {
				latest[event.Tenant] = event
			}
		}
		if net["more"] != 1190 || net["less"] != 10 || latest["more"].Used != 1190 || latest["less"].Used != 10 {
			t.Errorf("the events add up to %v, and end with %+v", net, latest)
		}
	})
}

func TestAFloodIsCountedInFullButLoggedInPart(t *testing.T) {
	t.Parallel()
	core, logs := observer.New(zap.InfoLevel)
	d := deploy(t, "rules: [{name: a, per: user, limit: 1/minute}]", func(d *deployment) { d.config.Logger = zap.New(core) })
	d.admit(1, ada)
	for range 10 {
		d.send("batch", batchOf(1000, ada))
	}
	var hits int64
	for _, count := range d.totals(events.Hit) {
		hits += count
	}
	lines := logs.FilterMessage("rate limit hit").All()
	if stored := len(d.events(events.Hit)); hits != 10_000 || stored > 100 || len(lines) == 0 || len(lines) > 1000 {
		t.Fatalf("%d hits in %d events and %d log lines", hits, stored, len(lines))
	}
	if fields := lines[0].ContextMap(); fields["subject"] != "user:ada" || fields["count"] != int64(2) || fields["limit"] != int64(1) {
		t.Errorf("logged %v", fields)
	}
}

func TestLabelsStayBoundedWhateverCallersSend(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, match: {service: courier}, per: user, limit: 99/minute}]")
	for i := range 500 {
		d.admit(1, fmt.Sprintf(`{"resource":"r","service":"junk\"\n%d"}`, i))
	}
	d.admit(1, `{"resource":"r","service":"Courier","user":"ada"}`)
	d.admit(1, `{"resource":"r","service":"courier"}`)
	d.send("check", `{}`)
	d.expectMetrics(
		`weir_decisions_total{result="allowed",rule="none",service="other"} 450`,
		`weir_decisions_total{result="allowed",rule="a",service="courier"} 1`,
		`weir_rule_skips_total{field="user",rule="a"} 1`,
		`weir_request_errors_total{code="bad_request"} 1`,
	)
	if series := strings.Count(d.scrape(), "\nweir_decisions_total{"); series != 53 {
		t.Errorf("%d series", series)
	}
	testenv.AwaitMetric(t, d.metrics[0], 503, "weir_request_duration_seconds")
}
