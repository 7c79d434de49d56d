package auditlog

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
)

const (
	// Day is the span of one file. Days are those of UTC.
	Day        = 24 * time.Hour
	fileLayout = time.DateOnly + ".jsonl"
	// maxScan bytes are read for one page, so that a rare match does not make the request time out.
	maxScan = 16 << 20
)

// Folder holds the audit log as one JSON Lines file a day.
type Folder string

// In is the audit log's folder within the service's data folder.
func In(data string) Folder { return Folder(filepath.Join(data, "audit")) }

// File is the path of a day's file.
func (f Folder) File(day time.Time) string { return filepath.Join(string(f), day.Format(fileLayout)) }

// Days lists the days that have a file, oldest first.
func (f Folder) Days() ([]time.Time, error) {
	entries, err := os.ReadDir(string(f))
	var days []time.Time
	for _, entry := range entries {
		if day, err := time.Parse(fileLayout, entry.Name()); err == nil {
			days = append(days, day)
		}
	}
	return days, err
}

// Search returns a page of records, in the order in which they were written. It may run while
// they are being written.
func (f Folder) Search(_ context.Context, query Query) (Page, error) {
	s := search{query: query, page: Page{Records: []Record{}}}
	firstDay, offset, err := parseCursor(query.After)
	if err != nil {
		return s.page, err
	}
	days, err := f.Days()
	for _, day := range days {
		if day.Before(firstDay) || !query.overlaps(day, day.Add(Day-time.Nanosecond)) {
			continue
		}
		if !day.Equal(firstDay) {
			offset = 0
		}
		stopped, err := s.scan(f.File(day), offset)
		if stopped > 0 {
			s.page.Next = fmt.Sprintf("%s/%d", day.Format(time.DateOnly), stopped)
		}
		if err != nil || stopped > 0 {
			return s.page, err
		}
	}
	return s.page, err
}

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

type search struct {
	query   Query
	page    Page
	scanned int
}

// scan reads a file from an offset. It returns where the page ended, or 0 if the file ended first.
func (s *search) scan(path string, offset int64) (int64, error) {
	file, err := os.Open(path)
	if errors.Is(err, os.ErrNotExist) {
		return 0, nil // Its retention has ended since it was listed.
	} else if err != nil {
		return 0, err
	}
	defer file.Close()
	if _, err := file.Seek(offset, io.SeekStart); err != nil {
		return 0, err
	}
	for lines := bufio.NewReaderSize(file, 64<<10); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) {
			return 0, nil // What follows the last line end is still being written.
		} else if err != nil {
			return 0, err
		}
		offset += int64(len(line))
		s.scanned += len(line)
		var record Record
		selected := json.Unmarshal(line, &record) == nil && record.ID != "" && s.query.Matches(&record)
		if (selected && s.page.Add(record)) || s.scanned >= maxScan {
			return offset, nil
		}
	}
}
