package policy

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/goccy/go-yaml"
	"github.com/google/go-cmp/cmp"
)

const pricedPlans = `tiers: {pro: {}, enterprise: {}}
tenants:
  acme: {tier: pro, cycle_day: 17, limits: {export: unlimited}}
rules:
  - name: calls
    per: [tenant]
    algorithm: fixed_window
    limit: {default: 1000/month, pro: 60000/month, enterprise: unlimited}
    included: {pro: 50000}
    meter: true
    notify: [80%, 100%]
  - name: export
    match: [{resource: export}, {attrs.format: pdf}]
    per: [tenant]
    limit: {default: none, pro: 20/day}
`

func TestPlansSurviveBeingWrittenOutAndRetyped(t *testing.T) {
	p := parse(t, pricedPlans)
	if len(p.Warnings) > 0 {
		t.Error(p.Warnings)
	}
	var sent Document
	if err := json.Unmarshal([]byte(asJSON(p)), &sent); err != nil {
		t.Fatal(err)
	}
	asYAML, _ := yaml.Marshal(sent)
	retyped := strings.NewReplacer(
		"cycle_day: 17", "Cycle Day: 17th", "pro: 60000/month", "Pro: 60k per Month", "unlimited", "Unlimited", "none", "NONE",
		"[80%, 100%]", "[100 %, 0.8]", "50000", "50 000", "\n", "\r\n",
	).Replace(pricedPlans)
	for _, text := range []string{asJSON(p), string(asYAML), retyped} {
		if diff := cmp.Diff(p.Document(), parse(t, text).Document(), sameDocuments...); diff != "" {
			t.Error(diff)
		}
	}
}

func TestWrongPlansNameTheCause(t *testing.T) {
	for keys, want := range map[string]string{
		"limit: {pro: 50/day}":                                   `needs "default"`,
		"limit: {default: 50/day, pro: 50/month}":                "they need one window",
		"limit: {default: 50/day, por: 60/day}":                  `no tier is named "por"`,
		"limit: {default: 50/day, pro: 60}":                      "pro: the limit needs a window",
		"limit: {default: 50/day, pro: unlimted}":                `nor "unlimited" or "none"`,
		"limit: {default: 50/day, pro: 60,000/day}":              "not 60,000",
		"limit: {default: 50/day}, scale: true":                  "is not multiplied",
		"limit: 50/day, notify: [80%]":                           "algorithm: fixed_window",
		"limit: 50/day, algorithm: fixed_window, notify: [80]":   "such as 80%",
		"limit: 5, algorithm: concurrency, meter: true":          "meter: needs a rule that counts checks",
		"limit: 50/day, match: []":                               "from 1 to 100 entries",
		"limit: 50/day, unless: [{user: a}, {}]":                 "would fit every check",
		"limit: 50/day, match: [export]":                         "must be a mapping",
		"limit: 50/day, algorithm: fixed_window, included: lots": "not a whole number",
	} {
		_, err := Parse(fmt.Appendf(nil, "tiers: {pro: {}}\nrules: [{name: a, per: [tenant], %s}]", keys))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
			t.Errorf("%s\ngot %v\nwant one fault with %s", keys, err, want)
		}
	}
}

func TestWarningsOfQuotasThatLimitLessThanTheySeem(t *testing.T) {
	const (
		tiers = "tiers: {free: {}, pro: {}}\nrules:\n"
		free  = "  - {name: free, match: {tier: free}, per: [user], limit: 100/day}\n"
		pro   = "  - {name: pro, match: {tier: pro}, per: [user], limit: 900/day}\n"
	)
	for _, c := range []struct{ policy, want string }{
		{"rules: [{name: a, per: [user], limit: 1000/month}]", "line 1: rules: a: with sliding_window a month is the last 30 days"},
		{"rules: [{name: a, per: [user], limit: {default: 1000/month}}]", "the last 30 days"},
		{"rules: [{name: a, per: [user], limit: 1000/month, algorithm: token_bucket}]", "the last 30 days"},
		{"rules: [{name: a, per: [user], limit: 1000/30d}]", ""},
		{"rules: [{name: a, per: [user], limit: 1000/year}]", "a year is the last 365 days"},
		{"rules: [{name: a, per: [user], limit: 1000/365d, algorithm: fixed_window}]", "do not begin on 1 January"},
		{"rules: [{name: a, per: [user], limit: 1000/month, algorithm: fixed_window}]", ""},
		{tiers + free + pro, "line 3: rules: free: matches on tier, and no such rule covers default, so a caller without a tier"},
		{tiers + free + pro + "  - {name: all, per: [user], limit: 5000/day}", ""},
		{tiers + pro + "  - {name: rest, unless: {tier: pro}, per: [user], limit: 100/day}", ""},
		{tiers + strings.Replace(free, "tier: free", "tier: [free, default]", 1) + pro, ""},
		{tiers + pro, ""},
		{tiers + strings.Replace(pro, "[user]", "[tenant]", 1), "match: tier is the check's own"},
		{"version: 1\nalerts: {tenant_budget: {above: 90%}}", `line 2: the alert tenant_budget is off, because there is no rule "tenant-total"`},
		{"extends: platform\nrules: [{name: tenant-total, disabled: true}]", "line 2: the alert tenant_budget is off"},
		{"extends: platform\nrules: [{name: tenant-total, disabled: true}]\nalerts: {tenant_budget: {disabled: true}}", ""},
		{"rules: [{name: calls, per: [tenant], limit: 1000/minute}]", ""},
		{"tenants: {acme: {cycle_day: 17}}", "cycle_day: no rule follows it"},
		{"rules: [{name: a, per: [user], limit: {default: 50/day}, included: 60, algorithm: fixed_window}]", "is refused at its limit"},
	} {
		got := Faults(parse(t, c.policy).Warnings).Error()
		if !strings.Contains(got, c.want) || (c.want == "") != (got == "") {
			t.Errorf("%s\ngot %q\nwant %q", c.policy, got, c.want)
		}
	}
}

// grantedSettings gives every tenant one grant.
type grantedSettings struct {
	fileSettings
	grant Grant
}

func (s grantedSettings) Grants(string, string, time.Time) []Grant { return []Grant{s.grant} }

func TestAGrantOnABareZeroIsEnforcedInThePeriodThatIsReported(t *testing.T) {
	now := time.Date(2027, time.January, 20, 0, 0, 0, 0, time.UTC)
	settings := grantedSettings{grant: Grant{Amount: 50, At: now.AddDate(0, 0, -2)}}
	for _, limits := range [][2]string{{"1000/month", "limits: {calls: 0}"}, {"0", ""}} {
		p := parse(t, fmt.Sprintf("rules: [{name: calls, per: tenant, algorithm: fixed_window, limit: %s}]\ntenants: {acme: {cycle_day: 17, %s}}", limits[0], limits[1]))
		gate := p.GateOf(p.Rule("calls"), "acme", "", settings, now)
		start, end := p.PeriodOf(&gate, now)
		reportedStart, reportedEnd := p.Period(gate.Rule, "acme", settings, now)
		got := []time.Time{start, end, reportedStart, reportedEnd}
		from, to := now.AddDate(0, 0, -3), now.AddDate(0, 1, -3)
		if diff := cmp.Diff([]time.Time{from, to, from, to}, got); diff != "" || gate.Limit.Count != 50 {
			t.Errorf("%q: the limit is %s\n%s", limits, gate.Limit, diff)
		}
	}
}

func TestAYearIsTheCalendarsYear(t *testing.T) {
	for _, limit := range []string{"1000/year", "1k per Year", "1000 a year", "1000/1y"} {
		p := parse(t, "timezone: Europe/Bratislava\ntenants: {acme: {cycle_day: 17}}\nrules: [{name: a, per: tenant, algorithm: fixed_window, limit: "+limit+"}]")
		start, end := p.Period(p.Rules[0], "acme", fileSettings{}, time.Date(2028, time.December, 31, 12, 0, 0, 0, time.UTC))
		want := time.Date(2028, time.January, 1, 0, 0, 0, 0, p.Zone)
		if !start.Equal(want) || !end.Equal(want.AddDate(1, 0, 0)) || p.Rules[0].Limit.String() != "1000/year" {
			t.Errorf("%s is %s, from %s to %s", limit, p.Rules[0].Limit, start, end)
		}
	}
}

func TestWarningsAndFaultsComeInOneOrder(t *testing.T) {
	for _, keys := range []string{"match: {tier: default}, unless: {tier: anonymous}", "burst: 1, queue: 1, ttl: 1s"} {
		seen := map[string]bool{}
		for range 50 {
			p, err := Parse([]byte("rules: [{name: a, per: tenant, limit: 99/m, " + keys + "}]"))
			if err == nil {
				err = Faults(p.Warnings)
			}
			seen[err.Error()] = true
		}
		if len(seen) != 1 {
			t.Errorf("%s: %d orders", keys, len(seen))
		}
	}
}
