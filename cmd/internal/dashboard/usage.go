package dashboard

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// historyDays is how many days of use are charted, today included.
const historyDays = 30

// identity is the fields of a check by which use is looked up.
type identity struct {
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
	IP     string `json:"ip,omitempty"`
	APIKey string `json:"api_key,omitempty"`
}

// identityOf fails for a fingerprint, from which the id cannot be had, and for a network that is wider
// than what is counted as one address.
func identityOf(s subject) (identity, bool) {
	switch s.Kind {
	case tenantKind:
		return identity{Tenant: s.Name}, true
	case userKind:
		return identity{User: s.Name}, true
	case addressKind:
		network, _ := check.ParseNetwork(s.Name) // The subject was made from a valid one.
		return identity{IP: network.Addr().String()}, network.Bits() >= check.ClientNetwork(network.Addr()).Bits()
	default:
		return identity{}, false
	}
}

func (d *Dashboard) askUsage(ctx context.Context, who identity) (usage subjects.UsageReply, err error) {
	err = d.ifAllowed(ctx, subjects.UsageSubject, func(ctx context.Context, nc *nats.Conn) (err error) {
		usage, err = rpc.Call[subjects.UsageReply](ctx, nc, subjects.UsageSubject, who)
		return err
	})
	return usage, err
}

// usageHistory is what a subject used on each of the last days, under each metered rule.
type usageHistory struct {
	// Days are dates in the policy's time zone, and today is the last.
	Days  []string      `json:"days"`
	Rules []ruleHistory `json:"rules"`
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
		return !rule.Meter || !slices.ContainsFunc(rule.Per, func(field string) bool { return slices.Contains(fields, field) })
	})
}

func (d *Dashboard) askUsageHistory(ctx context.Context, s subject) (history usageHistory, err error) {
	document := d.policy.read(ctx).Data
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
	if s.Kind == tenantKind {
		request.Tenant = s.Name
	}
	pages := 0
	for page, err := range admin.ReportUsage.Pages(ctx, d.ifAllowed, request) {
		if err != nil {
			return history, err
		}
		for _, row := range page.Rows {
			if s.isTenant(row.Tenant) || s.isCaller(row.Principal) {
				history.add(row)
			}
		}
		if pages++; pages == maxListPages && page.Next != "" {
			return history, fmt.Errorf("the history has more than %d pages; use weir usage report", maxListPages)
		}
	}
	return history, nil
}

func (h *usageHistory) add(row admin.UsageRow) {
	rule := slices.IndexFunc(h.Rules, func(r ruleHistory) bool { return r.Rule == row.Rule && r.Unit == row.Unit })
	if day := slices.Index(h.Days, row.From); rule >= 0 && day >= 0 {
		h.Rules[rule].Used[day] += row.Used
	}
}
