package auditlog

import (
	"cmp"
	"slices"
)

// maxSummaryRows bounds how many totals each list of a summary holds, and so its memory.
const maxSummaryRows = 100_000

// Summary is the totals of some records. Each list has the largest total first.
type Summary struct {
	Count      int64   `json:"count"`
	Rules      []Total `json:"rules"`
	Tenants    []Total `json:"tenants"`
	Principals []Total `json:"principals"`
}

// Total is the sum of the counts of one action for one name. Records that have no name, such as
// those of anonymous callers, are under the empty name.
type Total struct {
	Name   string `json:"name"`
	Action string `json:"action"`
	Count  int64  `json:"count"`
	// Others marks the total of the names that came after the list was full.
	Others bool `json:"others,omitempty"`
}

// Summarizer adds up records. Its zero value is ready for use.
type Summarizer struct {
	count                      int64
	rules, tenants, principals totals
}

// totals holds sums, each under its [Total] with a zero Count.
type totals map[Total]int64

// Add counts a record.
func (s *Summarizer) Add(r *Record) {
	if s.rules == nil {
		s.rules, s.tenants, s.principals = totals{}, totals{}, totals{}
	}
	s.count += r.Count
	s.rules.add(r.Rule, r)
	s.tenants.add(r.TenantID, r)
	s.principals.add(r.Caller(), r)
}

// Summary returns the totals of the records so far.
func (s *Summarizer) Summary() Summary {
	return Summary{Count: s.count, Rules: s.rules.sorted(), Tenants: s.tenants.sorted(), Principals: s.principals.sorted()}
}

func (t totals) add(name string, r *Record) {
	key := Total{Name: name, Action: r.Action}
	if _, known := t[key]; !known && len(t) >= maxSummaryRows {
		key = Total{Action: r.Action, Others: true}
	}
	t[key] += r.Count
}

func (t totals) sorted() []Total {
	list := make([]Total, 0, len(t))
	for total, count := range t {
		total.Count = count
		list = append(list, total)
	}
	slices.SortFunc(list, func(a, b Total) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Action, b.Action))
	})
	return list
}
