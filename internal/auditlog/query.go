package auditlog

import (
	"slices"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

// Query selects records. An empty field selects all.
type Query struct {
	Tenant string `json:"tenant,omitempty"`
	Person string `json:"person,omitempty"`
	Action string `json:"action,omitempty"`
	Rule   string `json:"rule,omitempty"`
	// Principal is anything that [ParseWho] reads.
	Principal string `json:"principal,omitempty"`
	// Since is included, and Until is not.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
	// After is the [Page.Next] of the page before.
	After string `json:"after,omitempty"`

	// Who is Principal as [Query.Validate] has read it.
	Who Who `json:"-"`
}

// ErrBadCursor is the answer to an After that no page gave.
var ErrBadCursor = rpc.BadRequest(`after: must be the "next" of an earlier page`)

// Validate says what is wrong with a query. It also rewrites the action and the rule to the spelling
// that is stored, and sets Who.
func (q *Query) Validate() (err error) {
	q.Action, q.Rule = check.Keyword(q.Action), check.Name(q.Rule)
	q.Who, err = ParseWho(q.Principal)
	switch {
	case err != nil:
		return err
	case q.Action != "" && !slices.Contains(Actions, q.Action):
		return rpc.BadRequest("action: none is named %.64q%s", q.Action, suggest.Hint(q.Action, Actions))
	case !q.Until.IsZero() && !q.Since.Before(q.Until):
		return rpc.BadRequest("until: must be later than since")
	}
	return nil
}

// Matches says whether the query selects a record.
func (q *Query) Matches(r *Record) bool {
	return (q.Tenant == "" || q.Tenant == r.TenantID) &&
		(q.Person == "" || q.Person == r.PersonID) &&
		(q.Action == "" || q.Action == r.Action) &&
		(q.Rule == "" || q.Rule == r.Rule) &&
		(q.Principal == "" || q.Who.matches(r)) &&
		q.overlaps(r.Timestamp, r.Timestamp)
}

// overlaps says whether any time from first to last, both included, is in the query's range.
func (q *Query) overlaps(first, last time.Time) bool {
	return !last.Before(q.Since) && (q.Until.IsZero() || first.Before(q.Until))
}

// A page ends when it has so many records, or so many bytes of callers' text. That much text fits
// the max_payload of NATS even if every byte of it is escaped.
const (
	MaxPageRecords = 1000
	maxPageText    = 128 << 10
)

// Page is some of the records that a query selects, oldest first. While Next is set there may be
// more, even if this page is empty.
type Page struct {
	Records []Record `json:"records"`
	Next    string   `json:"next,omitempty"`

	textBytes int
}

// Add appends a record, and says whether the page is then full.
func (p *Page) Add(r Record) (full bool) {
	p.Records = append(p.Records, r)
	p.textBytes += len(r.ID) + len(r.Resource) + len(r.PersonID) + len(r.TenantID) + len(r.Rule) + len(r.Intent) + len(r.Detail) + len(r.By) +
		len(r.Reason) + len(r.Principal) + len(r.KeyName)
	return len(p.Records) >= MaxPageRecords || p.textBytes >= maxPageText
}
