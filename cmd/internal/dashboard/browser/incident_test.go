package browser_test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestARoleThatDiedBeforeThePageWasOpenedIsTheTopItem(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(testPolicy, "--roles=alerts")
	_, stopLimiter := d.Serve(testPolicy, "--roles=limiter", "--redis", testenv.StartRedis(t).URL)
	link := testenv.StartLink(t, d.NATS.Address)
	d.Serve(testPolicy, "--roles=outbound", "--nats=nats://"+link.Address)
	d.Send(500, subjects.Webhook{Tenant: oddTenant, Queue: "slow", URL: d.Receiver(http.StatusOK, "")})
	link.Stall() // To everyone else, this is a process that was killed.
	t.Cleanup(link.Resume)
	var missing []admin.ReplicaProblem
	testenv.Eventually(t, "the role to be missed", func() bool {
		missing = dashboardtest.Call[admin.Roster](d, admin.ListReplicas.Subject, struct{}{}).Problems
		return len(missing) > 0 && fmt.Sprint(missing[0].Roles) == "[outbound]"
	})
	process := missing[0].Process

	p := openPage(t, url)
	p.shows("#attention li:first-child", "High", "No process runs outbound", "Process "+process, "Restart it on host", "weir dismiss "+process)
	p.hides("#attention", time.Now().UTC().Format("2006-01-02T"))
	p.shows("#processes", "outbound Silent")
	p.shows("#replicas", "Redis is up")
	p.isSound()
	p.find(process)
	p.shows("#found", "Part of Weir "+process, "No process runs outbound")
	p.follow("#found", "← The whole deployment")

	dashboardtest.Call[admin.Dismissed](d, admin.DismissReplicas.Subject, admin.DismissRequest{Name: process})
	p.shows("#attention", "Webhooks are stuck", oddTenant, "webhooks cannot leave")
	p.follow("#attention", oddTenant)
	p.shows("#found .head", "its webhooks are stuck")
	p.follow("#found", "← The whole deployment")

	stopLimiter()
	p.shows("#attention li:first-child", "No process runs limiter", "with the flags and environment that it had")
	p.shows("#replicas", "Restart process "+process, "No answer")
	p.hides("#replicas", "Redis is up")
	p.hides("main", "weir serve")
	p.isSound()
}

func TestProblemsAreJudgedOverAllTenants(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(testPolicy)
	gone, healthy := d.Receiver(http.StatusGone, oddResponse), d.Receiver(http.StatusOK, "")
	for _, tenant := range []string{"many", oddTenant, "waiting"} {
		dashboardtest.Call[overrides.Change](d, admin.SetLimit.Subject, overrides.Setting{Tenant: tenant, Rule: "slow", Limit: "100/second"})
	}
	dashboardtest.Call[overrides.Change](d, admin.SetLimit.Subject, overrides.Setting{Tenant: longName, Rule: "slow", Limit: "0/hour"})
	for i := range 26 {
		d.Send(4, subjects.Webhook{Tenant: fmt.Sprint("large-", i), Queue: "slow", URL: healthy})
	}
	d.Send(2, subjects.Webhook{Tenant: longName, Queue: "slow", URL: healthy})
	for i := range 30 { // Each has a URL of its own, so that none is parked.
		d.Send(1, subjects.Webhook{Tenant: "many", Queue: "slow", URL: fmt.Sprint(gone, "/", i)})
	}
	d.Send(2, subjects.Webhook{Tenant: oddTenant, Queue: "slow", URL: gone})
	d.Send(10, subjects.Webhook{Tenant: "waiting", Queue: "slow", URL: d.Receiver(http.StatusTooManyRequests, "")})

	p := openPage(t, url)
	p.shows("#dead", "many", "30", oddTenant, oddResponse+" 2")
	p.shows(`#attention [data-key="webhooks_paused"]`, longName, "--tenant "+longName)
	p.shows("#backlogs tbody tr:nth-child(2)", "waiting", "parked, because 127.0.0.1", "asked for a wait", "429", "Weir tries again at", " min")
	p.shows("#backlogs tbody tr:nth-child(2) td:last-child", "parked")
	p.shows("#figures", "some are parked")
	p.hides("#figures", "to drain")
	p.shows("#verdict", "4 things")
	p.isSound()

	dashboardtest.Call[admin.Purged](d, admin.PurgeWebhooks.Subject, admin.PurgeRequest{Filter: admin.Filter{Tenant: oddTenant}, Dead: true})
	p.shows("#attention li:last-child", "Dealt with", oddTenant, "None is left")
	p.hides("#attention li:last-child", "weir webhook")
	p.shows("#verdict", "3 things")
	p.isSound()

	p.search("slow/large-25") // This is how an alert names a backlog.
	p.shows("#found", "Tenant large-25", "slow · 1/hour")
}

func TestAnOfferedCommandWorksAsShownAndIsThenWithdrawn(t *testing.T) {
	t.Parallel()
	// It is built in Weir's own module, since this one lacks the dependencies that only the command has.
	weir := filepath.Join(t.TempDir(), "weir")
	if output, err := exec.Command("go", "build", "-C", "../../../..", "-ldflags=-s -w", "-o", weir, "./cmd/weir").CombinedOutput(); err != nil {
		t.Fatalf("build weir: %v\n%s", err, output)
	}
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(testPolicy)
	const user, tenant = "-x $(false) 'y\u202e", `-it's "$HOME"`
	d.Check(8, subjects.Check{Resource: "post", User: user})
	d.Send(1, subjects.Webhook{Tenant: tenant, ID: "-1", URL: d.Receiver(http.StatusGone, "")})
	p := openPage(t, url)
	run := func(selector string) {
		t.Helper()
		command := p.copyCommand(selector)
		shell := exec.Command("bash", "-c", command)
		shell.Env = []string{"PATH=" + filepath.Dir(weir) + string(os.PathListSeparator) + os.Getenv("PATH")}
		if output, err := shell.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", command, err, output)
		}
	}

	p.shows("#attention li:first-child", "weir block add")
	run("#attention li:first-child")
	p.shows("#attention li:last-child", "Dealt with", "A principal keeps being refused", "It is blocked until")
	p.hides("#attention", "weir block add")
	p.hides("#attention", "To shut it out")
	p.isSound()

	p.search("-1")
	p.shows("#found", "Webhook -1", "weir webhook redeliver")
	run("#found")
	testenv.Eventually(t, "the second attempt", func() bool { return strings.Count(p.text("#found tbody"), "410") == 2 })
	p.follow("#found", tenant)
	p.shows(`#found [data-key="dead"]`, "weir webhook replay")
	run(`#found [data-key="dead"]`)

	d.Check(4, subjects.Check{Resource: "post", Tenant: tenant, User: "ada"})
	p.find("user:ada")
	p.shows("#found .call", "raise posts for two hours", "posts 6/day")
	run("#found .call")
	p.shows(`#found [data-key="usage"]`, "3 of 6")
	p.shows("#found .head", "Allowed")
	p.hides("#found", "weir limit set")
}

func TestAStormIsOneItem(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	url, _ := d.Serve(testPolicy)
	const users = 30
	for i := range users {
		d.Check(8, subjects.Check{Resource: "post", User: fmt.Sprint("u", i)})
	}
	testenv.Eventually(t, "every alert and their storm", func() bool {
		status := dashboardtest.Call[admin.AlertStatus](d, admin.ShowAlerts.Subject, struct{}{})
		return status.FiringTotal == users+1
	})
	p := openPage(t, url)
	p.shows("#verdict", "1 thing")
	p.shows("#attention", "A storm: a principal keeps being refused")
}

func TestAnEditOfThePolicyThatIsNotInForceIsAnItem(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	file := filepath.Join(t.TempDir(), "edited.yaml")
	write := func(limit string) {
		testenv.Must(t, os.WriteFile(file, []byte("rules:\n  - {name: a, per: [user], limit: "+limit+"}\n"), 0o600))
	}
	write("1/day")
	url, _ := d.Serve("", "--policy", file, "--roles=limiter,alerts")
	write("banana")
	p := openPage(t, url)
	p.shows("#attention", "An edit of the policy is not in force", "edited.yaml", "line 2", "banana")
	p.hides("#attention", `\u000a`)
	write("2/day")
	p.shows("#attention", "Nothing needs attention")
}

func TestAnAppsOwnErrorsAreCounted(t *testing.T) {
	t.Parallel()
	d, proxy := dashboardtest.Deploy(t), testenv.FreeAddress(t)
	url, _ := d.Serve("rules: []", "--roles=limiter,alerts,gateway", "--proxy", proxy, "--upstream", d.Receiver(http.StatusBadGateway, ""))
	p := openPage(t, url)
	p.shows("#gateways", "has not answered a request yet")
	p.shows("#start", "curl -i http://"+proxy)
	for range 20 {
		response, err := http.Get("http://" + proxy)
		testenv.Must(t, err)
		response.Body.Close()
	}
	p.shows("#gateways", proxy+" 20 0 20", "last answered", "20 failures")
	p.shows("#attention", "answered its last 20 requests with a 5xx")
}
