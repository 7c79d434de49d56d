package policy

import (
	"encoding/json"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/goccy/go-yaml"
	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func parse(t testing.TB, text string) *Policy {
	t.Helper()
	p, err := Parse([]byte(text))
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	return p
}

func readTestdata(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func asJSON(p *Policy) string {
	text, _ := json.MarshalIndent(p.Document(), "", " ")
	return string(text) + "\n"
}

var sameDocuments = []cmp.Option{cmpopts.EquateEmpty(), cmpopts.EquateComparable(netip.Prefix{})}

func TestReadsVersion1(t *testing.T) {
	// What the preset holds for the gateway applies only to the gateway's own checks.
	p := parse(t, readTestdata(t, "version1.yaml"))
	p.Rules, p.Gateway = slices.DeleteFunc(p.Rules, func(rule *Rule) bool { return rule.Name == "gateway.unverified" }), defaultGateway()
	document := p.Document()
	for _, later := range []string{"replica_silent", "role_failing", "capacity_full", "target_failing"} {
		delete(document.Alerts, later) // Version 1 had no such alerts.
	}
	var stored Document
	if err := json.Unmarshal([]byte(readTestdata(t, "version1.json")), &stored); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(stored, document, sameDocuments...); diff != "" {
		t.Error(diff)
	}
}

func TestADocumentIsAPolicyFile(t *testing.T) {
	for _, text := range []string{readTestdata(t, "version1.yaml"), "extends: platform", "tiers: {free: {only: []}}\ntenants: {'007': {}, 'a: b': {}}"} {
		p := parse(t, text)
		asYAML, _ := yaml.Marshal(p.Document())
		for _, written := range []string{asJSON(p), string(asYAML)} {
			if diff := cmp.Diff(p.Document(), parse(t, written).Document(), sameDocuments...); diff != "" {
				t.Error(diff)
			}
		}
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	const clean = `timezone: Europe/Bratislava
tiers:
  premium: {multiplier: 5}
rules:
  - name: login
    match: {resource: [auth.login], authenticated: false}
    per: [account, ip]
    limit: 1000/minute
    algorithm: sliding_log
    on_store_failure: local
`
	utf16 := "\xff\xfe"
	for _, b := range []byte(clean) {
		utf16 += string([]byte{b, 0})
	}
	for name, text := range map[string]string{
		"CRLF":           strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":             strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":            "\ufeff" + clean,
		"UTF-16":         utf16,
		"upper case":     strings.ToUpper(clean),
		"lower case":     strings.ToLower(clean),
		"pasted spaces":  strings.ReplaceAll(clean, " ", "\u00a0"),
		"trailing space": strings.ReplaceAll(clean, "\n", " \t\n\n"),
		"markers":        "# mine\n---\n" + clean + "...\n",
		"words":          strings.NewReplacer("sliding_log", "Sliding Log", "on_store_failure", "on-store-failure", "false", "no", "5}", "5x}").Replace(clean),
		"values":         strings.NewReplacer("[auth.login]", "auth.login", "[account, ip]", "[ip, account]", "1000/minute", "1 000 per Minute").Replace(clean),
		"anchors":        strings.Replace(clean, "    algorithm: sliding_log\n", "    <<: {algorithm: &a sliding_log, limit: 1/day}\n    algorithm: *a\n", 1),
	} {
		if diff := cmp.Diff(parse(t, clean).Document(), parse(t, text).Document(), sameDocuments...); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestEveryFaultIsGivenWithItsLine(t *testing.T) {
	const text = `version: 2
timezone: Mars/Olympus
tiers:
  gold: {multiplier: 0, only: [nope]}
tenants:
  slovan: {tier: golden, limits: {b: 5}}
rules:
  - name: a
    limt: 5/minute
  - name: b
    match: {resorce: x, ip: 10.0.0.0/99, tier: silver}
    per: [usr]
    limit: 5/fortnight
    burst: 3
  - name: b
    limit: 5/minute
    algorithm: concurrency
  - {limit: 5}
bypass:
  - name: all
alerts:
  tenant_budget: {rule: a, above: 80}
`
	const want = `line 1: version: "2" is not a version that this release reads; it reads 1
line 2: timezone: "Mars/Olympus" is not an IANA time zone, such as Europe/Bratislava
line 4: tiers: gold: multiplier: "0" is not a number above 0 and up to a million, such as 5 or 1.5
line 4: tiers: gold: no rule is named "nope"; use one of a, b
line 6: tenants: slovan: no tier is named "golden"; did you mean "gold"?
line 9: rules: a: unknown key "limt"; did you mean "limit"?
line 11: rules: b: match: unknown field "resorce"; did you mean "resource"?
line 11: rules: b: match: ip: "10.0.0.0/99" is neither an IP address nor a CIDR such as 192.0.2.0/24
line 11: rules: b: match: tier: no tier is named "silver"; use one of anonymous, default, gold
line 12: rules: b: per: unknown field "usr"; did you mean "user"?
line 13: rules: b: limit: "fortnight" is not a unit of time; use second, minute, hour, day, week, month or year
line 14: rules: b: burst: belongs to algorithm token_bucket, not sliding_window
line 15: rules: "b" is given twice, first on line 10
line 16: rules: b: limit: a concurrency limit is a bare number, such as 5
line 18: rules: each entry needs a name, as in "- name: login"
line 18: rules: limit: the limit needs a window, such as 5/minute
line 20: bypass: all: needs a match, or every check would skip every rule
line 22: alerts: tenant_budget: above: "80" is not a share above 0% and up to 100%, such as 80%
line 22: alerts: tenant_budget: rule: rule "a" is no budget: it must have "per: [tenant]" and a limit with a window`
	for _, lineEnd := range []string{"\n", "\r\n"} {
		_, err := Parse([]byte(strings.ReplaceAll(text, "\n", lineEnd)))
		if err == nil {
			t.Fatal("no fault")
		}
		if err.Error() != want {
			t.Errorf("got:\n%v", err)
		}
	}
}

func TestWrongFiles(t *testing.T) {
	rule := func(keys string) string { return "rules:\n  - {name: a, limit: 20/minute, " + keys + "}" }
	for text, want := range map[string]string{
		"":                            "line 1: the file is empty",
		"# only a comment\n":          "line 1: the file is empty",
		"just words":                  "line 1: must be a mapping",
		"rules:\n\t- name: a":         "indent with spaces, not tabs",
		"version: 1\n---\nversion: 1": "line 3: a second YAML document",
		"version: 1\nVersion: 1":      `line 2: "Version" is given twice`,
		"rules: [{name: a, per: [], limit: 80/s, wait: 1s, algorithm: sliding_log}]": "wait: belongs to algorithm leaky_bucket or token_bucket",
		"rules: [{name: a, per: [], limit: 80/s, wait: 1s, queue: 5}]":               "queue: does not go with wait",
		"rules: [{name: a, per: [], limit: 80/s, wait: 25h}]":                        "is not between 1ms and",

		"extends: plattform":                                             `did you mean "platform"?`,
		"timezone: Local":                                                "so that all replicas agree",
		rule("match: {resource: *}"):                                     "needs quotes",
		rule("match: {resource: }"):                                      "needs a value",
		rule("match: {resource: 'a, b'}"):                                "write several as a list",
		rule("per: 'ip, account'"):                                       "write several as a list",
		rule("per: [ip, ip]"):                                            "ip is given twice",
		rule("per: scopes"):                                              "cannot be kept per scopes",
		rule("block: 30"):                                                "not a length of time",
		"rules: [{name: 'a:b', limit: 1/s}]":                             "is not a name",
		"rules: [{name: webhooks, limit: 1/s}]":                          "a queue has this name too",
		"extends: platform\nrules: [{name: logn, disabled: true}]":       `did you mean "login"?`,
		"extends: platform\ntenants: {t: {limits: {payments: 1/s}}}":     "one bucket for all",
		"extends: platform\nbypass: [{name: emergancy, disabled: true}]": `did you mean "emergency"?`,
		"rules: [{name: a, require: {}}]":                                "needs a limit",
		rule("match: {cost: '>5'}"):                                      "not a whole number",
		rule("match: {api_key: a, api-key: b}"):                          "given twice",
		"outbound: {queues: {mail: {per: []}}}":                          "needs a rate",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestWarnings(t *testing.T) {
	const paced = "limit: 80/s, per: [], algorithm: leaky_bucket"
	for rules, want := range map[string]string{
		"{name: a, per: user, limit: 1/hour}":                                                            "can mean a wait of 2h",
		"{name: a, per: user, limit: 1/hour, algorithm: sliding_log}":                                    "",
		"{name: a, require: {scopes: 'read, write'}}":                                                    `"read, write" is one value`,
		"{name: a, require: {scopes: [read, write], user: ['cn=ada,o=club']}}":                           "",
		"{name: a, require: {resource: “*”}}":                                                            "typographic quote",
		"{name: a, require: {user: rene\u0301}}":                                                         `likely to spell it "ren\u00e9"`,
		"{name: a, require: {account: rene\u0301, user: ren\u00e9}}":                                     "",
		"{name: a, limit: 100/hour}":                                                                     "all callers share one counter",
		"{name: a, " + paced + "}, {name: b, " + paced + "}":                                             `together with the leaky bucket "a"`,
		"{name: a, match: {resource: x}, " + paced + "}, {name: b, match: {resource: y}, " + paced + "}": "",
	} {
		got := Faults(parse(t, "rules: ["+rules+"]").Warnings).Error()
		if !strings.Contains(got, want) || (want == "") != (got == "") {
			t.Errorf("%s: got %q, want %q", rules, got, want)
		}
	}
}

func TestAReplacementThatLosesItsMatchIsWarnedOf(t *testing.T) {
	got := Faults(parse(t, "extends: platform\nrules: [{name: search, per: user, limit: 99/minute}]").Warnings).Error()
	if !strings.Contains(got, "now matches every check, not only operation search") {
		t.Errorf("got %q", got)
	}
	if warnings := parse(t, "extends: simple\nrules: [{name: per-minute, per: user, limit: 99/minute}]").Warnings; len(warnings) > 0 {
		t.Errorf("got %v", warnings)
	}
}

func TestAmountsInConditionsAreNumbers(t *testing.T) {
	got := parse(t, `rules: [{name: a, per: [], limit: 99/s, match: {units.records: [1k, "*"], cost: 2.0}}]`).Rule("a").Match.String()
	if want := "units.records 1000 or * and cost 2"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestExtendsReplacesInPlaceAndDrops(t *testing.T) {
	p := parse(t, `
extends: platform
on_store_failure: closed
rules:
  - {name: ip-anonymous, per: ip, limit: 99/minute}
  - {name: tenant-total, disabled: true}
  - {name: system-guard, disabled: true}`)
	if first := p.Rules[0]; first.Limit.Count != 99 || len(first.Match) != 0 || len(p.Rules) != len(parse(t, "extends: platform").Rules)-2 {
		t.Errorf("%d rules, the first being %+v", len(p.Rules), first)
	}
	if p.Rule("search").OnStoreFailure != FailClosed || p.Rule("login").OnStoreFailure != FailLocal {
		t.Error("on_store_failure must reach the preset's rules, except those with their own")
	}
	if p.Alerts.TenantBudget != nil || p.Alerts.TokenHits == nil {
		t.Error("only the alert whose rule is gone must be off")
	}
}

func TestTheSimplePresetTakesItsLimitFromTheEnvironment(t *testing.T) {
	for setting, want := range map[string]string{"": "60/minute", "7": "7/minute", "0": "off", "-1": "off", "lots": "not a whole number"} {
		t.Setenv(SimpleLimitVariable, setting)
		got := "off"
		if p, err := Parse([]byte("extends: simple")); err != nil {
			got = err.Error()
		} else if len(p.Rules) > 0 {
			got = p.Rules[0].Limit.String()
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", setting, got, want)
		}
	}
}

func TestAVariableThatCannotHoldIsWarnedOf(t *testing.T) {
	const copied = "extends: simple\nrules:\n  - {name: per-minute, per: principal, limit: 60/minute, on_store_failure: local}"
	replaced := []Fault{{3, "rules: per-minute: replaces the whole of the preset's rule, so RATE_LIMIT_PER_MINUTE does not set its limit"}}
	for _, c := range []struct {
		setting, file string
		want          []Fault
	}{
		{"5", copied, replaced}, {"0", copied, replaced}, {"", copied, nil}, {"5", "extends: simple", nil},
		{"5", "version: 1", []Fault{{1, "RATE_LIMIT_PER_MINUTE is set but unused: only the simple preset reads it"}}},
	} {
		t.Setenv(SimpleLimitVariable, c.setting)
		if diff := cmp.Diff(c.want, parse(t, c.file).Warnings); diff != "" {
			t.Errorf("%q with %q: %s", c.file, c.setting, diff)
		}
	}
}

func TestAFenceCopiedFromAPageIsNamed(t *testing.T) {
	if _, err := Parse([]byte("```yaml\nversion: 1\n```\n")); err == nil || !strings.Contains(err.Error(), "remove the lines of ```") {
		t.Error(err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(readTestdata(f, "version1.yaml"))
	f.Add("a: &a [*a]\n<<: *a\nrules: !!seq\n  - ? x\n    : |\n      y")
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := Parse([]byte(text)); err == nil {
			parse(t, asJSON(p))
		}
	})
}

func TestAProxysPasswordIsNeverShown(t *testing.T) {
	for _, bad := range []string{"weir:hunter2@egress:3128", "ftp://weir:hunter2@egress", "http://weir:hunter2@egress/path", "http://weir:hunter2/x@egress"} {
		if _, err := parseProxy(bad); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", bad, err)
		}
	}
	proxy, err := parseProxy("HTTP://weir:hunter2@egress:3128")
	if shown := (Outbound{Proxy: proxy}).document().Proxy; err != nil || shown != "http://egress:3128" {
		t.Errorf("it is shown as %q: %v", shown, err)
	}
}
