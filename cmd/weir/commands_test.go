package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weir/weir/internal/app"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// against starts a limiter, and returns a way to run command lines against it.
func against(t *testing.T, flags ...string) func(line string) outcome {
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
	do := against(t)
	const send = "check mcp.tool.send_message --user ada --tenant slovan"
	do(send+" --peek").expect(t, 0, "allowed  60 of 60 left under message-send")
	do(send+" -n 61").expect(t, exitRefused, "60  allowed  0 of 60", "61  refused  limited by message-send (limit 60); retry in 1m1s")
	do(send+" --detail --headers").expect(t, exitRefused, "9940 of 10000 left", "Retry-After: 61")
	do("check r --user ada --units tokens=400,rows=1 --cost 0 --id 7 -n 2").expect(t, 0, "49600 of 50000 left under ai-tokens; a duplicate")
	do("check r --ip nowhere").expect(t, exitError, `bad_request: ip: "nowhere"`)

	var decision subjects.Decision
	if err := json.Unmarshal([]byte(do(send+" --json").out), &decision); err != nil || decision.RetryAfterMS != 61_000 {
		t.Errorf("got %+v, %v", decision, err)
	}
	weir(t, "check", "r", "--nats", "nats://ada:secret@"+testenv.FreeAddress(t)).expect(t, exitError, "at nats://127.0.0.1", "weir serve")
	weir(t, "check", "r", "--nats", testenv.StartNATS(t).URL).expect(t, exitError, "no Weir answers")
}

func TestOperatorCommands(t *testing.T) {
	t.Parallel()
	do := against(t)
	do("tier list").expect(t, 0, "No tier is set")
	do("tier set slovan premium --by ops").expect(t, 0, "tenant slovan has tier premium")
	do("tier list").expect(t, 0, "premium", "ops", "until removed")
	do("limit set slovan search 1,000 per hour --for 2h").expect(t, 0, "1000/hour under search until 2027-01-04T02:00:00Z")
	do("policy explain r --operation search --user ada --tenant slovan --live").expect(t, 0, "1000/hour", "2500/minute", "Right now: allowed")
	do("limit list --json").expect(t, 0, `"limit":"1000/hour"`)
	do("limit unset slovan search").expect(t, 0, "Removed")
	do("tier unset slovan").expect(t, 0, "Removed")
	do("tier unset slovan").expect(t, exitError, "no such tier")

	for block, caller := range map[string]string{
		"192.0.2.0/24": "--ip 192.0.2.7", "2001:db8::1": "--ip 2001:db8::2", "user:ada": "--user ada", "--tenant t": "--tenant t",
		"--token abc": "--token abc", "token:ba7816bf8f01cfea": "--token abc", "Tenant:T": "--tenant T",
	} {
		do("block "+block).expect(t, 0, "is blocked")
		do("block list").expect(t, 0, "is blocked")
		do("check r "+caller).expect(t, exitRefused, "blocked by an operator")
		do("block remove "+block).expect(t, 0, "Removed")
		do("check r "+caller).expect(t, 0)
	}

	do("check data-export --user ada -n 2").expect(t, exitRefused)
	do("reset --user ada").expect(t, 0, "export-user")
	do("check data-export --user ada").expect(t, 0)
	do("status --wait 2s").expect(t, 0, "memory up")
}

func TestPolicyCommands(t *testing.T) {
	t.Parallel()
	doubtful := policyFile(t, "extends: simple\nrules:\n  - {name: a, per: user, limit: 1/hour}\n")
	weir(t, "policy", "check", doubtful).expect(t, 0, "policy.yaml:3: warning:", "is valid (rules: 2)")
	weir(t, "policy", "show", doubtful).expect(t, 0, "name: per-minute", "limit: 1/hour")
	weir(t, "policy", "show", doubtful, "--live").expect(t, exitError, "do not go together")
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
