package usage

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/metering"
)

// query is a valid request for a report.
type query struct {
	admin.ReportRequest
	from, to, today metering.Day
	// principals holds the names that Principal may have in a record.
	principals []string
}

func parseQuery(request admin.ReportRequest, today metering.Day) (q query, err error) {
	q = query{ReportRequest: request, today: today}
	q.Rule, q.By = check.Name(q.Rule), check.Name(q.By)
	if q.from, err = metering.ParseDay(request.From); err != nil {
		return q, rpc.BadRequest("from: %.40q is not a date such as 2027-01-01", request.From)
	}
	if q.to, err = metering.ParseDay(request.To); err != nil {
		return q, rpc.BadRequest("to: %.40q is not a date such as 2027-01-31", request.To)
	}
	who, err := auditlog.ParseWho(q.Principal)
	q.principals = who.Principals()
	switch {
	case err != nil:
		return q, rpc.BadRequest("principal: must be user:ID, token:FINGERPRINT or api_key:FINGERPRINT, as a report shows it")
	case q.to < q.from:
		return q, rpc.BadRequest("to: is before from")
	case q.By != "" && q.By != admin.ByDay && q.By != admin.ByPeriod:
		return q, rpc.BadRequest("by: must be day or period, or be left out")
	}
	return q, nil
}

// report returns one page. margin is how many days before and after the range its periods reach, as a rule.
func (h *history) report(ctx context.Context, q query, margin metering.Day) (admin.UsageReport, error) {
	if q.By == admin.ByDay {
		margin = 0
	}
	// The day after the range is read too, since it may hold a refund of the last day's use.
	rows, size := []admin.UsageRow{}, 0
	next, err := h.run(ctx, scan{
		from: q.from, to: q.to + 1, margin: margin, after: q.After,
		wanted: func(r *metering.Record) bool {
			hasTerms := r.Terms.To != 0 // Only the record of a notice has none.
			return hasTerms && (q.Tenant == "" || r.Tenant == q.Tenant) && (q.Rule == "" || r.Rule == q.Rule) &&
				(q.Principal == "" || slices.Contains(q.principals, r.Principal))
		},
		add: addToDay,
		take: func(days []metering.Record) bool {
			more := q.rowsOf(days)
			for i := range more {
				size += mostJSONBytes(&more[i])
			}
			const roomForCursor = 8 << 10
			if len(rows) > 0 && size > h.bounds.pageBytes-roomForCursor {
				return false
			}
			rows = append(rows, more...)
			return true
		},
	})
	return admin.UsageReport{Rows: admin.TidyUsage(rows), Next: next}, err
}

// keyIDOf returns the fingerprint of the API key whose use a row is, or "".
func keyIDOf(row *admin.UsageRow) string {
	if id, isKey := strings.CutPrefix(row.Principal, check.APIKey+":"); isKey {
		return id
	}
	_, rest, _ := strings.Cut(" "+row.Detail, " "+check.APIKey+"=")
	id, _, _ := strings.Cut(rest, " ")
	return id
}

// nameKeys asks a limiter for the names of the issued keys among the rows.
func nameKeys(ctx context.Context, nc *nats.Conn, rows []admin.UsageRow) error {
	const timeout = 2 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	names := map[string]string{}
	for i := range rows {
		names[keyIDOf(&rows[i])] = ""
	}
	delete(names, "")
	for ids := range slices.Chunk(slices.Collect(maps.Keys(names)), admin.MaxKeysInPage) {
		issued, err := admin.ListKeys.All(ctx, admin.Over(nc), admin.KeysRequest{IDs: ids})
		if err != nil {
			return err
		}
		for _, key := range issued.Keys {
			names[key.ID] = key.Name
		}
	}
	for i := range rows {
		rows[i].KeyName = names[keyIDOf(&rows[i])]
	}
	return nil
}

// addToDay keeps one record for each day, with only what a report needs. A block's records are followed
// by the journal's for the same day, so only the last day can be the part's.
func addToDay(days []metering.Record, part *metering.Record) []metering.Record {
	bare := metering.Record{Day: part.Day, Used: part.Used, Degraded: part.Degraded, Terms: part.Terms}
	bare.Terms.CallerTenant, bare.Terms.CallerTier = "", ""
	switch last := len(days) - 1; {
	case last < 0:
		bare.Key = copyOf(part).Key
	case days[last].Day == part.Day:
		days[last].Add(&bare)
		return days
	default:
		bare.Key = days[0].Key
	}
	return append(days, bare)
}

// mostJSONBytes is more than the row can take as JSON.
func mostJSONBytes(row *admin.UsageRow) int {
	const frame, escapedByte = 240, len(`\u0000`)
	size := frame
	if keyIDOf(row) != "" { // Its name is added later.
		size += escapedByte * check.MaxIDBytes
	}
	for _, text := range [...]string{row.Tenant, row.Principal, row.Detail, row.Rule, row.Unit} {
		for _, b := range []byte(text) {
			if b < '(' || b > '~' || b == '\\' || b == '<' || b == '>' {
				size += escapedByte
			} else {
				size++
			}
		}
	}
	return size
}

// period is the days of one key that belong to one period.
type period struct {
	from, to metering.Day
	days     []metering.Record
	// terms are the latest of any of its days.
	terms metering.Terms
}

// periodsOf groups days, which are in order. It follows the store: a day starts a new period if its terms
// say that one has begun since the day before it. A period's end moves with a change of the cycle day, so
// it is taken from the latest terms.
func periodsOf(days []metering.Record) (periods []period) {
	for i, day := range days {
		if i == 0 || day.Terms.From > days[i-1].Day {
			opened := period{from: day.Terms.From, terms: day.Terms, days: days[i:i]}
			if last := len(periods) - 1; last >= 0 {
				periods[last].to = min(periods[last].to, opened.from-1)
			}
			periods = append(periods, opened)
		}
		p := &periods[len(periods)-1]
		p.days = p.days[:len(p.days)+1]
		if p.terms.At.Before(day.Terms.At) {
			p.terms = day.Terms
		}
		p.to = max(p.terms.To, day.Day)
	}
	return periods
}

// included is what the plan included when the period ended, or includes now if it is still running.
func (p *period) included(today metering.Day) int64 {
	if p.to < today {
		return p.terms.IncludedAtEnd
	}
	return p.terms.Included
}

// sum adds the period's use on the days from one to another to a row, and says whether there was any.
// The overage of those days is by how much they raised the period's, so the overages of adjoining ranges add up.
func (p *period) sum(row *admin.UsageRow, from, to, today metering.Day) (used bool) {
	var before, within int64
	for _, day := range p.days {
		switch {
		case day.Day < from:
			before += day.Used
		case day.Day <= to:
			within += day.Used
			row.Degraded += day.Degraded
			used = used || day.Used != 0
		}
	}
	row.Used += within
	if included := p.included(today); used && included != metering.NothingIncluded {
		overage := max(0, before+within-included) - max(0, before-included)
		if row.Overage != nil {
			overage += *row.Overage
		}
		row.Included, row.Overage = &included, &overage
	}
	return used
}

// settleDebts leaves no day below zero. A refund that was made without Redis is recorded on the day that it
// was sent, so what that day cannot bear is taken from the day before, where its check may be. Any rest is
// of a check that is not billed, or not yet.
func settleDebts(days []metering.Record) []metering.Record {
	for i := len(days) - 1; i >= 0; i-- {
		day := &days[i]
		if day.Used < 0 && i > 0 && days[i-1].Day == day.Day-1 {
			days[i-1].Used = max(min(days[i-1].Used, 0), days[i-1].Used+day.Used)
		}
		day.Used = max(day.Used, 0)
		day.Degraded = min(max(day.Degraded, 0), day.Used)
	}
	return days
}

// rowsOf returns the rows of one key. A day or a period in which nothing was used has none.
func (q *query) rowsOf(days []metering.Record) (rows []admin.UsageRow) {
	slices.SortFunc(days, func(a, b metering.Record) int { return cmp.Compare(a.Day, b.Day) })
	days = settleDebts(days)
	newRow := func(from, to metering.Day) admin.UsageRow {
		key := days[0].Key
		return admin.UsageRow{
			Tenant: key.Tenant, Principal: key.Principal, Detail: key.Detail, Rule: key.Rule, Unit: key.Unit, From: from.String(), To: to.String(),
		}
	}
	switch q.By {
	case admin.ByDay:
		for _, day := range days {
			if day.Used != 0 && day.Day <= q.to {
				row := newRow(day.Day, day.Day)
				row.Used, row.Degraded = day.Used, day.Degraded
				rows = append(rows, row)
			}
		}
	case admin.ByPeriod:
		for _, p := range periodsOf(days) {
			if row := newRow(p.from, p.to); p.from <= q.to && q.from <= p.to && p.sum(&row, p.from, p.to, q.today) {
				rows = append(rows, row)
			}
		}
	default:
		row, periodsUsed := newRow(q.from, q.to), 0
		for _, p := range periodsOf(days) {
			if p.sum(&row, q.from, q.to, q.today) {
				periodsUsed++
			}
		}
		if periodsUsed > 1 {
			row.Included = nil
		}
		if periodsUsed > 0 {
			rows = append(rows, row)
		}
	}
	return rows
}
