package auditlog

import (
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/subjects"
)

// SearchSubject takes a [Query] and answers with a [Page].
const SearchSubject = subjects.AdminPrefix + "audit.search"

// Query selects records. An empty field selects all.
type Query struct {
	Tenant string `json:"tenant,omitempty"`
	Person string `json:"person,omitempty"`
	Action string `json:"action,omitempty"`
	// Since is included, and Until is not.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
	// After is the [Page.Next] of the page before.
	After string `json:"after,omitempty"`
}

// ErrBadCursor is the answer to an After that no page gave.
var ErrBadCursor = rpc.Errorf(subjects.BadRequest, `after: must be the "next" of an earlier page`)

// Validate also puts the action in the form in which it is stored.
func (q *Query) Validate() error {
	q.Action = check.Keyword(q.Action)
	switch {
	case q.Action != "" && !slices.Contains(Actions, q.Action):
		return rpc.Errorf(subjects.BadRequest, "action: none is named %.64q%s", q.Action, suggest.Hint(q.Action, Actions))
	case !q.Until.IsZero() && !q.Since.Before(q.Until):
		return rpc.Errorf(subjects.BadRequest, "until: must be later than since")
	}
	return nil
}

// Matches says whether the query selects a record.
func (q *Query) Matches(r *Record) bool {
	return (q.Tenant == "" || q.Tenant == r.TenantID) &&
		(q.Person == "" || q.Person == r.PersonID) &&
		(q.Action == "" || q.Action == r.Action) &&
		q.overlaps(r.Timestamp, r.Timestamp)
}

func (q *Query) overlaps(first, last time.Time) bool {
	return !last.Before(q.Since) && (q.Until.IsZero() || first.Before(q.Until))
}

// A page ends at either bound. Its text fits NATS's max_payload even if every byte is escaped.
const (
	MaxPageRecords = 1000
	maxPageText    = 128 << 10
)

// Page is some of the records that a query selects, oldest first. While Next is set there may be
// more, even if this page is empty.
type Page struct {
	Records []Record `json:"records"`
	Next    string   `json:"next,omitempty"`

	text int
}

// Add appends a record, and says whether the page is then full.
func (p *Page) Add(r Record) (full bool) {
	p.Records = append(p.Records, r)
	p.text += len(r.ID) + len(r.Resource) + len(r.PersonID) + len(r.TenantID) + len(r.Rule) + len(r.Intent) + len(r.Detail) + len(r.By)
	return len(p.Records) >= MaxPageRecords || p.text >= maxPageText
}
