package audit

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"

	"github.com/go-json-experiment/json"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/recent"
)

const (
	// tailBytes is how much of the end of a file is searched for ids after a restart. Only the last
	// batch can be delivered again, and no batch is that large.
	tailBytes = 16 << 20
	// rememberedIDs is how many of the latest ids are checked for repeats.
	rememberedIDs = 1 << 15
)

// dayFile appends to one day's file, and leaves out the records that it has written lately.
type dayFile struct {
	path string
	// size is that of the file after the last write. Any other size means that someone else has
	// changed the file, and that ids is out of date.
	size int64
	// ids is nil until the end of the file has been read, and again after a failure.
	ids *recent.Set[string]
}

// append returns once the records are on disk. It opens the file each time, so that one which an
// operator has moved away is begun again.
func (d *dayFile) append(records []auditlog.Record) (written int, err error) {
	file, err := os.OpenFile(d.path, os.O_CREATE|os.O_RDWR, 0o640)
	if err != nil {
		return 0, err
	}
	defer func() {
		err = errors.Join(err, file.Close())
		if err != nil {
			d.ids = nil
		}
	}()
	if err := d.loadTail(file); err != nil {
		return 0, err
	}
	var lines bytes.Buffer
	for i := range records {
		if repeated := d.ids.Add(records[i].ID); repeated {
			continue
		}
		if err := json.MarshalWrite(&lines, &records[i]); err != nil {
			return 0, err
		}
		lines.WriteByte('\n')
		written++
	}
	_, err = file.WriteAt(lines.Bytes(), d.size)
	if err := errors.Join(err, file.Sync()); err != nil {
		// After a failed sync the lines can be read back, yet may never reach the disk. They are
		// removed, so that the next attempt writes them again.
		return 0, errors.Join(err, file.Truncate(d.size))
	}
	d.size += int64(lines.Len())
	return written, nil
}

// loadTail reads the ids at the end of the file, unless it is as the last write left it. If a crash
// left half a line there, it cuts that off.
func (d *dayFile) loadTail(file *os.File) error {
	info, err := file.Stat()
	if err != nil || (d.ids != nil && info.Size() == d.size) {
		return err
	}
	start := max(0, info.Size()-tailBytes)
	tail := make([]byte, info.Size()-start)
	if _, err := file.ReadAt(tail, start); err != nil {
		return err
	}
	tail = tail[:bytes.LastIndexByte(tail, '\n')+1]
	d.size, d.ids = start+int64(len(tail)), recent.NewSet[string](rememberedIDs)
	for line := range bytes.Lines(tail) {
		var record struct {
			ID string `json:"id"`
		}
		if json.Unmarshal(line, &record) == nil {
			d.ids.Add(record.ID)
		}
	}
	return errors.Join(file.Truncate(d.size), syncFolder(filepath.Dir(d.path)))
}
