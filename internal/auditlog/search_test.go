package auditlog

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
)

func minute(n int) time.Time { return testenv.Epoch.Add(time.Duration(n) * time.Minute) }

// line is a record of about 1 KiB, as every release has written them. Its resource tries to pass
// for a timestamp.
func line(id string, at time.Time) []byte {
	return fmt.Appendf(nil, `{"id":%q,"action":"rate_limited","resource":"\",\"timestamp\":\"2001-01-01T00:00:00Z\"%0900d","timestamp":%q,"count":1}`+"\n",
		id, 0, at.Format(time.RFC3339Nano))
}

// wholeDay has 8 records for each minute, in 12 MiB.
func wholeDay() (text []byte) {
	for n := range 24 * 60 * 8 {
		text = append(text, line(fmt.Sprint(n), testenv.Epoch.Add(time.Duration(n)*time.Minute/8))...)
	}
	return text
}

// from returns the text from the record with an id onwards.
func from(text []byte, id string) []byte {
	start := []byte(`{"id":"` + id + `"`)
	_, rest, _ := bytes.Cut(text, start)
	return append(start, rest...)
}

// searchMinute returns the ids of one minute's records, and how many bytes were read to find them.
func searchMinute(t *testing.T, folder Folder, n int) (ids []string, read int64) {
	t.Helper()
	query := Query{Since: minute(n), Until: minute(n + 1)}
	for more := true; more; more = query.After != "" {
		s := search{folder: folder, query: query}
		testenv.Must(t, s.run())
		for _, record := range s.page.Records {
			ids = append(ids, record.ID)
		}
		read, query.After = read+s.scanned+s.indexed, s.page.Next
	}
	return ids, read
}

var minute600 = []string{"4800", "4801", "4802", "4803", "4804", "4805", "4806", "4807"}

func TestASearchReadsOnlyItsRangeAndMissesNoLateRecord(t *testing.T) {
	t.Parallel()
	folder, text := Folder(t.TempDir()), wholeDay()
	late := len(text) - len(from(text, "10000"))
	text = slices.Concat(text[:late], line("late", minute(600)), text[late:], line("last", minute(600)), []byte(`{"id":"torn`))
	testenv.Must(t, os.WriteFile(folder.File(testenv.Epoch), text, 0o600))

	want := slices.Concat(minute600, []string{"late", "last"})
	first, _ := searchMinute(t, folder, 600)
	second, read := searchMinute(t, folder, 600)
	if !slices.Equal(first, want) || !slices.Equal(second, want) || read > 4*blockBytes {
		t.Errorf("found %v, and then %v by reading %d bytes of %d", first, second, read, len(text))
	}
}

func TestASearchIsRightWhateverBecomesOfTheIndex(t *testing.T) {
	t.Parallel()
	text := wholeDay()[:6*blockBytes]
	for name, damage := range map[string]func(file, index string) error{
		"earlier records are removed": func(file, _ string) error {
			return os.WriteFile(file, slices.Concat(from(text, "3000"), bytes.Repeat(line("x", minute(900)), 4000)), 0o600)
		},
		"the file is cut": func(file, _ string) error {
			return os.WriteFile(file, from(text, "4800"), 0o600)
		},
		"the file is reformatted": func(file, _ string) error {
			return os.WriteFile(file, bytes.ReplaceAll(text, []byte(`"timestamp":"`), []byte(`"timestamp": "`)), 0o600)
		},
		"the index is torn": func(_, index string) error { return os.Truncate(index, 40) },
		"no index can be stored": func(_, index string) error {
			testenv.Must(t, os.RemoveAll(filepath.Dir(index)))
			return os.WriteFile(filepath.Dir(index), nil, 0o600)
		},
	} {
		folder := Folder(t.TempDir())
		testenv.Must(t, os.WriteFile(folder.File(testenv.Epoch), text, 0o600))
		testenv.Must(t, folder.UpdateIndex(t.Context(), testenv.Epoch))
		testenv.Must(t, damage(folder.File(testenv.Epoch), folder.indexFile(testenv.Epoch)))
		if got, _ := searchMinute(t, folder, 600); !slices.Equal(got, minute600) {
			t.Errorf("when %s, a search finds %v", name, got)
		}
	}
}

func TestANameIsFoundHoweverItsRecordSpellsIt(t *testing.T) {
	t.Parallel()
	folder := Folder(t.TempDir())
	var text []byte
	for id, spelled := range []string{`a&b`, `a\u0026b`, `a&bc`, `other`} {
		text = fmt.Appendf(text, `{"id":"%d","personId":"%[2]s","tenantId":"%[2]s","timestamp":%q}`+"\n", id, spelled, minute(0).Format(time.RFC3339))
	}
	testenv.Must(t, os.WriteFile(folder.File(testenv.Epoch), text, 0o600))
	for _, query := range []Query{{Tenant: "a&b"}, {Person: "a&b"}} {
		page, err := folder.Search(t.Context(), query)
		if err != nil || len(page.Records) != 2 || page.Records[0].ID != "0" || page.Records[1].ID != "1" {
			t.Errorf("%+v found %+v, %v", query, page.Records, err)
		}
	}
}

func TestASearchByCallerRuleOrActionFindsEveryFormOfIt(t *testing.T) {
	t.Parallel()
	folder, digest := Folder(t.TempDir()), check.KeyDigest("key")
	var text []byte
	for id, fields := range []string{
		`"personId":"ada"`, `"principal":"user:ada","rule":"login"`, `"principal":"token:` + digest[:16] + `"`,
		`"principal":"api_key:` + check.Fingerprint(digest) + `","action":"blocked"`, `"resource":"ada login blocked ` + digest + `"`,
	} {
		text = fmt.Appendf(text, `{"id":"%d",%s,"timestamp":%q}`+"\n", id, fields, minute(0).Format(time.RFC3339))
	}
	testenv.Must(t, os.WriteFile(folder.File(testenv.Epoch), text, 0o600))
	for want, query := range map[string]Query{
		"01": {Principal: "user:ada"}, "23": {Principal: "api_key:" + digest}, "2": {Principal: digest[:16]}, "1": {Rule: "Login"}, "3": {Action: Blocked},
	} {
		testenv.Must(t, query.Validate())
		page, err := folder.Search(t.Context(), query)
		var got string
		for _, record := range page.Records {
			got += record.ID
		}
		if err != nil || got != want {
			t.Errorf("%+v found %s, %v", query, got, err)
		}
	}
}

func TestAnotherCopyOfTheLogGoesOnFromTheSameRecordOrSaysThatItCannot(t *testing.T) {
	t.Parallel()
	text := wholeDay()[:3*blockBytes]
	copyOf := func(text []byte) Folder {
		folder := Folder(t.TempDir())
		testenv.Must(t, os.WriteFile(folder.File(testenv.Epoch), text, 0o600))
		return folder
	}
	first, err := copyOf(text).Search(t.Context(), Query{})
	testenv.Must(t, err)
	second, err := copyOf(from(text, "50")).Search(t.Context(), Query{After: first.Next})
	testenv.Must(t, err)
	if got, want := second.Records[0].ID, fmt.Sprint(len(first.Records)); got != want {
		t.Errorf("a copy that began later goes on from %s, want %s", got, want)
	}
	if _, err := copyOf(text[:10_000]).Search(t.Context(), Query{After: first.Next}); !errors.Is(err, errOtherCopy) {
		t.Errorf("a copy that is behind answers %v", err)
	}
}

func TestAPageOfNamedKeysFitsOneNATSMessage(t *testing.T) {
	escaped := strings.Repeat("<", 128)
	var page Page
	for full := false; !full; {
		full = page.Add(Record{Action: RateLimited, Resource: escaped, KeyName: escaped})
	}
	text, err := json.Marshal(page)
	testenv.Must(t, err)
	if len(text) > 1<<20 {
		t.Errorf("a page of %d records has %d bytes", len(page.Records), len(text))
	}
}
