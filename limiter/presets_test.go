package limiter_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// ruleCase is a check that meets a rule, and what the requirements say of that rule. In the check,
// "@" stands for the caller and "#" for the amount.
type ruleCase struct {
	rule, check    string
	limit, premium int64
	// wait is from the start of a window, once the limit is spent at once.
	wait time.Duration
}

var platformRules = []ruleCase{
	{"ip-anonymous", `"ip":"@"`, 30, 30, 62 * time.Second},
	{"ip-authenticated", `"ip":"@","user":"@"`, 600, 3000, 60_100 * time.Millisecond},
	{"login", `"resource":"auth.login","ip":"@"`, 5, 5, time.Minute},
	{"login-failures", `"resource":"auth.login","ip":"@","account":"@","units":{"failures":#}`, 5, 5, 15 * time.Minute},
	{"password-reset", `"resource":"auth.password_reset","ip":"@"`, 3, 3, time.Hour},
	{"registration", `"resource":"auth.register","ip":"@"`, 3, 3, time.Hour},
	{"auth-write", `"service":"auth","operation":"write","ip":"@"`, 30, 30, 62 * time.Second},
	{"auth-mutate", `"service":"auth","operation":"mutate","ip":"@"`, 5, 5, time.Minute},
	{"registry-read", `"service":"registry-mcp","operation":"read","token":"@"`, 1000, 5000, 60_060 * time.Millisecond},
	{"registry-write", `"service":"registry-mcp","operation":"mutate","api_key":"@"`, 60, 300, 61 * time.Second},
	{"activity-create", `"resource":"mcp.tool.create_activity","token":"@"`, 30, 150, 62 * time.Second},
	{"comment-create", `"resource":"mcp.tool.create_comment","token":"@"`, 10, 50, time.Minute},
	{"message-send", `"resource":"broadcast.send","token":"@"`, 60, 300, 61 * time.Second},
	{"search", `"operation":"search","token":"@"`, 30, 150, 62 * time.Second},
	{"bulk", `"operation":"bulk","token":"@"`, 5, 25, time.Hour},
	{"tenant-total", `"tenant":"@"`, 10_000, 50_000, 60_006 * time.Millisecond},
	{"tenant-write", `"operation":"mutate","tenant":"@"`, 1000, 5000, 60_060 * time.Millisecond},
	{"tenant-search", `"operation":"search","tenant":"@"`, 500, 2500, 60_120 * time.Millisecond},
	{"register-person", `"resource":"mcp.tool.register_person","tenant":"@"`, 100, 500, time.Hour + 36*time.Second},
	{"link-messages", `"resource":"mcp.tool.link_message_range_to_activity","user":"@"`, 50, 250, time.Hour + 72*time.Second},
	{"mentoring-cycle", `"resource":"mcp.tool.complete_mentoring_cycle","user":"@"`, 10, 50, 24 * time.Hour},
	{"export-principal", `"resource":"data-export","api_key":"@"`, 1, 5, time.Hour},
	{"export-user", `"resource":"data-export","user":"@"`, 1, 5, time.Hour},
	{"export-tenant", `"resource":"data-export","tenant":"@"`, 100, 500, 24*time.Hour + 864*time.Second},
	{"registry-tenant-read", `"service":"registry-mcp","operation":"read","tenant":"@"`, 10_000, 50_000, 60_006 * time.Millisecond},
	{"registry-tenant-write", `"service":"registry-mcp","operation":"write","tenant":"@"`, 1000, 5000, 60_060 * time.Millisecond},
	{"registry-tenant-mutate", `"service":"registry-mcp","operation":"mutate","tenant":"@"`, 100, 500, time.Hour + 36*time.Second},
	{"registry-bulk", `"service":"registry-mcp","operation":"bulk","scopes":["registry.bulk"],"tenant":"@","units":{"records":#}`, 10_000, 50_000, 360 * time.Millisecond},
	{"activity-read", `"service":"activity-mcp","operation":"read","token":"@"`, 1000, 5000, 60_060 * time.Millisecond},
	{"activity-write", `"service":"activity-mcp","operation":"write","token":"@"`, 60, 300, 61 * time.Second},
	{"activity-mutate", `"service":"activity-mcp","operation":"mutate","token":"@"`, 30, 150, 62 * time.Second},
	{"activity-bulk", `"service":"activity-mcp","operation":"bulk","scopes":["activity.bulk"],"token":"@","units":{"records":#}`, 500, 2500, 7200 * time.Millisecond},
	{"courier-read", `"service":"courier-mcp","operation":"read","token":"@"`, 1000, 5000, 60_060 * time.Millisecond},
	{"courier-write", `"service":"courier-mcp","operation":"write","token":"@"`, 100, 500, 60_600 * time.Millisecond},
	{"courier-mutate", `"service":"courier-mcp","operation":"mutate","token":"@"`, 60, 300, 61 * time.Second},
	{"agent-total", `"scopes":["mcp.ai_agent"],"token":"@"`, 120, 120, 60_500 * time.Millisecond},
	{"agent-write", `"scopes":["mcp.ai_agent"],"operation":"mutate","intent":"tidy","token":"@"`, 20, 20, 63 * time.Second},
	{"ai-tokens", `"token":"@","units":{"tokens":#}`, 50_000, 250_000, 23 * time.Hour},
	{"ai-tokens-tenant", `"tenant":"@","units":{"tokens":#}`, 5_000_000, 25_000_000, 23 * time.Hour},
	{"system-guard", `"tier":"system","token":"@"`, 100_000, 0, 60_001 * time.Millisecond},
	{"sse-principal", `"resource":"sse","token":"@"`, 10, 50, time.Minute},
	{"sse-ip", `"resource":"sse","ip":"@"`, 100, 100, time.Minute},
	{"sse-node", `"resource":"sse","node":"@"`, 5000, 5000, time.Minute},
	{"gateway.unverified", `"ip":"@","api_key":"@","attrs":{"credential":"api_key"}`, 600, 600, 60_100 * time.Millisecond},
	{"gateway.preflight", `"resource":"preflight","ip":"@","attrs":{"credential":"none"}`, 600, 600, 60_100 * time.Millisecond},
}

func TestEveryRuleOfThePlatformPreset(t *testing.T) {
	onBothStores(t, "", func(t *testing.T, d *deployment) {
		var document policy.Document
		testenv.Must(t, json.Unmarshal([]byte(d.send("admin.policy", "")), &document))
		if len(document.Rules) != len(platformRules)+1 { // The rule that gives payments turns has its own test.
			t.Fatalf("the preset has %d rules and the table %d", len(document.Rules), len(platformRules))
		}
		for i, c := range platformRules {
			c.exercise(d, i)
		}
	})
}

func (c ruleCase) exercise(d *deployment, row int) {
	t, subject, id := d.t, "check", 0
	ask := func(caller int, amount int64, more string) (subjects.Decision, subjects.Gate) {
		fields := c.check + more
		if !strings.Contains(fields, `"resource"`) {
			fields += `,"resource":"r"`
		}
		if !strings.Contains(fields, "#") {
			fields += `,"cost":#`
		}
		id++
		fields = strings.NewReplacer("@", fmt.Sprintf("10.0.%d.%d", row, caller), "#", fmt.Sprint(amount)).Replace(fields)
		decision := d.decide(subject, fmt.Sprintf(`{%s,"detail":true,"id":%d}`, fields, id))
		at := slices.IndexFunc(decision.Gates, func(g subjects.Gate) bool { return g.Rule == c.rule })
		if at < 0 {
			t.Fatalf("%s does not apply: %+v", c.rule, decision)
		}
		return decision, decision.Gates[at]
	}
	calls, amount := int64(1), c.limit
	if strings.HasPrefix(c.rule, "sse-") {
		subject, calls, amount = "lease.acquire", c.limit, 1
	}
	for range calls {
		if decision, gate := ask(1, amount, ""); !decision.Allowed || gate.Limit != c.limit {
			t.Fatalf("%s within its limit: %+v", c.rule, decision)
		}
	}
	if decision, gate := ask(1, 1, ""); gate.Allowed || decision.Allowed || decision.RetryAfterMS != c.wait.Milliseconds() {
		t.Errorf("%s past its limit: %+v", c.rule, decision)
	}
	if decision, _ := ask(2, 1, ""); !decision.Allowed {
		t.Errorf("%s for another caller: %+v", c.rule, decision)
	}
	if c.premium != 0 {
		if _, gate := ask(3, 1, `,"tier":"premium"`); gate.Limit != c.premium {
			t.Errorf("%s for premium: %+v", c.rule, gate)
		}
	}
}

func TestThePlatformPresetsConditions(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.expect("check", `{"resource":"r","service":"registry-mcp","operation":"bulk"}`, `"reason":"forbidden","rule":"registry-bulk"`)
	d.expect("check", `{"resource":"r","service":"activity-mcp","operation":"bulk","user":"a"}`, `"reason":"forbidden","rule":"activity-bulk"`)
	d.expect("check", `{"resource":"r","scopes":["mcp.ai_agent"],"operation":"write","user":"a"}`, `"reason":"forbidden","rule":"agent-write"`)
	d.expect("check", `{"resource":"r","operation":"bulk","user":"a","cost":6,"units":{"records":6}}`, allowed)
	d.expect("check", `{"resource":"health","ip":"::1","cost":999}`, `"bypass":"health"`)
	d.expect("check", `{"resource":"data-export","user":"a","cost":999,"scopes":["bypass_rate_limits"]}`, `"bypass":"emergency"`)
	d.expect("check", `{"resource":"data-export","user":"a","tenant":"t","cost":999,"tier":"system"}`, allowed, `"rule":"system-guard"`)

	const export = `{"resource":"data-export","user":"ada","token":"%s"}`
	d.admit(1, fmt.Sprintf(export, "first"))
	d.expect("check", fmt.Sprintf(export, "refreshed"), refused)

	const login = `{"resource":"auth.login","ip":"192.0.2.7"}`
	d.admit(5, login)
	d.at(50 * time.Second)
	d.expect("check", login, `"reason":"limited"`, `"retry_after_ms":30000`)
	d.at(70 * time.Second)
	d.expect("check", login, `"reason":"blocked"`, `"retry_after_ms":10000`)
	d.at(80 * time.Second)
	d.admit(1, login)
}

func TestTheSimplePreset(t *testing.T) {
	onBothStores(t, "extends: simple", func(_ *testing.T, d *deployment) {
		d.at(45 * time.Second)
		d.admit(30, `{"resource":"r","user":"ada","token":"laptop"}`)
		d.admit(30, `{"resource":"r","user":"ada","token":"phone"}`)
		d.expect("check", `{"resource":"r","user":"ada","headers":true}`, refused, `"Retry-After":"15"`)
		d.expect("check", `{"resource":"r","user":"ada","api_key":"k"}`, `"remaining":59`)
		d.expect("check", `{"resource":"health","user":"ada"}`, `"bypass":"health"`)
		d.expect("check", `{"resource":"static","user":"ada"}`, `"bypass":"static"`)
		d.at(time.Minute)
		d.expect("check", ada, `"remaining":59`)
	})
}
