package audit

import (
	"fmt"
	"hash/maphash"
	"strings"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/events"
)

// DefaultDayBytes is how large a day's file may grow before it keeps only totals.
const DefaultDayBytes = 256 << 20

// group names records that are added up together. The wider the group, the fewer of its fields are set.
type group struct{ action, act, rule, tenant, person, principal string }

// groupsOf returns the groups of a record from the widest: its rule's, its tenant's under that rule, and its caller's.
func groupsOf(r *auditlog.Record) [3]group {
	rule := group{action: r.Action, rule: r.Rule}
	if r.Action == auditlog.Admin {
		rule.act = r.Resource
	}
	tenant := rule
	tenant.tenant = r.TenantID
	caller := tenant
	caller.person, caller.principal = r.PersonID, r.Principal
	return [...]group{rule, tenant, caller}
}

// shares says, for each of [groupsOf], how full the day must be before a group gives up its detail, and how
// much of the day it must have taken. Callers give way first, so that one's flood costs its tenant nothing.
var shares = [3]struct{ full, taken float64 }{{7. / 8, 1. / 16}, {3. / 4, 1. / 16}, {1. / 2, 1. / 64}}

// room shares a day's file. As it fills, whoever has taken most gets totals instead of records.
type room struct {
	dayBytes int64
	seed     maphash.Seed
	// taken holds bytes by a group's hash, so that invented names take no memory.
	taken [len(shares)][1 << 14]int64
}

func (r *room) tally(level int, g group) *int64 {
	return &r.taken[level][maphash.Comparable(r.seed, g)%uint64(len(r.taken[level]))]
}

// charge notes that a record has taken so many bytes.
func (r *room) charge(record *auditlog.Record, bytes int) {
	for level, g := range groupsOf(record) {
		*r.tally(level, g) += int64(bytes)
	}
}

// totalFor returns the group whose total a record must join in a file of this size, unless it may be kept whole.
// An operator's act always is, but not a sender's cancellation, which can come as fast as checks.
func (r *room) totalFor(record *auditlog.Record, size int64) (g group, folds bool) {
	if size < r.dayBytes/2 || (record.Action == auditlog.Admin && record.By != events.BySender) {
		return g, false
	}
	day := float64(r.dayBytes)
	for level, g := range groupsOf(record) {
		if size >= r.dayBytes || (float64(size) >= shares[level].full*day && float64(*r.tally(level, g)) > shares[level].taken*day) {
			return g, true
		}
	}
	return g, false
}

// totals holds the folded records of one write.
type totals struct {
	records []auditlog.Record
	index   map[group]int
}

func (t *totals) add(g group, record *auditlog.Record) {
	if _, begun := t.index[g]; !begun {
		t.index[g] = len(t.records)
		t.records = append(t.records, auditlog.Record{
			Action: g.action, Resource: g.act, Rule: g.rule, TenantID: g.tenant, PersonID: g.person, Principal: g.principal,
			Timestamp: record.Timestamp, Folded: true,
		})
		if g.principal != "" {
			t.records[t.index[g]].KeyName = record.KeyName
		}
	}
	t.records[t.index[g]].Count += record.Count
}

// totalID is the id of a total. The events in it leave no ids in the file, so it says instead up to where the
// stream has been written, and how many totals of the same write follow it.
type totalID struct {
	sequence, stored uint64
	following        int
}

const totalIDFormat = "total-%d-%d-%d"

func totalThrough(last feed.Position, following int) string {
	return fmt.Sprintf(totalIDFormat, last.Sequence, last.Stored.UnixNano(), following)
}

func parseTotalID(text string) (id totalID, isTotal bool) {
	if !strings.HasPrefix(text, "total-") {
		return id, false // Scanning every id would slow a start.
	}
	_, err := fmt.Sscanf(text, totalIDFormat, &id.sequence, &id.stored, &id.following)
	return id, err == nil
}

// covers says whether an event was written no later than the total. A stream that has been made again
// repeats its sequences, but at later times.
func (id totalID) covers(event feed.Position) bool {
	return event.Sequence <= id.sequence && uint64(event.Stored.UnixNano()) <= id.stored
}
