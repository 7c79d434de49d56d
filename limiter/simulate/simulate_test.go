package simulate

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// traffic is a list of calls under construction.
type traffic struct {
	t     *testing.T
	calls []Call
}

// add repeats a check or a settlement at a second. The fields are JSON without braces, in single quotes.
func (tr *traffic) add(second, times int, fields string) *traffic {
	call := Call{Time: testenv.Epoch.Add(time.Duration(second) * time.Second), Asked: new(Asked)}
	fields = strings.ReplaceAll(fields, "'", `"`)
	if strings.HasPrefix(fields, `"check"`) {
		settlement, err := check.ParseSettlement([]byte("{" + fields + "}"))
		testenv.Must(tr.t, err)
		call.Settlement = &settlement
	} else {
		request, err := check.Parse([]byte(`{"resource":"r",` + fields + "}"))
		testenv.Must(tr.t, err)
		call.Draft, call.Current = []*check.Request{request}, []*check.Request{request}
	}
	tr.calls = append(tr.calls, slices.Repeat([]Call{call}, times)...)
	return tr
}

// run takes the draft, and then any current policy.
func (tr *traffic) run(policies ...string) Report {
	var parsed [2]*policy.Policy
	for i, text := range policies {
		var err error
		parsed[i], err = policy.Parse([]byte(text))
		testenv.Must(tr.t, err)
	}
	report, err := Run(tr.t.Context(), Config{Draft: parsed[0], Current: parsed[1], Calls: slices.Values(tr.calls)})
	testenv.Must(tr.t, err)
	return report
}

func expectJSON(t *testing.T, value any, pieces ...string) {
	t.Helper()
	text, _ := json.Marshal(value)
	for _, piece := range pieces {
		if !strings.Contains(strings.ReplaceAll(string(text), `"`, ""), piece) {
			t.Errorf("%s lacks %s", text, piece)
		}
	}
}

func TestUseCountsWhatWasAskedInEachWindow(t *testing.T) {
	tr := &traffic{t: t}
	for user := 1; user <= 100; user++ {
		tr.add(user/2, user, fmt.Sprintf("'user':'u%d'", user))
	}
	for user := 1; user <= 100; user++ {
		tr.add(60, 1, fmt.Sprintf("'user':'u%d'", user))
	}
	expectJSON(t, tr.run("rules: [{name: a, per: [user], limit: 97/minute, algorithm: fixed_window}]"),
		"checks:5150,allowed:5144,refused:6,", "refused:6,callers:3,top:[{caller:user:u100,refused:3},{caller:user:u99,refused:2},",
		"use:{windows:200,median:1,p99:98,most:100}")
}

func TestSettlementsAndRepeatsCountAsTheyDoLive(t *testing.T) {
	const first, second = "'user':'ada','id':'1','units':{'tokens':90}", "'user':'ada','id':'2','units':{'tokens':80}"
	tr := (&traffic{t: t}).add(0, 3, first).add(1, 1, "'check':{'resource':'r',"+first+"},'units':{'tokens':15}").add(2, 1, second)
	tr.add(3, 1, "'check':{'resource':'unknown','id':'3'}")
	expectJSON(t, tr.run("rules: [{name: a, per: [user], unit: tokens, limit: 100/day, algorithm: fixed_window}]"),
		"checks:4,allowed:4,refused:0,", "most:95}")
}

func TestEachRefusalGoesToTheRuleThatDecidedIt(t *testing.T) {
	tr := (&traffic{t: t}).add(0, 5, "'user':'ada','tenant':'t','ip':'192.0.2.7'").add(0, 1, "'user':'bo','operation':'write'").add(0, 1, "'tier':'gold'")
	expectJSON(t, tr.run(`rules:
  - {name: short, per: [ip], limit: 3/second}
  - {name: long, per: [tenant, user], limit: 3/hour}
  - {name: trying, per: [subnet], limit: 1/hour, shadow: true}
  - {name: scoped, match: {operation: write}, require: {scopes: write}}
  - {name: keys, per: [api_key], limit: 1/hour}`),
		"checks:7,allowed:3,refused:3,invalid:1,", "rule:short,checks:5,refused:0,", "top:[{caller:tenant:t user:ada,refused:2}]",
		"rule:trying,shadow:true,checks:5,refused:4,callers:1,top:[{caller:192.0.2.0/24,", "rule:scoped,checks:1,refused:1,callers:1,top:[{caller:user:bo,",
		"uncounted:6,lacking:api_key", "rejects 1 of the checks as invalid; the first: ")
}

func TestAgainstShowsWhoseCallsChange(t *testing.T) {
	tr := (&traffic{t: t}).add(0, 5, "'user':'ada'").add(0, 5, "'user':'bo'")
	expectJSON(t, tr.run("rules: [{name: a, match: {user: ada}, per: [user], limit: 1/hour}]", "rules: [{name: b, per: [user], limit: 3/hour}]").Against,
		"{allowed:6,refused:4,", "newly_refused:{refused:2,callers:1,top:[{caller:user:ada,", "newly_allowed:{refused:2,callers:1,top:[{caller:user:bo,")
}

func TestADraftsTiersApply(t *testing.T) {
	tr := (&traffic{t: t}).add(0, 5, "'tenant':'free'").add(0, 5, "'tenant':'acme'").add(0, 5, "'tenant':'upgraded'")
	tr.calls[14].TenantTier = "big" // All five are the same call.
	expectJSON(t, tr.run(`
tiers: {pro: {}, big: {}}
tenants: {acme: {tier: pro}}
rules: [{name: a, per: [tenant], algorithm: fixed_window, limit: {default: none, pro: 3/month, big: unlimited}}]`),
		"allowed:8,refused:7,", "top:[{caller:tenant:free,refused:5},{caller:tenant:acme,refused:2}]")
}

func TestARuleHasJudgedTheChecksThatAreNotInThePlan(t *testing.T) {
	tr := (&traffic{t: t}).add(0, 5, "'tenant':'free'")
	expectJSON(t, tr.run(`
tiers: {pro: {}}
rules:
  - {name: a, per: [tenant], limit: {default: none, pro: 3/day}}
  - {name: b, per: [tenant], limit: 1/day}
  - {name: c, match: {resource: other}, per: [tenant], limit: 1/day}`),
		"rule:a,checks:5,refused:5,", "rule:b,checks:0,refused:0,callers:0,top:[],refused_earlier:5}", "rule:c,checks:0,refused:0,callers:0,top:[]}")
}

func TestADraftsCooldownsApply(t *testing.T) {
	tr := (&traffic{t: t}).add(0, 3, "'user':'bot'").add(0, 3, "'user':'ada'").add(1, 5, "'user':'bot'")
	tr.add(120, 1, "'user':'bot'").add(120, 1, "'user':'ada'").add(400, 1, "'user':'bot'")
	const rule = "rules: [{name: a, per: [user], limit: 2/minute, algorithm: fixed_window%s}]"
	expectJSON(t, tr.run(fmt.Sprintf(rule, ", cooldown: {after: 3, for: [5m]}"), fmt.Sprintf(rule, "")),
		"checks:14,allowed:6,refused:8,", "newly_refused:{refused:1,callers:1,top:[{caller:user:bot,")
}

func TestAPolicyThatNamesATokenFitsItsFingerprint(t *testing.T) {
	tr := (&traffic{t: t}).add(0, 3, "'token':'"+check.Fingerprint("backup")+"'").add(0, 3, "'token':'"+check.Fingerprint("other")+"'")
	tr.add(0, 2, "'api_key':'written by hand'")
	expectJSON(t, tr.run("bypass: [{name: b, match: {token: [backup, svc_*]}}]\nrules: [{name: a, per: [principal], limit: 1/hour}]"),
		"allowed:5,refused:3,", "{caller:token:"+check.Fingerprint("other")+",refused:2}", "{caller:api_key:"+check.Fingerprint("written by hand"), "svc_*")
}

func TestARuleWithAWaitDelaysBeforeItRefuses(t *testing.T) {
	report := (&traffic{t: t}).add(0, 12, "'user':'ada'").run("rules: [{name: pay, per: [], limit: 5/second, wait: 2s}]")
	if rule := report.Rules[0]; report.Allowed != 10 || rule.Refused != 2 || rule.Waited != 9 || rule.LongestWaitMS != 1845 {
		t.Errorf("%d were allowed, and the rule did %+v", report.Allowed, rule)
	}
}

func TestTheClockNeverGoesBack(t *testing.T) {
	tr := (&traffic{t: t}).add(60, 1, "'user':'ada'").add(0, 1, "'user':'ada'")
	expectJSON(t, tr.run("rules: [{name: a, per: [user], limit: 1/minute, algorithm: fixed_window}]"), "allowed:1,refused:1,", "late:1")
}

func TestTooManyRefusedCallersAreEstimatedInBoundedMemory(t *testing.T) {
	const callers = maxCallers * 3 / 2
	var r refusals
	for i := range callers {
		r.add(fmt.Sprint(i))
		if i > maxCallers {
			r.add("late and loud")
		}
	}
	report := r.report()
	if !report.Estimated || report.Callers < callers*98/100 || report.Callers > callers*102/100 || report.Top[0].Refused != callers-maxCallers-1 {
		t.Errorf("got %+v", report)
	}
	if len(r.byCaller) > maxCallers || len(r.sample) > maxCallers {
		t.Errorf("it keeps %d callers and %d hashes", len(r.byCaller), len(r.sample))
	}
}

func TestUseKeepsOnlyOpenWindows(t *testing.T) {
	var u use
	for minute := range 1000 {
		now := testenv.Epoch.Add(time.Duration(minute) * time.Minute)
		u.add(fmt.Sprint(minute), 1, now.Add(time.Minute), now)
	}
	if len(u.open) != 1 || len(u.closed) != 1 || u.report().Windows != 1000 {
		t.Errorf("got %+v", u)
	}
}
