package dashboard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// historyDays is how many days of use are charted, today included.
const historyDays = 30

// everyone is the subject whose history is what the whole deployment has spent.
var everyone = subject{}

// usageHistory is what a subject used on each of the last days, under each metered rule.
type usageHistory struct {
	// Days are dates in the policy's time zone, and today is the last.
	Days  []string      `json:"days"`
	Rules []ruleHistory `json:"rules"`
	// Spend has the totals of the rules that count money, the largest first.
	Spend []spend `json:"spend,omitempty"`
}

// spend is what one rule has counted for one model. Model is empty unless the rule counts per attrs.model.
type spend struct {
	Rule  string `json:"rule"`
	Model string `json:"model"`
	Used  int64  `json:"used"`
}

type ruleHistory struct {
	Rule string  `json:"rule"`
	Unit string  `json:"unit,omitempty"`
	Used []int64 `json:"used"`
}

// meteredRules returns the rules that keep a history for a kind of subject. The policy may be nil.
func meteredRules(document *policy.Document, kind subjectKind) []policy.RuleDocument {
	if document == nil {
		return nil
	}
	fields := map[subjectKind][]string{
		tenantKind: {"tenant"}, userKind: {"principal", check.User}, fingerprintKind: {"principal", check.Token, check.APIKey},
	}[kind]
	return slices.DeleteFunc(slices.Clone(document.Rules), func(rule policy.RuleDocument) bool {
		if kind == everyone.Kind {
			return !rule.Meter || rule.Unit != subjects.MicroUSD
		}
		return !rule.Meter || !slices.ContainsFunc(rule.Per, func(field string) bool { return slices.Contains(fields, field) })
	})
}

func (d *Dashboard) askUsageHistory(ctx context.Context, s subject) (history usageHistory, err error) {
	document := d.policyDocument(ctx)
	if document == nil {
		return history, errors.New("the policy is not known yet")
	}
	zone, err := time.LoadLocation(document.Timezone)
	if err != nil {
		return history, err
	}
	year, month, today := time.Now().In(zone).Date()
	for day := today - historyDays + 1; day <= today; day++ {
		history.Days = append(history.Days, time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Format(time.DateOnly))
	}
	history.Rules = []ruleHistory{}
	for _, rule := range meteredRules(document, s.Kind) {
		history.Rules = append(history.Rules, ruleHistory{rule.Name, rule.Unit, make([]int64, historyDays)})
	}

	request := admin.ReportRequest{From: history.Days[0], To: history.Days[historyDays-1], By: admin.ByDay}
	switch s.Kind {
	case tenantKind:
		request.Tenant = s.Name
	case userKind:
		request.Principal = s.search()
	default:
		request.Principal = s.Name
	}
	pages, spent := 0, map[spend]spend{}
	for page, err := range admin.ReportUsage.Pages(ctx, d.ifAllowed, request) {
		if err != nil {
			return history, err
		}
		for _, row := range page.Rows {
			history.add(row, spent)
		}
		if pages++; pages == maxListPages && page.Next != "" {
			return history, fmt.Errorf("the history has more than %d pages; use weir usage report", maxListPages)
		}
	}
	history.Spend = first(slices.SortedFunc(maps.Values(spent), func(a, b spend) int {
		return cmp.Or(cmp.Compare(b.Used, a.Used), cmp.Compare(a.Model, b.Model), cmp.Compare(a.Rule, b.Rule))
	}), listedRows)
	return history, nil
}

func (h *usageHistory) add(row admin.UsageRow, spent map[spend]spend) {
	rule := slices.IndexFunc(h.Rules, func(r ruleHistory) bool { return r.Rule == row.Rule && r.Unit == row.Unit })
	if day := slices.Index(h.Days, row.From); rule >= 0 && day >= 0 {
		h.Rules[rule].Used[day] += row.Used
	}
	if rule >= 0 && row.Unit == subjects.MicroUSD {
		key := spend{Rule: row.Rule, Model: modelIn(row.Detail)}
		spent[key] = spend{key.Rule, key.Model, spent[key].Used + row.Used}
	}
}

// modelIn returns the model that a row's detail names, if it does.
func modelIn(detail string) string {
	for field := range strings.SplitSeq(detail, " ") {
		if escaped, isModel := strings.CutPrefix(field, "attrs.model="); isModel {
			model, _ := url.PathUnescape(escaped) // A row has only valid escapes.
			return model
		}
	}
	return ""
}
