package consumers_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

func TestTokenHitsOverTwoReplicas(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	redis := limiter.Redis{URL: testenv.StartRedis(t).URL, Timeout: testenv.Patience}
	d.startLimiter(redis)
	d.startLimiter(redis)
	alertsRole := d.startAlerts(alerts.Config{})
	key := subjects.Check{Resource: "mcp.tool.create_comment", APIKey: "key-1", Tenant: "slovan"}
	who := "api_key:" + check.Fingerprint("key-1")

	d.send(10, key, 0)
	for range 100 {
		d.send(1, key, 1)
	}
	alertsRole.awaitMetric(fmt.Sprintf(`weir_principal_hits{principal=%q} 100`, who))
	d.expectOnly()

	d.send(1, key, 1)
	alert := d.await("firing token_hits " + who)
	expectEqual(t, alert.Severity, "medium")
	expectEqual(t, alert.Summary, who+" of tenant slovan had 101 hits in 1h, most recently on rule comment-create. "+
		"To shut it out: weir block add --fingerprint "+check.Fingerprint("key-1")+" --for 1h")
	alertsRole.awaitMetric(`weir_alerts_firing{alert="token_hits"} 1`)

	d.clock.Advance(59 * time.Minute)
	d.expectOnly("firing token_hits " + who)
	d.clock.Advance(6 * time.Minute)
	d.await("resolved token_hits " + who)
	d.expectOnly("firing token_hits "+who, "resolved token_hits "+who)
	expectEqual(t, alertsRole.logs.FilterMessage("alert firing").Len(), 1)
	expectEqual(t, alertsRole.logs.FilterMessage("alert resolved").Len(), 1)
}

// browse is a check of which the platform preset admits 30 a minute.
func browse(ip string) subjects.Check { return subjects.Check{Resource: "page", IP: ip} }

func TestAnonymousIPHits(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiterAndAlerts()
	d.send(1030, browse("2001:db8:0:7::1"), 1000)
	signedIn := comment("ada")
	signedIn.IP = "2001:db8:0:7::1"
	d.send(11, signedIn, 1)
	d.awaitAllHitsCounted()
	d.expectOnly()

	d.send(1, browse("2001:db8:0:7::2"), 1)
	alert := d.await("firing anonymous_ip_hits 2001:db8:0:7::/64")
	expectEqual(t, alert.Severity, "high")
	expectIn(t, alert.Summary, "1001 anonymous hits in 1h", "rule ip-anonymous", "weir block add --ip 2001:db8:0:7::/64 --anonymous")

	d.clock.Advance(65 * time.Minute)
	d.await("resolved anonymous_ip_hits 2001:db8:0:7::/64")
}

func TestSubnetSurgeFiresAndBlocks(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {subnet_surge: {block: 1h}, anonymous_ip_hits: {disabled: true}}")
	d.startLimiterAndAlerts()
	for host := range 5 {
		d.send(1030, browse(fmt.Sprint("192.0.2.", host)), 1000)
	}
	for host := range 4 { // More hits, but from too few addresses.
		d.send(1330, browse(fmt.Sprintf("2001:db8:1:%d::1", host)), 1300)
	}
	d.awaitAllHitsCounted()
	d.expectOnly()

	d.send(1, browse("192.0.2.0"), 1)
	alert := d.await("firing subnet_surge 192.0.2.0/24")
	expectEqual(t, alert.Severity, "high")
	expectEqual(t, alert.BlockedUntil, testenv.Epoch.Add(time.Hour))
	expectIn(t, alert.Summary, "5001 anonymous hits in 10m", "weir block remove --ip 192.0.2.0/24 --anonymous")
	expectEqual(t, ask[subjects.Decision](d, subjects.CheckSubject, browse("192.0.2.200")).Reason, subjects.Blocked)
	d.send(1, subjects.Check{Resource: "page", IP: "192.0.2.200", User: "ada"}, 0)
	d.send(1, browse("192.0.3.200"), 0)

	d.send(31, browse("2001:db8:1:4::1"), 1)
	d.await("firing subnet_surge 2001:db8:1::/48")

	d.clock.Advance(11 * time.Minute)
	d.await("resolved subnet_surge 192.0.2.0/24")
	d.send(1, browse("192.0.2.200"), 1)
	d.clock.Advance(49 * time.Minute)
	d.send(1, browse("192.0.2.200"), 0)
}

func TestASurgeLeavesAnOperatorsBlockAsItIs(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {subnet_surge: {above: 0, addresses: 1, block: 1h}}")
	d.startLimiter(inMemory)
	d.send(31, browse("192.0.2.7"), 1)
	ask[overrides.Change](d, admin.SetBlock.Subject, overrides.Setting{IP: "192.0.2.0/24", Anonymous: true, By: "eva"})
	requests, err := d.nc.SubscribeSync(admin.SetBlock.Subject)
	testenv.Must(t, err)
	testenv.Must(t, d.nc.Flush())

	d.startAlerts(alerts.Config{})
	expectIn(t, d.await("firing subnet_surge 192.0.2.0/24").Summary, "An operator has blocked it already")
	d.expectOnly("firing subnet_surge 192.0.2.0/24")
	asked, _, _ := requests.Pending()
	expectEqual(t, asked, 1)
	d.clock.Advance(2 * time.Hour)
	expectEqual(t, ask[subjects.Decision](d, subjects.CheckSubject, browse("192.0.2.200")).Reason, subjects.Blocked)
}

func TestTenantBudget(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: tenant-total, per: [tenant], limit: 1000/10m, algorithm: fixed_window}]")
	alertsRole := d.startLimiterAndAlerts()
	spend := func(tenant string, cost int64, wantAverage float64) {
		t.Helper()
		d.send(1, subjects.Check{Resource: "r", Tenant: tenant, Cost: cost}, 0)
		d.awaitStatus(fmt.Sprint("an average of ", wantAverage), func(status admin.AlertStatus) bool {
			return slices.ContainsFunc(status.Budgets, func(b admin.Budget) bool {
				return b.Tenant == tenant && b.Average > wantAverage-1e-6 && b.Average < wantAverage+1e-6
			})
		})
	}
	for window := range 3 {
		spend("slovan", 800, 0.8*float64(window+1)/3)
		d.clock.Advance(10 * time.Minute)
	}
	spend("slovan", 800, 0.8)
	alertsRole.awaitMetric(`weir_tenant_budget_used_ratio{rule="tenant-total",tenant="slovan"} 0.8`)
	d.expectOnly()

	spend("slovan", 1, 2401.0/3000)
	alert := d.await("firing tenant_budget slovan")
	expectEqual(t, alert.Severity, "medium")
	expectIn(t, alert.Summary, "80% of rule tenant-total (1000/10m) over 30m", "weir limit set --for 2h slovan tenant-total 2000/10m")

	d.clock.Advance(10 * time.Minute)
	d.await("resolved tenant_budget slovan")
}

func TestABudgetOfMoneyAlertsInDollars(t *testing.T) {
	d := deploy(t, `
rules: [{name: spend, per: [tenant], unit: microusd, limit: $2.50/day, algorithm: fixed_window}]
alerts: {tenant_budget: {rule: spend, for: 1m}}`)
	d.startLimiterAndAlerts()
	d.send(1, subjects.Check{Resource: "r", Tenant: "slovan", Units: map[string]int64{subjects.MicroUSD: 2_250_000}}, 0)
	d.awaitStatus("a budget of money", func(status admin.AlertStatus) bool {
		return len(status.Budgets) == 1 && status.Budgets[0].Unit == subjects.MicroUSD
	})
	d.clock.Advance(time.Minute)
	expectIn(t, d.await("firing tenant_budget slovan").Summary, "90% of rule spend ($2.50/1d)", "slovan spend '$5/1d'")
}

func TestStoreDownWithNoTraffic(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.useRealTime()
	redis := testenv.StartRedis(t)
	d.startLimiter(limiter.Redis{URL: redis.URL, Timeout: testenv.Patience})
	d.startLimiter(limiter.Redis{URL: redis.URL, Timeout: testenv.Patience})
	d.startAlerts(alerts.Config{})
	d.send(1, comment("ada"), 0)

	killed := time.Now()
	redis.Kill()
	alert := d.await("firing store_down redis")
	expectEqual(t, alert.Severity, "critical")
	expectIn(t, alert.Summary, "Redis has been failing for", "weir status")
	if quiet := alert.Since.Sub(killed); quiet < 5*time.Second-10*time.Millisecond { // Events' times are rounded.
		t.Errorf("it fired after %v, before its 5 s were over", quiet)
	}
	expectEqual(t, ask[subjects.Decision](d, subjects.CheckSubject, comment("ada")).Degraded, true)

	redis.Start()
	d.await("resolved store_down redis")
	d.expectOnly("firing store_down redis", "resolved store_down redis")
}

func TestDeadLettersAndAnOldBacklog(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
outbound: {allow_networks: [127.0.0.0/8], queues: {webhooks: {rate: 100/second, final: [400]}, slow: {rate: 1/hour, per: [tenant]}}}
alerts: {dead_letters: {above: 2}, webhook_backlog: {for: 1s}}`)
	d.useRealTime()
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/refuse" {
			w.WriteHeader(http.StatusBadRequest)
		}
	}))
	t.Cleanup(receiver.Close)
	d.startLimiterAndAlerts()
	nc := d.connect()
	stopOutbound := testenv.Run(t, func(ctx context.Context, ready func()) error {
		return outbound.Run(ctx, outbound.Config{Env: role.Env{NATS: nc, Policy: d.policy, Ready: ready}})
	})
	queue := func(times int, queue, tenant, path string) {
		for range times {
			ask[subjects.Queued](d, subjects.WebhookSendSubject, map[string]string{"queue": queue, "tenant": tenant, "url": receiver.URL + path, "body": "x"})
		}
	}
	queue(4, "slow", "slovan", "/")
	queue(5, "webhooks", "trnava", "/")
	queue(2, "webhooks", "trnava", "/refuse")

	expectIn(t, d.await("firing webhook_backlog slow/slovan").Summary, "Queue slow holds", "for tenant slovan", "weir webhook queues")
	d.expectOnly("firing webhook_backlog slow/slovan")

	queue(1, "webhooks", "trnava", "/refuse")
	expectIn(t, d.await("firing dead_letters trnava").Summary, "3 webhooks given up on in 1h", "weir webhook dead --tenant trnava")

	ask[admin.Purged](d, admin.PurgeWebhooks.Subject, admin.PurgeRequest{All: true, Backlog: true})
	stopOutbound() // So that no report is still on its way when the clock jumps.
	d.awaitAllHitsCounted()
	d.clock.Advance(65 * time.Minute)
	d.await("resolved webhook_backlog slow/slovan")
	d.await("resolved dead_letters trnava")
}

func TestShadowHitsAndOperatorsBlocksFeedNoAlert(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: trial, match: {resource: trial}, per: [user], limit: 1/hour, shadow: true}]")
	d.startLimiterAndAlerts()
	ask[overrides.Change](d, admin.SetBlock.Subject, overrides.Setting{User: "bob"})
	d.send(200, subjects.Check{Resource: "trial", User: "ada"}, 0)
	d.send(200, comment("bob"), 200)
	d.awaitAllHitsCounted()
	d.expectOnly()
}
