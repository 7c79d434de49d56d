package audit

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/testenv"
)

const smallDay = 1 << 20

func numbered(n int, record auditlog.Record) entry {
	record.ID, record.Timestamp, record.Count = fmt.Sprint("id", n), testenv.Epoch, 1
	return entry{record, feed.Position{Sequence: uint64(n + 1), Stored: testenv.Epoch.Add(time.Duration(n))}}
}

func refusal(rule, tenant, user string) auditlog.Record {
	return auditlog.Record{Action: auditlog.RateLimited, Resource: "search", Rule: rule, TenantID: tenant, PersonID: user, Principal: "user:" + user}
}

// counts adds up the records that a query finds, and those of them that are whole.
func counts(t *testing.T, files *Files, query auditlog.Query) (all, whole int) {
	for more := true; more; more = query.After != "" {
		page, err := files.Search(t.Context(), query)
		testenv.Must(t, err)
		for _, record := range page.Records {
			all += int(record.Count)
			if !record.Folded {
				whole += int(record.Count)
			}
		}
		query.After = page.Next
	}
	return all, whole
}

func TestAFloodStaysWithinTheDayAndOthersKeepTheirRecords(t *testing.T) {
	t.Parallel()
	const batches, perBatch = 40, 500
	for varied, c := range map[string]struct {
		flood func(name string) auditlog.Record
		quiet auditlog.Record
	}{
		"nothing":    {func(string) auditlog.Record { return refusal("calls", "slovan", "mallory") }, refusal("calls", "slovan", "ada")},
		"the user":   {func(name string) auditlog.Record { return refusal("calls", "trnava", name) }, refusal("calls", "slovan", "ada")},
		"the tenant": {func(name string) auditlog.Record { return refusal("calls", name, name) }, refusal("login", "slovan", "ada")},
	} {
		files := filesIn(t.TempDir())
		files.DayBytes = smallDay
		for batch := range batches {
			first := batch * (perBatch + 2)
			entries := []entry{numbered(first, c.quiet), numbered(first+1, auditlog.Record{Action: auditlog.Admin, Resource: "reset"})}
			for n := range perBatch {
				entries = append(entries, numbered(first+2+n, c.flood(fmt.Sprint("name", first+n))))
			}
			_, err := files.append(entries, nil)
			testenv.Must(t, err)
		}
		all, _ := counts(t, files, auditlog.Query{})
		_, quiet := counts(t, files, auditlog.Query{Person: "ada"})
		_, acts := counts(t, files, auditlog.Query{Action: auditlog.Admin})
		info, err := os.Stat(files.File(testenv.Epoch))
		testenv.Must(t, err)
		if all != batches*(perBatch+2) || quiet != batches || acts != batches || info.Size() > smallDay {
			t.Errorf("varying %s: %d bytes count %d, and keep %d quiet hits and %d acts whole", varied, info.Size(), all, quiet, acts)
		}
	}
}

func TestTotalsCountEachEventOnceWhereverACrashCutsTheirWrite(t *testing.T) {
	t.Parallel()
	var entries []entry
	for n := range 30 {
		entries = append(entries, numbered(n, refusal(fmt.Sprint("rule", n%3), "slovan", "ada")))
	}
	start := func(folder string) *Files {
		files := filesIn(folder)
		files.DayBytes = 1000
		return files
	}
	before := start(t.TempDir())
	_, err := before.append(entries[:20], nil)
	testenv.Must(t, err)
	written, err := os.ReadFile(before.File(testenv.Epoch))
	testenv.Must(t, err)
	end := 0
	for line := range bytes.Lines(written) {
		end += len(line)
		for _, cut := range []int{end - 9, end} {
			after := start(t.TempDir())
			testenv.Must(t, os.WriteFile(after.File(testenv.Epoch), written[:cut], 0o600))
			for _, again := range [][]entry{entries[:12], entries[12:]} {
				_, err := after.append(again, nil)
				testenv.Must(t, err)
			}
			if all, whole := counts(t, after, auditlog.Query{}); all != len(entries) || whole == all {
				t.Errorf("cut at %d of %d: the log counts %d, of which %d are whole", cut, len(written), all, whole)
			}
		}
	}
}
