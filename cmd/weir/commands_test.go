package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// startLimiter starts a limiter, and returns a way to run command lines against it.
func startLimiter(t *testing.T, flags ...string) func(line string) outcome {
	t.Helper()
	service := serve(t, app.Host{Now: new(testenv.Clock).Now}, append(flags, "--roles=limiter")...)
	return func(line string) outcome { return weir(t, append(strings.Fields(line), "--nats", service.NATS)...) }
}

func policyFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "policy.yaml")
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestCheckCommand(t *testing.T) {
	t.Parallel()
	runLine := startLimiter(t)
	const send = "check mcp.tool.send_message --user ada --tenant slovan"
	runLine(send+" --peek").expect(t, 0, "allowed  60 of 60 left under message-send")
	runLine(send+" -n 61").expect(t, exitRefused, "60  allowed  0 of 60", "61  refused  limited by message-send (limit 60); retry in 1m1s")
	runLine(send+" --detail --headers").expect(t, exitRefused, "9940 of 10000 left", "Retry-After: 61")
	runLine("check r --user ada --units tokens=400,rows=1 --cost 0 --id 7 -n 2").expect(t, 0, "49600 of 50000 left under ai-tokens; a duplicate")
	runLine("check r --ip nowhere").expect(t, exitError, `bad_request: ip: "nowhere"`)

	var decision subjects.Decision
	if err := json.Unmarshal([]byte(runLine(send+" --json").out), &decision); err != nil || decision.RetryAfterMS != 61_000 {
		t.Errorf("got %+v, %v", decision, err)
	}
	weir(t, "check", "r", "--nats", "nats://ada:secret@"+testenv.FreeAddress(t)).expect(t, exitError, "at nats://127.0.0.1", "weir serve")
	weir(t, "check", "r", "--nats", testenv.StartNATS(t).URL).expect(t, exitError, "no Weir answers")
}

func TestOperatorCommands(t *testing.T) {
	t.Parallel()
	runLine := startLimiter(t)
	runLine("tier list").expect(t, 0, "No tier is set")
	runLine("tier set slovan premium --by ops").expect(t, 0, "tenant slovan has tier premium")
	runLine("tier list").expect(t, 0, "premium", "ops", "until removed")
	runLine("limit set slovan search 1,000 per hour --for 2h").expect(t, 0, "1000/hour under search until 2027-01-04T02:00:00Z")
	runLine("policy explain r --operation search --user ada --tenant slovan --live").expect(t, 0, "1000/hour", "2500/minute", "Right now: allowed")
	runLine("limit list --json").expect(t, 0, `"limit":"1000/hour"`)
	runLine("limit unset slovan search").expect(t, 0, "Removed")
	runLine("tier unset slovan").expect(t, 0, "Removed")
	runLine("tier unset slovan").expect(t, exitError, "no such tier")

	for block, caller := range map[string]string{
		"192.0.2.0/24": "--ip 192.0.2.7", "2001:db8::1": "--ip 2001:db8::2", "user:ada": "--user ada", "--tenant t": "--tenant t",
		"--token abc": "--token abc", "token:ba7816bf8f01cfea": "--token abc", "Tenant:T": "--tenant T",
	} {
		runLine("block "+block).expect(t, 0, "is blocked")
		runLine("block list").expect(t, 0, "is blocked")
		runLine("check r "+caller).expect(t, exitRefused, "blocked by an operator")
		runLine("block remove "+block).expect(t, 0, "Removed")
		runLine("check r "+caller).expect(t, 0)
	}

	runLine("check data-export --user ada -n 2").expect(t, exitRefused)
	runLine("reset --user ada").expect(t, 0, "export-user")
	runLine("check data-export --user ada").expect(t, 0)
	runLine("status --wait 2s").expect(t, 0, "memory up")
}

func TestSpellingsOfAnAccountShareACounterAndAReset(t *testing.T) {
	t.Parallel()
	const composed, decomposed = "ren\u00e9@example.org", "RENE\u0301@example.org"
	runLine := startLimiter(t, "--policy", policyFile(t, "rules: [{name: tries, per: account, limit: 5/hour, algorithm: sliding_log}]"))
	runLine("check r -n 5 --account "+composed).expect(t, 0)
	runLine("check r --account "+decomposed).expect(t, exitRefused)
	runLine("reset --account "+decomposed).expect(t, 0)
	runLine("check r --account "+composed).expect(t, 0, "4 of 5 left")
}

func TestAnOperatorsBlockIsNotTakenForAnAutomaticOneByItsAuthor(t *testing.T) {
	t.Parallel()
	runLine := startLimiter(t)
	runLine("block 192.0.2.0/24 --anonymous --by eva").expect(t, 0)
	runLine("block 192.0.2.0/24 --anonymous --by subnet_surge --for 1h --json").expect(t, 0, `"by":"subnet_surge"`)
}

func TestAPolicyLargerThanAMessageIsShownAndExplainedWhole(t *testing.T) {
	t.Parallel()
	var rules, tenants, bypass string
	for i := range 200 {
		rules += fmt.Sprintf("  - {name: r%d, per: user, limit: 99/minute, match: {resource: 'r%d'}}\n", i, i%2)
		tenants += fmt.Sprintf("  '<%d>': {tier: default}\n", i)
		bypass += fmt.Sprintf("  - {name: b%d, match: {user: u%[1]d}}\n", i)
	}
	file := policyFile(t, "rules:\n"+rules+"tenants:\n"+tenants+"bypass:\n"+bypass)
	url := testenv.StartNATS(t, func(options *server.Options) { options.MaxPayload = 4096 }).URL
	serve(t, app.Host{}, "--roles=limiter", "--policy", file, "--nats", url)

	live, offline := weir(t, "policy", "show", "--json", "--live", "--nats", url), weir(t, "policy", "show", "--json", file)
	if live.expect(t, 0); live.out != offline.out {
		t.Errorf("the live policy has %d bytes, and the file's %d", len(live.out), len(offline.out))
	}
	explain := weir(t, "policy", "explain", "r1", "--user", "ada", "--json", "--live", "--nats", url)
	explain.expect(t, 0)
	var explained admin.Explained
	testenv.Must(t, json.Unmarshal([]byte(explain.out), &explained))
	if len(explained.Rules) != 200 || len(explained.Decision.Gates) != 100 || explained.Next != "" {
		t.Errorf("%d rules and %d gates, then %q", len(explained.Rules), len(explained.Decision.Gates), explained.Next)
	}
}

func TestPolicyCommands(t *testing.T) {
	t.Parallel()
	withWarning := policyFile(t, "extends: simple\nrules:\n  - {name: a, per: user, limit: 1/hour}\n")
	weir(t, "policy", "check", withWarning).expect(t, 0, "policy.yaml:3: warning:", "is valid (rules: 3)")
	weir(t, "policy", "show", withWarning).expect(t, 0, "name: per-minute", "limit: 1/hour")
	weir(t, "policy", "show", withWarning, "--live").expect(t, exitError, "do not go together")
	weir(t, "policy", "show").expect(t, 0, `# Preset "platform"`)
	weir(t, "policy", "show", "--preset", "Simple", "--json").expect(t, 0, `"limit":"60/minute"`)
	weir(t, "policy", "explain", "auth.login", "--ip", "::1").expect(t, 0,
		"5/minute", "it needs service auth", "it counts per tenant, which the check lacks", "the check carries no units.failures")

	wrong := policyFile(t, "rules:\n  - name: a\n    limit: lots\n    colour: red\n")
	weir(t, "policy", "check", wrong).expect(t, exitRefused, "policy.yaml:3:", "policy.yaml:4:")
	weir(t, "policy", "check", wrong, "--json").expect(t, exitRefused, `"valid":false`, `"line":4`)
	weir(t, "policy", "check", wrong+".gone").expect(t, exitError, "no such file")
	weir(t, "version", "--json").expect(t, 0, `"version":`)
}

func TestThePlansPagesCommands(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../docs/plans.md")
	testenv.Must(t, err)
	file := policyFile(t, regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(string(page))[1])
	if checked := weir(t, "policy", "check", file); strings.Contains(checked.out, "warning") {
		t.Error(checked.out)
	}
	runLine := startLimiter(t, "--policy", file)
	commands := regexp.MustCompile("(?m)^\\$ weir (.*)\n((?:[^$`\n].*\n)*)").FindAllStringSubmatch(string(page), -1)
	if len(commands) == 0 {
		t.Fatal("the page has no commands")
	}
	for _, command := range commands {
		if got := runLine(command[1]).out; got != command[2] {
			t.Errorf("weir %s printed\n%swant\n%s", command[1], got, command[2])
		}
	}
	runLine("usage").expect(t, exitError, "--tenant acme")
	runLine("grant acme calls 5/day").expect(t, exitError, "without a window")
}

func TestAPolicyWithoutCooldownsHasNoneToListOrLift(t *testing.T) {
	t.Parallel()
	nats := "--nats=" + serve(t, app.Host{}, "--policy", policyFile(t, "version: 1"), "--roles=limiter").NATS
	weir(t, "cooldown", "list", nats).expect(t, 0, "No cooldown is in force.")
	weir(t, "cooldown", "lift", "search:1", nats).expect(t, exitError, "no cooldown is in force")
}

func TestACooldownIsListedExplainedAuditedAndLifted(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "policy.yaml")
	const policy = "rules: [{name: search, per: [principal], limit: 1/minute, algorithm: fixed_window, cooldown: {after: 2, for: 5m}}]"
	testenv.Must(t, os.WriteFile(file, []byte(policy), 0o600))
	var clock testenv.Clock
	nats := "--nats=" + serve(t, app.Host{Now: clock.Now}, "--policy", file, "--roles=limiter,audit").NATS
	weir(t, "cooldown", "list", nats).expect(t, 0, "No cooldown is in force.")
	for range 4 {
		weir(t, "check", "search", "--user=bot", nats)
		clock.Advance(time.Second)
	}
	listed := weir(t, "cooldown", "list", nats)
	listed.expect(t, 0, "user:bot")
	weir(t, "policy", "explain", "search", "--user=bot", "--live", nats).expect(t, 0, "in a cooldown until")
	counter := regexp.MustCompile(`search:\S+`).FindString(listed.out)
	weir(t, "cooldown", "lift", counter, "--reason=mended", nats).expect(t, 0, "Lifted the cooldown of user:bot under search")
	weir(t, "cooldown", "lift", counter, nats).expect(t, exitError, "no cooldown is in force")
	testenv.Eventually(t, "the audit record", func() bool {
		found := weir(t, "audit", "--action=cooldown", "--since", testenv.Epoch.Format(time.DateOnly), "--until", clock.Now().Format(time.RFC3339), nats)
		return regexp.MustCompile(`step 1, for 5m`).MatchString(found.out)
	})
}
