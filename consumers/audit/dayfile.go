package audit

import (
	"bytes"
	"errors"
	"hash/maphash"
	"os"
	"path/filepath"

	"github.com/go-json-experiment/json"

	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/events"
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
	path     string
	dayBytes int64
	// size is that of the file after the last write. Any other size means that someone else has
	// changed the file, and that ids is out of date.
	size int64
	// ids is nil until the end of the file has been read, and again after a failure.
	ids *events.Recent[string]
	// lastTotal is the newest in the file, and room says who has taken how much since the file was read.
	lastTotal totalID
	room      *room
}

// append returns once the records are on disk. It opens the file each time, so that one which an
// operator has moved away is begun again.
func (d *dayFile) append(entries []entry) (written int, folded []auditlog.Record, err error) {
	file, err := os.OpenFile(d.path, os.O_CREATE|os.O_RDWR, 0o640)
	if err != nil {
		return 0, nil, err
	}
	defer func() {
		err = errors.Join(err, file.Close())
		if err != nil {
			d.ids = nil
		}
	}()
	if err := d.loadTail(file); err != nil {
		return 0, nil, err
	}
	lines, folded, err := d.encode(entries)
	if err != nil {
		return 0, nil, err
	}
	_, err = file.WriteAt(lines, d.size)
	if err := errors.Join(err, file.Sync()); err != nil {
		// After a failed sync the lines can be read back, yet may never reach the disk. They are
		// removed, so that the next attempt writes them again.
		return 0, nil, errors.Join(err, file.Truncate(d.size))
	}
	d.size += int64(len(lines))
	return bytes.Count(lines, []byte("\n")), folded, nil
}

// encode returns the lines of the entries that are new, and then those of the totals that stand for the
// entries which have no room.
func (d *dayFile) encode(entries []entry) (_ []byte, folded []auditlog.Record, err error) {
	var lines bytes.Buffer
	write := func(record *auditlog.Record) {
		before := lines.Len()
		err = errors.Join(err, json.MarshalWrite(&lines, record))
		lines.WriteByte('\n')
		d.room.charge(record, lines.Len()-before)
	}
	sums := totals{index: map[group]int{}}
	for i := range entries {
		record := &entries[i].Record
		if repeated := d.ids.Add(record.ID); repeated || d.lastTotal.covers(entries[i].position) {
			continue
		}
		if g, folds := d.room.totalFor(record, d.size+int64(lines.Len())); folds {
			sums.add(g, record)
		} else {
			write(record)
		}
	}
	for i := range sums.records {
		sums.records[i].ID = totalThrough(entries[len(entries)-1].position, len(sums.records)-1-i)
		d.lastTotal, _ = parseTotalID(sums.records[i].ID)
		write(&sums.records[i])
	}
	return lines.Bytes(), sums.records, err
}

// loadTail reads the ids at the end of the file, unless it is as the last write left it. If a crash
// left half a line there, or only some of the totals of a write, it cuts that off.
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
	d.size, d.ids, d.lastTotal = start, events.NewRecent[string](rememberedIDs), totalID{}
	d.room = &room{dayBytes: d.dayBytes, seed: maphash.MakeSeed()}
	end := start
	for line := range bytes.Lines(tail) {
		end += int64(len(line))
		var record struct {
			ID string `json:"id"`
		}
		if json.Unmarshal(line, &record) == nil {
			d.ids.Add(record.ID)
		}
		if total, isTotal := parseTotalID(record.ID); !isTotal {
			d.size = end
		} else if total.following == 0 {
			d.size, d.lastTotal = end, total
		}
	}
	return errors.Join(file.Truncate(d.size), syncFolder(filepath.Dir(d.path)))
}
