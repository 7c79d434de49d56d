package main

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

const tokenBudget = "extends: platform\nrules: [{name: budget, per: ip, unit: tokens, limit: 5000/day}]\n"

func neverCountsThrough(door string) policy.Fault {
	return policy.Fault{Line: 2, Message: "rules: budget: never counts through " + door + ": it counts the unit tokens, which no check that it matches reports"}
}

func TestPolicyCheckNamesTheRulesThatNeverCountAtTheDoorsInUse(t *testing.T) {
	t.Parallel()
	const routes = "gateway: {routes: [{path: /x}]}\n"
	for _, c := range []struct {
		more, flags string
		want        []policy.Fault
	}{
		{"", "", []policy.Fault{}},
		{"", "--doors envoy,auth", []policy.Fault{neverCountsThrough("Envoy's protocol or forward auth")}},
		{routes, "", []policy.Fault{neverCountsThrough("the proxy")}},
		{routes + "doors: [proxy, nats]", "", []policy.Fault{}},
	} {
		checked := weir(t, append([]string{"policy", "check", "--json", policyFile(t, tokenBudget+c.more)}, strings.Fields(c.flags)...)...)
		var report policyReport
		testenv.Must(t, json.Unmarshal([]byte(checked.out), &report))
		if diff := cmp.Diff(c.want, report.Warnings); diff != "" || (len(c.want) > 0) != (len(report.IdlePresetRules) > 0) {
			t.Errorf("%q with %q: %d of the preset's rules are idle\n%s", c.more, c.flags, len(report.IdlePresetRules), diff)
		}
	}
	weir(t, "policy", "check", policyFile(t, tokenBudget), "--doors", "porxy").expect(t, exitError, `did you mean "proxy"`)
}

func TestServeWarnsOfItsOwnIdleRulesAndGivesThePresetsOneLine(t *testing.T) {
	t.Parallel()
	for flags, want := range map[string][]string{
		"--gateway=127.0.0.1:0": nil,
		"--gateway-grpc=127.0.0.1:0": {
			"policy: " + neverCountsThrough("Envoy's protocol").String(),
			"policy: some of the preset's rules never count through Envoy's protocol; --log-level debug says why",
		},
	} {
		core, logs := observer.New(zap.InfoLevel)
		serve(t, app.Host{Logger: zap.New(core)}, "--roles=gateway", flags, "--policy", policyFile(t, tokenBudget))
		var got []string
		for _, entry := range logs.FilterMessageSnippet("policy: ").All() {
			got = append(got, entry.Message)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s: %s", flags, diff)
		}
	}
}

func TestAPolicyIsShownWithDollarsAndAsJSONWithWholeAmounts(t *testing.T) {
	file := policyFile(t, `
rules:
  - {name: plan, per: [tenant], unit: microusd, algorithm: fixed_window, limit: 5M/month, included: $0.50}
  - {name: pace, per: [user], unit: microusd, algorithm: token_bucket, limit: $2/hour, burst: $0.25}
  - {name: line, per: [user], algorithm: leaky_bucket, limit: 20/hour, queue: 0}`)
	shown := weir(t, "policy", "show", file)
	shown.expect(t, 0, "limit: $5/month", "included: {default: $0.50}", "burst: $0.25", "queue: 0")
	weir(t, "policy", "show", policyFile(t, shown.out), "--json").expect(t, 0, `"included":{"default":500000}`, `"burst":250000`, `"queue":0`)
}
