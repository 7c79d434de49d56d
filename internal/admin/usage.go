package admin

import (
	"cmp"
	"slices"
)

// The values of [ReportRequest.By].
const (
	ByDay    = "day"
	ByPeriod = "period"
)

// ReportRequest asks what was used on some days.
type ReportRequest struct {
	// From and To are dates such as 2027-01-31, in the policy's time zone. Both are included.
	From   string `json:"from"`
	To     string `json:"to"`
	Tenant string `json:"tenant,omitempty"`
	Rule   string `json:"rule,omitempty"`
	// Principal is a caller as rows name it, or a bare fingerprint.
	Principal string `json:"principal,omitempty"`
	// By asks for a row for each day, or for each whole period that has a day in the range. Without it,
	// a row sums the range.
	By string `json:"by,omitempty"`
	// After is the Next of the page before.
	After string `json:"after,omitempty"`
}

// UsageReport is one page of rows. While Next is set there are more, even if this page has none.
type UsageReport struct {
	Rows []UsageRow `json:"rows"`
	Next string     `json:"next,omitempty"`
}

// UsageRow is what one tenant or principal used of one rule, from one date to another.
type UsageRow struct {
	Tenant    string `json:"tenant,omitempty"`
	Principal string `json:"principal,omitempty"`
	// KeyName is the name of the issued key that Principal or Detail gives as api_key.
	KeyName string `json:"key_name,omitempty"`
	// Detail holds any other fields that the rule counts per, such as "resource=export".
	Detail string `json:"detail,omitempty"`
	Rule   string `json:"rule"`
	Unit   string `json:"unit,omitempty"`
	From   string `json:"from"`
	To     string `json:"to"`
	Used   int64  `json:"used"`
	// Included is what the plan includes in a period. It is set if all the row's use is in one period.
	Included *int64 `json:"included,omitempty"`
	// Overage is the part of Used that came after its period's included amount was spent.
	Overage *int64 `json:"overage,omitempty"`
	// Degraded is the part of Used that was decided without Redis, where a repeat cannot be recognised.
	Degraded int64 `json:"degraded,omitempty"`
}

func compareRows(a, b UsageRow) int {
	return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Principal, b.Principal), cmp.Compare(a.Rule, b.Rule),
		cmp.Compare(a.Detail, b.Detail), cmp.Compare(a.Unit, b.Unit), cmp.Compare(a.From, b.From), cmp.Compare(a.To, b.To))
}

// TidyUsage sorts the rows, and adds up those that are about the same thing. Only the rows of "others" can be,
// since each shard of the history has its own.
func TidyUsage(rows []UsageRow) []UsageRow {
	slices.SortFunc(rows, compareRows)
	tidy := make([]UsageRow, 0, len(rows))
	for _, row := range rows {
		if last := len(tidy) - 1; last >= 0 && compareRows(tidy[last], row) == 0 {
			tidy[last].Used += row.Used
			tidy[last].Degraded += row.Degraded
		} else {
			tidy = append(tidy, row)
		}
	}
	return tidy
}

func (r *UsageReport) addPage(page UsageReport) { r.Rows = append(r.Rows, page.Rows...) }
