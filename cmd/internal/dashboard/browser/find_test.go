package browser_test

import (
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const plansPolicy = `
tiers: {pro: {multiplier: 1}}
rules:
  - {name: posts, match: [{resource: post}, {resource: reply}], per: [principal], limit: 3/day, algorithm: sliding_log}
  - {name: calls, per: [tenant], algorithm: fixed_window, limit: {default: 10/month, pro: 500/month}, included: {pro: 2}, meter: true}
  - {name: export, match: {resource: export}, per: [tenant], limit: {default: 1/day, pro: none}}
  - {name: logins, match: {resource: login}, per: [ip], limit: 1/day, algorithm: sliding_log, cooldown: {after: 2, for: [1h]}}
adaptive:
  - {name: api, service: api, rules: [export], latency: 100ms}
outbound:
  allow_networks: [127.0.0.1]
  queues: {slow: {rate: 1/hour}}
`

func TestATenantsPageAndTheCallersThatItLeadsTo(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(plansPolicy)
	dashboardtest.Call[overrides.Change](d, admin.SetTier.Subject, overrides.Setting{Tenant: oddTenant, Tier: "pro", By: "<u>ada</u>", Reason: "<i>paid</i>"})
	d.Check(8, subjects.Check{Resource: "post", Tenant: oddTenant, User: oddUser})
	d.Check(5, subjects.Check{Resource: "reply", Tenant: oddTenant, APIKey: "key-1"})
	d.Send(1, subjects.Webhook{Tenant: oddTenant, ID: "<i>7</i>", URL: d.Receiver(http.StatusGone, oddResponse+longName)})
	d.Send(3, subjects.Webhook{Tenant: oddTenant, Queue: "slow", URL: d.Receiver(http.StatusOK, "")})
	awaitHistory(d, 6)

	p := openPage(t, url)
	p.shows("#policy", "resource: post; or resource: reply", "default 10/month, pro 500/month, per tenant", "pro none", "includes pro 2")
	p.search("Tenant " + strconv.Quote(oddTenant) + " had 1 webhook given up on in 1h, most recently in queue webhooks.")
	p.shows("#found .head", "Tenant "+oddTenant, "7 refusals in the last 1h, most often by posts")
	p.shows(`[data-key="usage"]`, "calls", "2 included, 4 over", "6 of 500", "export per tenant not in the plan")
	p.shows(`[data-key="plan"]`, "Tier pro", "by <u>ada</u>", "<i>paid</i>")
	p.shows(`[data-key="history"]`, "calls", "6 in 30 days")
	p.shows(`[data-key="backlog"]`, "slow · 1/hour 2")
	p.shows(`[data-key="dead"]`, "<i>7</i>", "410", oddResponse, "weir webhook replay --tenant '"+oddTenant+"'")
	p.shows("#found .head", "Webhooks were given up")
	p.hides("#found", "Part of Weir")
	p.tap(`[data-key="history"] .canvas`, 0.5)
	p.shows(`[data-key="history"] figcaption`, "0 on 2")
	p.isSound()

	p.follow("#found", "<i>7</i>")
	p.shows("#found", "Webhook <i>7</i>", "dead", "Rejected for good", "410", oddResponse)
	p.isSound()

	p.find("user:" + oddUser)
	p.shows("#found .head", `User </td><script>\u202e`, "Refused Its latest call would be refused now", "5 refusals")
	p.shows(`[data-key="calls"]`, "post", "tenant "+oddTenant, "A limit is spent: posts", "tier pro", "passes again in", "refuses 0 of 3")
	p.shows(`[data-key="usage"]`, "3 of 3", "calls per tenant", "6 of 500")
	p.isSound()
	p.follow(`[data-key="calls"]`, "Explain")
	p.shows("#explain .body", "Refused", "A limit is spent: posts", "tier pro")

	key := "api_key:" + check.Fingerprint("key-1")
	p.follow("#principals", key)
	p.shows("#found", "Fingerprint "+check.Fingerprint("key-1"), "2 refusals", "most often by posts", "reply", "refuses 0 of 3")
	p.isSound()

	p.search("nobody" + longName)
	p.shows("#found", "Nothing found for nobody")
	p.isSound()
}

func TestExplainIsNotMisleading(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(testPolicy)
	d.Check(8, subjects.Check{Resource: "post", User: "import-script"})
	p := openPage(t, url)
	p.shows("#principals", "user:import-script")

	for field, label := range map[string]string{"user": "user:import-script", "token": check.Fingerprint("t")} {
		p.explain("resource", "post", field, label)
		p.shows("#explain .body", "This looks like a name from an alert", label)
		p.hides("#explain .body", "Allowed")
	}
	p.isSound()

	block := overrides.Setting{User: oddUser, By: "<u>ada</u>", Reason: longName}
	dashboardtest.Call[overrides.Change](d, admin.SetBlock.Subject, overrides.Request{Setting: block, For: "2h29m"})
	p.explain("resource", "post", "user", oddUser)
	p.shows("#explain .body", "Refused", "passes again in 2 h 29 min", `User </td><script>\u202e is blocked`, "by <u>ada</u>", longName, "Answered at")
	p.isSound()
	evaluate[bool](p, `{ const now = Date.now; Date.now = () => now() + 11_000 }; true`)
	p.shows("#explain .body", "Things may have changed since")
	p.shows("#explain .old", "Refused")

	evaluate[bool](p, `import("./assets/format.js").then(({wait, percent}) => {
		window.waits = [...[1, 1001, 100_001, 3_599_001, 3_600_001, 172_800_001].map(wait), percent(1198 / 1200)]
	}), true`)
	var waits []string
	testenv.Eventually(t, "the module", func() bool {
		waits = evaluate[[]string](p, `(window.waits ?? []).map(text => text.replaceAll("\u00a0", " "))`)
		return len(waits) > 0
	})
	if want := []string{"1 ms", "2 s", "1 min 41 s", "1 h", "1 h 1 min", "2 days 1 h", ">99%"}; !slices.Equal(waits, want) {
		t.Errorf("waits are written as %q, want %q", waits, want)
	}

	p.follow("#principals", "user:import-script")
	p.shows("#found .head", "User import-script", "would be refused")
	p.follow("#found", "← The whole deployment")
	p.search("user:import-script had 5 hits in 1h, most recently on rule posts.")
	p.shows("#found .head", "User import-script", "would be refused")
	p.hides("#found", "User import-script had")
}

func TestCooldownsLoweredLimitsAndTheGatewayHaveTheirPlace(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	// The proxy's app is a port of this machine on which nothing listens.
	proxy := testenv.FreeAddress(t)
	url, _ := d.Serve(plansPolicy, "--proxy", proxy, "--upstream=http://"+testenv.FreeAddress(t))
	response, err := http.Get("http://" + proxy)
	testenv.Must(t, err)
	response.Body.Close()
	slow, err := json.Marshal(subjects.Load{Service: "api", Calls: 100, LatencyMS: 900})
	testenv.Must(t, err)
	dashboardtest.Call[overrides.Change](d, admin.SetBlock.Subject, overrides.Setting{IP: "198.51.100.0/24", Reason: "scans"})
	p := openPage(t, url)
	testenv.Eventually(t, "a cooldown and a lowered limit", func() bool {
		time.Sleep(100 * time.Millisecond)
		d.Check(1, subjects.Check{Resource: "login", IP: "192.0.2.7"})
		testenv.Must(t, d.Conn.Publish(subjects.LoadSubject, slow))
		return dashboardtest.Call[admin.LimiterStatus](d, admin.ShowLimiters.Subject, nil).Cooldowns > 0 &&
			strings.Contains(p.text("#adaptive"), "latency 900ms is above 100ms")
	})
	p.shows("#attention", "Limits are lowered", "The app behind the proxy is failing")
	p.shows("#gateways", "Proxy "+proxy, "has not answered a request yet", "1 failure, the last")
	p.shows("#cooldowns", "192.0.2.7", "logins · step 1")
	p.isSound()

	p.follow("#cooldowns", "192.0.2.7")
	p.shows("#found", "Address 192.0.2.7", "Cooldown", "in a cooldown until", "weir reset --rule logins --ip 192.0.2.7")
	p.hides("#found", "weir limit set")
	p.isSound()
	p.search(" 198.51.100.9, ")
	p.shows("#found", "Address 198.51.100.9", "198.51.100.0/24 is blocked", "when unset", "scans", "Not judged")
}

func TestKeysSpendAndTurnsAreShown(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(`
prices: {"coach-*": {input: 3, output: 15}}
rules:
  - {name: spend, per: [tenant, attrs.model], unit: microusd, algorithm: fixed_window, limit: $20/month, meter: true}
  - {name: payments, match: {resource: pay}, per: [tenant], limit: 1/minute, wait: 10m}
`)
	key := dashboardtest.Call[admin.CreatedKey](d, admin.CreateKey.Subject, admin.CreateKeyRequest{Tenant: "acme", Name: "<i>billing</i>"})
	byKey := check.KeyDigest(key.Key)
	d.Check(1, subjects.Check{Resource: "chat", APIKey: byKey, Attrs: map[string]string{"model": "coach-big one"}, Units: map[string]int64{"output_tokens": 100_000}})
	d.Check(3, subjects.Check{Resource: "pay", Tenant: "acme", User: "ada"})
	awaitHistory(d, 1_500_000)

	p := openPage(t, url)
	p.shows("#spend", "coach-big one", "$1.50")
	p.shows("#turns", "user:ada", "acme · pay")
	p.find("tenant:acme")
	p.shows(`[data-key="spend"]`, "coach-big one", "$1.50")
	p.shows(`[data-key="usage"]`, "payments", "2 waiting")
	p.shows(`[data-key="keys"]`, "<i>billing</i>", key.ID, "valid")
	p.isSound()

	dashboardtest.Call[admin.Key](d, admin.RevokeKey.Subject, admin.RevokeKeyRequest{ID: key.ID})
	p.search(key.Key)
	p.shows("#found", "Key "+key.ID+" · <i>billing</i>", "The key is revoked")
	if address := evaluate[string](p, `location.href + document.body.innerText`); strings.Contains(address, key.Key) {
		t.Error("the key is in the page or its address")
	}
}

func TestOneWebhookIdInTwoQueues(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(plansPolicy)
	d.Send(1, subjects.Webhook{Tenant: "acme", ID: "order", URL: d.Receiver(http.StatusGone, "")})
	d.Send(1, subjects.Webhook{Tenant: "acme", ID: "order", Queue: "slow", URL: d.Receiver(http.StatusOK, "")})
	busy := d.Receiver(http.StatusTooManyRequests, "")
	for _, id := range []string{"first", "parked"} {
		d.Send(1, subjects.Webhook{Tenant: "acme", ID: id, URL: busy})
	}
	p := openPage(t, url)
	p.follow("#dead", "order")
	p.shows("#found", "dead Tenant acme · queue webhooks")
	p.hides("#found", "delivered")
	p.find("order")
	p.shows("#found", "dead Tenant acme · queue webhooks", "delivered Tenant acme · queue slow")
	p.find("parked")
	p.shows("#found", "parked, because 127.0.0.1")
}

func awaitHistory(d dashboardtest.Deployment, used int64) {
	testenv.Eventually(d.T, "the history of use", func() bool {
		today := time.Now()
		report := dashboardtest.Call[admin.UsageReport](d, admin.ReportUsage.Subject, admin.ReportRequest{
			From: today.AddDate(0, 0, -2).Format(time.DateOnly), To: today.AddDate(0, 0, 2).Format(time.DateOnly),
		})
		return len(report.Rows) == 1 && report.Rows[0].Used == used
	})
}
