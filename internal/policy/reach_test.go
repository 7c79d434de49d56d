package policy

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func warningsAt(t *testing.T, text string, doors ...*Door) (messages []string) {
	t.Helper()
	for _, warning := range parse(t, text).Review(Setup{Doors: doors, NoJWTSecret: true}).Warnings {
		messages = append(messages, warning.Message)
	}
	return messages
}

func TestTheTableOfDoorsInTheDocsIsTrue(t *testing.T) {
	const (
		keys   = "jwt: {jwks: keys.json}"
		claims = "jwt: {jwks: keys.json, claims: {tenant: org, scopes: scope}}"
		route  = "{path: /x, resource: export, service: files}"
		all    = claims + ", api_key_header: X-Key, routes: [" + route + ", {path: /s, stream: true}, {path: /mcp, mcp: true}]"
	)
	// Each row has a rule that does what it says, and the gateway's setting that the table names.
	rows := map[string]struct{ rule, setting string }{
		"Counts per `ip`":                                 {"per: ip, limit: 99/m", ""},
		"Counts per `user`":                               {"per: user, limit: 99/m", keys},
		"Counts per `api_key`":                            {"per: api_key, limit: 99/m", "api_key_header: X-Key"},
		"Counts per `tenant`":                             {"per: tenant, limit: 99/m", claims},
		"Counts per `token`":                              {"per: token, limit: 99/m", ""},
		"Counts per `account`":                            {"per: account, limit: 99/m", "routes: {path: /x, fields: {account: query.a}}"},
		"Counts per an attribute of your own":             {"per: attrs.org, limit: 99/m", "routes: {path: /x, fields: {attrs.org: header.a}}"},
		"Matches `scopes`":                                {"per: [], limit: 99/m, match: {scopes: admin}", claims},
		"Matches a `resource` or a `service` of your own": {"per: [], limit: 99/m, match: {resource: export, service: files}", "routes: " + route},
		"Matches an MCP tool":                             {"per: [], limit: 99/m, match: {resource: mcp.tool.send}", "routes: {path: /mcp, mcp: true}"},
		"Counts a `unit`":                                 {"per: [], limit: 99/m, unit: served", "routes: {path: /x, count: {served: 2xx}}"},
		"Counts a model's tokens, or dollars":             {"per: attrs.model, limit: 99/m, unit: tokens", "routes: {path: /x, llm: true}"},
		"Has a `wait`":                                    {"per: [], limit: 99/m, wait: 1s", ""},
		"Limits `concurrency`":                            {"per: [], limit: 99, algorithm: concurrency", ""},
	}
	page, err := os.ReadFile("../../docs/policy.md")
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "| A rule that ")
	table, _, _ = strings.Cut(table, "\n\n")
	cells := func(line string) []string { return strings.Split(strings.Trim(line, "| "), " | ") }
	lines := strings.Split(table, "\n")
	if diff := cmp.Diff(convertEach(doors, func(d *Door) string { return "`" + d.Name + "`" }), cells(lines[0])); diff != "" || len(lines)-2 != len(rows) {
		t.Fatalf("the table has %d rows, and the test %d\n%s", len(lines)-2, len(rows), diff)
	}
	for _, line := range lines[2:] {
		title := cells(line)[0]
		for i, door := range doors {
			counts := func(setting string) bool {
				p := parse(t, fmt.Sprintf("gateway: {%s}\nrules: [{name: a, %s}]", setting, rows[title].rule))
				return p.whyNeverCounts(p.Rules[0], door.profiles(p, Setup{NoJWTSecret: true})) == ""
			}
			want := "No"
			switch {
			case counts(""):
				want = "Yes"
			case counts(rows[title].setting):
				want = "With"
			case counts(all):
				want = "a setting that this test does not name"
			}
			if said := cells(line)[i+1]; strings.Fields(said)[0] != want {
				t.Errorf("%s at %s: the table says %q, want %q", title, door.Name, said, want)
			}
		}
	}
}

func TestARuleThatNeverCountsIsNamedWithTheCause(t *testing.T) {
	const rest = `
tiers: {system: {only: []}}
bypass: [{name: health, match: {resource: "health*"}}]
gateway:
  api_key_header: X-Key
  routes: [{path: "GET /x", resource: Export}, {path: /h, resource: health}, {path: /mcp, mcp: true, tools: {find: {resource: search}}}]`
	for _, c := range []struct {
		door       *Door
		rule, want string
	}{
		{Proxy, "match: {resource: EXPORT}", ""},
		{Proxy, "match: {resource: search}", ""},
		{Proxy, "match: [{resource: x}, {resource: 'mcp.*.send'}]", ""},
		{Proxy, "match: {resource: preflight}", ""},
		{Proxy, "match: {api_key: " + strings.Repeat("ab", 32) + "}", ""},
		{Proxy, "match: {resource: exprot}", "no check has resource exprot; that comes from a route"},
		{Proxy, "match: {resource: export, operation: write}", "no check has all that its match asks for"},
		{Proxy, "match: {api_key: acme-1}", "a key's api_key is its SHA-256 in hex, and the rule names none"},
		{Proxy, "match: {scopes: admin, attrs.credential: issued_key}, per: [tenant, user]", ""},
		{Proxy, "unit: tokens", "it counts the unit tokens, which no check that it matches reports"},
		{Proxy, "unit: tokens, require: {scopes: ai}", ""},
		{Proxy, "match: {resource: sse}", "what it matches is only ever a lease, which meets concurrency rules alone"},
		{ForwardAuth, "match: {resource: search}", "no check has resource search; that comes from a route"},
		{Envoy, "match: {intent: fix}", "no check has intent fix"},
		{NATS, "match: {resource: 'a.*'}, unless: {resource: 'a.b*'}", ""},
		{NATS, "match: {resource: 'a.b*'}, unless: {resource: 'a.*'}", "its unless exempts every check that it matches"},
		{NATS, "unless: {tenant: '*'}", ""},
		{NATS, "match: {resource: health.deep}", "the bypass health takes every check that it matches"},
		{NATS, "match: {tier: system}", `each tier that could meet it leaves it out of its "only"`},
		{NATS, "match: {authenticated: false}, per: user", "it counts per user, which no check that it matches has"},
	} {
		if !strings.Contains(c.rule, "per:") {
			c.rule += ", per: ip"
		}
		var want []string
		if c.want != "" {
			want = []string{"rules: a: never counts through " + c.door.Title + ": " + c.want}
		}
		if diff := cmp.Diff(want, warningsAt(t, "rules: [{name: a, limit: 99/m, "+c.rule+"}]"+rest, c.door)); diff != "" {
			t.Errorf("%s at %s: %s", c.rule, c.door.Name, diff)
		}
	}
	if got := warningsAt(t, "rules: [{name: a, limit: 99/m, per: account}]", Proxy, Envoy); got != nil {
		t.Errorf("a rule that counts at one of the doors: %q", got)
	}
}

func TestWhatForwardAuthCannotDoOfARouteIsNamed(t *testing.T) {
	const text = `
rules:
  - {name: a, limit: 99/m, per: account}
  - {name: b, limit: 99/m, per: [tenant, user], unit: failures, match: {authenticated: true}}
  - {name: c, limit: 99, per: ip, algorithm: concurrency}
gateway:
  routes:
    - {path: /login, upstream: app, fields: {account: body.email, user: header.U, tenant: query.t}, count: {failures: 401, flops: 403}}`
	const route, misspelt = "gateway: routes: /login: ", `gateway: routes: /login: count: no rule has "unit: flops"`
	for door, want := range map[*Door][]string{
		Proxy: {misspelt},
		ForwardAuth: {
			"rules: a: never counts through forward auth: it counts per account, which no check that it matches has; that comes from " + fromFields,
			"rules: b: never counts through forward auth: it counts the unit failures, which no check that it matches reports",
			"rules: c: never counts through forward auth: nothing that it matches holds a lease; of the gateway's doors only the proxy does",
			route + "fields: forward auth does not see the body, so account stays empty; that needs the proxy",
			route + "count: forward auth does not see the app's answer, so nothing is counted; that needs the proxy",
			route + "upstream: forward auth passes no request on; that needs the proxy",
			misspelt,
		},
	} {
		if diff := cmp.Diff(want, warningsAt(t, text, door)); diff != "" {
			t.Errorf("%s: %s", door.Name, diff)
		}
	}
}

func TestARouteThatTakesRequestsFromACountOrAnLLMIsNamed(t *testing.T) {
	const (
		file    = "extends: simple\nrules: [{name: a, per: ip, limit: 99/m, unit: served}]\ngateway:\n  routes: [{path: /sold, count: {served: 2xx}}, "
		count   = "{path: /v1/, count: {served: 2xx}}, "
		llm     = "{path: /v1/, llm: true}, "
		noCount = `: is not charged the count of the wider route /v1/; repeat that here, or write "count: {}" if it is free`
		noLLM   = `: is not charged the tokens that the wider route /v1/ is; write "llm: true" here, or "llm: false" if it is free`
	)
	for routes, warning := range map[string]string{
		count + "{path: 'POST /v1/{id}/x', cost: 5}":                        "POST /v1/{id}/x" + noCount,
		count + "{path: 'a.test/v1/x/{rest...}'}":                           "a.test/v1/x/{rest...}" + noCount,
		count + "{path: /v1/x, count: {served: 200}}":                       "",
		count + "{path: /v1/free/, count: {}}, {path: /v1/free/x}":          "",
		count + "{path: /}, {path: /v1}, {path: /v2/x}":                     "",
		count + "{path: /v1/usage, usage: true}, {path: /v1/m, mcp: true}":  "",
		count + "{path: a.test/v1/, upstream: app}":                         "",
		"{path: /, count: {served: 2xx}}":                                   "",
		"{path: '/v1/{$}', count: {served: 2xx}}, {path: /v1/}":             "",
		llm + "{path: /v1/messages, upstream: app}":                         "/v1/messages" + noLLM,
		llm + "{path: /v1/messages, llm: true}":                             "",
		llm + "{path: /v1/images/, llm: false}, {path: 'GET /v1/models/x'}": "",
	} {
		var want []string
		if warning != "" {
			want = []string{"gateway: routes: " + warning}
		}
		if diff := cmp.Diff(want, warningsAt(t, file+routes+"]", Proxy)); diff != "" {
			t.Errorf("%s: %s", routes, diff)
		}
	}
}

func TestARuleThatACallerEscapesByGivingNoKeyIsNamed(t *testing.T) {
	const (
		file = "extends: simple\ngateway: {routes: [{path: /mcp, mcp: true}]}\nrules:\n" +
			"- {name: send, match: {resource: mcp.tool.send}, per: [principal], limit: 2/hour, algorithm: sliding_log"
		escape = "rules: send: a caller with no key or token has no principal, and so is not held to it; " +
			`add a rule with the same match and "per: [ip]", or refuse such callers with "require: {principal: '*'}"`
	)
	for ending, want := range map[string][]string{
		"}": {escape},
		"}\n- {name: b, per: ip, limit: 100/minute}":                                {escape},
		"}\n- {name: b, match: {resource: mcp.tool.other}, per: ip, limit: 11/day}": {escape},
		"}\n- {name: b, per: ip, limit: 20/hour}":                                   nil,
		"}\n- {name: b, match: {resource: 'mcp.tool.*'}, per: ip, limit: 50/hour}":  nil,
		"}\n- {name: b, require: {authenticated: true}}":                            nil,
		", require: {principal: '*'}}":                                              nil,
		", unless: {authenticated: false}}":                                         nil,
	} {
		if diff := cmp.Diff(want, warningsAt(t, file+ending, Proxy)); diff != "" {
			t.Errorf("%s: %s", ending, diff)
		}
	}
}

func TestALongWaitThroughEnvoyAloneIsNamed(t *testing.T) {
	for door, want := range map[*Door][]string{
		Proxy: nil,
		Envoy: {"rules: a: wait: through Envoy's protocol a call waits for at most a third of Envoy's timeout, so set that to 30s"},
	} {
		if diff := cmp.Diff(want, warningsAt(t, "rules: [{name: a, per: [], limit: 80/s, wait: 10s}]", door)); diff != "" {
			t.Errorf("%s: %s", door.Name, diff)
		}
	}
}

func TestPresetsGiveNoWarningAtAnyDoor(t *testing.T) {
	for _, preset := range []string{Platform, Simple, Bench} {
		for _, door := range doors {
			review := parse(t, "extends: "+preset).Review(Setup{Doors: []*Door{door}})
			if len(review.Warnings) > 0 || (door == NATS && len(review.IdlePresetRules) > 0) {
				t.Errorf("%s at %s: %+v", preset, door.Name, review)
			}
		}
	}
	want := []IdleRule{{"tenant-total", "it counts per tenant, which no check that it matches has; that comes from gateway.jwt.claims.tenant or an issued key"}}
	if diff := cmp.Diff(want, parse(t, "extends: bench").Review(Setup{Doors: []*Door{Proxy}}).IdlePresetRules[:1]); diff != "" {
		t.Error(diff)
	}
}
