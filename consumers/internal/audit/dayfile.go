package audit

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"

	"github.com/go-json-experiment/json"

	"github.com/weir/weir/internal/auditlog"
)

const (
	// recallBytes of a file's end are searched for ids after a restart. What can come again is the
	// last batch, and that is smaller even if every field of it is at its bound.
	recallBytes = 16 << 20
	// generationIDs are remembered at least, and twice as many at most.
	generationIDs = 1 << 15
)

// dayFile appends to one day's file, and leaves out the records that it has written lately.
type dayFile struct {
	path string
	// size is that of the file after the last write. Any other size means that the ids are out of date.
	size          int64
	recent, older map[string]struct{}
}

// append returns once the records are on disk. It opens the file each time, so that one which an
// operator has moved away is begun again.
func (d *dayFile) append(records []auditlog.Record) (written int, err error) {
	file, err := os.OpenFile(d.path, os.O_CREATE|os.O_RDWR, 0o640)
	if err != nil {
		return 0, err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err != nil {
			d.recent = nil
		}
	}()
	if err := d.recall(file); err != nil {
		return 0, err
	}
	var lines bytes.Buffer
	for i := range records {
		if !d.remember(records[i].ID) {
			continue
		}
		if err := json.MarshalWrite(&lines, &records[i]); err != nil {
			return 0, err
		}
		lines.WriteByte('\n')
		written++
	}
	_, err = file.WriteAt(lines.Bytes(), d.size)
	if err = errors.Join(err, file.Sync()); err != nil {
		// After a failed sync, lines that can be read may still never reach the disk.
		return 0, errors.Join(err, file.Truncate(d.size))
	}
	d.size += int64(lines.Len())
	return written, nil
}

// recall reads the ids at the end of a file that has changed, and cuts off a line that a crash tore.
func (d *dayFile) recall(file *os.File) error {
	info, err := file.Stat()
	if err != nil || (d.recent != nil && info.Size() == d.size) {
		return err
	}
	start := max(0, info.Size()-recallBytes)
	tail := make([]byte, info.Size()-start)
	if _, err := file.ReadAt(tail, start); err != nil {
		return err
	}
	tail = tail[:bytes.LastIndexByte(tail, '\n')+1]
	d.size, d.recent, d.older = start+int64(len(tail)), map[string]struct{}{}, nil
	for line := range bytes.Lines(tail) {
		var record struct {
			ID string `json:"id"`
		}
		if json.Unmarshal(line, &record) == nil {
			d.remember(record.ID)
		}
	}
	return errors.Join(file.Truncate(d.size), syncFolder(filepath.Dir(d.path)))
}

// remember says whether an id is new.
func (d *dayFile) remember(id string) bool {
	_, recent := d.recent[id]
	if _, older := d.older[id]; recent || older {
		return false
	}
	if len(d.recent) == generationIDs {
		d.older, d.recent = d.recent, make(map[string]struct{}, generationIDs)
	}
	d.recent[id] = struct{}{}
	return true
}
