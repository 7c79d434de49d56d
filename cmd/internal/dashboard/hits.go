package dashboard

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/auditlog"
)

const (
	// maxHitPages is how many pages of the audit log are read for one action in one window.
	maxHitPages = 5
	// hitRows is how many rules, and how many principals, are listed.
	hitRows = 20
)

// hitWindows are tried in turn, until one has few enough records. The audit log gives the oldest
// records first, so a long window that was cut short would leave out the present.
var hitWindows = []time.Duration{time.Hour, 5 * time.Minute, 30 * time.Second}

// recentHits is a subject's refusals, from the audit log. Each list has the largest count first.
type recentHits struct {
	WindowMS int64 `json:"window_ms"`
	// AtLeast says that even the shortest window had more records than were read.
	AtLeast bool `json:"at_least,omitempty"`
	// Rules has the refusals by an operator's block under the empty name.
	Rules      []hitTotal `json:"rules"`
	Principals []hitTotal `json:"principals"`
}

// hitTotal counts the refusals under one name. Latest and Resource are those of the last of them.
type hitTotal struct {
	Name     string    `json:"name"`
	Count    int64     `json:"count"`
	Latest   time.Time `json:"latest"`
	Resource string    `json:"resource,omitempty"`
}

func (d *Dashboard) askHits(ctx context.Context, s subject) (hits recentHits, err error) {
	var query auditlog.Query
	switch s.Kind {
	case tenantKind:
		query.Tenant = s.Name
	case userKind:
		query.Person = s.Name
	default:
		query.Principal = s.Name
	}
	for _, window := range hitWindows {
		query.Since = time.Now().Add(-window)
		records, cut, err := d.searchRefusals(ctx, query)
		if err != nil {
			return hits, err
		}
		hits = sumHits(records)
		hits.WindowMS, hits.AtLeast = window.Milliseconds(), cut
		if !cut {
			break
		}
	}
	return hits, nil
}

// searchRefusals returns the records of refusals that a query selects, and whether there were more.
func (d *Dashboard) searchRefusals(ctx context.Context, query auditlog.Query) (records []auditlog.Record, cut bool, err error) {
	for _, query.Action = range []string{auditlog.RateLimited, auditlog.Blocked} {
		found, err := admin.SearchAudit.UpTo(ctx, d.ifAllowed, query, maxHitPages)
		if err != nil {
			return nil, false, err
		}
		records, cut = append(records, found.Records...), cut || found.Next != ""
	}
	return records, cut, nil
}

func sumHits(records []auditlog.Record) (hits recentHits) {
	slices.SortStableFunc(records, func(a, b auditlog.Record) int { return a.Timestamp.Compare(b.Timestamp) })
	rules, principals := map[string]hitTotal{}, map[string]hitTotal{}
	for _, record := range records {
		add := func(totals map[string]hitTotal, name string) {
			totals[name] = hitTotal{name, totals[name].Count + record.Count, record.Timestamp, record.Resource}
		}
		add(rules, record.Rule)
		if caller := record.Caller(); caller != "" {
			add(principals, caller)
		}
	}
	hits.Rules, hits.Principals = largest(rules), largest(principals)
	return hits
}

func largest(totals map[string]hitTotal) []hitTotal {
	sorted := slices.SortedFunc(maps.Values(totals), func(a, b hitTotal) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Name, b.Name))
	})
	return append([]hitTotal{}, first(sorted, hitRows)...)
}
