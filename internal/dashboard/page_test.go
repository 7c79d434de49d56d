package dashboard_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// Its windows are long and its logs exact, so that nothing runs out during a test.
const testPolicy = `
rules:
  - {name: posts, match: {resource: post}, per: [user], limit: 3/day, algorithm: sliding_log}
  - {name: budget, per: [tenant], limit: 10/day, algorithm: sliding_log}
  - {name: words, per: [user], unit: tokens, limit: 100/day, match: {scopes: ai, attrs.model: large}}
  - {name: streams, per: [user], limit: 2, algorithm: concurrency}
outbound:
  allow_networks: [127.0.0.1]
  queues: {slow: {rate: 1/hour}}
alerts:
  token_hits: {above: 4, within: 1h, severity: high}
  tenant_budget: {rule: budget}
`

// Names that would be markup, pass for a command, reverse their line or stretch the page.
const (
	oddService = `<img src=x onerror=alert(1)>`
	oddTenant  = `<b>x</b>: weir reset`
	oddUser    = "</td><script>\u202e"
)

var longName = strings.Repeat("W", 128)

func TestABusyDeployment(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	url, _ := d.serve(testPolicy, "--dashboard-token=s3cret")
	p := openPage(t, strings.Replace(url, "://", "://anyone:s3cret@", 1))

	p.shows("#attention", "Nothing needs attention")
	for panel, advice := range map[string]string{
		"#traffic": "weir check", "#principals": "weir check", "#budgets": "weir check",
		"#backlogs": "weir webhook send", "#dead": "weir webhook replay", "#changes": "weir tier set",
	} {
		p.shows(panel+" .empty", advice)
	}
	p.fits(320)

	makeBusy(d)
	p.do(chromedp.EmulateViewport(1280, 900))
	p.shows("#traffic", oddService+" 3 5 63%", "(no service) 1 0")
	p.shows("#principals", `user:</td><script>\u202e `+oddTenant+" · posts 5")
	p.shows("#backlogs", longName, "slow · 1/hour")
	p.shows("#dead", oddTenant+" · <i>7</i>", "Rejected for good", "410", "1 attempt")
	p.shows("#changes", oddTenant+" has 20/day under posts", "by <u>ada</u>", "User "+longName+" is blocked", "in 2 h")
	p.shows("#replicas", "In memory")
	p.shows("#policy", "posts resource: post 3/day per user", "slow: 1/hour per tenant")
	p.shows("#verdict", "2 things need attention")
	p.shows("#attention li:first-child", "High", "A principal keeps being refused")
	p.shows("#budgets", oddTenant+" 3 of 10 30%")
	commands := evaluate[[]string](p, `[...document.querySelectorAll("#attention code")].map(e => {
		getSelection().selectAllChildren(e)
		return getSelection().toString()
	})`)
	if len(commands) != 2 || !strings.HasPrefix(commands[0], "weir block add") || commands[1] != "weir webhook dead --tenant '"+oddTenant+"'" {
		t.Errorf("the commands to copy are %q", commands)
	}
	if n := evaluate[int](p, `document.querySelectorAll("main :is(img, script, i, u), main :not(.key) > b").length`); n != 0 {
		t.Errorf("callers' text became %d elements", n)
	}
	if failed := p.failedRequests(); len(failed) > 0 {
		t.Errorf("requests failed: %v", failed)
	}

	useTheControls(d, p)
	useTheForm(d, p)
	for _, width := range []int64{320, 390, 700, 900, 1280} {
		p.fits(width)
	}
	followTheColourScheme(p)
}

func makeBusy(d deployment) {
	gone, healthy := d.receiver(http.StatusGone), d.receiver(http.StatusOK)
	d.check(8, subjects.Check{Resource: "post", Service: oddService, Tenant: oddTenant, User: oddUser})
	d.check(1, subjects.Check{Resource: "post", Tenant: longName, User: "ada"})
	d.check(1, subjects.Check{Resource: "read", Service: longName[:64]})
	call[subjects.Queued](d, subjects.WebhookSendSubject, subjects.Webhook{Tenant: oddTenant, ID: "<i>7</i>", URL: gone, Body: "x"})
	for range 3 {
		call[subjects.Queued](d, subjects.WebhookSendSubject, subjects.Webhook{Tenant: longName, Queue: "slow", URL: healthy, Body: "x"})
	}
	call[overrides.Change](d, overrides.Limit.SetSubject(), overrides.Setting{Tenant: oddTenant, Rule: "posts", Limit: "20/day", By: "<u>ada</u>"})
	call[overrides.Change](d, overrides.Block.SetSubject(), overrides.Request{Setting: overrides.Setting{User: longName}, For: "2h"})
}

func useTheControls(d deployment, p *page) {
	p.press("#traffic .pick")
	p.shows("#traffic figcaption", oddService)
	p.press("#span [value='1h']")
	p.shows("#traffic", oddService+" 3 5 63%")
	cursors := `document.querySelector(".canvas").dispatchEvent(new PointerEvent("pointermove", {bubbles: true, clientX: 600})),
		document.querySelectorAll(".cursor").length`
	if evaluate[int](p, "%s", cursors) != 1 {
		d.t.Error("pointing at the chart marks no time")
	}

	p.do(chromedp.SendKeys(chromedp.CSS("#filter"), " POST  day"))
	p.shows("#policy tbody", "posts")
	p.hides("#policy tbody", "streams")

	for _, tenant := range []string{"a", "b", "c", "d"} {
		call[overrides.Change](d, overrides.Tier.SetSubject(), overrides.Setting{Tenant: tenant, Tier: "default"})
	}
	p.shows("#changes", "Show all 6")
	p.hides("#changes", "20/day")
	p.press("#changes button")
	p.shows("#changes", "20/day")

	evaluate[bool](p, `getSelection().selectAllChildren(document.querySelector("#attention code")), true`)
	call[alertadmin.Silence](d, alertadmin.SilenceSubject, alertadmin.SilenceRequest{Alert: alertadmin.TokenHits, For: "3h"})
	p.shows("#attention li:last-child", "A principal keeps being refused", "silenced for another 3 h")
	if focused := evaluate[string](p, `document.activeElement.textContent`); focused != "Show fewer" {
		d.t.Errorf("a refresh moved the focus to %.60q", focused)
	}
	if selected := evaluate[string](p, `getSelection().toString()`); strings.Contains(selected, "webhook") {
		d.t.Errorf("a refresh put %q in place of the selected command", selected)
	}

	call[overrides.Change](d, overrides.Limit.SetSubject(), overrides.Setting{Tenant: longName, Rule: "slow", Limit: "0/hour"})
	p.shows("#attention", "Webhooks are paused")
	p.shows("#backlogs", "paused")
}

func useTheForm(d deployment, p *page) {
	for range 3 {
		p.explain("resource", " post ", "user", "ada")
		p.shows("#explain .body:not([aria-busy])", "Allowed", "1 rule applies", "posts 3/day per user 2 of 3")
	}
	if left := call[subjects.Decision](d, subjects.PeekSubject, subjects.Check{Resource: "post", User: "ada"}).Remaining; left != 2 {
		d.t.Errorf("explaining left %d of the 2 that there were", left)
	}
	p.press("#explain .body summary")
	p.shows("#explain", "budget it counts per tenant, which the check lacks")

	p.explain("resource", "post", "user", oddUser)
	p.shows("#explain", "Refused", "A limit is spent: posts", "passes again in 24 h", "refuses 0 of 3")
	p.explain("resource", "post", "user", longName)
	p.shows("#explain", "Refused", "A block is in force")
	p.explain("resource", "chat", "user", "ada", "scopes", "x,  ai", "attrs", "model = large", "units", "tokens=101,")
	p.shows("#explain", "The amount can never fit: words")
	p.explain("resource", "chat", "units", "tokens=many")
	p.shows("#explain", `units.tokens: "many" is not a whole number`)
	p.explain("resource", "chat", "ip", "<p>")
	p.shows("#explain", "Cannot explain this", "ip:", "<p>")

	p.explain("resource", "sse", "user", "ada")
	p.shows("#explain", "0 rules apply")
	p.press("#check summary")
	p.press("#check [name=lease]")
	p.press("#check button")
	p.shows("#explain", "Lease", "streams 2 per user")
}

func followTheColourScheme(p *page) {
	for scheme, wantLight := range map[string]bool{"light": true, "dark": false} {
		_, err := chromedp.Call(p.tab, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
		})
		testenv.Must(p.t, err)
		if red := evaluate[int](p, `Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0])`); (red > 128) != wantLight {
			p.t.Errorf("the %s page's background has %d of red", scheme, red)
		}
	}
}

func TestADeploymentInTrouble(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	url, stopDashboard := d.serve(testPolicy, "--roles=broadcast")
	p := openPage(t, url)

	p.shows("#attention li:first-child", "Critical", "No limiter answers")
	for role, panels := range map[string][]string{
		"limiter": {"#traffic", "#replicas", "#changes", "#policy"}, "alerts": {"#attention", "#principals", "#budgets"}, "outbound": {"#backlogs", "#dead"},
	} {
		for _, panel := range panels {
			p.shows(panel, "The "+role+" role is not running", "weir serve --roles "+role)
		}
	}
	p.fits(320)

	// Two other processes, of which one has lost its Redis.
	redis := testenv.StartRedis(t)
	_, stopFirst := d.serve(testPolicy, "--roles=limiter")
	d.serve(testPolicy+"timezone: Europe/Prague", "--roles=limiter", "--redis", redis.URL)
	redis.Kill()
	d.check(40, subjects.Check{Resource: "post", Service: "api", User: "ada"})
	p.shows("#attention", "Replicas have different policies", "Replicas do not share their counters")
	p.shows("#attention li:first-child", "Redis is failing", "1 of 2 replicas")
	p.shows("#replicas tbody tr:first-child", "Redis is failing")
	p.shows("#figures", "Failing")
	p.shows("#traffic", "without Redis")
	p.fits(320)

	stopFirst()
	p.shows("#replicas", "Silent")
	p.hides("#attention", "different policies")

	p.shows("#pulse", "Live")
	d.nats.Stop()
	p.shows("#stale", "cannot reach NATS")
	p.shows("#attention", "NATS does not answer")
	p.shows("#replicas", "What follows is", "Redis is failing")
	d.nats.Start()
	p.shows("#pulse", "Live")
	p.hides("#stale", "Not live")

	stopDashboard()
	p.shows("#stale", "Weir does not answer", "This is how things stood at")
	p.shows("#pulse", "Stale")
}
