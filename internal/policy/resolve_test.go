package policy

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/check"
)

// fileSettings answers from the policy alone, as if no operator had changed anything.
type fileSettings struct{}

func (fileSettings) Tier(p *Policy, tenant string, _ time.Time) string { return p.Tenants[tenant].Tier }

func (fileSettings) HasOwnLimits(p *Policy, tenant string) bool {
	return len(p.Tenants[tenant].Limits) > 0
}

func (fileSettings) Limit(p *Policy, tenant, name string, _ time.Time) (Limit, bool) {
	limit, ok := p.Tenants[tenant].Limits[name]
	return limit, ok
}

func resolve(t *testing.T, p *Policy, fields string) Resolution {
	t.Helper()
	request, err := check.Parse([]byte(`{"resource":"Tool.Send",` + fields + `}`))
	if err != nil {
		t.Fatal(err)
	}
	r, err := p.Resolve(request, false, fileSettings{}, time.Time{})
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestMatching(t *testing.T) {
	const fields = `"user":"Ada","api_key":"k1","ip":"2001:db8::7","scopes":["a","b.c"],"attrs":{"Plan":"pro"},"units":{"rows":0}`
	for match, want := range map[string]bool{
		"resource: tool.send": true, "resource: tool": false, "resource: 'tool.*'": true, "resource: '*.s*d'": true,
		"resource: 'tool.send*d'": false, "resource: [x, tool.send]": true, "resource: tool.send, user: bob": false,
		"user: Ada": true, "user: ada": false, "principal: k1": true, "principal: Ada": false, "tenant: '*'": false,
		"ip: '2001:db8::/32'": true, "ip: '2001:db8::1'": true, "ip: '2001:db8::1/128'": false, "ip: 0.0.0.0/0": false, "ip: '*'": true,
		"scopes: 'b.*'": true, "scopes: [x, a]": true, "scopes: b": false, "attrs.plan: pro": true, "attrs.other: '*'": false,
		"resource: '*.send'": true, "resource: '*ol.s*'": true, "resource: ['*x', '*.sen', 'to*x', '*x*']": false, "resource: ['t*x', 't*d']": true,
		"ip: [10.0.0.0/8, '2001:db9::/32', '2001::/16']": true,
		"units.rows: '*'": true, "units.tokens: '*'": false, "authenticated: yes": true, "tier: default": true, "tier: anonymous": false,
	} {
		p := parse(t, "rules: [{name: a, per: [], limit: 99/m, match: {"+match+"}}]")
		if got := len(resolve(t, p, fields).Gates) == 1; got != want {
			t.Errorf("%s: matches is %v", match, got)
		}
	}
}

func TestTiersAndTenantLimits(t *testing.T) {
	p := parse(t, `
tiers: {premium: {multiplier: 5}, pro: {multiplier: 1.15}, tiny: {multiplier: 0.001}, system: {only: user}}
tenants: {big: {tier: premium}, own: {tier: premium, limits: {tenant: 7/hour}}}
rules:
  - {name: user, per: user, limit: 100/minute}
  - {name: tenant, per: tenant, limit: 100/minute}
  - {name: ip, per: [ip, user], limit: 100/minute}
  - {name: all, per: [], limit: 100/minute}`)
	for fields, want := range map[string]string{
		`"tenant":"t"`:                 "100 100 100 100",
		`"tenant":"big"`:               "500 500 100 100",
		`"tenant":"big","tier":"PRO"`:  "115 500 100 100",
		`"tenant":"t","tier":"tiny"`:   "1 1 100 100",
		`"tenant":"own"`:               "500 7 100 100",
		`"tenant":"t","tier":"system"`: "100",
	} {
		var limits []string
		for _, gate := range resolve(t, p, `"user":"u","ip":"::1",`+fields).Gates {
			limits = append(limits, fmt.Sprint(gate.Limit.Count))
		}
		if got := strings.Join(limits, " "); got != want {
			t.Errorf("%s: got %s, want %s", fields, got, want)
		}
	}
}

func TestCountersKeepCallersApart(t *testing.T) {
	p := parse(t, "rules: [{name: a, per: [principal, tenant], limit: 99/m}]")
	counters := map[string]bool{}
	for _, fields := range []string{`"user":"a","tenant":"bc"`, `"user":"ab","tenant":"c"`, `"token":"a","tenant":"bc"`, `"api_key":"a","tenant":"bc"`} {
		counters[resolve(t, p, fields).Gates[0].Counter] = true
	}
	// Stored counters are found under this name, so it must never change.
	if len(counters) != 4 || !counters["a:Efgnr7ClkNjX2n7y"] {
		t.Errorf("got %v", counters)
	}
}

func TestTheIndexFindsWhatAScanWould(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	text := "rules:\n"
	for i := range 300 {
		values := func() string {
			return "[" + pick("a", "ab", "b", "'a*'", "'ab*'", "'*b'", "'*'", "'*bb'", "'*b*'", "'a*b*b'") + pick("", ", b", ", 'a*b'") + "]"
		}
		text += fmt.Sprintf("  - {name: r%d, per: [], limit: 99/m, match: {%s: %s, %s: %s%s}}\n",
			i, pick("user", "scopes"), values(), pick("service", "attrs.x"), values(),
			pick("", "", ", ip: '*'", ", ip: [10.0.0.0/8, 10.1.0.0/16]", ", subnet: 10.1.2.3", ", ip: ['::/0', 10.2.0.0/15]", ", ip: '2001:db8::1'"))
	}
	p := parse(t, text)
	for range 300 {
		value := func() string { return pick("", "a", "ab", "abb", "b") }
		r := resolve(t, p, fmt.Sprintf(`"user":%q,"service":%q,"scopes":[%q,%q],"attrs":{"x":%q},"ip":%q`,
			value(), value(), value(), value(), value(), pick("", "10.1.2.3", "10.3.0.1", "192.0.2.1", "2001:db8::2", "::1")))
		want := slices.DeleteFunc(slices.Clone(p.Rules), func(rule *Rule) bool { return !rule.matches(r.Call) })
		if got := convertEach(r.Gates, func(g Gate) *Rule { return g.Rule }); !slices.Equal(got, want) {
			t.Fatalf("%+v: the index found %d rules and a scan %d", r.Call.Request, len(got), len(want))
		}
	}
}

func (fileSettings) Cycle(p *Policy, tenant string) *calendar.Cycle {
	return calendar.Steady(p.Tenants[tenant].CycleDay)
}

func (fileSettings) Grants(string, string, time.Time) []Grant { return nil }

func TestEverySpellingOfANameMeetsTheSameRuleAndCounter(t *testing.T) {
	for _, spellings := range [][]string{
		{"νικος@example.org", "ΝΙΚΟΣ@example.org", "νικοσ@example.org", "Νικος@Example.org"},
		{"strasse", "Straße", "STRAẞE"},
		{"ilker", "İLKER"},
	} {
		for _, field := range []string{"account", "service", "operation"} {
			counters := map[string]bool{}
			for _, inPolicy := range spellings {
				p := parse(t, fmt.Sprintf("rules: [{name: a, per: [%s], limit: 99/m, match: {%[1]s: '%s*'}}]", field, inPolicy))
				for _, sent := range spellings {
					gates := resolve(t, p, fmt.Sprintf("%q:%q", field, sent)).Gates
					if len(gates) != 1 {
						t.Fatalf("%s %s does not meet the rule for %s", field, sent, inPolicy)
					}
					counters[gates[0].Counter] = true
				}
			}
			if len(counters) != 1 {
				t.Errorf("%s: %q have %d counters", field, spellings, len(counters))
			}
		}
	}
	p := parse(t, "rules: [{name: a, per: [], limit: 99/m, match: {attrs.STRASSE: x, account: 'ΝΙΚΟΣ*'}}]")
	if len(resolve(t, p, `"attrs":{"straße":"x"},"account":"νικοσθενης"`).Gates) != 1 {
		t.Error("an attribute's name, or a sigma before a star, is not folded")
	}
}

func TestStoredCountersAreFoundUnderTheirUnfoldedNames(t *testing.T) {
	p := parse(t, "rules: [{name: a, per: [account], limit: 99/m}]")
	for account, moved := range map[string]bool{"ada": false, "νικος@example.org": false, "σοφία": false, "straße": true, "ΝΙΚΟΣ": true} {
		var framed []byte
		for _, part := range []string{"sliding_window", "", "account", strings.ToLower(account)} {
			framed = check.AppendFramed(framed, part)
		}
		sum := sha256.Sum256(framed)
		stored, gate := "a:"+base64.RawURLEncoding.EncodeToString(sum[:12]), resolve(t, p, `"account":"`+account+`"`).Gates[0]
		if (gate.Counter == stored) == moved || (gate.FormerCounter == stored) != moved {
			t.Errorf("%s is stored as %s, and has the gate %+v", account, stored, gate)
		}
	}
}
