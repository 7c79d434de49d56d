package auditlog

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

const (
	// Day is the span of one file. Days are those of UTC.
	Day        = 24 * time.Hour
	fileLayout = time.DateOnly + ".jsonl"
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

// RemoveDay deletes a day's file and its index.
func (f Folder) RemoveDay(day time.Time) error {
	// The pattern also matches any draft that a crash left behind, and is always well formed.
	indexes, _ := fs.Glob(os.DirFS(filepath.Dir(f.indexFile(day))), day.Format(time.DateOnly)+".*")
	var err error
	for _, name := range indexes {
		err = errors.Join(err, os.Remove(filepath.Join(filepath.Dir(f.indexFile(day)), name)))
	}
	return errors.Join(err, os.Remove(f.File(day)))
}
