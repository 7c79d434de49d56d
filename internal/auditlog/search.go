package auditlog

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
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
	firstDay, offset, err := parseCursor(s.query.After)
	if err != nil {
		return err
	}
	days, err := s.folder.Days()
	for _, day := range days {
		if day.Before(firstDay) || !s.query.overlaps(day, day.Add(Day-time.Nanosecond)) {
			continue
		}
		if !day.Equal(firstDay) {
			offset = 0
		}
		if err := s.scanDay(day, offset); err != nil || s.page.Next != "" {
			return err
		}
	}
	return err
}

// scanDay reads, from an offset on, the blocks of a day's file that may match and the part that has
// no index.
func (s *search) scanDay(day time.Time, offset int64) error {
	file, err := os.Open(s.folder.File(day))
	if errors.Is(err, os.ErrNotExist) {
		return nil // Its retention has ended since it was listed.
	} else if err != nil {
		return err
	}
	defer file.Close()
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
			s.page.Next = fmt.Sprintf("%s/%d", day.Format(time.DateOnly), offset)
			break
		}
	}
	return lines.Err()
}

func (s *search) addIfMatching(line []byte) (pageFull bool) {
	if at, found := timestampOf(line); found && !s.query.overlaps(at, at) {
		return false
	}
	if !mayHold(line, s.query.Tenant) || !mayHold(line, s.query.Person) {
		return false
	}
	var record Record
	if json.Unmarshal(line, &record) != nil || record.ID == "" || !s.query.Matches(&record) {
		return false
	}
	return s.page.Add(record)
}

// mayHold says whether a line of JSON can have a text among its values. It saves decoding the records of
// every other tenant or person. A line with an escape may spell the text in another way.
func mayHold(line []byte, text string) bool {
	return bytes.Contains(line, []byte(text)) || bytes.IndexByte(line, '\\') >= 0
}

// parseCursor reads the [Page.Next] of a search of files: a day, and an offset in that day's file.
func parseCursor(cursor string) (day time.Time, offset int64, err error) {
	if cursor == "" {
		return day, 0, nil
	}
	date, number, _ := strings.Cut(cursor, "/")
	day, badDate := time.Parse(time.DateOnly, date)
	offset, badNumber := strconv.ParseInt(number, 10, 64)
	if badDate != nil || badNumber != nil || offset < 0 {
		return day, 0, ErrBadCursor
	}
	return day, offset, nil
}
