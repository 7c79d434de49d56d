package policy_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goccy/go-yaml"
	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
)

func gatewayPolicy(t *testing.T, text string) *policy.Policy {
	t.Helper()
	parsed, err := policy.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return parsed
}

func TestTheGatewaySectionIsTidiedAndWrittenOutAgain(t *testing.T) {
	text, err := os.ReadFile("testdata/gateway.yaml")
	if err != nil {
		t.Fatal(err)
	}
	const want = `{"trusted_proxies":["10.0.0.0/8","2001:db8::1/128"],"address_header":"Cf-Connecting-Ip","on_unreachable":"closed",` +
		`"cors_origins":["https://app.example"],"jwt":{"jwks":"https://id.example/jwks.json","issuer":"https://id.example",` +
		`"claims":{"user":"sub","tenant":"org_id"}},"api_key_header":"X-Api-Key","routes":[` +
		`{"path":"POST /datasets/{id}/classify","resource":"classify","cost":5,"upstream":"http://app:3000/v1",` +
		`"fields":{"attrs.set":"path.id","user":"header.X-User"},"count":{"served":["2xx","304"]}},{"path":"/events","stream":true},` +
		`{"path":"/mcp","mcp":true,"tools":{"Search":{"operation":"read"}}},{"path":"/health","resource":"health","only_get":true}]}`
	parsed := gatewayPolicy(t, string(text))
	asJSON, _ := json.Marshal(parsed.Document())
	asYAML, _ := yaml.Marshal(parsed.Document())
	for _, version := range []*policy.Policy{parsed, gatewayPolicy(t, string(asJSON)), gatewayPolicy(t, string(asYAML))} {
		if got, _ := json.Marshal(version.Gateway); string(got) != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

func TestAWrongGatewaySectionNamesTheCause(t *testing.T) {
	for section, want := range map[string]string{
		"trusted_proxies: [proxy]":                                         "neither an IP address nor a CIDR",
		"address_header: X Real IP":                                        "not the name of a header",
		"on_unreachable: local":                                            `unknown value "local"`,
		"unknown_keys: refuse":                                             `unknown value "refuse"`,
		"routes: {path: /u, usage: true, fields: {tenant: query.t}}":       "takes only a path",
		"cors_origins: [app.example]":                                      "neither an origin",
		"jwt: {secret: hunter2}":                                           "--jwt-secret",
		"jwt: {jwks: 'ftp://id.example'}":                                  "http or https",
		"jwt: {claims: {usr: sub}}":                                        `unknown key "usr"`,
		"routes: {path: /, upstream: 'ftp://a'}":                           "http, https, h2c or unix",
		"routes: {path: /, upstream: 'unix://app.sock'}":                   "three slashes",
		"routes: {path: /, upstream: 'http://u:p@a'}":                      "no user name",
		"routes: {path: /, fields: {acount: body.a}}":                      "account",
		"routes: {path: /, fields: {account: email}}":                      "must be header.NAME",
		"routes: {path: /, fields: {account: path.a}}":                     "has no {a}",
		"routes: {path: /, fields: {ip: header.a}}":                        "address_header",
		"routes: {path: /, fields: {attrs.credential: query.a}}":           "no request may",
		"{routes: {path: /, fields: {user: header.k}}, api_key_header: K}": "holds a secret",
		"routes: {path: /, count: {a: [4x]}}":                              "neither a status",
		"routes: {path: /, count: {a: }}":                                  "needs the statuses",
		"routes: {path: /, count: {a: 200}, mcp: true}":                    "does not go with mcp",
		"routes: [{resource: a}]":                                          "needs a path",
		"routes: [{path: api/x}]":                                          "needs a slash",
		"routes: [{path: /api/*}]":                                         "ends in a slash",
		"routes: [{path: '/users/:id'}]":                                   "{name}",
		"routes: [{path: '/a/{x'}]":                                        "bad wildcard",
		"routes: [{path: /a}, {path: /a}]":                                 "given twice",
		"routes: [{path: '/a/{x}'}, {path: '/{y}/b'}]":                     `pattern "/{y}/b" conflicts with pattern "/a/{x}":`,
		"routes: [{path: /a, cost: 0}]":                                    "must be from 1",
		"routes: [{path: /a, tools: {search: {}}}]":                        `needs "mcp: true"`,
		"routes: [{path: /a, mcp: true, stream: true }]":                   "does not go with mcp",
	} {
		_, err := policy.Parse([]byte("gateway:\n  " + section))
		if err == nil || !strings.HasPrefix(err.Error(), "line 2: gateway: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", section, err, want)
		}
	}
}

func TestThePresetsRoutesGiveWayToTheFiles(t *testing.T) {
	for route, want := range map[string][]string{
		"GET /":            {"GET /", "GET /health", "GET /static/"},
		"/health":          {"/health", "/static/"},
		"/{tenant}/search": {"/{tenant}/search", "/health"},
	} {
		var got []string
		for _, kept := range gatewayPolicy(t, "extends: simple\ngateway: {routes: [{path: '"+route+"'}]}").Gateway.Routes {
			got = append(got, kept.Path)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s: %s", route, diff)
		}
	}
}

func TestThePresetsGuardOnlyWhatComesThroughTheGateway(t *testing.T) {
	for _, c := range []struct{ preset, limit, check, want string }{
		{"platform", "", `"resource":"preflight"`, "ip-anonymous 30/minute"},
		{"platform", "", `"resource":"http","api_key":"k"`, "ip-authenticated 600/minute"},
		{"platform", "", `"resource":"preflight","attrs":{"credential":"none"}`, "gateway.preflight 600/minute"},
		{"platform", "", `"resource":"http","attrs":{"credential":"none"}`, "ip-anonymous 30/minute, gateway.unverified 600/minute"},
		{"simple", "", `"resource":"http"`, ""},
		{"simple", "", `"resource":"http","user":"u","attrs":{"credential":"jwt"}`, "per-minute 60/minute"},
		{"simple", "", `"resource":"http","api_key":"k","attrs":{"credential":"api_key"}`, "per-minute 60/minute, gateway.unverified 600/minute"},
		{"simple", "900", `"resource":"http","api_key":"k","attrs":{"credential":"api_key"}`, "per-minute 900/minute, gateway.unverified 9000/minute"},
		{"simple", "6", `"resource":"http","attrs":{"credential":"none"}`, "gateway.unverified 600/minute"},
		{"simple", "0", `"resource":"http","api_key":"k","attrs":{"credential":"api_key"}`, ""},
	} {
		t.Setenv(policy.SimpleLimitVariable, c.limit)
		request, err := check.Parse([]byte(`{"ip":"192.0.2.1",` + c.check + `}`))
		if err != nil {
			t.Fatal(err)
		}
		resolved, err := gatewayPolicy(t, "extends: "+c.preset).Resolve(request, false, new(overrides.Set), time.Time{})
		var got []string
		for _, gate := range resolved.Gates {
			got = append(got, gate.Rule.Name+" "+gate.Limit.String())
		}
		if err != nil || strings.Join(got, ", ") != c.want {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}
