package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

// pricesSection returns the part of the policy page that is about prices, and a file with its policy.
func pricesSection(t *testing.T) (text, policyFile string) {
	t.Helper()
	page, err := os.ReadFile("../../docs/policy.md")
	testenv.Must(t, err)
	_, text, _ = strings.Cut(string(page), "\n## Prices\n")
	text, _, _ = strings.Cut(text, "\n## ")
	policyFile = filepath.Join(t.TempDir(), "weir.yaml")
	testenv.Must(t, os.WriteFile(policyFile, []byte(regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(text)[1]), 0o600))
	return text, policyFile
}

func TestCommandsPrintDollarsAndProgramsGetMicroUSD(t *testing.T) {
	t.Parallel()
	section, policyFile := pricesSection(t)
	url := serve(t, app.Host{Now: new(testenv.Clock).Now, Tick: 100 * time.Millisecond}, "--policy", policyFile, "--roles=limiter,usage").NATS
	split := func(command string) []string {
		return append(strings.Fields(strings.ReplaceAll(command, "'", "")), "--nats", url)
	}
	steps := regexp.MustCompile("(?m)^\\$ weir (.+)\n((?:[^$`\n].*\n)*)").FindAllStringSubmatch(section, -1)
	if len(steps) < 4 {
		t.Fatalf("the page has only %q", steps)
	}
	for _, step := range steps {
		if strings.HasPrefix(step[1], "usage") {
			expectEventually(t, step[2], split(step[1]))
		} else if got := weir(t, split(step[1])...); got.out != step[2] || got.err != "" {
			t.Errorf("weir %s printed:\n%s%s", step[1], got.out, got.err)
		}
	}
	run := func(command string) outcome { return weir(t, split(command)...) }
	run("usage report --month 2027-01 --rule spend --csv").expect(t, 0, "acme,,,spend,microusd,2027-01-01,2027-01-31,135000,")
	run("usage --tenant acme").expect(t, 0, "$0.135", "$25 ($5 granted)", "$24.865")
	run("check chat --tenant acme --units microusd=$24.87").expect(t, 1, "limited by spend (limit $25)")
	run("check chat --tenant acme --units microusd=$0.865 --detail").expect(t, 0, "allowed  $24 of $25 left  resets")
	run("check chat --tenant acme --units tokens=$1").expect(t, 2, "only units.microusd can be in dollars")
	run("policy explain chat --live --tenant acme --attrs model=gpt-5 --units output_tokens=1000").expect(t, 0, "$25/month", "this call costs $0.01")

	// These are what a shell leaves of $25 and $20/month.
	run("grant acme spend 5").expect(t, 0, "$5.000005 more", "single quotes")
	run("limit set acme spend 0/month").expect(t, 0, "has $0/month", "single quotes")
	if got := run("limit set acme spend $30/month"); got.out != "Set: tenant acme has $30/month under spend\n" || got.err != "" {
		t.Errorf("%+v", got)
	}
}

func TestASimulationPricesRecordedTokens(t *testing.T) {
	t.Parallel()
	_, policyFile := pricesSection(t)
	const call = `{"resource":"chat","tenant":"acme","id":"1","attrs":{"model":"gpt-5"},"units":{"tokens":900}}`
	traffic := filepath.Join(t.TempDir(), "calls.jsonl")
	testenv.Must(t, os.WriteFile(traffic, []byte(`{"time":"2027-01-04T09:30:00Z","check":`+call+"}\n"+
		`{"time":"2027-01-04T09:30:01Z","settle":{"check":`+call+`,"cost":1,"units":{"output_tokens":1230000}}}`+"\n"), 0o600))
	got := weir(t, "simulate", "--policy", policyFile, traffic)
	if !regexp.MustCompile(`spend +\$20/month +1 +0 +0 +\$12\.30 +\$12\.30 +\$12\.30\n`).MatchString(got.out) {
		t.Errorf("%+v", got)
	}
}
