package browser_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"

	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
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
	oddService  = `<img src=x onerror=alert(1)>`
	oddTenant   = `<b>x</b>: weir reset`
	oddUser     = "</td><script>\u202e"
	oddResponse = `<script>alert(2)</script> no such hook`
)

var longName = strings.Repeat("W", 128)

func TestABusyDeployment(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(testPolicy, "--dashboard-token=s3cret", "--gateway=127.0.0.1:0")
	p := openPage(t, strings.Replace(url, "://", "://anyone:s3cret@", 1))

	p.shows("#attention", "Nothing needs attention")
	for panel, title := range map[string]string{
		"#traffic": "The history began at", "#principals": "Nobody is being limited", "#budgets": "No tenant has used",
		"#backlogs": "No webhook is waiting", "#dead": "No dead letters", "#changes": "The policy applies as written",
	} {
		p.shows(panel+" .empty", title)
	}
	for _, unused := range []string{"Spend", "Waiting", "Cooldowns", "Adaptive"} {
		p.hides("#front h2", unused)
	}
	p.shows("#start", "weir check hello --user ada --nats", "curl http://127.0.0.1:", "/v1/check")
	p.isSound()

	makeBusy(d)
	p.shows("#traffic", oddService+" 3 5 63%", "(no service) 1 0")
	p.hides("#front h2", "first check")
	p.shows("#principals", `user:</td><script>\u202e `+oddTenant+" · posts 5")
	p.shows("#backlogs", longName, "slow · 1/hour")
	p.shows("#dead", oddTenant, "oldest <i>7</i>", "Rejected for good", "410", oddResponse)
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
	if len(commands) != 2 || !strings.HasPrefix(commands[0], "weir block add") || commands[1] != "weir webhook dead --tenant '"+oddTenant+"' --nats "+d.NATS.URL {
		t.Errorf("the commands to copy are %q", commands)
	}
	p.isSound()
	if failed := p.failedRequests(); len(failed) > 0 {
		t.Errorf("requests failed: %v", failed)
	}

	useTheControls(d, p)
	useTheForm(d, p)
	for _, width := range []int64{phone, 390, 700, 900, desk} {
		p.fits(width)
	}
	followTheColourScheme(p)
}

func makeBusy(d dashboardtest.Deployment) {
	gone, healthy := d.Receiver(http.StatusGone, oddResponse), d.Receiver(http.StatusOK, "")
	d.Check(8, subjects.Check{Resource: "post", Service: oddService, Tenant: oddTenant, User: oddUser})
	d.Check(1, subjects.Check{Resource: "post", Tenant: longName, User: "ada"})
	d.Check(1, subjects.Check{Resource: "read", Service: longName[:64]})
	dashboardtest.Call[subjects.Queued](d, subjects.WebhookSendSubject, subjects.Webhook{Tenant: oddTenant, ID: "<i>7</i>", URL: gone, Body: "x"})
	for range 3 {
		dashboardtest.Call[subjects.Queued](d, subjects.WebhookSendSubject, subjects.Webhook{Tenant: longName, Queue: "slow", URL: healthy, Body: "x"})
	}
	dashboardtest.Call[overrides.Change](d, admin.SetLimit.Subject, overrides.Setting{Tenant: oddTenant, Rule: "posts", Limit: "20/day", By: "<u>ada</u>"})
	dashboardtest.Call[overrides.Change](d, admin.SetBlock.Subject, overrides.Request{Setting: overrides.Setting{User: longName}, For: "2h"})
}

func useTheControls(d dashboardtest.Deployment, p *page) {
	p.press("#traffic .pick")
	p.shows("#traffic figcaption", oddService)
	p.press("#span [value='1h']")
	p.shows("#traffic", oddService+" 3 5 63%")
	p.tap(".canvas", 0.5)
	// A whole redraw would make hundreds of elements.
	if made := evaluate[int](p, `{
		let made = 0
		const create = document.createElementNS
		document.createElementNS = (...args) => (made++, create.apply(document, args))
		document.querySelector(".canvas").dispatchEvent(new PointerEvent("pointermove", {bubbles: true, clientX: 300}))
		document.createElementNS = create
		made
	}`); made == 0 || made > 50 {
		d.T.Errorf("a move of the pointer made %d elements", made)
	}
	if evaluate[int](p, `document.querySelectorAll(".cursor").length`) != 1 {
		d.T.Error("a tap on the chart marks no time")
	}

	p.do(chromedp.SendKeys(chromedp.CSS("#filter"), " POST  day"))
	p.shows("#policy tbody", "posts")
	p.hides("#policy tbody", "streams")

	for _, tenant := range []string{"a", "b", "c", "d"} {
		dashboardtest.Call[overrides.Change](d, admin.SetTier.Subject, overrides.Setting{Tenant: tenant, Tier: "default"})
	}
	p.shows("#changes", "Show all 6")
	p.hides("#changes", "20/day")
	p.press("#changes button")
	p.shows("#changes", "20/day")

	copied := evaluate[string](p, `getSelection().selectAllChildren(document.querySelector("#attention .command")), getSelection().toString()`)
	dashboardtest.Call[admin.Silence](d, admin.SilenceAlert.Subject, admin.SilenceRequest{Alert: admin.TokenHits, For: "3h"})
	p.shows("#attention li:last-child", "A principal keeps being refused", "silenced for another 3 h")
	if focused := evaluate[string](p, `document.activeElement.textContent`); focused != "Show fewer" {
		d.T.Errorf("a refresh moved the focus to %.60q", focused)
	}
	if selected := evaluate[string](p, `getSelection().toString()`); selected != copied {
		d.T.Errorf("when its item moved down, the selected %q became %q", copied, selected)
	}

	dashboardtest.Call[overrides.Change](d, admin.SetLimit.Subject, overrides.Setting{Tenant: longName, Rule: "slow", Limit: "0/hour"})
	p.shows("#attention", "Webhooks are paused")
	p.shows("#backlogs", "paused")
	if selected := evaluate[string](p, `getSelection().toString()`); selected != copied {
		d.T.Errorf("when an item arrived, the selected %q became %q", copied, selected)
	}
}

func useTheForm(d dashboardtest.Deployment, p *page) {
	for range 3 {
		p.explain("resource", " post ", "user", "ada")
		p.shows("#explain .body:not([aria-busy])", "Allowed", "1 rule applies", "posts 3/day per user 2 of 3")
	}
	if left := dashboardtest.Call[subjects.Decision](d, subjects.PeekSubject, subjects.Check{Resource: "post", User: "ada"}).Remaining; left != 2 {
		d.T.Errorf("explaining left %d of the 2 that there were", left)
	}
	p.press("#explain .body summary")
	p.shows("#explain", "budget it counts per tenant, which the check lacks")

	p.explain("resource", "post", "user", oddUser)
	p.shows("#explain", "Refused", "A limit is spent: posts", "passes again in", "refuses 0 of 3")
	p.explain("resource", "post", "user", "ada ")
	p.shows("#explain", "Allowed", "3 of 3")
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
	p.shows("#explain", "Allowed", "streams 2 per user")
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
	d := dashboardtest.Deploy(t)
	url, stopDashboard := d.Serve(testPolicy, "--roles=broadcast")
	p := openPage(t, url)

	p.shows("#attention", "Processes are not being watched")
	for role, panels := range map[string][]string{
		"limiter": {"#traffic", "#replicas", "#changes", "#policy"}, "alerts": {"#attention", "#principals", "#budgets"}, "outbound": {"#backlogs", "#dead"},
	} {
		for _, panel := range panels {
			p.shows(panel, "The "+role+" role is not running")
		}
	}
	p.shows("#attention", "High The limiter role is not running")
	p.hides("main", "weir serve")
	p.isSound()

	// Two other processes, of which one has lost its Redis.
	redis := testenv.StartRedis(t)
	_, stopFirst := d.Serve(testPolicy, "--roles=limiter")
	d.Serve(testPolicy+"timezone: Europe/Prague", "--roles=limiter", "--redis", redis.URL)
	p.shows("#figures", "Not shared")
	redis.Kill()
	d.Check(40, subjects.Check{Resource: "post", Service: "api", User: "ada"})
	p.shows("#attention", "Limiters have different policies", "keeps its counts in memory")
	p.shows("#policy", "as process", "Another is in force")
	p.shows("#attention li:first-child", "Redis is failing", "1 of 2 limiters cannot use "+redis.URL, "pass unlimited under 4 rules")
	p.shows("#replicas tbody tr:first-child", "Redis is failing")
	p.shows("#figures", "Failing")
	p.shows("#traffic", "without Redis")
	p.isSound()

	stopFirst()
	p.shows("#replicas", "No answer")
	p.shows("#traffic", "Gap")
	p.hides("#attention", "different policies")

	p.shows("#freshness", "Live")
	d.NATS.Stop()
	p.shows("#stale", "cannot reach NATS")
	p.shows("#attention", "NATS does not answer")
	p.shows("#replicas", "What follows is")
	d.NATS.Start()
	p.shows("#freshness", "Live")
	p.hides("#stale", "Not live")

	stopDashboard()
	p.shows("#stale", "Weir does not answer", "This is how things stood at")
	p.shows("#freshness", "Stale")
}
