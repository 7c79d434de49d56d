package policy

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
)

func TestFindingsAboutCooldownsAndAdaptiveLimits(t *testing.T) {
	t.Parallel()
	const cooldown = "limit: 30/minute, cooldown: {after: 20, for: [5m, 1h]}"
	rule := func(keys string) string { return "rules: [{name: r, " + keys + "}]\n" }
	adaptive := func(keys string) string {
		return rule("per: [user], limit: 30/minute") + "adaptive: [{name: a, service: s, " + keys + "}]"
	}
	for text, want := range map[string]string{
		rule("per: [principal], " + cooldown):    "warnings: \n",
		rule("per: [tenant, user], " + cooldown): "warnings: \n",
		rule("per: [ip], " + cooldown):           "warnings: \n",
		rule("per: [tenant], " + cooldown):       "warnings: line 1: rules: r: cooldown: all of a tenant's callers share",
		rule("per: [subnet], " + cooldown):       "many callers share",
		rule("per: [], " + cooldown):             "many callers share",
		rule("per: [account], " + cooldown):      "a stranger could shut out its owner",
		rule("per: [user], limit: 50/s, algorithm: token_bucket, cooldown: {after: 5, for: 1m}"): "too soon to tell",
		rule("per: [user], limit: 5, algorithm: concurrency, cooldown: {after: 5, for: 1m}"):     "faults: line 1: rules: r: cooldown: needs a limit with a window",
		rule("per: [user], limit: 30/minute, cooldown: {after: 5}"):                              "needs after and for",
		rule("per: [user], limit: 30/minute, cooldown: 5m"):                                      "must be a mapping",
		rule("per: [user], limit: 30/minute, cooldown: {after: 0, for: 1m}"):                     "must be from 1",
		rule("per: [user], limit: 30/minute, cooldown: {after: 5, for: 90d}"):                    "longer than 30 days",
		rule("per: [user], limit: 30/minute, cooldown: {after: 5, for: [1h, 5m]}"):               "a later step is shorter",
		adaptive("rules: [r], latency: 300ms"):                                                   "warnings: \n",
		adaptive("rules: [r]"):                                                                   "needs latency or errors",
		adaptive("errors: 5%"):                                                                   "the rules to lower",
		adaptive("rules: [q], errors: 5%"):                                                       `"q"`,
		adaptive("rules: [r, r], errors: 5%"):                                                    "given twice",
		adaptive("rules: [r], errors: 5"):                                                        "is not a share",
		adaptive("rules: [r], errors: 5%, spare: [gold]"):                                        `"gold"`,
		strings.Replace(adaptive("rules: [r], errors: 5%"), "30/minute", "1000/day", 1):          "warnings: line 2: adaptive: a: rule \"r\" counts over more than an hour",
	} {
		p, err := Parse([]byte(text))
		got := fmt.Sprintln("faults:", err)
		if err == nil {
			got = fmt.Sprintln("warnings:", Faults(p.Warnings))
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s\n got %s\nwant %s", text, got, want)
		}
	}
}

func TestCooldownsAndAdaptiveLimitsSurviveTheDocument(t *testing.T) {
	t.Parallel()
	first, err := Parse([]byte(`
adaptive: [{name: A, Service: Courier, rules: R, latency: 0.3s, errors: 2.5 %, spare: anonymous}]
rules: [{name: r, per: [user], limit: 30/minute, cooldown: {After: 20, for: [5 min, 1h]}}]
gateway: {report_load: courier}`))
	if err != nil {
		t.Fatal(err)
	}
	text, _ := json.Marshal(first.Document())
	second, err := Parse(text)
	if err != nil || !reflect.DeepEqual(first.Adaptive, second.Adaptive) || !reflect.DeepEqual(first.Rules[0].Cooldown, second.Rules[0].Cooldown) ||
		second.Gateway.ReportLoad != "courier" || len(second.Rules[0].Adaptive) != 1 {
		t.Errorf("%v in %s", err, text)
	}
}
