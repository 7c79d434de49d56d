package auditlog

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc64"
	"math"
	"os"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

// These bound the bytes read for one page, so that a search with few matches does not time out.
const (
	maxScannedForPage = 16 << 20
	maxIndexedForPage = 256 << 20
)

// Search returns a page of records, in the order in which they were written. It may run while they
// are being written. It brings the index of each day that it reads up to date, if it may write there.
func (f Folder) Search(_ context.Context, query Query) (Page, error) {
	s := search{folder: f, query: query, page: Page{Records: []Record{}}}
	err := s.run()
	return s.page, err
}

// search is the work on one page.
type search struct {
	folder           Folder
	query            Query
	page             Page
	scanned, indexed int64
}

func (s *search) run() error {
	from, err := parseCursor(s.query.After)
	if err != nil {
		return err
	}
	days, err := s.folder.Days()
	for _, day := range days {
		if day.Before(from.day) || !s.query.overlaps(day, day.Add(Day-time.Nanosecond)) {
			continue
		}
		if err := s.scanDay(day, from); err != nil || s.page.Next != "" {
			return err
		}
	}
	return err
}

// scanDay reads, after the cursor, the blocks of a day's file that may match and the part that has
// no index.
func (s *search) scanDay(day time.Time, from cursor) error {
	file, err := os.Open(s.folder.File(day))
	if errors.Is(err, os.ErrNotExist) {
		return nil // Its retention has ended since it was listed.
	} else if err != nil {
		return err
	}
	defer file.Close()
	var offset int64
	if day.Equal(from.day) {
		if offset, err = from.findEnd(file); err != nil {
			return err
		}
	}
	x := s.folder.loadIndex(day, file)
	indexedBefore := x.end()
	_ = s.folder.extendIndex(day, file, x, maxIndexedForPage-s.indexed) // If this fails, the search is only slower.
	s.indexed += x.end() - indexedBefore

	unindexed := block{End: math.MaxInt64, Earliest: math.MinInt64, Latest: math.MaxInt64}
	for _, b := range append(x.Blocks, unindexed) {
		if b.End > offset && b.mayMatch(&s.query) {
			if err := s.scanRange(day, file, offset, b.End); err != nil || s.page.Next != "" {
				return err
			}
		}
		offset = max(offset, b.End)
	}
	return nil
}

// scanRange adds the matching records between two offsets to the page, until the page ends.
func (s *search) scanRange(day time.Time, file *os.File, offset, end int64) error {
	lines := scanLines(file, offset, end)
	for lines.Scan() {
		line := lines.Bytes()
		offset += int64(len(line))
		s.scanned += int64(len(line))
		if full := s.addIfMatching(line); full || s.scanned >= maxScannedForPage {
			s.page.Next = fmt.Sprintf(cursorFormat, day.Format(time.DateOnly), offset-int64(len(line)), crc64.Checksum(line, checksums))
			break
		}
	}
	return lines.Err()
}

func (s *search) addIfMatching(line []byte) (pageFull bool) {
	if !s.query.mayMatch(line) {
		return false
	}
	if at, found := timestampOf(line); found && !s.query.overlaps(at, at) {
		return false
	}
	var record Record
	if json.Unmarshal(line, &record) != nil || record.ID == "" || !s.query.Matches(&record) {
		return false
	}
	return s.page.Add(record)
}

// mayMatch says whether a line of JSON can have the names that the query asks for. It saves decoding the records
// of everybody else. A line with an escape may spell a name in another way.
func (q *Query) mayMatch(line []byte) bool {
	holds := func(name string) bool { return bytes.Contains(line, []byte(name)) }
	who := holds(q.Who.User) && (holds(q.Who.Fingerprint) || (q.Who.gatewayFingerprint != "" && holds(q.Who.gatewayFingerprint)))
	return (who && holds(q.Tenant) && holds(q.Person) && holds(q.Rule) && holds(q.Action)) || bytes.IndexByte(line, '\\') >= 0
}

// cursor is the [Page.Next] of a search of files: the last line that was read. Each audit process has a copy
// of the log, and any may get the next request. So the offset is only a hint, and the checksum names the line.
type cursor struct {
	day      time.Time
	offset   int64
	checksum uint64
}

const cursorFormat = "%10s/%d/%x"

var checksums = crc64.MakeTable(crc64.ECMA)

func parseCursor(text string) (c cursor, err error) {
	if text == "" {
		return c, nil
	}
	var date string
	_, badFields := fmt.Sscanf(text, cursorFormat, &date, &c.offset, &c.checksum)
	if c.day, err = time.Parse(time.DateOnly, date); err != nil || badFields != nil || c.offset < 0 {
		return c, ErrBadCursor
	}
	return c, nil
}

// findEnd returns the offset after the cursor's line in this copy of its day.
func (c cursor) findEnd(file *os.File) (int64, error) {
	if lines := scanLines(file, c.offset, math.MaxInt64); lines.Scan() && crc64.Checksum(lines.Bytes(), checksums) == c.checksum {
		return c.offset + int64(len(lines.Bytes())), nil
	}
	var end int64
	lines := scanLines(file, 0, math.MaxInt64)
	for lines.Scan() {
		if end += int64(len(lines.Bytes())); crc64.Checksum(lines.Bytes(), checksums) == c.checksum {
			return end, nil
		}
	}
	return 0, cmp.Or(lines.Err(), errOtherCopy)
}

var errOtherCopy error = rpc.Errorf(subjects.Unavailable, "the page before came from a copy of the log that has records which this one lacks; ask again")
