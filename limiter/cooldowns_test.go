package limiter_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/cooldown"
)

const cooldownPolicy = `
rules:
  - {name: search, match: {resource: search}, per: [principal], limit: 2/minute, algorithm: fixed_window,
     cooldown: {after: 10, for: [5m, 1h], forget: 2h}}
  - {name: daily, match: {resource: export}, per: [principal], limit: 1/day, algorithm: fixed_window, cooldown: {after: 10, for: 5m}}
  - {name: trial, match: {resource: trial}, per: [principal], limit: 2/minute, algorithm: fixed_window, shadow: true,
     cooldown: {after: 10, for: 5m}}
`

const (
	botSearch = `{"resource":"search","user":"bot","tenant":"acme"}`
	limited   = `"reason":"limited"`
	blocked   = `"reason":"blocked"`
)

// ignoreWait is refused once, and a second later sends so many more checks.
func (d *deployment) ignoreWait(check string, limit, early int) {
	d.t.Helper()
	for range limit + 1 {
		d.send("check", check)
	}
	d.clock.Advance(time.Second)
	for range early {
		d.send("check", check)
	}
}

func (d *deployment) cooldowns() []admin.Cooldown {
	var page admin.Cooldowns
	testenv.Must(d.t, json.Unmarshal([]byte(d.send("admin.cooldown.list", "")), &page))
	return page.Cooldowns
}

func TestCooldownsGrowAndAreForgotten(t *testing.T) {
	onBothStores(t, cooldownPolicy, func(t *testing.T, d *deployment) {
		// All but the first few of these are refused from memory.
		d.ignoreWait(botSearch, 2, 9)
		d.expect("peek", botSearch, limited)
		d.expect("check", botSearch, limited)
		for range 30 {
			d.expect("check", botSearch, blocked, `"rule":"search"`, `"retry_after_ms":300000`)
		}
		d.expect("admin.explain", `{"check":`+botSearch+`}`, "in a cooldown until "+d.clock.Now().Add(5*time.Minute).Format(time.RFC3339))
		d.admit(1, `{"resource":"search","user":"ada","tenant":"acme"}`)

		d.at(5*time.Minute + 999*time.Millisecond)
		for range 30 {
			d.expect("check", botSearch, blocked, `"retry_after_ms":1}`)
		}
		d.at(5*time.Minute + time.Second)
		d.expect("check", botSearch, allowed, `"remaining":1`)

		for _, next := range []struct{ at, lasts time.Duration }{
			{6 * time.Minute, time.Hour}, {3 * time.Hour, time.Hour}, {6*time.Hour + time.Minute, 5 * time.Minute},
		} {
			d.at(next.at)
			d.ignoreWait(botSearch, 2, 10)
			d.expect("check", botSearch, blocked, fmt.Sprintf(`"retry_after_ms":%d}`, next.lasts.Milliseconds()))
		}
		d.stop()
		var steps []string
		for _, event := range d.events(events.Cooldown) {
			steps = append(steps, fmt.Sprintf("%s %s %s %.14s", event.Rule, event.Tenant, event.Principal, event.Detail))
		}
		want := "search acme user:bot step 1, for 5m|search acme user:bot step 2, for 1h|search acme user:bot step 3, for 1h|search acme user:bot step 1, for 5m"
		if got := strings.Join(steps, "|"); got != want {
			t.Errorf("got %s", got)
		}
	})
}

func TestTheWaitInACooldownIsTheLongerOfTwo(t *testing.T) {
	onBothStores(t, cooldownPolicy, func(_ *testing.T, d *deployment) {
		const export = `{"resource":"export","user":"bot"}`
		d.admit(1, `{"resource":"export","user":"bot","id":"first"}`)
		d.ignoreWait(export, 0, 10)
		d.expect("check", export, blocked, `"retry_after_ms":86399000`)
		d.expect("check", `{"resource":"export","user":"bot","id":"first"}`, allowed, `"duplicate":true`)
	})
}

func TestAFloodSpreadOverReplicasEarnsOneCooldown(t *testing.T) {
	t.Parallel()
	d := deploy(t, cooldownPolicy, onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	d.addReplica()
	// No replica is likely to see ten of these.
	d.ignoreWait(botSearch, 2, 10)
	d.eventually("peek", botSearch, `"retry_after_ms":300000`)
	d.stop()
	if began := d.events(events.Cooldown); len(began) != 1 {
		t.Errorf("got %+v", began)
	}

	// The cooldown outlives every replica. So does its lifting.
	d.stops = nil
	d.addReplica()
	d.expect("check", botSearch, blocked)
	d.addReplica()
	d.expect("admin.reset", `{"check":{"user":"bot"}}`, "search")
	d.eventually("peek", botSearch, allowed)
	d.stop()
	d.addReplica()
	d.ignoreWait(botSearch, 2, 10)
	d.expect("check", botSearch, `"retry_after_ms":300000`)
}

func TestOnCallSeesAndLiftsTheCooldownOfAToken(t *testing.T) {
	t.Parallel()
	d := deploy(t, cooldownPolicy)
	const check = `{"resource":"search","token":"a secret"}`
	d.ignoreWait(check, 2, 10)
	listed := d.cooldowns()
	if len(listed) != 1 || !strings.HasPrefix(listed[0].Principal, "token:") || strings.Contains(fmt.Sprint(listed), "secret") {
		t.Fatalf("got %+v", listed)
	}
	d.expect("admin.status", "", `"cooldowns":1`)
	d.expectMetrics("weir_cooldowns_in_force 1", "weir_cooldown_overflows_total 0")
	testenv.AwaitMetric(t, d.metrics[0], 1, "weir_cooldowns_total", "search")
	lift := fmt.Sprintf(`{"counter":%q,"by":"ada","reason":"mended"}`, listed[0].Counter)
	d.expect("admin.cooldown.lift", lift, `"rule":"search"`)
	d.expect("admin.cooldown.lift", lift, "unknown_id")
	d.expect("check", check, limited)
	d.stop()
	if acts := d.events(events.Admin); len(acts) != 1 || acts[0].Act != "cooldown.lift" || acts[0].Reason != "mended" || len(d.events(events.Cooldown)) != 1 {
		t.Errorf("got %+v", acts)
	}
}

func TestALiftIsStoredBeforeItIsConfirmed(t *testing.T) {
	t.Parallel()
	d := deploy(t, cooldownPolicy)
	js, _ := jetstream.New(d.nc)
	stream, err := js.Stream(t.Context(), streams.Cooldowns.Name)
	testenv.Must(t, err)
	d.ignoreWait(botSearch, 2, 10)
	d.expect("admin.cooldown.lift", fmt.Sprintf(`{"counter":%q}`, d.cooldowns()[0].Counter), `"rule":"search"`)

	stored, err := stream.GetLastMsgForSubject(t.Context(), cooldown.Stream(1).Subjects[0])
	testenv.Must(t, err)
	var record cooldown.Record
	if err := json.Unmarshal(stored.Data, &record); err != nil || !record.Lifted {
		t.Errorf("the stream holds %s", stored.Data)
	}
}

func TestAShadowRuleOnlyReportsItsCooldown(t *testing.T) {
	t.Parallel()
	d := deploy(t, cooldownPolicy)
	const check = `{"resource":"trial","user":"bot"}`
	d.ignoreWait(check, 2, 10)
	d.at(2 * time.Minute)
	d.expect("check", check, allowed, `"shadow":["trial"]`)
	d.stop()
	if began := d.events(events.Cooldown); len(began) != 1 || !began[0].Shadow {
		t.Errorf("got %+v", began)
	}

	d.config.Policy = []byte(strings.Replace(cooldownPolicy, "shadow: true", "shadow: false", 1))
	d.addReplica()
	d.admit(1, check)
}

func TestACooldownHoldsWhileRedisIsDown(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	d := deploy(t, cooldownPolicy, onRedis(redis.URL))
	d.ignoreWait(botSearch, 2, 10)
	redis.Kill()
	d.expect("peek", botSearch, blocked, degraded, `"retry_after_ms":300000`)
	d.expect("check", `{"resource":"search","user":"ada"}`, allowed, degraded)
}

func TestAPolicyWithoutCooldownsMakesNoStream(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	js, _ := jetstream.New(d.nc)
	if _, err := js.Stream(t.Context(), streams.Cooldowns.Name); err == nil {
		t.Error("the stream exists")
	}
}
