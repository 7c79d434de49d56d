package main

import (
	"cmp"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/subjects"
)

type usageReportCommand struct {
	Month     string `placeholder:"YYYY-MM" help:"The month to report, such as 2027-01."`
	From      string `placeholder:"DATE" help:"The first day, such as 2027-01-01, instead of --month."`
	To        string `placeholder:"DATE" help:"The last day. It goes with --from."`
	Tenant    string `help:"Only this tenant."`
	Rule      string `help:"Only this rule."`
	Principal string `help:"Only this caller, as a report shows it: user:ID, token:FINGERPRINT or api_key:FINGERPRINT."`
	// WEIR_BY names an operator for other commands, so this flag does not read it.
	By     string `env:"-" placeholder:"day|period" help:"A row for each day, or for each whole period that has a day in the range."`
	CSV    bool   `name:"csv" help:"Print CSV."`
	remote `embed:""`
}

func (c *usageReportCommand) Run(ctx context.Context, term terminal) error {
	request, err := c.request()
	if err != nil {
		return err
	}
	report, err := ask(ctx, &c.remote, admin.ReportUsage, request)
	rows := admin.TidyUsage(report.Rows)
	switch {
	case err != nil:
		return err
	case c.CSV:
		return writeUsageCSV(term.out, rows)
	}
	return c.print(term, admin.UsageReport{Rows: rows}, func() {
		if len(rows) == 0 {
			fmt.Fprintf(term.out, "Nothing was metered%s from %s to %s.\n", c.describeFilters(), request.From, request.To)
			return
		}
		term.table(usageTable(rows))
	})
}

// describeFilters keeps a mistyped name from reading as if nothing at all had been metered.
func (c *usageReportCommand) describeFilters() (text string) {
	if c.Tenant != "" {
		text += fmt.Sprintf(" for the tenant %q", c.Tenant)
	}
	if c.Principal != "" {
		text += fmt.Sprintf(" for the caller %q", c.Principal)
	}
	if c.Rule != "" {
		text += fmt.Sprintf(" under the rule %q", c.Rule)
	}
	return text
}

func (c *usageReportCommand) request() (admin.ReportRequest, error) {
	request := admin.ReportRequest{
		From: strings.TrimSpace(c.From), To: strings.TrimSpace(c.To), Tenant: c.Tenant, Principal: c.Principal, Rule: c.Rule, By: c.By,
	}
	switch {
	case c.CSV && c.JSON:
		return request, errors.New("--csv and --json do not go together")
	case c.Month == "" && c.From != "" && c.To != "":
		return request, nil
	case c.Month == "" || c.From != "" || c.To != "":
		return request, errors.New("give either --month 2027-01, or both --from and --to")
	}
	first, err := time.Parse("2006-1", strings.TrimSpace(c.Month))
	if err != nil {
		return request, fmt.Errorf("--month: %q is not a month such as 2027-01", c.Month)
	}
	request.From, request.To = first.Format(time.DateOnly), first.AddDate(0, 1, -1).Format(time.DateOnly)
	return request, nil
}

// usageColumns names the cells that usageCells returns. Programs read the CSV, so a new column goes last.
var usageColumns = []string{"tenant", "principal", "detail", "rule", "unit", "from", "to", "used", "included", "overage", "degraded", "key_name"}

// usageCells returns a row's cells. The texts among them pass through protect, and the amounts are written as those of a unit.
func usageCells(row *admin.UsageRow, protect func(string) string, unit string) []string {
	optional := func(number *int64) string {
		if number == nil {
			return ""
		}
		return subjects.FormatAmount(*number, unit)
	}
	degraded := ""
	if row.Degraded != 0 {
		degraded = optional(&row.Degraded)
	}
	return []string{
		protect(row.Tenant), protect(row.Principal), protect(row.Detail), protect(row.Rule), protect(row.Unit), row.From, row.To,
		optional(&row.Used), optional(row.Included), optional(row.Overage), degraded, protect(row.KeyName),
	}
}

// usageTable leaves out the columns that are empty in every row.
func usageTable(rows []admin.UsageRow) [][]string {
	all := make([][]string, len(rows))
	for i := range rows {
		row := rows[i]
		if row.Unit == subjects.MicroUSD {
			row.Unit = "" // The dollar sign says it.
		}
		all[i] = usageCells(&row, func(text string) string { return text }, rows[i].Unit)
	}
	table := make([][]string, 1+len(rows))
	for column, name := range usageColumns {
		if !slices.ContainsFunc(all, func(cells []string) bool { return cells[column] != "" }) {
			continue
		}
		table[0] = append(table[0], strings.ToUpper(name))
		for i, cells := range all {
			table[i+1] = append(table[i+1], cmp.Or(cells[column], "-"))
		}
	}
	return table
}

func writeUsageCSV(to io.Writer, rows []admin.UsageRow) error {
	records := [][]string{usageColumns}
	for i := range rows {
		records = append(records, usageCells(&rows[i], spreadsheetText, "")) // Money stays whole microusd.
	}
	return csv.NewWriter(to).WriteAll(records)
}

// spreadsheetText keeps a name as text in a spreadsheet, which would run "=1+1" as a formula, and turn
// "007", "1e5" or "3-4" into a number or a date. Such a name gets an apostrophe in front. So does one that
// starts with an apostrophe, which lets a program take one off without doubt.
func spreadsheetText(name string) string {
	if name == "" || (unicode.IsLetter([]rune(name)[0]) && !spreadsheetValue.MatchString(name)) || uuid.MatchString(name) {
		return name
	}
	return "'" + name
}

var (
	// spreadsheetValue matches what starts with a letter and is still read as a truth value or a date.
	spreadsheetValue = regexp.MustCompile(`(?i)^(true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-/ .]*\d[-/ ,.\d]*)\s*$`)
	// uuid matches the commonest id that can start with a digit and yet is always read as text.
	uuid = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)
)
